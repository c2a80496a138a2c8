"""Attention that is written out with a mask or a cap, on a GPU and through the host run of the CUDA text."""

import functools

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from kernels.attention.cases import Sizes, added, assert_gradients_near, filled, placed, training
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)


def is_fused(program, operands, trains):
    with torch.enable_grad():
        report = cupola.explain(program, [x.detach().requires_grad_(trains) for x in operands], backward=trains)
    return {kernel.kind for kernel in report.kernels} & {"attention", "matmul"} == {
        "attention"
    } and not report.library_calls


@pytest.mark.parametrize("where", [90, GPU])
def test_a_soft_cap_with_shared_heads_and_a_learned_bias(where):
    def program(q, k, v, bias):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = torch.tanh(torch.matmul(q, k.transpose(2, 3)) * 0.2 / 5) * 5
        scores = scores + bias + added(q, filled(q, k, lengths), -1e4)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    with placed(where) as device:
        lengths = torch.tensor([130, 45], device=device)
        operands = (
            *Sizes(2, 1, 2, 40, 130, 16, torch.float16).operands(device),
            torch.randn(2, 40, 130).to(device, torch.half),
        )
        assert_gradients_near(compiled(program), program, operands)
        torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=1e-2, atol=1e-2)
        assert is_fused(program, operands, False)
        assert is_fused(program, operands, True)


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("fills", [False, True])
@pytest.mark.parametrize("number", [-torch.inf, -1e4])
def test_a_row_with_every_key_hidden_is_as_in_eager(fills, number, where):
    """NaN for minus infinity, and otherwise the mean of the values, since in bfloat16 the mask swallows the scores."""

    def program(q, k, v):
        scores, kept = q @ k.mT / 4, filled(q, k, lengths)
        return (scores.masked_fill(~kept, number) if fills else scores + added(q, kept, number)).softmax(-1) @ v

    with placed(where) as device:
        lengths = torch.tensor([128, 15], device=device)
        operands = Sizes(2, 1, 1, 16, 128, 16).operands(device)
        gradient = torch.randn_like(operands[0])
        ours, wanted = (training(each, operands, gradient) for each in (compiled(program), program))
        torch.testing.assert_close(ours, wanted, rtol=4e-2, atol=4e-2, equal_nan=True)
        assert ours[0][1, 0, 0].isnan().all() == (number == -torch.inf)
        torch.testing.assert_close(compiled(program)(*operands), ours[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_a_row_whose_products_are_all_minus_infinity_is_nan_with_no_mask(where, monkeypatch):
    def program(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        q, k, _ = operands = Sizes(1, 2, 1, 16, 64, 16).operands(device)
        q[0, 1, 3, 0], k[..., 0] = -torch.inf, 1
        gradient = torch.randn_like(q)
        ours, wanted = (training(each, operands, gradient) for each in (compiled(program), program))
        assert wanted[0][0, 1, 3].isnan().all()
        torch.testing.assert_close(ours, wanted, rtol=4e-2, atol=4e-2, equal_nan=True)
        torch.testing.assert_close(compiled(program)(*operands), ours[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("trains", [False, True])
def test_the_result_is_stored_as_its_reader_wants_it(trains):
    def program(q, k, v, bias, weight):
        return ((q @ k.mT + bias).softmax(-1) @ v).transpose(1, 2).reshape(2, 20, 32) @ weight

    with placed(90):
        operands = *Sizes(2, 2, 1, 20, 20, 16).operands("cpu"), *torch.randn(20 + 32, 20).bfloat16().split([20, 32])
        with torch.set_grad_enabled(trains):
            for operand in operands[:3]:
                operand.requires_grad_(trains)
            assert cupola.explain(program, operands).steps[-2].kind == "attention"
            torch.testing.assert_close(compiled(program)(*operands), program(*operands), rtol=5e-2, atol=0.3)


def cosines_in_windows(q, k, v, temperatures, bias, masks):
    """As in SwinV2, whose bias comes from a small network that works in place."""
    scores = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).transpose(-2, -1) * temperatures.exp()
    scores = scores + F.relu(bias * 2, inplace=True)
    scores = scores.view(-1, 3, *scores.shape[1:]) + masks.detach()[None, :, None]
    return scores.view(-1, *scores.shape[2:]).softmax(-1) @ v


def learned_by_image(q, k, v, temperatures, bias, masks):
    scores = (q @ k.mT).reshape(2, 3, 2, 20, 20) / (2 + temperatures[:, None, None].square())
    scores = (scores + bias[:, None, None]).masked_fill(masks[:, None] > 1, -1e4)
    return scores.reshape(6, 2, 20, 20).softmax(-1) @ v


def with_merged_heads(q, k, v, temperatures, bias, masks):
    """As in BART."""
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(6, 2, 20, 20) * temperatures
    scores = scores + bias + masks.detach().repeat(2, 1, 1)[:, None]
    return torch.bmm(scores.view(12, 20, 20).softmax(-1), v.flatten(0, 1))


@pytest.mark.parametrize(
    ("where", "dynamic"), [("cpu", False), ("cpu", True), (90, False), pytest.param("cuda", False, marks=needs_gpu)]
)
@pytest.mark.parametrize("program", [cosines_in_windows, learned_by_image, with_merged_heads])
def test_scales_for_each_head_and_views_of_the_scores(program, where, dynamic):
    with placed(where) as device:
        others = (torch.randn(shape, device=device) for shape in [(2, 1, 1), (2, 20, 20), (3, 20, 20)])
        *operands, masks = *Sizes(6, 2, 1, 20, 20, 16, torch.float32).operands(device), *others
        eager = functools.partial(program, masks=masks)
        ours = compiled(eager, dynamic=dynamic)
        torch.testing.assert_close(ours(*operands), eager(*operands), rtol=1e-4, atol=1e-4)
        gradient = torch.randn_like(eager(*operands))
        torch.testing.assert_close(
            training(ours, operands, gradient), training(eager, operands, gradient), rtol=1e-4, atol=1e-4
        )
        assert is_fused(eager, operands, False)
        assert is_fused(eager, operands, True)


@pytest.mark.parametrize("which", ["bias", "summand"])
@pytest.mark.parametrize("is_added_first", [False, True])
def test_a_learned_bias_may_be_updated_between_the_products(which, is_added_first):
    def program(q, k, v, steps):
        summand = steps * 2
        bias, scores = summand + 1, q @ k.mT
        scores = scores + bias if is_added_first else scores
        (bias if which == "bias" else summand)[0].neg_()
        return (scores if is_added_first else scores + bias).softmax(-1) @ v

    operands = *Sizes(2, 2, 1, 20, 20, 16, torch.float32).operands("cpu"), torch.randn(20, 20)
    gradient = torch.randn_like(operands[0])
    ours, wanted = (training(each, operands, gradient) for each in (compiled(program), program))
    torch.testing.assert_close(ours, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("shape", [(), (2, 1, 1), (20, 1)])
@pytest.mark.parametrize("cap", [None, 3])
def test_a_scale_that_would_overflow_half_queries(cap, shape, where):
    def program(q, k, v, temperature):
        scores = (q @ k.mT).to(temperature.dtype) / temperature
        return (scores.tanh() * cap if cap else scores).softmax(-1).to(v.dtype) @ v

    with placed(where) as device:
        q, k, v = Sizes(3, 2, 1, 20, 30, 16, torch.float16).operands(device)
        q[..., 0], k[..., 0] = 3000, 0
        operands = q, k / 100, v, -(1 + torch.rand(shape, device=device)) / 50
        gradient = program(*operands) / 100  # A random one would cancel in the temperature's.
        wanted = training(program, [x.double() for x in operands], gradient)
        ours = [compiled(program)(*operands), *training(compiled(program), operands, gradient)]
        for mine, other in zip(ours, [wanted[0], *wanted], strict=True):
            assert (mine - other).norm() <= 5e-3 * other.norm()
        assert is_fused(program, operands, False)
        assert is_fused(program, operands, True)


def scaled(q, k, v, scale):
    return ((q @ k.mT).to(scale.dtype) * scale).softmax(-1).to(v.dtype) @ v


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_a_small_scale_leaves_room_for_a_scaled_loss(where):
    with placed(where) as device:
        q, k, v = Sizes(2, 2, 1, 20, 30, 16, torch.float16).operands(device)
        operands = q * 2, k * 20, v, torch.full((2, 1, 1), 0.02, device=device)
        gradient = torch.randn_like(q) * 2048
        wanted = training(scaled, [x.double() for x in operands], gradient)
        assert wanted[1].abs().max() / 0.02 > torch.finfo(torch.float16).max
        for mine, other in zip(training(compiled(scaled), operands, gradient), wanted, strict=True):
            assert (mine - other).norm() <= 1e-2 * other.norm()


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
def test_a_scale_that_picks_one_key_leaves_the_queries_almost_no_gradient(where):
    with placed(where) as device:
        operands = *Sizes(2, 2, 1, 20, 30, 16, torch.float16).operands(device), torch.tensor(3e3, device=device)
        gradient = torch.randn_like(operands[0])
        wanted = training(scaled, [x.double() for x in operands], gradient)
        assert (training(compiled(scaled), operands, gradient)[1] - wanted[1]).norm() < 1


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_cap_bounds_an_infinite_scale(dtype, where):
    def program(q, k, v, scale):
        return ((q @ k.mT * scale).tanh() * 3).softmax(-1) @ v

    with placed(where) as device:
        scale = torch.tensor([-torch.inf, 0.25], dtype=dtype, device=device)[:, None, None]
        operands = *Sizes(2, 2, 1, 20, 30, 16, dtype).operands(device), scale
        wanted = program(*(x.double() for x in operands))
        trained = training(compiled(program), operands, torch.randn_like(operands[0]))[0]
        for result in compiled(program)(*operands), trained:
            assert (result - wanted).norm() <= 1e-2 * wanted.norm()
        assert is_fused(program, operands, False)
