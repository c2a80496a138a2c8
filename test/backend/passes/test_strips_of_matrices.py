"""Attention that mixes its queries runs for some sequences or heads at a time, as does a product in a fused bias."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import cupola
from backend.passes.front_ends import every_front_end, library_calls
from backend.passes.test_strip_attention import GPU, HEADS, LENGTH, PAIRS, WIDTH, largest_write, operands
from kernels.attention.cases import assert_gradients_near, distances, placed, training
from python.helpers import check, compiled, peak_bytes, saved_by

BATCH = 4
SCORES = BATCH * HEADS * PAIRS


@pytest.fixture(autouse=True)
def _small_strips(monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "1")
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    # As for a product that no kernel can take.
    monkeypatch.setattr(cupola._C, "takes_side_products", lambda *arguments: False)


def shifted(products):
    return F.pad(products, (1, 0)).view(*products.shape[:2], -1, products.shape[2])[:, :, 1:].view_as(products)


def relative(q, k, v):
    return shifted(q @ torch.cat([k, v], 2)[:1, :, 1:].mT)[..., : k.shape[2]]


def conformer(q, k, v, table):
    return ((q @ k.mT + relative(q + table[:, None, :WIDTH], k, v)) / 4).softmax(-1) @ v


def parakeet(q, k, v, table):
    bias = (relative(q + table[:, None, :WIDTH], k, v) / 4).masked_fill_(distances(q, k) > 20, -math.inf)
    return F.scaled_dot_product_attention(q, k, v, bias)


def wraps_around(q, k, v, table):
    return (q @ k.mT + shifted((q * table[0, :WIDTH]) @ k[0, 0].mT)).softmax(-1) @ v


def xlnet(q, k, v, table):
    products = torch.einsum("bnid,njd->bnij", q + table[:, None, :WIDTH], torch.cat([k, v], 2)[0])
    rows = products.reshape(*q.shape[:2], -1, LENGTH)[:, :, 1:].reshape(*q.shape[:3], -1)
    return ((q @ k.mT + rows.index_select(3, torch.arange(LENGTH, device=q.device))) / 4).softmax(-1) @ v


def merges_its_heads(q, k, v, table):
    bias = relative(q + table[:, None, :WIDTH], k, v).flatten(0, 1)
    return ((q.flatten(0, 1) @ k.flatten(0, 1).mT + bias).softmax(-1) @ v.flatten(0, 1)).view_as(q)


def updates_its_bias(q, k, v, table):
    bias = relative(q + table[:, None, :WIDTH], k, v)
    bias *= distances(q, k) > -9
    return (q @ k.mT + bias).softmax(-1) @ v


def zipformer(q, k, v, table):
    products = (q + table[:, None, :WIDTH]) @ torch.cat([k, v], 2)[:1, :, 1:].mT
    strides = *products.stride()[:2], products.stride(2) - 1, 1
    return (q @ k.mT + products.as_strided((*q.shape[:3], q.shape[2]), strides, q.shape[2] - 1)).softmax(-1) @ v


SHIFTS = [zipformer, updates_its_bias, conformer, parakeet, wraps_around, xlnet, merges_its_heads]


def symmetric(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return (scores + scores.mT).masked_fill(distances(q, k) > 3, -9).softmax(-1) @ v


def convolves_across_queries(q, k, v, table):
    return F.conv2d(q @ k.mT, table[:, :12].reshape(HEADS, HEADS, 3, 1), padding=(1, 0)).softmax(-1) @ v


def pooled(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return (F.avg_pool2d(scores, 3, 1, 1) + F.max_pool2d(scores, 3, 1, 1)).softmax(-1) @ v


def reads_some_queries(q, k, v, table):
    weights = (q @ k.mT * table[0, 0]).softmax(-1)
    return weights @ v, weights[:, :, 0].mean(1), weights[:, :, -8:].sum(2)


def assert_in_strips(form, arguments):
    # A quarter of a product that is twice as large as the scores.
    assert largest_write(form, arguments) <= SCORES // 2
    assert max(x.numel() for x in saved_by(compiled(form), *arguments)[1]) < 2 * PAIRS


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("form", [*SHIFTS, symmetric, convolves_across_queries, pooled, reads_some_queries])
def test_unfused_forms(form, device):
    arguments = operands(device, batch=BATCH)
    check(form, arguments)
    assert_in_strips(form, arguments)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("form", SHIFTS)
def test_a_fused_attention_with_the_product_in_its_bias(form, device):
    arguments = operands(device, torch.float32, BATCH)
    assert_gradients_near(compiled(form), form, arguments, 1e-5)
    assert_in_strips(form, arguments)
    with torch.no_grad():
        report = cupola.explain(form, arguments)
        torch.testing.assert_close(compiled(form)(*arguments), form(*arguments), rtol=1e-4, atol=1e-4)
        assert largest_write(form, arguments) <= SCORES // 2
    assert "attention" in {kernel.kind for kernel in report.kernels}


def pools_by_samples(q, k, v, table):
    samples = q.detach()[:, :, 0, :2].sigmoid()
    return (
        F.fractional_max_pool2d(q @ k.mT * table[0, 0], 2, (100, LENGTH - 1), _random_samples=samples).softmax(-1)
        @ v[:, :, 1:]
    )


def has_a_complex_operand(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return ((scores + scores.mT) * (distances(q, k) / 99 + 1j)).abs().softmax(-1) @ v


@pytest.mark.parametrize("form", [pools_by_samples, has_a_complex_operand])
def test_unusual_operands(form):
    check(form, operands(batch=BATCH))


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_are_as_exact_as_eagers(dtype, where):
    with placed(where) as device:
        arguments = operands(device, dtype, queries=75, keys=75)
        gradient = torch.randn_like(arguments[0])
        wanted = training(parakeet, [x.double() for x in arguments], gradient)
        ours, eager = (training(each, arguments, gradient) for each in (compiled(parakeet), parakeet))
        for mine, other, exact in zip(ours, eager, wanted, strict=True):
            assert (mine - exact).norm() <= 2 * (other - exact).norm()


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("batch", [1, 2, 5])
def test_strips_drop_what_the_whole_call_does(batch, device, monkeypatch):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, relative(q, k, v), dropout_p=0.25)

    def results_with(size):
        monkeypatch.setenv("CUPOLA_STRIP_SIZE", size)
        torch.compiler.reset()
        torch.manual_seed(1)
        return training(compiled(program), arguments, gradient), largest_write(program, arguments)

    arguments = operands(device, torch.float32, batch)[:3]
    gradient = torch.randn_like(arguments[0])
    (cut, part), (whole, everything) = results_with("1"), results_with("1G")
    torch.testing.assert_close(cut, whole, rtol=1e-4, atol=1e-4)
    assert part * (HEADS if batch == 1 else batch) <= everything * 1.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("form", [conformer, zipformer])
def test_dynamic_batches_and_lengths(form, dtype):
    ours = compiled(form, dynamic=True)
    for batch, length in (7, 9), (2, 131), (5, 301):
        arguments = operands(dtype=dtype, batch=batch, queries=length, keys=length)
        assert_gradients_near(ours, form, arguments, 1e-5)
    gradient = torch.randn_like(arguments[0])
    assert peak_bytes(lambda: training(ours, arguments, gradient)) < 3 * 5 * HEADS * 301 * 301 * dtype.itemsize


@every_front_end
def test_every_front_end_works_in_strips(front_end):
    arguments = tuple(x.detach() for x in operands(batch=BATCH))
    matrices = [shapes[0][0] for name, shapes in library_calls(front_end, conformer, arguments) if name == "aten::bmm"]
    assert matrices == [HEADS] * 3 * BATCH


def test_batch_invariant_cuts_the_heads_and_keeps_the_bits():
    arguments = tuple(x.detach() for x in operands(dtype=torch.float32, batch=BATCH))
    options = {"batch_invariant": True}
    ours = compiled(conformer, options=options)
    assert torch.equal(ours(*arguments)[:1], ours(*(x[:1] for x in arguments[:3]), arguments[3]))
    with torch.no_grad():
        assert largest_write(conformer, arguments, options=options) <= SCORES // 2


@pytest.mark.parametrize("trains", [False, True])
def test_the_conformer_of_transformers(trains):
    config = hf.Wav2Vec2ConformerConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=HEADS, layerdrop=0.0
    )
    layer = hf.Wav2Vec2ConformerModel(config).bfloat16().encoder.layers[0].train(trains)
    arguments = torch.randn(BATCH, LENGTH, 32).bfloat16(), torch.randn(1, 2 * LENGTH - 1, 32).bfloat16()

    def encode(x, positions):
        return layer(x, relative_position_embeddings=positions)[0]

    with torch.set_grad_enabled(trains):
        assert largest_write(encode, arguments, target="sm_90") <= SCORES // 2
