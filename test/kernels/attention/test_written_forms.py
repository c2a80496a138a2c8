"""The ways in which models write attention out, each of which must reach the kernels in inference and in training."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cupola
from conftest import needs_gpu
from kernels.attention.cases import Sizes, added, distances, placed, slopes, training
from kernels.attention.test_written_out import is_fused
from python.helpers import check, compiled

SIZES = Sizes(3, 2, 1, 70, 135, 16, torch.float32)
LOWEST = torch.finfo(torch.float32).min


def seen(q, k):
    """The first queries see no key."""
    return distances(q, k) < -2


def lowest(q, k):
    return added(q, seen(q, k), LOWEST)


def by_where(q, k, v, p):
    return torch.where(seen(q, k), q @ k.mT, torch.tensor(LOWEST)).softmax(-1) @ v * p[0]


def learned_fills(q, k, v, p):
    scores = (q @ k.mT).where(seen(q, k), p[:, None, None])
    return torch.where(distances(q, k) > 30, -math.inf, scores).softmax(-1) @ v


def fills_with_zero(q, k, v, p):
    return (q @ k.mT).masked_fill(distances(q, k) > 40, 0).softmax(-1) @ v * p[0]


def fills_beside_a_mask(q, k, v, p):
    scores = (q @ k.mT).masked_fill(distances(q, k) < -40, 0) + added(q, distances(q, k) < 64, -math.inf)
    return scores.softmax(-1) @ v * p[0]


def scales_its_mask(q, k, v, p):
    return ((q @ k.mT + slopes(q, k) + lowest(q, k)) / 4).softmax(-1) @ v * p[0]


def learns_to_scale_its_bias(q, k, v, p):
    return ((q @ k.mT - slopes(q, k) * p[0]) * p[:, None, None]).softmax(-1) @ v


def multiplies_by_its_mask(q, k, v, p):
    """As the first GPT does."""
    kept = (distances(q, k) <= 0).to(q.dtype)
    return (q @ k.mT / 4 * kept + -1e4 * (1 - kept)).softmax(-1) @ v * p[0]


def adds_in_its_product(q, k, v, p):
    """As Bloom does."""
    bias = (p[:, None, None] * distances(q, k)[:1] / 50).repeat(q.shape[0], 1, 1)
    scores = bias.baddbmm(batch1=q.flatten(0, 1), batch2=k.flatten(0, 1).mT, beta=0.5, alpha=0.25)
    weights = (scores.view(*q.shape[:3], -1) + lowest(q, k)).softmax(-1)
    return torch.bmm(weights.view(-1, *weights.shape[2:]), v.flatten(0, 1))


def ignores_its_addend(q, k, v, p):
    scores = torch.baddbmm(q.new_full((1, 1, 1), math.nan), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0)
    return (scores.unflatten(0, (-1, 2)) + lowest(q, k)).softmax(-1) @ v * p[0]


def updates_in_statements(q, k, v, p):
    scores = q @ k.mT
    scores.mul_(0.5).add_(slopes(q, k))
    scores.masked_fill_((distances(q, k) > 3).expand_as(scores), -math.inf)
    return F.softmax((scores / 2).float(), dim=-1).type_as(scores) @ v * p[0]


def subtracts_the_maximum(q, k, v, p):
    scores = q @ k.mT + lowest(q, k)
    return (scores - scores.amax(dim=-1, keepdim=True).detach()).softmax(-1) @ v * p[0]


def has_one_key_head(q, k, v, p):
    return (q @ k[:, :1].mT + lowest(q, k)).softmax(-1) @ v[:, 1:] * p[0]


def sinks(q, k, v, p, fill=-math.inf):
    """As GPT-OSS does."""
    k, v = (x[:, :1, None].expand(-1, 1, 2, -1, -1).reshape(x.shape) for x in (k, v))
    scores = q @ k.transpose(2, 3) * 0.25 + added(q, seen(q, k), fill)
    scores = torch.cat([scores, p.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)], dim=-1)
    scores = scores - scores.max(dim=-1, keepdim=True).values
    return F.dropout(F.softmax(scores, dim=-1, dtype=scores.dtype)[..., :-1], 0.1, False).to(v.dtype) @ v


def sinks_beside_a_finite_mask(q, k, v, p):
    return sinks(q, k, v, p, LOWEST)


def sinks_beside_a_fill(q, k, v, p):
    scores = torch.cat([(q @ k.mT).masked_fill(seen(q, k), 1), q[..., :1] * p[0]], 3)
    return scores.softmax(-1)[:, :, :, :-1] @ v


def sinks_by_log_sum_exp(q, k, v, p):
    """As Granite does."""
    scores = q @ k.transpose(2, 3) * 0.25 + added(q, distances(q, k) < 3, -1e30)
    share = (torch.logsumexp(scores, dim=-1) - p.view(1, -1, 1)).float().sigmoid()
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    return weights @ v.sin() * share.unsqueeze(-1).to(q.dtype)


def merges_two_sets_of_keys(q, k, v, p):
    def attend(k, v):
        scores = q.flatten(0, 1) @ k.flatten(0, 1).mT
        scores.mul_(p[0])
        return scores.softmax(-1) @ v.flatten(0, 1), scores.logsumexp([2], keepdim=True)

    (first, first_total), (second, second_total) = attend(k, v), attend(v, k)
    return torch.lerp(first, second, (second_total - first_total).sigmoid())


def adds_by_rows_and_columns(q, k, v, p):
    """As ViTDet and SAM do, whose queries and keys are grids."""
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    grid = q.unflatten(1, (7, 10))
    scores = (q @ k.mT).view(-1, 7, 10, 9, 15) + grid[..., :9, None] + grid[..., None, 1:]
    return scores.masked_fill(grid[..., :1, None] > 2, -5).view(-1, 70, 135).softmax(-1) @ v * p[0]


def zeroes_hidden_weights(q, k, v, p):
    """As ESPnet does."""
    hidden = ~seen(q, k)
    return (q @ k.mT * p[0]).masked_fill(hidden, LOWEST).softmax(-1).masked_fill(hidden, 0.0) @ v


def zeroes_nan_weights(q, k, v, p):
    hidden = ~seen(q, k)
    return (
        (q @ k.mT).masked_fill(hidden.unsqueeze(0), -math.inf).softmax(-1).masked_fill(hidden.unsqueeze(0), 0)
        @ v
        * p[0]
    )


def has_its_heads_inside(q, k, v, p):
    scores = torch.einsum("bkhd,bqhd->bhqk", k.transpose(1, 2), q.transpose(1, 2)) * p[0] + lowest(q, k)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.transpose(1, 2))


def has_its_positions_first(q, k, v, p):
    """As XLNet does."""
    scores = torch.einsum("ibnd,jbnd->bnij", q.permute(2, 0, 1, 3), k.permute(2, 0, 1, 3)) + slopes(q, k) + 0
    return torch.einsum("bnij,jbnd->ibnd", scores.softmax(3), v.permute(2, 0, 1, 3)) * p[0]


FORMS = [by_where, learned_fills, fills_with_zero, fills_beside_a_mask, scales_its_mask, learns_to_scale_its_bias]
FORMS += [multiplies_by_its_mask, adds_in_its_product, ignores_its_addend, updates_in_statements]
FORMS += [subtracts_the_maximum, has_one_key_head, sinks, sinks_beside_a_finite_mask, sinks_beside_a_fill]
FORMS += [sinks_by_log_sum_exp, merges_two_sets_of_keys, adds_by_rows_and_columns]
FORMS += [zeroes_hidden_weights, zeroes_nan_weights, has_its_heads_inside, has_its_positions_first]


def assert_as_eager(form, operands, **settings):
    gradient = torch.randn_like(form(*operands))
    wanted = training(form, [x.double() for x in operands], gradient)
    eager = training(form, operands, gradient)
    ours = compiled(form, **settings)
    for mine, other, exact in zip(
        [ours(*operands), *training(ours, operands, gradient)], [eager[0], *eager], [wanted[0], *wanted], strict=True
    ):
        assert (mine - other).norm() <= 3 * (other - exact).norm() + 10 * torch.finfo(mine.dtype).eps * exact.norm()


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("form", FORMS)
def test_it_is_fused_with_eagers_results(form, where):
    with placed(where) as device:
        operands = *SIZES.operands(device), torch.tensor([0.7, -1.2], device=device)
        assert_as_eager(form, operands)
        assert is_fused(form, operands, False)
        assert is_fused(form, operands, True)


@pytest.mark.parametrize("where", [90, pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("form", [fills_beside_a_mask, multiplies_by_its_mask, sinks, sinks_by_log_sum_exp])
def test_in_16_bits_on_a_gpu(form, where):
    with placed(where) as device:
        operands = *Sizes(1, 2, 1, 70, 135, 16).operands(device), torch.randn(2).to(device, torch.bfloat16)
        assert_as_eager(form, operands)


@pytest.mark.parametrize("form", [adds_in_its_product, updates_in_statements, sinks, sinks_by_log_sum_exp])
def test_with_dynamic_sizes(form):
    with placed("cpu"):
        for sizes in SIZES, Sizes(2, 2, 1, 33, 40, 16, torch.float32):
            assert_as_eager(form, (*sizes.operands("cpu"), torch.randn(2)), dynamic=True)


def test_a_scale_by_a_dynamic_width_does_not_stop_it():
    def program(q, k, v):
        return (q @ k.mT / math.sqrt(q.size(-1)) + slopes(q, k)).softmax(-1) @ v

    operands = [x.requires_grad_() for x in SIZES.operands("cpu")]
    assert_as_eager(program, operands, dynamic=True)
    assert "attention" in {x.kind for x in cupola.explain(program, operands, dynamic=True, backward=True).kernels}


def updates_a_scaled_mask(q, k, v, p):
    bias = slopes(q, k)
    result = ((q @ k.mT + bias) * p[0]).softmax(-1) @ v
    bias.zero_()
    return result


def widens_before_its_scale(q, k, v, p):
    scores = (q @ k.mT).bfloat16() + added(q, seen(q, k), -1e4).bfloat16()
    return ((scores.float() / 4).softmax(-1) @ v)[:, :, :3] * p[0]


def ignores_its_dropout(q, k, v, p):
    weights = (q @ k.mT + slopes(q, k)).softmax(-1)
    F.dropout(weights, 0.5, True)
    return weights @ v * p[0]


def ignores_a_learned_addend(q, k, v, p):
    return torch.baddbmm(p[0], q[0], k[0].mT, beta=0).softmax(-1) @ v[0]


def zeroes_other_weights(q, k, v, p):
    return (q @ k.mT).masked_fill(seen(q, k), LOWEST).softmax(-1).masked_fill(distances(q, k) > 2, 0) @ v * p[0]


def zeroes_weights_that_count(q, k, v, p):
    hidden = seen(q, k)
    return (q @ k.mT).masked_fill(hidden, -1).softmax(-1).masked_fill(hidden, 0) @ v * p[0]


def zeroes_one_of_two_masks(q, k, v, p):
    hidden = distances(q, k) <= 0
    scores = (q @ k.mT).masked_fill(~hidden, LOWEST).masked_fill(hidden, LOWEST)
    return scores.softmax(-1).masked_fill(hidden, 0) @ v * p[0]


def reads_an_einsum_by_its_strides(q, k, v, p):
    scores = torch.einsum("bjhd,bihd->bhij", k.transpose(1, 2), q.transpose(1, 2))
    return scores.as_strided((5, 7), (9, 1)).softmax(-1) * p[0] + v.sum()


def reshapes_an_einsum_in_place(q, k, v, p):
    scores = torch.einsum("bihd,bjhd->bhij", q.transpose(1, 2), k.transpose(1, 2))
    return scores.unsqueeze_(0).softmax(-1) @ v * p[0]


def has_one_value(q, k, v, p):
    return torch.einsum("bhqk,bhkd->bhqd", (q @ k.mT + slopes(q, k)).softmax(-1), v[:, :, :1]) * p[0]


def values_need_the_log_sum_exp(q, k, v, p):
    scores = q @ k.mT * p[0]
    return scores.softmax(-1) @ (v + scores.logsumexp(-1).mean())


def log_sum_exp_before_the_mask(q, k, v, p):
    scores = q @ k.mT * p[0]
    total = scores.clone().logsumexp(-1, keepdim=True)
    return (scores + slopes(q, k)).softmax(-1) @ v + total


def log_sum_exp_of_columns(q, k, v, p):
    scores = q @ k.mT * p[0]
    return scores.softmax(-1) @ v + scores.mT.logsumexp(-1).mean()


def scales_parts_of_rows(q, k, v, p):
    return ((q @ k.mT).view(2, 2, 11, 9) * k[..., :1] * p[0]).view(2, 2, 9, 11).softmax(-1) @ v


def softmax_of_another_shape(q, k, v, p):
    return (q @ k.mT * p[0]).view(2, 2, 11, 9).softmax(-1).view(2, 2, 9, 11) @ v


def maximum_of_another_shape(q, k, v, p):
    scores = (q @ k.mT * p[0]).view(2, 2, 11, 9)
    return (scores - scores.amax(-1, keepdim=True)).view(2, 2, 9, 11).softmax(-1) @ v


NEAR_MISSES = [updates_a_scaled_mask, widens_before_its_scale, ignores_its_dropout, ignores_a_learned_addend]
NEAR_MISSES += [zeroes_other_weights, zeroes_weights_that_count, zeroes_one_of_two_masks]
NEAR_MISSES += [reads_an_einsum_by_its_strides, reshapes_an_einsum_in_place]
NEAR_MISSES += [has_one_value, values_need_the_log_sum_exp, log_sum_exp_before_the_mask, log_sum_exp_of_columns]
NEAR_MISSES += [scales_parts_of_rows, softmax_of_another_shape, maximum_of_another_shape]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("form", NEAR_MISSES)
def test_near_misses_keep_eagers_results(form, trains):
    operands = *Sizes(2, 2, 1, 9, 11, 4, torch.float32).operands("cpu"), torch.tensor([0.7, -1.2])
    check(form, tuple(x.requires_grad_(trains) for x in operands), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("trains", [False, True])
def test_subtracting_bools_still_raises(trains):
    def program(q, k, v):
        return (q @ k.mT - seen(q, k)).softmax(-1) @ v

    with pytest.raises(RuntimeError, match="bool tensor"):
        compiled(program)(*(x.requires_grad_(trains) for x in SIZES.operands("cpu")))


def dropped(weights, v):
    return F.dropout(weights, 0.3) @ v


DROPPING = {
    "fused": lambda q, k, v: dropped((q @ k.mT + slopes(q, k)).softmax(-1), v),
    "fused_only_by_the_passes": lambda q, k, v: dropped(torch.add(q @ k.mT, slopes(q, k), alpha=1).softmax(-1), v),
    "in_strips": lambda q, k, v: dropped((q @ k.mT).clamp(-3, 3).softmax(-1), v),
    "masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, distances(q, k)[None, None] < 9, 0.3),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", DROPPING)
def test_a_reentrant_checkpoint_drops_the_same_weights_twice(name, device, monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "64K")
    q, k, v = (x.requires_grad_() for x in SIZES.operands(device))
    result = checkpoint(compiled(DROPPING[name]), q, k, v, use_reentrant=True)
    gradient = torch.randn_like(result)
    result.backward(gradient)
    # The result is linear in the values.
    torch.testing.assert_close((v * v.grad).sum(), (result * gradient).sum(), rtol=1e-4, atol=1e-3)


def gives_no_gradient(q, k, v):
    return DROPPING["in_strips"](q, k, v).detach()


def in_a_branch(q, k, v):
    return torch.cond(q.sum() < math.inf, lambda x: F.dropout(x.softmax(-1), 0.3), lambda x: -x, (q @ k.mT,)) @ v


@torch.compiler.nested_compile_region
def region(q, k, v):
    return F.dropout(DROPPING["in_strips"](q, k, v), 0.2)


def in_regions(q, k, v):
    return F.dropout(region(q, k, v), 0.1) + region(-q, k, v)


@pytest.mark.parametrize("form", [gives_no_gradient, in_a_branch, in_regions])
def test_dropout_draws_alike_with_and_without_gradients(form):
    operands = [x.contiguous().requires_grad_() for x in Sizes(2, 2, 1, 9, 11, 4, torch.float32).operands("cpu")]
    ours, results = compiled(form), []
    for trains in False, True:
        torch.manual_seed(1)
        with torch.set_grad_enabled(trains):
            results.append(ours(*operands))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("trains", [False, True])
def test_the_log_sum_exp_of_hidden_scores_that_need_no_gradient(trains):
    def program(q, k, v, bias):
        scores = q @ k.mT + bias
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    q, k, v = SIZES.operands("cpu")
    bias = torch.zeros(70, 135)
    bias[0] = -math.inf
    with placed("cpu"):
        totals = compiled(program)(q, k, v.requires_grad_(trains), bias)[1]
    assert not totals.requires_grad
    torch.testing.assert_close(totals, program(q, k, v, bias)[1])


def test_decoding_beside_sinks_copies_no_keys():
    with placed(90):
        report = cupola.explain(sinks, (*Sizes(3, 2, 1, 1, 135, 16).operands("cpu"), torch.randn(2).bfloat16()))
    assert [tensor for step in report.steps for tensor in step.writes if "135" in tensor] == []


@pytest.mark.parametrize("returns_weights", [False, True])
def test_torchs_module_builds_weights_only_for_a_reader(returns_weights):
    module, x = torch.nn.MultiheadAttention(16, 2), torch.randn(37, 2, 16, requires_grad=True)

    def program(x):
        result, weights = module(x, x, x)
        return (result, weights) if returns_weights else result

    check(program, (x,))
    steps = cupola.explain(program, (x,), backward=True).steps
    assert any("37, 37" in tensor for step in steps for tensor in step.writes) == returns_weights
