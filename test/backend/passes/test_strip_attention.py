"""Attention that no kernel takes. CUPOLA_STRIP_SIZE makes small scores count as large, and float64 has no kernel."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import cupola
from backend.passes.front_ends import every_front_end, library_calls
from conftest import needs_gpu
from kernels.attention.cases import added, distances, placed, training
from python.helpers import check, compiled, peak_bytes, saved_by

GPU = pytest.param("cuda", marks=needs_gpu)
BATCH, HEADS, LENGTH, WIDTH, STRIPS = 2, 4, 128, 6, 4
PAIRS = LENGTH * LENGTH
SCORES = BATCH * HEADS * PAIRS


@pytest.fixture(autouse=True)
def _small_strips(monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", str(SCORES * 8 // STRIPS * 9 // 8))


def operands(device="cpu", dtype=torch.float64, batch=BATCH, queries=LENGTH, keys=LENGTH):
    shapes = [(batch, length, HEADS, WIDTH) for length in (queries, keys, keys)]
    projected = (torch.randn(shape).to(device, dtype).transpose(1, 2) for shape in shapes)
    return tuple(x.requires_grad_() for x in (*projected, torch.randn(HEADS, 16).to(device, dtype)))


def buckets(q, k):
    return distances(q, k).clamp(-8, 7) + 8


def causal(q, k, v, table):
    return (q @ k.mT * table[0, 0] + added(q, distances(q, k) <= 0, -math.inf)).softmax(-1) @ v


def by_hand(q, k, v, table):
    scores = (q @ k.mT).masked_fill(distances(q, k) > 3, -math.inf) * table[:, :1, None].exp().detach()
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True) + table.sum()


def sinks(q, k, v, table):
    scores = torch.cat([q @ k.mT, table[:, :1, None].expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def embedded(q, k, v, table):
    return (q @ k.mT + F.embedding(buckets(q, k), table.T).permute(2, 0, 1)).softmax(-1) @ v


def indexed(q, k, v, table):
    return (q @ k.mT * table[:, buckets(q, k)]).softmax(-1) @ v


def disentangled(q, k, v, table):
    by_position = (q @ table[:, None, :8].expand(-1, WIDTH, -1)).gather(
        3, (buckets(q, k) // 2).expand(*q.shape[:3], -1)
    )
    by_key = k.gather(3, (buckets(k, q) % WIDTH).expand(*k.shape[:3], -1)).mT
    return (q @ k.mT + by_position + by_key).softmax(-1) @ v


def talking_heads(q, k, v, table):
    scores = torch.einsum("bhij,hg->bgij", torch.einsum("bhid,bhjd->bhij", q, k), table[:, :HEADS])
    return F.linear(scores.softmax(-1).permute(0, 2, 3, 1), table[:, -HEADS:]).permute(0, 3, 1, 2) @ v


def differential(q, k, v, table):
    first, second = ((a @ b.mT).softmax(-1) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    return (first - table[0, 0] * second) @ v


def by_head(q, k, v, table):
    weights = (q @ k.mT).softmax(-1).unflatten(1, (2, 2))
    return (weights[:, :, 0] - table[0, 0] * weights[:, :, 1]) @ v[:, :2]


def with_memory(q, k, v, table):
    scores = torch.cat([q[:, :2] @ k[:, :2].mT, q[:, :2] @ k[:, 2:].mT], -1) * table[0, 0]
    scores[..., 0] = 0
    return scores.softmax(-1) @ torch.cat(v.chunk(2, 1), 2)


def assigned(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    scores[:, :, distances(q, k) < -9] = -9
    return scores.flatten(0, 2).softmax(-1).view_as(scores).tril(5) @ v


def grouped(q, k, v, table):
    scores = torch.einsum("bgmid,bgjd->bgmij", q.unflatten(1, (2, 2)), k[:, :2]) * table[0, 0]
    return torch.einsum("bgmij,bgjd->bgmid", scores.softmax(-1), v[:, 2:]).flatten(1, 2)


def transposed(q, k, v, table):
    return (v.mT @ (k @ q.mT * table[0, 0]).softmax(-2)).mT


def best_keys(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return scores.masked_fill(scores < scores.topk(5).values[..., -1:], -math.inf).softmax(-1) @ v


def mixes_heads_by_convolution(q, k, v, table):
    return F.conv2d(q @ k.mT, table[:, :HEADS, None, None], table[:, -1]).softmax(-1) @ v


def normalises_heads(q, k, v, table):
    weights = F.layer_norm(q @ k.mT, (LENGTH,)).softmax(-1).permute(0, 2, 3, 1)
    return F.layer_norm(weights, (HEADS,), table[:, 0], table[:, 1]).permute(0, 3, 1, 2) @ v


def rearranged(q, k, v, table):
    scores = torch.stack([q[:, head] @ k[:, head].mT for head in range(2)], 1).repeat(1, 2, 1, 1) * table[0, 0]
    scores = scores.index_select(1, torch.arange(HEADS, device=q.device).flip(0)).roll(3, -1)
    return (scores.logcumsumexp(-1) - scores.cummax(-1).values).softmax(-1) @ v


def standardised(q, k, v, table):
    scores = q @ k.mT
    variance, mean = torch.var_mean(scores, -1, keepdim=True)
    is_low = scores < scores.kthvalue(9, -1, keepdim=True).values
    return ((scores - mean) * variance.rsqrt() * table[0, 0]).masked_fill(is_low, -9).softmax(-1) @ v


def below_the_greatest(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return (scores - scores.detach().max()).clamp_min(-9).softmax(-1) @ v


def follows_the_greatest(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    return (scores / scores.max()).softmax(-1) @ v


def reorders_keys(q, k, v, table):
    return (q @ k.mT * table[0, 0])[..., torch.arange(LENGTH, device=q.device) * 3 % 100].softmax(-1) @ v


def on_a_grid(q, k, v, table):
    scores = (q @ k.mT).view(BATCH, HEADS, 16, 8, 8, 16) + q[..., :1, None].unflatten(2, (16, 8)) * table[0]
    return scores.view(BATCH, HEADS, LENGTH, LENGTH).softmax(-1) @ v


def assigns_to_some_queries(q, k, v, table):
    scores = q @ k.mT * table[0, 0]
    scores[:, :, :40, 50:] = -math.inf
    scores[:, :, -1] *= 2
    return scores.softmax(-1) @ v


def unfused_library(q, k, v, table):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q * table[0, 0], k, v, is_causal=True)


def two_layers(q, k, v, table):
    return causal(causal(q, k, v, table), v, k, table)


def checkpointed(*arguments):
    return checkpoint(lambda *x: two_layers(*x).sin(), *arguments, use_reentrant=False)


FORMS = [causal, by_hand, sinks, embedded, indexed, disentangled, talking_heads, differential, grouped, transposed]
FORMS += [assigned, by_head, with_memory, best_keys, unfused_library, two_layers, checkpointed]
FORMS += [mixes_heads_by_convolution, normalises_heads, rearranged, standardised, below_the_greatest, on_a_grid]
FORMS += [assigns_to_some_queries, follows_the_greatest, reorders_keys]


def largest_write(program, arguments, **settings):
    report = cupola.explain(program, arguments, backward=torch.is_grad_enabled(), **settings)
    shapes = [x.partition("[")[2][:-1] for step in report.steps for x in step.writes]
    return max(math.prod(int(size) for size in shape.split(",") if size) for shape in shapes)


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("form", FORMS)
def test_no_form_builds_all_its_scores(form, device):
    arguments = operands(device)
    check(form, arguments)
    assert largest_write(form, arguments) <= SCORES // STRIPS * 9 // 8
    assert max(x.numel() for x in saved_by(compiled(form), *arguments)[1]) < PAIRS


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_peak_is_that_of_a_few_strips(device, monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "1")
    arguments = operands(device, queries=1024, keys=1024)
    ours, gradient = compiled(two_layers), torch.randn_like(arguments[0])
    training(ours, arguments, gradient)
    assert peak_bytes(lambda: training(ours, arguments, gradient), device) < BATCH * HEADS * 1024 * 1024 * 8 / 4


def test_a_mask_is_computed_in_each_strip_which_share_their_kernels(monkeypatch):
    def kernels_for(size):
        monkeypatch.setenv("CUPOLA_STRIP_SIZE", str(size))
        return {kernel.source for kernel in cupola.explain(two_layers, operands()).kernels}

    with torch.no_grad():
        assert len(kernels_for(SCORES * 8 // 2)) == len(kernels_for(SCORES * 8 // 16))
        assert largest_write(two_layers, operands()) < PAIRS


@pytest.mark.parametrize("form", [embedded, by_hand, grouped])
def test_dynamic_lengths_that_start_small(form):
    calls = [operands(queries=queries, keys=keys) for queries, keys in ((9, 10), (203, 150), (3, 5), (77, 301))]
    check(form, *calls, dynamic=True)
    ours = compiled(form, dynamic=True)
    long = operands(queries=1001, keys=1003)
    gradient = torch.randn_like(long[0])
    training(ours, long, gradient)
    assert peak_bytes(lambda: training(ours, long, gradient)) < BATCH * HEADS * 1001 * 1003 * 8 / 2


@pytest.mark.parametrize("form", [below_the_greatest, mixes_heads_by_convolution])
def test_as_many_scores_from_fewer_queries_than_strips(form):
    check(form, operands(queries=201, keys=150), operands(queries=3, keys=10050), dynamic=True)


@pytest.mark.parametrize("form", [embedded, indexed])
def test_one_sequence_whose_bias_is_as_large_as_its_scores(form):
    arguments = operands(batch=1, queries=200, keys=210)
    check(form, arguments)
    assert largest_write(form, arguments) < 200 * 210


@every_front_end
def test_every_front_end_works_in_strips(front_end):
    arguments = tuple(x.detach() for x in operands())
    rows = [shapes[0][1] for name, shapes in library_calls(front_end, sinks, arguments) if name == "aten::bmm"]
    assert rows == [LENGTH // STRIPS] * 2 * STRIPS


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float64), pytest.param("cuda", torch.bfloat16, marks=needs_gpu)], ids=str
)
def test_products_over_the_queries_add_to_their_totals(device, dtype, monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", str(SCORES * dtype.itemsize // STRIPS))
    report = cupola.explain(differential, operands(device, dtype), backward=True)
    products = [step for step in report.steps if "baddbmm" in str(step.operators)]
    widths = WIDTH, WIDTH // 2, WIDTH // 2
    assert sorted(step.flops for step in products) == sorted([2 * SCORES // STRIPS * x for x in widths] * STRIPS)


@pytest.mark.parametrize("where", ["cpu", 75, GPU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_over_strips_are_as_exact_as_eagers(dtype, where, monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "1")
    with placed(where) as device:
        arguments = operands(device, dtype)
        gradient = torch.randn_like(arguments[0])
        wanted = training(differential, [x.double() for x in arguments], gradient)
        ours, eager = (training(each, arguments, gradient) for each in (compiled(differential), differential))
        for mine, other, exact in zip(ours[:4], eager, wanted, strict=False):
            assert (mine - exact).norm() <= 1.5 * (other - exact).norm()


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("trains", [False, True])
def test_both_passes_drop_the_same_weights(trains, device):
    def program(q, k, v):
        return F.dropout((q @ k.mT * 0).softmax(-1), 0.25) @ v

    q, k, _, _ = operands(device)
    v = torch.eye(LENGTH, 32, device=device).double().repeat(BATCH, HEADS, 1, 1).requires_grad_()
    with torch.set_grad_enabled(trains):
        weights = compiled(program)(q, k, v)
        assert largest_write(program, (q, k, v)) <= SCORES // STRIPS
    assert abs((weights == 0).double().mean() - 0.25) < 0.02
    assert not torch.equal(*weights.chunk(STRIPS, 2)[:2])
    if trains:
        torch.testing.assert_close(torch.autograd.grad(weights.sum(), v)[0][:, :, :32, 0], weights.sum(2))


def returned(q, k, v, table):
    weights = (q @ k.mT * table[0, 0]).softmax(-1)
    return weights @ v, weights


def normalised_twice(q, k, v, table):
    weights = (q @ k.mT * table[0, 0]).softmax(-1)
    return weights / weights.sum(-2, keepdim=True) @ v


def with_statistics(q, k, v, table):
    weights = (q @ k.mT * table[0, 0]).softmax(-1)
    return weights @ v, weights.mean(1), weights.sum(2), weights[:, :, 0], weights.square().sum()


def scatters_into_one_row(q, k, v, table):
    return (q @ k.mT * table[0, 0]).scatter(-1, torch.ones(BATCH, HEADS, 1, 1).long(), -9).softmax(-1) @ v


@pytest.mark.parametrize("form", [scatters_into_one_row, returned, normalised_twice, with_statistics])
def test_scores_that_are_read_across_queries(form):
    check(form, operands())


def sinkhorn(q, k, v, table):
    kernel = (q @ k.mT * table[0, 0] / 9).exp()
    for _ in range(4):
        v = kernel.mT @ (kernel @ v / LENGTH)
    return v


def network(q, k, v, table):
    x, weight = q.reshape(-1, WIDTH) @ k[0, 0].mT, k[0, 0] @ v[0, 0].mT * table[0, 0]
    for _ in range(3):
        x = x + (x @ weight).tanh()
    return x.softmax(-1) @ v[0, 1]


def exponential_layer(q, k, v, table):
    return (q.reshape(-1, WIDTH) @ k[0, 0].mT * table[0, 0]).exp() @ v[0, 0]


@pytest.mark.parametrize(("form", "trains"), [(sinkhorn, False), (network, True), (exponential_layer, True)])
def test_what_is_no_attention_makes_no_product_again(form, trains, monkeypatch):
    def products_with(size):
        monkeypatch.setenv("CUPOLA_STRIP_SIZE", size)
        with torch.set_grad_enabled(trains):
            return sum(step.flops or 0 for step in cupola.explain(form, operands(), backward=trains).steps)

    assert products_with("1") == products_with("1G") > 0


def test_an_operand_that_is_updated_between_the_products():
    def program(q, k, v, table):
        weights = (q @ k.mT).softmax(-1)
        k.mul_(2), v.add_(1)
        return weights @ v

    check(program, tuple(x.detach() for x in operands()))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(("width", "dtype"), [(264, torch.float32), (WIDTH, torch.float64)], ids=str)
def test_flex_attention(width, dtype, device, monkeypatch):
    length = 1501
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (i > 2), None, None, length, length, device)

    def program(q, k, v, table):
        fixed, computed = table.detach(), table * 2

        def score(s, b, h, i, j):
            return s * fixed[h, 0] + computed[h, i % 7 * j % 16]

        result, more = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        # Torch traces the log-sum-exp as float32.
        return result if dtype == torch.float64 else result + more.lse.clamp_min(0)[..., None]

    # Torch refuses gradients on the CPU.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "1")
    shapes = [*((1, heads, length, width) for heads in (4, 2, 2)), (4, 16)]
    arguments = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    ours, gradient = compiled(program), torch.randn_like(arguments[0])
    for mine, other in zip(training(ours, arguments, gradient), training(program, arguments, gradient), strict=True):
        assert (mine - other).norm() <= 1000 * torch.finfo(dtype).eps * other.norm()
    if width == WIDTH:
        assert peak_bytes(lambda: training(ours, arguments, gradient), device) < 4 * length * length * 8 / 2


def test_a_bad_size_is_named(monkeypatch):
    monkeypatch.setenv("CUPOLA_STRIP_SIZE", "plenty")
    with pytest.raises(Exception, match="CUPOLA_STRIP_SIZE must be a size"):
        compiled(sinks)(*operands())
