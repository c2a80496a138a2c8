import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cupola
from python.helpers import check, compiled, peak_bytes, saved_by


def checkpointed(block):
    return lambda *args: checkpoint(block, *args, use_reentrant=False)


def python_calls(program, *args):
    return [call for call in cupola.explain(program, args, backward=True).library_calls if "python::" in call]


FUSED = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "channels": lambda x: F.dropout1d(x.unsqueeze(-1), 0.5).squeeze(-1),
    "by hand": lambda x: x * (torch.rand_like(x) > 0.5) * 2,
}
SAVED = {
    "normal": lambda x: x * (torch.randn_like(x) > 0) * 2,
    "probabilities": lambda x: x * torch.full_like(x, 0.5).bernoulli() * 2,
    "integers": lambda x: x * torch.randint(2, x.shape, device=x.device) * 2,
}


@pytest.mark.parametrize(
    ("name", "dynamic"), [*((name, False) for name in FUSED | SAVED), ("dropout", True)], ids=lambda x: str(x)
)
def test_the_backward_pass_has_the_forward_pass_s_numbers(name, dynamic, device):
    program = checkpointed(lambda x: (FUSED | SAVED)[name](x).sin())
    run, x = compiled(program, dynamic=dynamic), (torch.rand(20, 15, device=device) / 2 + 0.1).t().requires_grad_()
    (first, saved), second = saved_by(run, x), run(x)
    for y in (first, second):
        assert 100 < y.count_nonzero() < 200
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2 * (2 * x).cos())
    assert not torch.equal(first, second)
    assert first.stride() == program(x).stride()
    assert not python_calls(program, x)
    if name in FUSED:
        assert [t.data_ptr() for t in saved if t.numel() > 1] == [x.data_ptr()]


def test_draws_follow_the_seed_and_are_independent(device):
    run = compiled(checkpointed(lambda x: (F.dropout(x, 0.25).sin(), F.dropout(x, 0.25).sin())))
    x = torch.ones(200, 200, device=device, requires_grad=True)

    def masks():
        torch.manual_seed(5)
        return torch.stack(run(x)).ne(0).float()

    a, b = first = masks()
    assert torch.equal(first, masks())
    shares = [a.mean(), b.mean(), (a * b).mean(), (a[1:] * a[:-1]).mean(), (a[:, 1:] * a[:, :-1]).mean()]
    assert [share.item() for share in shares] == pytest.approx([0.75] * 2 + [0.5625] * 3, abs=0.015)


def test_dropout_takes_no_kernel_of_its_own():
    x = torch.randn(64, 64, requires_grad=True)
    report = cupola.explain(checkpointed(lambda x: F.dropout(x.cos(), 0.1).sin()), (x,), backward=True, target="sm_90")
    assert (len(report.kernels), report.library_calls) == (2, ["aten::randint.low"])


def test_dropout_beside_a_checkpoint_saves_no_more_than_its_mask(device):
    x = (torch.rand(300, device=device) / 2 + 0.1).requires_grad_()
    y, saved = saved_by(compiled(lambda x: F.dropout(checkpointed(torch.sin)(x), 0.5)), x)
    assert sum(t.nbytes for t in saved if t.numel() > 1 and t.data_ptr() != x.data_ptr()) <= x.numel()
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2 * x.cos())


def expanding(x, up, down):
    return x + F.gelu(x @ up) @ down


LAYERS = {
    "ends in a norm": checkpointed(lambda *x: F.layer_norm(expanding(*x), (32,))),
    "ends in attention": checkpointed(lambda *x: F.scaled_dot_product_attention(*[expanding(*x)] * 3)),
    "ends in a view": checkpointed(lambda *x: expanding(*x).mT.mT),
    "a view between": lambda *x: checkpointed(expanding)(*x).flatten().view_as(x[0]),
    "a cast between": lambda *x: checkpointed(lambda x, *w: expanding(x.float(), *w))(*x).double(),
}


@pytest.mark.parametrize("name", LAYERS)
def test_checkpoints_are_recomputed_one_at_a_time(name, device):
    def model(x, *weights):
        for up, down in zip(weights[::2], weights[1::2], strict=True):
            x = LAYERS[name](x, up, down)
        return x

    shapes = [(64, 1, 32, 32), *[(32, 256), (256, 32)] * 6]
    arguments = [(torch.randn(shape, device=device) / 16).requires_grad_() for shape in shapes]

    def peak_of(program):
        def step():
            torch.autograd.grad(program(*arguments).square().sum(), arguments)

        step()
        return peak_bytes(step, device)

    assert peak_of(compiled(model)) <= 1.25 * peak_of(model)


def in_chunks(x, weight):
    return sum(checkpointed(lambda part: (part @ weight).sin().float().sum())(part) for part in x.chunk(24))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_chunks_that_share_a_weight_do_not_keep_all_its_gradients(dtype, device):
    arguments = [(torch.randn(rows, 1024) / 32).to(device, dtype).requires_grad_() for rows in (96, 1024)]
    ours = compiled(in_chunks)
    mine, eagers = (torch.autograd.grad(each(*arguments), arguments[1])[0].float() for each in (ours, in_chunks))
    assert (mine - eagers).norm() <= 4 * torch.finfo(dtype).eps * eagers.norm()
    assert peak_bytes(lambda: ours(*arguments).backward(), device) <= 7 * arguments[1].nbytes


def test_no_matmul_takes_a_whole_running_sum_as_its_epilogue():
    arguments = [torch.randn(rows, 1024).bfloat16().requires_grad_() for rows in (96, 1024)]
    steps = cupola.explain(in_chunks, arguments, backward=True, target="sm_90").steps
    assert max(len(step.reads) for step in steps if step.kind == "matmul") <= 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_recomputed_activation_stores_nothing_for_its_derivative(dtype):
    arguments = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((4096, 64), (64, 256), (256, 64))]
    steps = cupola.explain(checkpointed(expanding), arguments, backward=True, target="sm_90").steps
    wide = [x for step in steps for x in step.writes if x.endswith("[4096, 256]")]
    assert len(wide) == (6 if dtype == torch.float32 else 3)


def test_a_memory_budget_of_zero_does_not_draw_again():
    x = (torch.rand(300) / 2 + 0.1).requires_grad_()
    with torch._functorch.config.patch(activation_memory_budget=0):
        y = compiled(checkpointed(lambda x: F.dropout(x, 0.5).sin()))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2 * (2 * x).cos())


def test_dropout_in_a_checkpoint_in_a_region():
    region = torch.compiler.nested_compile_region(checkpointed(lambda x: F.dropout(x, 0.5).sin()))
    x = (torch.rand(300) / 2 + 0.1).requires_grad_()
    y = compiled(lambda x: region(x))(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2 * (2 * x).cos())


def attention_with_dropout(x):
    keys = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=x.device).tril()
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, keys, dropout_p=0.3)[0, 0]


def in_checkpoints(draw):
    block = checkpointed(lambda x: draw(x.cos()).cos())
    return lambda x: draw(block(draw(block(x))))


def in_checkpoints_only_with_gradients(draw):
    def block(x):
        return draw(F.dropout(x + torch.rand_like(x).cos(), 0.1).cos() + torch.rand(16, device=x.device)).cos()

    return lambda x: draw((checkpointed(block) if torch.is_grad_enabled() else block)(draw(x)))


def in_regions(draw):
    region = torch.compiler.nested_compile_region(lambda x: draw(x.cos()))
    return lambda x: draw(region(region(draw(x))).cos())


DRAWS = FUSED | SAVED | {"attention": attention_with_dropout}


@pytest.mark.parametrize("nest", [in_checkpoints, in_checkpoints_only_with_gradients, in_regions])
@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_alike_with_and_without_gradients(name, nest, device):
    """A reentrant checkpoint around the compiled function returns one run's result and differentiates the other."""
    run, x = compiled(nest(DRAWS[name])), torch.rand(16, 16, device=device, requires_grad=True)

    def result(seed, *, trains):
        torch.manual_seed(seed)
        with torch.set_grad_enabled(trains):
            return run(x)

    torch.testing.assert_close(result(1, trains=False), result(1, trains=True), rtol=1e-3, atol=1e-3)
    assert not torch.allclose(result(1, trains=False), result(2, trains=False), atol=1e-2)


@pytest.mark.parametrize("sizes", [(), (0, 3), (7, 5), (4, 256)], ids=str)
def test_the_library_draws_what_a_kernel_does(sizes, device):
    def program(seed):
        return torch.ops.cupola.uniform(seed, 3, sizes)

    seed = torch.tensor(2**63 - 12345, device=device)
    assert not cupola.explain(program, (seed,)).library_calls
    assert torch.equal(compiled(program)(seed), program(seed))


def test_calls_of_a_region_draw_independently(device):
    region = torch.compiler.nested_compile_region(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    draws = torch.stack(compiled(lambda x: (*region(x), *region(x)))(torch.ones(40_000, device=device)))
    torch.testing.assert_close(draws.corrcoef(), torch.eye(4, device=device), rtol=0, atol=0.03)


def test_attention_is_recomputed_without_python(device):
    program = checkpointed(lambda x: F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True).sin())
    x = torch.randn(1, 2, 8, 16, device=device, requires_grad=True)
    check(program, (x,), rtol=1e-3, atol=1e-4)
    assert [t.data_ptr() for t in saved_by(compiled(program), x)[1]] == [x.data_ptr()]
    assert not python_calls(program, x)


def test_attention_with_dropout_keeps_its_mask(device):
    program = checkpointed(lambda x, v: F.scaled_dot_product_attention(x, x, v, dropout_p=0.5) * 2)
    x, values = torch.randn(1, 1, 16, 16, device=device) / 4, torch.eye(16, device=device)[None, None].requires_grad_()
    weights = compiled(program)(x, values)
    assert 80 < weights.count_nonzero() < 176
    expected = weights.sum(2)[..., None].expand_as(values)
    torch.testing.assert_close(torch.autograd.grad(weights.sum(), values)[0], expected, rtol=1e-3, atol=1e-3)
    assert not python_calls(program, x, values)
