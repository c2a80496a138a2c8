"""The gradients of what a bias is made from, and the memory and the order in which they are summed."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from kernels.attention.cases import (
    Sizes,
    assert_gradients_near,
    attend,
    distances,
    exact,
    placed,
    places,
    slopes,
    training,
)
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
SIZES = Sizes(3, 1, 2, 75, 139, 8, torch.float32)
CANCELLING = 5e-5  # A table's gradient is what is left of up to 60,000 amounts, in eager too.
WAYS = [
    ("cpu", False),
    (90, False),
    (90, True),
    *(pytest.param("cuda", ordered, marks=needs_gpu) for ordered in (False, True)),
]


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")


def buckets(q, k, table, **settings):
    far = (distances(q, k).abs() + 1).float().log2().long().clamp(max=7)
    return F.embedding(far + 8 * (distances(q, k) > 0), table, **settings).permute(2, 0, 1)[None]


def on_grid(q, k, table):
    index = (places(q)[:, None] * places(k) % 49).flatten()
    return 4 * table[index].view(q.shape[2], k.shape[2], -1).permute(2, 0, 1).contiguous().sigmoid()[None]


def by_time(q, k, table):
    times = places(k) * torch.arange(1, q.shape[0] + 1, device=q.device)[:, None] % 31
    return table[(times[:, : q.shape[2], None] - times[:, None]).abs() // 2].permute(0, 3, 1, 2)


def by_query(q, k, table):
    return (q @ table.T).gather(3, (distances(q, k).clamp(-8, 7) + 8).expand(*q.shape[:3], -1)) / 3


def logarithmic(q, k, table):
    return -table[0, :, None, None] * torch.log(1 + table[1, :, None, None].abs() * distances(q, k).abs())


def last_rows(q, k, table):
    return buckets(k, k, table)[:, :, -q.shape[2] :].masked_fill(distances(q, k) > 70, -1e4)


def two_tables(q, k, table):
    return buckets(q, k, table).tanh().clamp(max=0.5) + table[places(k) % 16].T[:, None]


# Each with the shape of what it learns.
BIASES = {
    "buckets": (buckets, (16, 2)),
    "padding_index": (lambda *x: buckets(*x, padding_idx=3), (16, 2)),
    "distances": (lambda q, k, table: table[:, distances(q, k) + q.shape[2] - 1], (2, 213)),
    "unfolded": (lambda q, k, table: table.unfold(1, k.shape[2], 1).flip(1), (2, 213)),
    "slopes": (lambda q, k, table: -table[:, None, None] * (distances(q, k).abs() / 50), (2,)),
    "logarithmic": (logarithmic, (2, 2)),
    "last_rows": (last_rows, (16, 2)),
    "repeated": (lambda q, k, table: buckets(q, k, table).repeat(q.shape[0], 1, 1, 1), (16, 2)),
    "padded": (lambda q, k, table: F.pad(buckets(q, k, table)[..., 2:, :-3], (3, 0, 0, 2), value=0.5), (16, 2)),
    "joined": (lambda q, k, table: torch.cat([slopes(q, k)[..., :9], buckets(q, k, table)[..., 9:].exp()], 3), (16, 2)),
    "stacked": (lambda q, k, table: torch.stack([buckets(q, k, x[:, None])[:, 0] for x in table], 1), (2, 16)),
    "triangle": (lambda *x: buckets(*x).tril(9), (16, 2)),
    "symmetric": (lambda q, k, table: (buckets(k, k, table) + buckets(k, k, table).mT)[:, :, : q.shape[2]], (16, 2)),
    "infinite_slopes": (lambda q, k, table: (buckets(q, k, table) - 0.3).relu().sqrt(), (16, 2)),
    "two_tables": (two_tables, (16, 2)),
    "on_grid": (on_grid, (49, 2)),
    "large_table": (lambda q, k, table: table[places(q)[:, None] * places(k) % 5000].permute(2, 0, 1), (5000, 2)),
    "by_time": (by_time, (16, 2)),
    "by_query": (by_query, (16, 8)),
    "by_key": (lambda q, k, table: table, (3, 1, 1, 139)),
    "stored": (lambda q, k, table: table, (75, 139)),
    "stored_for_each_score": (lambda q, k, table: table, (3, 2, 75, 139)),
}


def program_of(bias, attention=attend):
    return lambda q, k, v, table: attention(q, k, v, bias(q, k, table))


@pytest.mark.parametrize(("where", "ordered"), WAYS)
@pytest.mark.parametrize("name", BIASES)
def test_gradients(name, where, ordered):
    bias, shape = BIASES[name]
    with placed(where) as device:
        operands = *SIZES.operands(device), torch.randn(shape, device=device)
        ours = compiled(program_of(bias), options={"deterministic": ordered})
        assert_gradients_near(ours, program_of(bias, exact), operands, fp32_error=CANCELLING)


def largest_tensor(program, operands, **settings):
    with torch.enable_grad():
        report = cupola.explain(program, [x.requires_grad_() for x in operands], backward=True, **settings)
    shapes = (re.search(r"\[(.*)\]", tensor)[1] for kernel in report.kernels for tensor in kernel.writes)
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


@pytest.mark.parametrize(("target", "ordered"), [(None, False), ("sm_90", False), ("sm_90", True)])
@pytest.mark.parametrize("name", [name for name in BIASES if not name.startswith("stored")])
def test_nothing_has_a_number_for_each_query_and_key(name, target, ordered):
    bias, shape = BIASES[name]
    shape = [{213: 4095, 139: 2048}.get(size, size) for size in shape]
    operands = *Sizes(3, 1, 2, 2048, 2048, 8, torch.float32).operands("cpu"), torch.randn(shape)
    assert largest_tensor(program_of(bias), operands, target=target, options={"deterministic": ordered}) < 2048**2


@pytest.mark.parametrize(("where", "ordered"), WAYS[::2])
@pytest.mark.parametrize("name", ["buckets", "padded", "on_grid", "by_time", "stored"])
def test_one_graph_serves_every_size(name, where, ordered):
    bias, shape = BIASES[name]
    with placed(where) as device:
        ours = compiled(program_of(bias), dynamic=True, options={"deterministic": ordered})
        for batch, queries, keys in (19, 7, 70), (3, 67, 90):
            table = torch.randn((queries, keys) if name == "stored" else shape, device=device)
            operands = *Sizes(batch, 2, 1, queries, keys, 8, torch.float32).operands(device), table
            assert_gradients_near(ours, program_of(bias, exact), operands, fp32_error=CANCELLING)


@pytest.mark.parametrize(("where", "ordered"), WAYS)
@pytest.mark.parametrize(
    "sizes", [Sizes(1, 2, 1, 130, 200, 64), Sizes(2, 1, 2, 40, 70, 256, torch.float16)], ids=["64", "256"]
)
def test_layers_that_share_a_table(sizes, where, ordered):
    def layers(attention):
        def program(q, k, v, table):
            bias = buckets(q, k, table)
            return attention(q, k, v, bias) + attention(-q, k, v, bias.masked_fill(distances(q, k) > 0, -torch.inf))

        return program

    with placed(where) as device:
        operands = *sizes.operands(device), torch.randn(16, 2).to(device, sizes.dtype)
        assert_gradients_near(compiled(layers(attend), options={"deterministic": ordered}), layers(exact), operands)


def test_a_symbolic_scale_stores_no_gradient_either():
    def bias(q, k, table):
        return buckets(q, k, table) / math.sqrt(q.shape[-1])

    operands = *Sizes(3, 1, 2, 1024, 1024, 8, torch.float32).operands("cpu"), torch.randn(16, 2)
    assert largest_tensor(program_of(bias), operands, dynamic=True) < 1024**2


def test_a_bias_that_has_other_readers_keeps_their_gradient():
    def with_penalty(attention):
        def program(q, k, v, table):
            bias = buckets(q, k, table)
            return attention(q, k, v, bias) + bias.square().mean(-1, keepdim=True) + bias.mT.flatten(2).sin().mean()

        return program

    operands = *SIZES.operands("cpu"), torch.randn(16, 2)
    assert_gradients_near(compiled(with_penalty(attend)), with_penalty(exact), operands, fp32_error=CANCELLING)


@pytest.mark.parametrize("name", ["buckets", "on_grid", "by_time", "by_key", "stored"])
@pytest.mark.parametrize("where", ["cpu", GPU])
def test_gradients_have_the_same_bits_in_every_run_and_on_any_threads(name, where):
    bias, shape = BIASES[name]
    threads = torch.get_num_threads()
    with placed(where) as device:
        ours = compiled(program_of(bias), options={"deterministic": True})
        table = torch.randn([{3: 40}.get(size, size) for size in shape], device=device)
        operands = *Sizes(40, 2, 1, 75, 139, 8, torch.float32).operands(device), table
        gradient = torch.randn_like(operands[0])
        runs = []
        try:
            for count in 1, 3, 7:
                torch.set_num_threads(count)
                runs.append(training(ours, operands, gradient)[-1])
        finally:
            torch.set_num_threads(threads)
    assert all(torch.equal(run, runs[0]) for run in runs)


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("size", [1e-25, 1e36])
def test_ordered_sums_keep_their_precision_at_any_size(size, where):
    with placed(where) as device:
        operands = *SIZES.operands(device), torch.randn(16, 2, device=device)
        gradient = torch.randn_like(operands[0]) * size
        ours = training(compiled(program_of(buckets), options={"deterministic": True}), operands, gradient)[-1]
        wanted = training(program_of(buckets, exact), [x.double() for x in operands], gradient)[-1]
    assert (ours - wanted).norm() < CANCELLING * wanted.norm()


@pytest.mark.parametrize(("where", "ordered"), WAYS)
@pytest.mark.parametrize("name", ["buckets", "by_time", "stored"])
def test_nan_reaches_only_the_entries_that_it_does_in_eager(name, where, ordered):
    bias, shape = BIASES[name]
    with placed(where) as device:
        operands = *SIZES.operands(device), torch.randn(shape, device=device)
        gradient = torch.randn_like(operands[0])
        gradient[1, 0, 74, 3] = torch.nan
        ours = training(compiled(program_of(bias), options={"deterministic": ordered}), operands, gradient)[-1]
        wanted = training(program_of(bias, exact), [x.double() for x in operands], gradient)[-1]
    assert 0 < wanted.isnan().sum() < wanted.numel()
    torch.testing.assert_close(ours, wanted.float(), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", ["logarithmic", "by_time", "stored"])
def test_the_operators_own_definition_gives_the_same_sums(name):
    """It runs where no kernel takes a call, as for a width that only a later call has."""
    bias, shape = BIASES[name]

    def program(q, k, v, table):
        mask = bias(q, k, table)
        settings = None, None, None, None, 0.0, 0.0, False, False
        return torch.ops.cupola.attention(q, k, v, mask.detach(), *settings, [], [], mask, [0, 1, 2, 3])[0]

    operands = *Sizes(3, 1, 2, 75, 139, 264, torch.float32).operands("cpu"), torch.randn(shape)
    assert_gradients_near(compiled(program), program_of(bias, exact), operands, fp32_error=CANCELLING)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "shared"), [("buckets", "key_head"), ("on_grid", "key_head"), ("by_time", "batch"), ("stored", "turn")]
)
def test_threads_share_out_what_adds_to_different_places(name, shared, dynamic):
    bias, shape = BIASES[name]
    operands = *Sizes(4, 2, 1, 75, 139, 8, torch.float32).operands("cpu"), torch.randn(shape)
    report = cupola.explain(program_of(bias), [x.requires_grad_() for x in operands], backward=True, dynamic=dynamic)
    (source,) = (kernel.source for kernel in report.kernels if "++visit" in kernel.source)
    assert "visit" not in re.search(f"idx {shared} = .*", source)[0]


def by_sequence(q, k, v, bias):
    """With four axes on a GPU, Dynamo cannot trace torch's choice of a kernel at such lengths."""
    return torch.stack([F.scaled_dot_product_attention(*each, bias[0]) for each in zip(q, k, v, strict=True)])


def written_out(q, k, v, bias):
    return (q @ k.mT / 8**0.5 + bias).softmax(-1) @ v


@pytest.mark.parametrize(("where", "ordered"), WAYS)
@pytest.mark.parametrize("attention", [by_sequence, written_out])
def test_lengths_that_data_selects(attention, where, ordered):
    def program(q, k, v, table, attention=attention):
        rows, columns = ((x[0, 0, :, 0] > 0).nonzero()[:, 0] for x in (q, k))
        q, k, v = q[:, :, rows], k[:, :, columns], v[:, :, columns]
        return attention(q, k, v, buckets(q, k, table)).sum(2)

    with placed(where) as device, torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(program, options={"deterministic": ordered})
        operands = *Sizes(2, 2, 1, 75, 139, 8, torch.float32).operands(device), torch.randn(16, 2, device=device)
        gradient = torch.randn(2, 2, 8, device=device)
        for shifts in (0, 0), (0, 9), (9, 0), (9, 9), (0.5, -0.5):
            shifted = operands[0] - shifts[0], operands[1] - shifts[1], *operands[2:]
            # With no scores, newer versions of torch's own operator give the mask no gradient at all.
            wanted = training(lambda *x: program(*x, written_out), shifted, gradient)
            torch.testing.assert_close(training(ours, shifted, gradient), wanted, rtol=1e-4, atol=1e-4)
        with torch.enable_grad():
            report = cupola.explain(program, [x.requires_grad_() for x in operands], backward=True)
    assert sum(kernel.kind == "attention" for kernel in report.kernels) >= 3
