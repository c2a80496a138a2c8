"""Matrix products in a bias, which the attention's kernels compute for each tile."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import cupola
from backend.passes.test_strip_attention import GPU, largest_write
from kernels.attention.cases import added, assert_gradients_near, distances, placed, places, training
from python.helpers import check, compiled

BATCH, HEADS = 2, 3


@pytest.fixture(autouse=True)
def _our_kernels(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def operands(device="cpu", dtype=torch.float32, queries=150, keys=150, width=16, batch=BATCH, heads=HEADS):
    """The last has a line for each distance, for all sequences."""
    shapes = [(batch, length, heads, width) for length in (queries, keys, keys)] + [
        (1, queries + keys - 1, heads, width)
    ]
    return [torch.randn(shape).mul(width**-0.25).to(device, dtype).transpose(1, 2) for shape in shapes]


def shifted(products):
    return F.pad(products, (1, 0)).view(*products.shape[:2], -1, products.shape[2])[:, :, 1:].view_as(products)


def relative(q, k, p):
    return shifted(q @ p.mT)[..., : k.shape[2]]


def conformer(q, k, v, p):
    return ((q @ k.mT + relative(q + p[:, :, :1], k, p)) / 2).softmax(-1) @ v


def parakeet(q, k, v, p):
    return F.scaled_dot_product_attention(
        q, k, v, (relative(q, k, p) / 2).masked_fill_(distances(q, k) > 20, -math.inf)
    )


def joins_zeros(q, k, v, p):
    products = torch.matmul(q, p.transpose(-2, -1)) * 0.5
    padded = torch.cat([products.new_zeros(*products.shape[:3], 1), products], -1)
    bias = padded.view(*q.shape[:2], -1, q.shape[2])[:, :, 1:].view_as(products)[..., : k.shape[2]]
    return F.scaled_dot_product_attention(q, k, v, bias, is_causal=False)


def wraps_around(q, k, v, p):
    return (q @ k.mT + shifted(q @ p[0, 0, : k.shape[2]].T)).softmax(-1) @ v


def transformer_xl(q, k, v, p):
    scores = q @ k.mT + shifted(q @ p[:, :, : k.shape[2]].mT)
    return scores.masked_fill(distances(q, k) > k.shape[2] - q.shape[2], -math.inf).softmax(-1) @ v


def xlnet(q, k, v, p):
    products = torch.einsum("ibnd,jnd->bnij", q.permute(2, 0, 1, 3), torch.cat([p, p[:, :, :1]], 2)[0].transpose(0, 1))
    rows = products.reshape(*q.shape[:2], -1, q.shape[2])[:, :, 1:].reshape(*q.shape[:3], -1)
    return (q @ k.mT + rows.index_select(3, places(k))).softmax(-1) @ v


def zipformer(q, k, v, p):
    products = q[..., :4] @ p[..., :4].mT
    strides = *products.stride()[:2], products.stride(2) - 1, 1
    return (q @ k.mT + products.as_strided((*q.shape[:3], k.shape[2]), strides, q.shape[2] - 1)).softmax(-1) @ v


def merges_its_heads(q, k, v, p):
    bias = relative(q, k, p).flatten(0, 1)
    return ((q.flatten(0, 1) @ k.flatten(0, 1).mT + bias).softmax(-1) @ v.flatten(0, 1)).view_as(q)


def updates_its_bias(q, k, v, p):
    bias = relative(q, k, p)
    bias *= distances(q, k) > -9
    bias.masked_fill_(distances(q, k) > 70, -3)
    return (q @ k.mT - bias).softmax(-1) @ v


def deberta(q, k, v, p):
    span = k.shape[2] // 3
    ids = (distances(q, k).clamp(-span, span - 1) + span).expand(*q.shape[:3], -1)
    by_query = (q @ p[:, :, : 2 * span].mT).gather(3, ids)
    by_key = torch.gather(k @ p[:, :, -2 * span :].mT, dim=-1, index=ids.transpose(2, 3)).mT
    scores = q @ k.mT + (by_query + by_key) / torch.tensor(2.0)
    return scores.masked_fill(places(k) >= k.shape[2] - 70, torch.finfo(q.dtype).min).softmax(-1) @ v


def shaw(q, k, v, p):
    lines = F.embedding(distances(q, k).clamp(-6, 2) + 6, p[0, 0, :9]).to(q.dtype)
    bias = torch.einsum("bhld,lrd->bhlr", q, lines)
    return F.scaled_dot_product_attention(q, k, v, bias + added(q, distances(q, k).abs() < 40, -math.inf))


def shaw_by_key(q, k, v, p):
    return (q @ k.mT + torch.einsum("bhrd,lrd->bhlr", k, p[0, 1][-distances(q, k) + k.shape[2] - 1])).softmax(-1) @ v


def shaw_by_both(q, k, v, p):
    lines = F.embedding(k.shape[2] - 1 - distances(q, k), p[0, 0], padding_idx=-1).to(q.dtype)
    bias = torch.einsum("bhld,lrd->bhlr", q, lines) + torch.einsum("bhrd,lrd->bhlr", k, lines)
    return ((q @ k.mT + bias) / 2).softmax(-1) @ v


def has_the_queries_as_its_batch(q, k, v, p):
    lines = F.embedding(distances(q, k).clamp(-4, 4) + 4, p[0, 0, :9])
    bias = (q.flatten(0, 1).transpose(0, 1) @ lines.transpose(-2, -1)).transpose(0, 1)
    return (q @ k.mT + bias.unflatten(0, q.shape[:2])).softmax(-1) @ v


def espnet(q, k, v, p):
    hidden = places(k) >= torch.arange(q.shape[0], device=q.device)[:, None, None, None] * 99
    return (q @ k.mT + relative(q, k, p)).masked_fill(hidden, -1e4).softmax(-1).masked_fill(hidden, 0.0) @ v


def repeats_its_index(q, k, v, p):
    rows, columns = torch.meshgrid(places(q), places(k), indexing="ij")
    ids = (columns - rows + places(k).repeat(q.shape[2], 1) - places(q)[:, None]) // 2 + q.shape[2] - 1
    return F.scaled_dot_product_attention(q, k, v, -gathered(q, p, ids))


def two_products(q, k, v, p):
    scores = q @ k.mT + (q + p[:, :, :1])[..., :8] @ v[:, :1, :, :8].mT
    return scores.masked_fill(distances(q, k) > 0, -math.inf).softmax(-1) @ v


def beside_a_learned_bias(q, k, v, p):
    return (q @ k.mT + (relative(q, k, p) + p[0, :, :, 0][:, distances(q, k).abs()])).softmax(-1) @ v


def capped_with_a_sink(q, k, v, p):
    scores = (q @ k.mT).tanh() * 3 + relative(q, k, p)
    return torch.cat([scores, p[:, :, :1, :1].expand(*q.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def grouped(q, k, v, p):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], relative(q, k, p), enable_gqa=True)


FORMS = [
    *(conformer, parakeet, joins_zeros, wraps_around, transformer_xl, xlnet, zipformer, merges_its_heads),
    *(updates_its_bias, deberta, shaw, shaw_by_key, two_products, beside_a_learned_bias, capped_with_a_sink, grouped),
    *(shaw_by_both, has_the_queries_as_its_batch, espnet, repeats_its_index),
]


def assert_only_lines_are_stored(form, arguments, **settings):
    q, k, *_ = arguments
    assert largest_write(form, arguments, **settings) < q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2] / 2
    steps = cupola.explain(form, arguments, backward=torch.is_grad_enabled(), **settings).steps
    assert not any(step.name.startswith("cupola::") for step in steps)


@pytest.mark.parametrize("where", ["cpu", GPU])
@pytest.mark.parametrize("form", FORMS)
def test_forms(form, where):
    with placed(where) as device:
        arguments = operands(device, queries=131)
        assert_gradients_near(compiled(form), form, arguments, 1e-5)
        torch.testing.assert_close(compiled(form)(*arguments), form(*arguments), rtol=1e-4, atol=1e-4)
        assert_only_lines_are_stored(form, arguments)
    assert_only_lines_are_stored(form, [x.requires_grad_() for x in arguments])


@pytest.mark.parametrize("where", [80, 90, "cpu", GPU])
@pytest.mark.parametrize(
    ("form", "dtype", "queries", "keys", "width"),
    [
        (parakeet, torch.bfloat16, 150, 150, 64),
        (deberta, torch.float16, 70, 133, 24),
        (two_products, torch.bfloat16, 129, 65, 16),
        (transformer_xl, torch.float16, 10, 128, 20),
        (conformer, torch.bfloat16, 64, 64, 128),
        (deberta, torch.float32, 40, 90, 16),
        (shaw_by_key, torch.float32, 9, 70, 12),
    ],
)
def test_kernels_are_as_exact_as_eager(form, dtype, queries, keys, width, where):
    with placed(where) as device:
        arguments = operands(device, dtype, queries, keys, width, batch=1, heads=2)
        gradient = torch.randn_like(arguments[0])
        wanted = training(form, [x.double() for x in arguments], gradient)
        ours, eager = (training(each, arguments, gradient) for each in (compiled(form), form))
        for mine, other, exact in zip(ours, eager, wanted, strict=True):
            assert (mine - exact).norm() <= 2 * (other - exact).norm()


@pytest.mark.parametrize("where", [90, "cpu", GPU])
def test_hidden_tiles_are_skipped_in_every_pass(where):
    def windows(q, k, v, p):
        is_seen = (distances(q, k).abs() < 20) | (places(k) < 3)
        bias = (q @ p.mT).gather(3, (distances(q, k) + q.shape[2] - 1).expand(*q.shape[:3], -1))
        return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~is_seen, -math.inf))

    with placed(where) as device:
        arguments = operands(device, torch.bfloat16, 330, 330, batch=1, heads=1)
        assert_gradients_near(compiled(windows), windows, arguments)


@pytest.mark.parametrize("where", ["cpu", GPU])
@pytest.mark.parametrize("form", [conformer, zipformer, transformer_xl, xlnet, deberta, shaw])
def test_dynamic_batches_and_lengths(form, where):
    ours = compiled(form, dynamic=True)
    with placed(where) as device:
        for batch, queries, keys in (5, 131, 150), (2, 9, 80), (4, 200, 201):
            arguments = operands(device, queries=queries, keys=keys, batch=batch)
            assert_gradients_near(ours, form, arguments, 1e-5)
        assert_only_lines_are_stored(form, arguments, dynamic=True)


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_every_pass_drops_the_same_weights(where):
    def program(q, k, v, p):
        return F.scaled_dot_product_attention(q, k, v, relative(q, k, p), dropout_p=0.25)

    def as_dropped(q, k, v, p):
        return ((q @ k.mT / 8 + relative(q, k, p)).softmax(-1) * is_kept / 0.75) @ v

    def ours(*arguments):
        torch.manual_seed(1)
        return compiled(program)(*arguments)

    with placed(where) as device:
        q, k, v, p = arguments = operands(device, queries=70, keys=64, width=64)
        is_kept = training(ours, (q, k, v.copy_(torch.eye(64)), p), q)[0] != 0
        assert 0.7 < is_kept.float().mean() < 0.8
        v.normal_()
        assert_gradients_near(ours, as_dropped, arguments, 1e-5)


@pytest.mark.parametrize("kind", range(3))
def test_the_operators_definition_agrees_with_the_kernels(kind):
    def program(q, k, v, first, second):
        sides = [first, second, q.new_full((), 0.5), distances(q, k) > 4]
        settings = None, 0.0, 0.0, True, False, sides, [kind], None, [0, 1, 2, 3]
        return torch.ops.cupola.attention(q, k, v, None, None, None, None, *settings)[0]

    q, k, v, p = operands(queries=70, keys=90)
    assert_gradients_near(compiled(program), program, [q, k, v, *[(q, k[:1]), (q, p), (k, p)][kind]], 1e-5)


def test_a_query_of_nan_spoils_no_earlier_row():
    with placed("cpu"):
        arguments = operands(queries=70, keys=70)
        arguments[0][:, :, 40] = math.nan
        check(transformer_xl, arguments, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("where", ["cpu", GPU])
def test_under_autocast_and_a_checkpoint(where):
    def program(*arguments):
        with torch.autocast(where, torch.bfloat16):
            return checkpoint(parakeet, *arguments, use_reentrant=False)

    with placed(where) as device:
        arguments = operands(device)
        assert_gradients_near(compiled(program), parakeet, arguments, 2**-7)
    assert_only_lines_are_stored(program, [x.requires_grad_() for x in arguments])


def with_bias(bias_of):
    def program(q, k, v, p):
        return F.scaled_dot_product_attention(q, k, v, bias_of(q, k, p))

    return program


def updates_the_product(q, k, p):
    products = F.pad(q @ p.mT, (1, 0))
    bias = products.view(*q.shape[:2], -1, q.shape[2])[:, :, 1:].view(*q.shape[:3], -1)[..., : k.shape[2]]
    products[..., 9] = 2
    return bias


def updates_a_mask_afterwards(q, k, p):
    is_hidden = distances(q, k) > 1
    bias = relative(q, k, p).masked_fill(is_hidden.clone().logical_not_(), -2) * is_hidden.float().add_(1)
    is_hidden.fill_(False)
    return bias


def scales_without_gradients(q, k, p):
    bias = relative(q, k, p)
    with torch.no_grad():
        bias *= 3
    return bias


def reads_a_view_from_before(q, k, p):
    products = q @ (k + p[:, :, :1]).mT
    transposed = products.mT
    return products.mul_(2) + transposed


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def gathered(q, p, ids):
    return (q @ p.mT).gather(3, ids.expand(*q.shape[:3], -1))


def assigns_to_its_index(q, k, p):
    ids = distances(q, k).abs()
    ids[3] = 0
    return gathered(q, p, ids)


def assigns_to_its_data(q, k, p):
    ids = distances(q, k).abs()
    ids.data[3] = 0
    return gathered(q, p, ids)


def updates_the_data_of_an_operand(q, k, p):
    scaled = q.detach() * 2
    bias = relative(scaled, k, p.detach())
    scaled.data.mul_(3)
    return bias + p.sum()


NEAR_MISSES = {
    "assigns_to_its_data": assigns_to_its_data,
    "updates_the_data_of_an_operand": updates_the_data_of_an_operand,
    "is_an_einsum_of_lists": lambda q, k, p: torch.einsum(relative(q, k, p), [0, 1, 2, 3], [0, 1, 3, 2]),
    "updates_the_product": updates_the_product,
    "updates_a_mask_afterwards": updates_a_mask_afterwards,
    "scales_without_gradients": scales_without_gradients,
    "reads_a_view_from_before": reads_a_view_from_before,
    "assigns_to_its_index": assigns_to_its_index,
    "reverses_its_gradient": lambda q, k, p: Reversal.apply(relative(q, k, p)),
    "detached": lambda q, k, p: relative(q, k, p).detach() + p.sum(),
    "learns_its_scale": lambda q, k, p: relative(q, k, p) * p[:, :, :1, :1],
    "is_not_linear": lambda q, k, p: relative(q, k, p).tanh(),
    "follows_the_sum": lambda q, k, p: gathered(q, p, places(q)[:, None] + places(k)),
    "has_two_rates": lambda q, k, p: gathered(q, p, (2 * places(q)[:, None] - places(k)).abs()),
    "clamps_too_soon": lambda q, k, p: gathered(q, p, (places(q).clamp(max=5)[:, None] - places(k)).abs()),
    "pads_with_ones": lambda q, k, p: F.pad(q @ p[:, :, :12].mT, (1, 0), value=1).view(2, 3, 13, 12)[:, :, 1:],
    "shifts_by_two": lambda q, k, p: F.pad(q @ p.mT, (2, 0)).flatten(2)[..., 24:].view(2, 3, 12, 23)[..., :12],
    "swaps_the_heads": lambda q, k, p: relative(q, k, p).view(3, 2, 12, 12).transpose(0, 1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_eagers_results(name):
    check(
        with_bias(NEAR_MISSES[name]), [x.requires_grad_() for x in operands(queries=12, keys=12)], rtol=1e-4, atol=1e-4
    )


def test_an_operand_that_eager_does_not_save_may_be_updated():
    def program(q, k, v, p):
        frozen = q.detach() * 2
        result = F.scaled_dot_product_attention(q, k, v, relative(frozen, k, p))
        return result + frozen.mul_(2)

    *learned, p = operands(queries=12, keys=12)
    check(program, [*(x.requires_grad_() for x in learned), p], rtol=1e-4, atol=1e-4)


def encoders():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4}
    relative_positions = {"relative_attention": True, "position_buckets": 64, "pos_att_type": ["p2c", "c2p"]}
    return {
        "conformer": lambda: hf.Wav2Vec2ConformerModel(hf.Wav2Vec2ConformerConfig(**sizes)).encoder,
        "w2v_bert": lambda: hf.Wav2Vec2BertModel(hf.Wav2Vec2BertConfig(**sizes)).encoder,
        "deberta": lambda: hf.DebertaV2Model(hf.DebertaV2Config(**sizes, **relative_positions, vocab_size=9)).encoder,
    }


@pytest.mark.parametrize("name", encoders())
def test_the_encoders_of_transformers(name):
    def encode(x):
        return encoder(x.clone(), attention_mask=is_token)[0]

    if name == "deberta" and not hasattr(torch.jit, "script"):
        pytest.skip("transformers cannot import it without torch.jit.script")
    torch.manual_seed(0)
    encoder = encoders()[name]().eval()
    x = torch.randn(2, 200, 16, requires_grad=True)
    is_token = torch.arange(200) < torch.tensor([[200], [130]])
    check(encode, (x,), rtol=1e-3, atol=1e-4)
    assert largest_write(encode, (x,)) < 200 * 200 * 4 / 2
