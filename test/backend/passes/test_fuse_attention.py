import math

import pytest
import torch
import torch.nn.functional as F

import cupola
from backend.passes.front_ends import every_front_end, library_calls, recorded, steps_on_a_gpu, torch_compile

FUSE = {"fuse_attention": True}
FUSED = "aten::scaled_dot_product_attention"
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def operands(device="cpu", dtype=torch.float32):
    """The heads are inside the tokens, as a projection gives them."""
    q, k, v = (torch.randn(2, 6, 3, 8, device=device, dtype=dtype).transpose(1, 2) for _ in range(3))
    return q, k, v, torch.randn(6, 6, device=device, dtype=dtype)


def fuses(front_end, program, args, **tolerance):
    names = [name for name, _ in library_calls(front_end, program, args, FUSE, **(tolerance or CLOSE))]
    assert "aten::_scaled_dot_product_attention_math" not in names
    return "aten::bmm" not in names and any("attention" in name for name in names)


def causal(q, k, v, bias):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(8))
    scores = scores.masked_fill(torch.ones_like(bias).tril() == 0, -math.inf)
    return F.dropout(F.softmax(scores, dim=-1), 0.1, training=False) @ v


def updates_its_scores(q, k, v, bias):
    scores = torch.matmul(q, k.mT)
    scores /= q.new_full((), 3.0)
    scores += bias.T
    scores.masked_fill_(bias > 1, max(-1e9, torch.finfo(scores.dtype).min))
    return torch.matmul(scores.softmax(3, dtype=torch.float64).to(q.dtype), v).transpose(1, 2).flatten(2)


def by_einsum(q, k, v, bias):
    scores = bias + torch.einsum("bhid,bhjd->bhij", q, k) * -0.5
    return torch.einsum("bhij,bjhd->bihd", torch.softmax(scores, -1), v.transpose(1, 2))


def with_merged_heads(q, k, v, bias):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) + bias[:1]
    return torch.bmm(scores.flatten(0, 1).softmax(-1), v.flatten(0, 1))


def in_windows(q, k, v, bias):
    q, k, v = (torch.cat([x, -x, x * x]) for x in (q, k, v))
    of_windows = torch.stack([bias.T, bias * 2])
    scores = (q @ k.mT + bias).view(3, 2, 3, 6, 6) + of_windows[None, :, None]
    return scores.view(6, 3, 6, 6).softmax(-1) @ v


def scales_its_rows(q, k, v, bias):
    return (bias[:3, :1, None] * (q @ k.mT) / (bias[:, :1].abs() + 1)).softmax(-1) @ v


@every_front_end
@pytest.mark.parametrize(
    "program", [causal, updates_its_scores, by_einsum, with_merged_heads, in_windows, scales_its_rows]
)
def test_attention_is_fused(front_end, program, device):
    assert fuses(front_end, program, operands(device))


def test_a_row_that_is_wholly_masked_keeps_eagers_weights(device):
    def program(q, k, v, bias):
        padding = torch.arange(6, device=q.device) > 3
        hidden = padding[:, None] | padding
        filled = (q @ k.mT + bias).masked_fill(hidden, -1e4)
        added = q @ k.mT + hidden * torch.finfo(q.dtype).min
        by_rows = (q @ k.mT).masked_fill(padding[:, None], -1e9)
        return [scores.softmax(-1) @ v for scores in (filled, added, by_rows)]

    assert fuses(torch_compile, program, operands(device))


def test_operands_of_any_layout_reach_a_fused_kernel(device):
    def program(q, k, v, bias):
        return (q[..., 1:] @ k[:1].contiguous()).softmax(-1) @ v[..., ::2]

    shapes = (2, 3, 6, 9), (2, 3, 8, 6), (2, 3, 6, 16), (1,)
    assert fuses(torch_compile, program, tuple(torch.randn(shape, device=device) for shape in shapes))


def test_it_is_the_default():
    reports = [cupola.explain(causal, operands(), options=options) for options in ({}, {"fuse_attention": False})]
    assert [report.library_calls for report in reports] == [[], ["aten::bmm"] * 2]


def test_it_reaches_subgraphs():
    def program(q, k, v, bias):
        return torch.cond(bias.sum() > 0, causal, lambda *args: -causal(*args), (q, k, v, bias))

    assert fuses(torch_compile, program, operands())


def returns_its_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def normalises_columns(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def transposes_its_scores(q, k, v, bias):
    return (q @ k.mT).mT.softmax(-1) @ v


def mixes_its_heads(q, k, v, bias):
    return (q @ k.mT).transpose(0, 1).softmax(-1).reshape(2, 3, 6, 6) @ v


@pytest.mark.parametrize(
    "program",
    [
        returns_its_weights,
        normalises_columns,
        transposes_its_scores,
        mixes_its_heads,
    ],
)
def test_what_only_looks_like_attention_is_left_alone(program):
    assert cupola.explain(program, operands()).library_calls == ["aten::bmm"] * 2


@pytest.mark.parametrize("front_end", [torch_compile, recorded])
def test_an_operand_may_be_updated_between_the_products(front_end):
    def program(q, k, v, bias):
        weights = (q @ k.mT + bias).softmax(-1)
        k.zero_()
        bias.neg_()
        return weights @ v

    assert fuses(front_end, program, operands())


def test_steps_and_checks_find_their_source_lines():
    def program(q, k, v, bias):
        scores = q @ k.mT + bias
        mixed = scores.softmax(-1) @ v
        return mixed.sin()

    steps = cupola.explain(program, operands(), options=FUSE).steps
    fused = next(step for step in steps if step.kind == "attention")
    assert [line.text for line in fused.lines] == ["mixed = scores.softmax(-1) @ v"]
    assert "return mixed.sin()" in [line.text for line in steps[-1].lines]
    assert cupola.check(program, operands(), options=FUSE).ok


def test_dropout_is_fused_by_a_kernel_that_has_it():
    def program(q, k, v):
        return torch.bmm(torch.native_dropout(torch.bmm(q, k.mT).softmax(-1), 0.25, True)[0], v)

    assert [step.name for step in steps_on_a_gpu(program, *[(4, 16, 8)] * 3, **FUSE)] == [FUSED]
    assert "cupola::attention" in steps_on_a_gpu(program, *[(4, 16, 9)] * 3, dtype=torch.float32)[-2].operators

    def in_python(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    assert "attention" in [step.kind for step in cupola.explain(in_python, tuple(torch.randn(3, 4, 16, 8))).steps]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_with_an_odd_number_of_keys(device, dtype):
    assert fuses(torch_compile, updates_its_scores, operands(device, dtype), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("trains", [False, True])
def test_a_fill_that_overflows_still_raises(trains):
    def program(q, k, v, bias):
        return (q @ k.mT).masked_fill(bias > 1, -1e9).softmax(-1) @ v

    with pytest.raises(RuntimeError, match="overflow"):
        torch_compile(program, (), FUSE)(*(x.requires_grad_(trains) for x in operands(dtype=torch.half)))
