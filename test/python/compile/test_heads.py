"""A large linear layer before a loss. CUPOLA_LOGITS_SIZE makes a small one count as large."""

import math

import pytest
import torch
import torch.nn.functional as F

import cupola
import host_cuda
from backend.passes.front_ends import every_front_end, library_calls
from conftest import needs_gpu
from cupola._compile import heads
from python.helpers import check, compiled, peak_bytes, saved_by

BATCH, LENGTH, DEPTH, CLASSES = 3, 50, 8, 1000
TOKENS = BATCH * LENGTH
TOKENS_IN_CHUNK = 64


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setenv("CUPOLA_LOGITS_SIZE", str(4 * TOKENS_IN_CHUNK * CLASSES))


@pytest.fixture
def _float32_products(monkeypatch):
    """Gives the CPU the operators that ATen has only for CUDA."""

    def multiply(a, b, dtype):
        return a.to(dtype) @ b.to(dtype)

    def accumulate(total, a, b, dtype, *, beta=1, alpha=1, out):
        return torch.addmm(total, a.to(dtype), b.to(dtype), beta=beta, alpha=alpha, out=out)

    monkeypatch.setenv("CUPOLA_LOGITS_SIZE", str(2 * TOKENS_IN_CHUNK * CLASSES))
    monkeypatch.setattr(heads, "_has_float32_products", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in {"mm.dtype": multiply, "bmm.dtype": multiply, "addmm.dtype_out": accumulate}.items():
            library.impl(name, kernel, "CPU")
        yield


def arguments(device="cpu", dtype=torch.float32, *, batch=BATCH, length=LENGTH, classes=CLASSES, frozen=False):
    x, w, bias = (torch.randn(shape).to(device, dtype) for shape in ((batch, length, DEPTH), (classes, DEPTH), classes))
    labels = torch.randint(classes, (batch, length)).to(device)
    labels[0, :20] = -100
    return x.requires_grad_(), (w / 2).requires_grad_(not frozen), bias.requires_grad_(not frozen), labels


def flat_loss(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **settings)


def plain(x, w, bias, labels):
    return flat_loss(F.linear(x, w).float(), labels)


def causal(x, w, bias, labels):
    """As transformers has it."""
    logits = (F.linear(x[:, 0:, :], w) / 30).tanh() * 30
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    total = F.cross_entropy(logits.float().view(-1, w.shape[0]), shifted.view(-1), reduction="sum")
    return total / (labels != -100).sum()


def shifted_logits(x, w, bias, labels):
    return flat_loss(F.linear(x, w, bias)[..., :-1, :].contiguous().float(), labels[..., 1:])


def masked_mean(x, w, bias, labels):
    shares = (labels % 3).flatten()
    return (flat_loss(F.linear(x, w, bias).float(), labels, reduction="none") * shares).sum() / shares.sum()


def by_hand(x, w, bias, labels):
    picked = F.linear(x, w).float().log_softmax(-1).gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)
    return -(picked * (1 - picked.exp()) ** 2).mean()


def with_z_loss(x, w, bias, labels):
    logits = F.linear(x, w).float()
    return flat_loss(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()


def with_accuracy(x, w, bias, labels):
    logits = F.linear(x, w)
    return flat_loss(logits, labels), (logits.argmax(-1) == labels).sum()


def smoothed_and_weighted(x, w, bias, labels):
    logits = F.linear(x, w).float()
    return flat_loss(logits, labels, weight=bias.detach().float().abs(), label_smoothing=0.1)


FORMS = {
    **{fn.__name__: fn for fn in (plain, causal, shifted_logits, masked_mean, by_hand, with_z_loss, with_accuracy)},
    "smoothed_and_weighted": smoothed_and_weighted,
    "sum": lambda x, w, b, y: flat_loss(F.linear(x, w, b) * 0.5, y.abs(), reduction="sum", ignore_index=100),
    "none": lambda x, w, b, y: flat_loss(F.linear(x, w, b), y, reduction="none"),
    "transposed": lambda x, w, b, y: F.cross_entropy((x @ w.T + b).transpose(1, 2), y),
    "transposed_and_shifted": lambda x, w, b, y: F.cross_entropy(F.linear(x, w)[:, 2:].mT, y[:, :-2]),
    "shifted_states": lambda x, w, b, y: flat_loss(F.linear(x[:, :-1], w), y[:, 1:]),
    "tied": lambda x, w, b, y: flat_loss(F.linear(x + F.embedding(y.abs(), w), w), y),
    "weight_by_columns": lambda x, w, b, y: flat_loss(x @ w.T.contiguous(), y),
    "unused_classes": lambda x, w, b, y: flat_loss(F.linear(x, w)[..., :990], y.clamp(max=989)),
    "learned_scale": lambda x, w, b, y: flat_loss(F.linear(x, w) * b[0].exp(), y),
}


def most_tokens_at_once(fn, args, **settings):
    """Of any tensor with a number for each class and each of several tokens, in either pass."""
    backward = torch.is_grad_enabled()
    report = cupola.explain(fn, args, backward=backward, **settings)
    shapes = [x.partition("[")[2][:-1] for step in report.steps for x in step.writes]
    return max(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes) // args[1].shape[0]


def gradients_of(fn, args, scale=1.0):
    leaves = [x for x in args if x.requires_grad]
    return [x for x in torch.autograd.grad(fn(*args) * scale, leaves, allow_unused=True) if x is not None]


def using_bias(fn):
    """So that every argument has a gradient."""
    return lambda x, w, bias, labels: (fn(x, w, bias, labels), bias * 2)


@pytest.mark.parametrize("form", FORMS)
def test_training_takes_a_chunk_at_a_time(form, device):
    fn, args = using_bias(FORMS[form]), arguments(device)
    check(fn, args, rtol=1e-4, atol=1e-5)
    assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


@pytest.mark.parametrize("form", ["causal", "shifted_logits", "shifted_states", "smoothed_and_weighted", "transposed"])
def test_inference_takes_a_chunk_at_a_time(form, device):
    fn, args = FORMS[form], arguments(device, frozen=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(fn)(*args), fn(*args))
        assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


@every_front_end
def test_every_front_end_takes_chunks(front_end):
    calls = library_calls(front_end, plain, tuple(x.detach() for x in arguments()))
    assert [shapes[0][0] for name, shapes in calls if name == "aten::mm"] == [64, 64, 22]


@pytest.mark.parametrize("form", ["plain", "shifted_states"])
def test_a_frozen_weight(form, device):
    args = arguments(device, frozen=True)
    check(FORMS[form], args)
    assert most_tokens_at_once(FORMS[form], args) == TOKENS_IN_CHUNK
    saved = saved_by(compiled(FORMS[form]), *args)[1]
    assert [t.data_ptr() for t in saved if t.numel() > TOKENS * DEPTH] == [args[1].data_ptr()]


@pytest.mark.parametrize("updated", [0, 1], ids=["activation", "weight"])
def test_an_update_before_backward_raises_as_in_eager(updated):
    for fn in plain, compiled(plain):
        args = arguments()
        loss = fn(*args)
        args[updated].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_one_chunk_is_all_that_is_held(device):
    args, run = arguments(device), compiled(plain)
    gradients_of(run, args)
    assert peak_bytes(lambda: gradients_of(run, args), device) < 1.25 * 4 * TOKENS_IN_CHUNK * CLASSES


@pytest.mark.parametrize("form", ["causal", "shifted_logits"])
def test_any_number_of_tokens(form, device):
    sizes = (3, 50), (2, 9), (4, 32), (3, 43), (5, 77), (3, 50)
    calls = [arguments(device, batch=batch, length=length) for batch, length in sizes]
    run = compiled(FORMS[form], dynamic=True)
    for position, args in enumerate(calls):
        with torch.compiler.set_stance("fail_on_recompile" if position else "default"):
            torch.testing.assert_close(gradients_of(run, args), gradients_of(FORMS[form], args))
    assert peak_bytes(lambda: gradients_of(run, calls[4]), device) < 4 * 3 * TOKENS_IN_CHUNK * CLASSES


def assert_as_exact_as_eager(fn, args, scale):
    """All targets share one rounding error, which the loss's gradient decides by chance. So this tries several."""
    run = compiled(fn)
    ours, eagers = sum(torch.tensor(distances(run, fn, args, scale * k)) for k in (1, 0.9, 0.8, 0.7, 0.6))
    assert (ours < 1.2 * eagers).all(), (ours, eagers)


def distances(ours, fn, args, scale):
    """Of each gradient from float64's: Cupola's, and eager's."""
    exact = gradients_of(fn, [x.detach().double().requires_grad_() if x.requires_grad else x for x in args], scale)
    found = (gradients_of(run, args, scale) for run in (ours, fn))
    return [[((x.double() - y).norm() / y.norm()).item() for x, y in zip(each, exact, strict=True)] for each in found]


@pytest.mark.usefixtures("_float32_products")
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1 / 3), (torch.float16, 2.0**16)])
@pytest.mark.parametrize("form", ["causal", "masked_mean"])
def test_16_bits_are_as_exact_as_in_eager(form, dtype, scale, device):
    def fn(*args):
        return FORMS[form](*args) / 1000

    args = arguments(device, dtype)
    assert_as_exact_as_eager(fn, args, scale)
    assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


@pytest.mark.usefixtures("_float32_products")
def test_a_gradient_of_one_is_rounded_as_in_eager(device, request):
    blas = torch.backends.cuda.matmul
    request.addfinalizer(lambda: setattr(blas, "allow_bf16_reduced_precision_reduction", True))
    blas.allow_bf16_reduced_precision_reduction = False  # Or eager rounds its partial sums.
    args = arguments(device, torch.bfloat16)
    for ours, eagers in zip(gradients_of(compiled(plain), args), gradients_of(plain, args), strict=True):
        assert (ours != eagers).float().mean() < 0.05


@pytest.mark.usefixtures("_float32_products")
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1.0), (torch.float16, 1024.0)])
def test_autocast(dtype, scale, device):
    def fn(x, w, bias, labels):
        with torch.autocast(device, dtype):
            return flat_loss(F.linear(x, w, bias), labels)

    args = arguments(device)
    assert_as_exact_as_eager(fn, args, scale)
    assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


@pytest.mark.usefixtures("_float32_products")
@pytest.mark.parametrize("classes", [CLASSES, 1003])
def test_the_gpus_kernels_on_the_host(classes):
    args = arguments(dtype=torch.bfloat16, classes=classes)
    with host_cuda.imitating(90):
        ours = gradients_of(compiled(causal), args)
    torch.testing.assert_close(ours, gradients_of(causal, args), rtol=2e-2, atol=1e-4)


def test_every_target_may_be_ignored(device):
    *floats, labels = arguments(device)
    check(using_bias(plain), (*floats, torch.full_like(labels, -100)))


@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.parametrize("trains", [True, False])
def test_a_class_out_of_range_is_refused(label, trains):
    args = arguments()
    args[3][2, 40] = label
    with torch.set_grad_enabled(trains), pytest.raises((IndexError, RuntimeError), match="out of"):
        compiled(plain)(*args)


def test_backward_twice_after_an_update_of_a_buffer(device):
    def fn(x, w, bias, labels, steps):
        loss = plain(x, w, bias, labels)
        steps.add_(1)
        return loss

    args = (*arguments(device), torch.zeros((), device=device))
    loss, expected = compiled(fn)(*args), gradients_of(plain, args[:4], 3)
    for _ in range(2):
        found = torch.autograd.grad(loss * 3, args[:2], retain_graph=True)
        torch.testing.assert_close(list(found), expected)
    assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


def test_two_heads(device):
    def fn(x, w, bias, labels):
        return plain(x, w, bias, labels) + 0.3 * shifted_logits(x.sin(), w, bias, labels)

    args = arguments(device)
    check(fn, args)
    assert most_tokens_at_once(fn, args) == TOKENS_IN_CHUNK


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-1e-3, 1e-3)


NEEDS_MORE = {
    "returned": lambda x, w, b, y: (flat_loss(logits := F.linear(x, w, b), y), logits),
    "across_tokens": lambda x, w, b, y: flat_loss((logits := F.linear(x, w, b)) - logits.mean(1, keepdim=True), y),
    "both_ways": lambda x, w, b, y: flat_loss(s := F.linear(x, w, b), y) - s.log_softmax(1)[:, 0].mean(),
    "clipped_gradient": lambda x, w, b, y: flat_loss(Clipped.apply(F.linear(x, w, b)), y),
    "checkpointed": lambda *args: torch.utils.checkpoint.checkpoint(shifted_logits, *args, use_reentrant=False),
}


@pytest.mark.parametrize("form", NEEDS_MORE)
def test_other_uses_of_the_logits_keep_their_results(form):
    check(NEEDS_MORE[form], arguments(), rtol=1e-4, atol=1e-5)


def test_a_small_head_is_left_alone(monkeypatch):
    monkeypatch.delenv("CUPOLA_LOGITS_SIZE")
    assert most_tokens_at_once(plain, arguments()) == TOKENS


def test_a_bad_size_is_refused(monkeypatch):
    monkeypatch.setenv("CUPOLA_LOGITS_SIZE", "plenty")
    with pytest.raises(Exception, match="CUPOLA_LOGITS_SIZE must be a size"):
        compiled(plain)(*arguments())


@needs_gpu
@pytest.mark.parametrize("classes", [65536, 50257])
def test_a_real_head(classes, monkeypatch):
    monkeypatch.delenv("CUPOLA_LOGITS_SIZE")
    x, w = (torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (16384, classes))
    args = x[None].requires_grad_(), (w / 16).requires_grad_(), w[0], torch.randint(classes, (1, 16384), device="cuda")
    run = compiled(plain)
    for ours, eagers in zip(gradients_of(run, args), gradients_of(plain, args), strict=True):
        assert (ours - eagers).float().norm() < 3e-3 * eagers.float().norm()
    assert peak_bytes(lambda: gradients_of(run, args), "cuda") < 0.5 * 2 * 16384 * classes


def test_logits_whose_maximum_has_a_gradient_are_not_computed_again():
    def program(x, w, bias, labels):
        logits = F.linear(x, w)
        return flat_loss(logits, labels), logits.amax(-1)

    _, saved = saved_by(compiled(program), *arguments())
    assert any(tensor.numel() == TOKENS * CLASSES for tensor in saved)


def test_tokens_that_are_sliced_away_divide_by_nothing():
    def program(x, w, labels):
        logits = F.linear(x, w)[1:]
        factors = torch.remainder(logits.argmax(-1, keepdim=True), labels[1:, None] + 1)
        return (logits.log_softmax(-1) * factors).mean(-1)

    operands = torch.randn(TOKENS, DEPTH), torch.randn(CLASSES, DEPTH), torch.randint(CLASSES, (TOKENS,))
    torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=1e-4, atol=1e-4)
