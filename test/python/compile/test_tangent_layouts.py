import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from python.helpers import check, compiled, in_new_process


def permuted(x, w):
    return (x * w).sin().transpose(1, 2) * 2


def leaves(device, *shape):
    return [torch.randn(sizes, device=device, requires_grad=True) for sizes in (shape, shape[-1:])]


def copies_in(run):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket)
            return op(*args, **(kwargs or {}))

    with Watch():
        run()
    return seen.count(torch.ops.aten.clone) + seen.count(torch.ops.aten.copy_)


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_gradient_in_another_layout_is_copied(dynamic, device):
    run = compiled(permuted, dynamic=dynamic)
    for shape in (2, 3, 5, 4), (3, 6, 7, 5):
        args = leaves(device, *shape)
        y = run(*args)
        alike = torch.randn_like(y)
        for seed, copies in (alike, 0), (alike.contiguous(), 1), (alike[:1].expand_as(y), 1):

            def gradients(y=y, args=args, seed=seed):
                return torch.autograd.grad(y, args, seed, retain_graph=True)

            torch.testing.assert_close(gradients(), gradients(permuted(*args)), rtol=1e-4, atol=1e-4)
            assert copies_in(gradients) == copies


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "result",
    [
        lambda y: y.permute(2, 0, 1, 3),
        lambda y: y.transpose(1, 2)[:, ::2],
        lambda y: y.sum(0).mT.expand(3, -1, -1, -1),
        lambda y: y.sum(1, keepdim=True).permute(3, 1, 0, 2),
        lambda y: y.permute(0, 3, 1, 2),
        lambda y: (y.mT * 2).chunk(2),
        lambda y: F.scaled_dot_product_attention(*[y.transpose(1, 2)] * 3),
    ],
)
def test_results_of_any_layout(result, dynamic, device):
    check(lambda x, w: result(x * w), leaves(device, 2, 3, 5, 8), dynamic=dynamic, rtol=1e-4, atol=1e-4)


def test_a_batched_gradient_in_another_layout(device):
    args = leaves(device, 2, 3, 5, 4)
    seeds = torch.randn(6, 2, 5, 3, 4, device=device)
    ours, eagers = (
        torch.autograd.grad(run(*args), args, seeds, is_grads_batched=True) for run in (compiled(permuted), permuted)
    )
    torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)


def test_a_gradient_that_has_a_graph_of_its_own():
    args = leaves("cpu", 2, 3, 5, 4)
    ours, eagers = (
        torch.autograd.grad(run(*args).contiguous().square().sum(), args, create_graph=True)
        for run in (compiled(permuted), permuted)
    )
    torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)


def test_a_saved_function_expects_the_same_layout(tmp_path):
    (tmp_path / "model.py").write_text("def fn(x):\n    return x.sin().mT * 2\n")
    start = f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        from model import fn
        x, path = torch.randn(3, 4, requires_grad=True), {str(tmp_path / "fn.pt")!r}
    """
    save = """
        with torch._dynamo.config.patch(enable_aot_compile=True):
            torch.compile(fn, backend="cupola", fullgraph=True).aot_compile(((x,), {})).save_compiled_function(path)
        print("true")
    """
    load = """
        with open(path, "rb") as file:
            loaded = torch.compiler.load_compiled_function(file)
        seed = torch.randn(4, 3)
        print((torch.autograd.grad(loaded(x), x, seed)[0] - 2 * seed.mT * x.cos()).abs().max().item())
    """
    assert in_new_process(start + save)
    assert in_new_process(start + load) < 1e-5
