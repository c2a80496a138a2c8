"""Scatters that combine, and reductions over segments."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import cupola
from backend.comparison import check, check_gradients, noise, whole
from conftest import needs_gpu
from host_cuda import has_nvrtc, imitating, nvrtc_log
from python.helpers import compiled


def messages(x, source, target):
    return {"sums": torch.zeros_like(x).index_add(0, target, x[source] * 2)}


def test_rows_are_added_four_floats_at_a_time(gpu):
    check(messages, noise(gpu, 7, 12), whole(gpu, 0, 7, 50), whole(gpu, 0, 7, 50))


@pytest.mark.parametrize(("width", "in_runs"), [(1 << 19, True), (1 << 20, False)])
def test_rows_go_in_runs_only_where_spare_threads_cannot_overflow_an_index(width, in_runs):
    args = torch.empty(3, width), torch.zeros(16, dtype=torch.int64), torch.empty(16, width)
    kernels = cupola.explain(lambda x, place, rows: x.index_add_(0, place, rows), args, target="sm_90").kernels
    assert any("AtomicRun" in kernel.source for kernel in kernels) == in_runs


def layers_of_messages(x, source, target):
    x = torch.zeros_like(x).index_add(0, target, x[source])
    return x.index_add(0, target, x[source].sign())


def expanded_index(x, source, target):
    return x.scatter_add(0, target[:, None].expand(-1, x.shape[1]), x[source])


def table_gradient(x, source, target):
    return torch.ops.aten.embedding_dense_backward(x[source], target, len(x), 3, False)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("program", [layers_of_messages, expanded_index, table_gradient])
def test_many_wide_rows_are_sorted_by_their_places_once(program, where):
    entries = 300_001 if where == "cuda" else 2003
    with imitating(multiprocessors=1) if where == "cpu" else contextlib.nullcontext():
        x = torch.randint(-2, 3, (70, 260), device=where).float()
        source, target = torch.randint(0, 70, (2, entries), device=where)
        target[::2] = 69
        assert torch.equal(compiled(program)(x, source, target), program(x, source, target))
        report = cupola.explain(program, (x, source, target))
    if where == "cpu" or torch.cuda.get_device_capability() >= (9, 0):
        assert report.library_calls == ["aten::sort.stable"]
        assert any("AtomicRun run" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(
    ("sm", "width", "helper"),
    [(90, 12, "accumulate_four"), (120, 12, "accumulate_four"), (90, 6, "accumulate"), (75, 1, "accumulate_in_runs")],
)
def test_atomics_compile(sm, width, helper):
    args = torch.empty(7, width), torch.zeros(50).long(), torch.zeros(50).long()
    source = cupola.explain(messages, args, target=f"sm_{sm}").kernels[-1].source
    assert f" {helper}(" in source[source.rindex("KERNEL(") :]
    assert not has_nvrtc() or " 0 bytes spill" in nvrtc_log(source, sm)


def test_neighbours_with_one_place_combine_in_the_warp(gpu):
    def program(x, place):
        zeros = x.new_zeros(2000)
        return {"sums": zeros.index_add(0, place, x), "peaks": zeros.scatter_reduce(0, place, x, "amax")}

    runs = torch.tensor([1, 1, 2, 31, 1, 3, 70, 5, 1, 1, 17])
    place = torch.cat([torch.arange(11).repeat_interleave(runs) % 4, torch.arange(64), torch.zeros(9).long()]).to(gpu)
    check(program, whole(gpu, -9, 9, len(place), dtype=torch.float32), place, exact=True)


@pytest.mark.parametrize(
    ("how", "include_self", "dtype"),
    [("amax", False, torch.float32), ("amin", True, torch.bfloat16), ("amin", False, torch.int64)],
)
def test_extremes_keep_nan_and_untouched_places(any_device, how, include_self, dtype):
    x, source = (noise(any_device, rows, 5) * 4 for rows in (9, 20))
    if dtype.is_floating_point:
        source[0, :4] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
        source[:, 4], x[1, 1], x[8, 1] = -torch.inf, torch.nan, torch.nan

    def program(x, place, source):
        return {how: x.scatter_reduce(0, place[:, None].expand_as(source), source, how, include_self=include_self)}

    check(program, x.to(dtype), whole(any_device, 0, 7, 20), source.to(dtype), exact=True)


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_index_reduce(device):
    def program(x, place, source):
        return {how: x.index_reduce(0, place, source, how, include_self=how == "amin") for how in ("amin", "mean")}

    check(program, noise(device, 9, 3), whole(device, 0, 7, 20), noise(device, 20, 3))


def test_a_few_places_in_each_row_need_no_scatter(gpu):
    def program(x, place):
        return {"put": (x + 1).scatter(1, place[:, :1], 7.0), "added": (x * 2).scatter_add(1, place, x)}

    args = noise(gpu, 5, 16), whole(gpu, 0, 3, 5, 4)
    check(program, *args)
    assert len(cupola.explain(program, args).kernels) == 1
    if gpu == "cpu":
        with pytest.raises(RuntimeError, match="out of bounds"):
            torch.compile(program, backend="cupola")(args[0], args[1] + 15)


def test_bags_and_their_gradients(gpu):
    ids, offsets = whole(gpu, 0, 11, 23), torch.tensor([0, 4, 4, 5, 17], device=gpu)
    shares = noise(gpu, 23)
    bags = {
        "weighted": lambda table: F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=shares).tanh(),
        "padded": lambda table: F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=3),
    }
    check_gradients(bags, noise(gpu, 11, 8))


def test_segments(gpu):
    def program(x, lengths, offsets):
        return {
            "mean": torch.segment_reduce(x * 2, "mean", lengths=lengths) + 1,
            "max": torch.segment_reduce(x, "max", offsets=offsets, initial=0.5),
        }

    lengths, offsets = torch.tensor([3, 0, 9, 1], device=gpu), torch.tensor([1, 4, 4, 12], device=gpu)
    x = noise(gpu, 13, 6)
    check(program, x, lengths, offsets)
    if gpu == "cpu":
        with pytest.raises(RuntimeError, match="offsets"):
            torch.compile(program, backend="cupola")(x, lengths + 1, offsets)
