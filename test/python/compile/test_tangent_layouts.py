import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

from conftest import needs_gpu
from python.helpers import check, compiled, in_new_process

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def leaves(device, batch=2, tokens=5):
    return [torch.randn(batch, tokens, 3, 16, device=device).transpose(1, 2).requires_grad_() for _ in "qkv"]


def copies_of(seed, y, args):
    copies = []

    class Watch(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.clone.default:
                copies.append(args[0].data_ptr())
            return op(*args, **(kwargs or {}))

    with Watch():
        torch.autograd.grad(y, args, seed, retain_graph=True)
    return copies.count(seed.data_ptr())


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_gradient_in_another_layout_is_copied(dynamic, device):
    run = compiled(attend, dynamic=dynamic)
    for args in leaves(device), leaves(device, 4, 7):
        results = run(*args), attend(*args)
        alike = torch.randn_like(results[0])
        for seed, copies in (alike, 0), (alike.contiguous(), 1), (alike[:1].expand_as(alike), 1):
            ours, eagers = (torch.autograd.grad(y, args, seed, retain_graph=True) for y in results)
            torch.testing.assert_close(ours, eagers, **TOLERANCE)
            assert copies_of(seed, results[0], args) == copies


@needs_gpu
def test_so_is_it_for_flex_attention():
    args = leaves("cuda")
    y = compiled(flex_attention)(*args)
    assert [copies_of(seed, y, args) for seed in (torch.randn_like(y), torch.randn(y.shape, device="cuda"))] == [0, 1]


def test_the_users_formulas_get_a_contiguous_gradient(device):
    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

        @staticmethod
        def backward(_, gradient):
            return (gradient.view(-1) * 2).view(gradient.shape)

    def program(q, k, v):
        return attend(q, k, v), k + Flat.apply(v.contiguous())

    check(program, leaves(device), **TOLERANCE)


def test_a_gradient_that_is_passed_on_is_not_taken_over(device):
    q, k, v = leaves(device)
    run = compiled(lambda q, k, v, x: (attend(q, k, v), x + 1))
    x = torch.randn(4, 3, device=device).t().requires_grad_()
    seeds = torch.ones_like(q), torch.ones_like(x)
    for _ in range(3):
        torch.autograd.backward(run(q, k, v, x), seeds)
    assert all(seed.eq(1).all() for seed in seeds)
    assert x.grad.eq(3).all()


def test_a_batched_gradient_in_another_layout():
    args = leaves("cpu")
    seeds = torch.randn(6, *args[0].shape)
    ours, eagers = (
        torch.autograd.grad(run(*args), args, seeds, is_grads_batched=True) for run in (compiled(attend), attend)
    )
    torch.testing.assert_close(ours, eagers, **TOLERANCE)


def test_a_gradient_that_has_a_graph_of_its_own():
    args = leaves("cpu")
    ours, eagers = (
        torch.autograd.grad(run(*args).contiguous().square().sum(), args, create_graph=True)
        for run in (compiled(attend), attend)
    )
    torch.testing.assert_close(ours, eagers, **TOLERANCE)


def test_a_saved_function_expects_the_same_layout(tmp_path):
    source = "import torch\ndef fn(x):\n    return torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
    (tmp_path / "model.py").write_text(source)
    start = f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        from model import fn
        x, path = torch.randn(2, 5, 3, 16).transpose(1, 2).requires_grad_(), {str(tmp_path / "fn.pt")!r}
    """
    save = """
        with torch._dynamo.config.patch(enable_aot_compile=True):
            torch.compile(fn, backend="cupola", fullgraph=True).aot_compile(((x,), {})).save_compiled_function(path)
        print("true")
    """
    load = """
        with open(path, "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        seed = torch.randn(x.shape)
        ours, eagers = (torch.autograd.grad(run(x), x, seed)[0] for run in (loaded, fn))
        print((ours - eagers).abs().max().item())
    """
    assert in_new_process(start + save)
    assert in_new_process(start + load) < 1e-4
