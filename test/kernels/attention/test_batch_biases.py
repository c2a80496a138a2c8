"""A bias that all sequences look up alike, as in Swin and BEiT, which a block keeps from one sequence to the next."""

import contextlib
import dataclasses

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cupola
from conftest import needs_gpu
from host_cuda import has_nvrtc
from kernels.attention.cases import Sizes, added, assert_gradients_near, assert_near, attend, exact, placed, places
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
ENTRIES = 23
SHORT = Sizes(11, 1, 2, 49, 75, 32)


@contextlib.contextmanager
def crowded(where, sizes):
    """Gives queries, keys, values, a table and its indices, of more sequences than the device runs at once."""
    with placed(where, multiprocessors=1) as device:
        if where == "cuda":
            multiprocessors = torch.cuda.get_device_properties().multi_processor_count
            sizes = dataclasses.replace(sizes, batch=sizes.batch * multiprocessors - 1)
        table = torch.randn(ENTRIES, sizes.key_heads * sizes.group).to(device, sizes.dtype)
        yield *sizes.operands(device), table, torch.randint(-ENTRIES, ENTRIES, (sizes.queries, sizes.keys)).to(device)


def bias_of(table, index):
    return table[index].permute(2, 0, 1)[None]


def biased(q, k, v, table, index):
    return attend(q, k, v, bias_of(table, index))


def assert_kept(program, operands, **settings):
    kernels = cupola.explain(program, operands, **settings).kernels
    schedules = [kernel.schedule for kernel in kernels if kernel.kind == "attention"]
    assert {"sequences in turn" in schedule for schedule in schedules} == {True}, "\n".join(schedules)
    square = f"{operands[0].shape[2]}, {operands[1].shape[2]}]"
    stored = {tensor for kernel in kernels for tensor in kernel.writes if square in tensor}
    # Several sequences add up the bias's gradient in one copy.
    copies = range(1, operands[0].shape[0] // 4 + 1) if settings.get("backward") else ()
    assert stored <= {f"f32[{count}, {operands[0].shape[1]}, {square}" for count in copies}


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=needs_gpu)])
@pytest.mark.parametrize(
    ("sizes", "sm"),
    [
        (SHORT, 90),
        (Sizes(9, 2, 1, 64, 192, 64, torch.float16), 90),
        (Sizes(7, 1, 1, 16, 40, 32), 90),
        (Sizes(5, 2, 1, 70, 72, 128), 80),
        (Sizes(8, 1, 1, 49, 49, 32, torch.float32), 80),
        # More tiles than shared memory keeps.
        (Sizes(6, 1, 1, 40, 400, 64), 89),
        (Sizes(8, 1, 1, 40, 600, 64), 90),
    ],
    ids=str,
)
def test_it_is_looked_up_once_for_several_sequences_and_never_stored(sizes, sm, on_gpu):
    with crowded("cuda" if on_gpu else sm, sizes) as operands:
        wanted = exact(*operands[:3], bias_of(*operands[3:]))
        torch.testing.assert_close(
            compiled(biased)(*operands).double(), wanted, atol=max(torch.finfo(sizes.dtype).eps, 1e-5), rtol=1e-2
        )
        assert_kept(biased, operands)


@pytest.mark.parametrize("where", [90, GPU])
def test_a_tile_that_earlier_sequences_skipped_is_looked_up_when_one_needs_it(where):
    def mask_of(q, k, table, index):
        lengths = 5 + torch.arange(q.shape[0], device=q.device) * 67 % 150
        return bias_of(table, index) + added(q, places(k) < lengths[:, None, None, None], -torch.inf)

    def program(q, k, v, table, index):
        return attend(q, k, v, mask_of(q, k, table, index))

    with crowded(where, Sizes(24, 1, 2, 32, 160, 32)) as operands:
        q, k, v, *rest = operands
        assert_near(compiled(program)(*operands), exact(q, k, v, mask_of(q, k, *rest)))
        assert_kept(program, operands)


@pytest.mark.parametrize("where", [80, 90, GPU])
def test_both_backward_passes_keep_it(where):
    def program(q, k, v, table):
        return biased(q, k, v, table, index)

    with crowded(where, SHORT) as (*operands, index):
        assert_gradients_near(compiled(program), lambda q, k, v, table: exact(q, k, v, bias_of(table, index)), operands)
        with torch.enable_grad():
            assert_kept(program, [x.requires_grad_() for x in operands], backward=True)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("where", [90, GPU])
def test_a_score_function_with_two_look_ups_of_different_types(where):
    def score(s, b, h, i, j):
        return s * gains[index[i, j]] + table[index[i, j], h] + b % 2 * (j % 3) / 4

    def program(q, k, v):
        return flex_attention(q, k, v, score, blocks, enable_gqa=True)

    with crowded(where, dataclasses.replace(SHORT, batch=24)) as (*operands, table, index):
        gains = torch.rand(ENTRIES, device=index.device)
        blocks = create_block_mask(lambda b, h, i, j: j <= i + 20, None, None, *index.shape, index.device)
        assert_near(compiled(program)(*operands), program(*(x.double() for x in operands)))
        assert_kept(program, operands)


@pytest.mark.parametrize("where", [90, GPU])
def test_a_bias_of_each_sequences_own_is_not_kept(where):
    def mask_of(table, index, shifts):
        return table[(index + shifts[:, None, None]) % ENTRIES].permute(0, 3, 1, 2)

    with crowded(where, SHORT) as (q, k, v, table, index):
        rest = table, index, torch.arange(q.shape[0], device=q.device)
        ours = compiled(lambda q, k, v, *rest: attend(q, k, v, mask_of(*rest)))(q, k, v, *rest)
        assert_near(ours, exact(q, k, v, mask_of(*rest)))


@pytest.mark.parametrize("where", [90, GPU])
def test_a_sequence_has_the_same_bits_in_any_batch_of_dynamic_sizes(where):
    run = compiled(biased, dynamic=True, options={"batch_invariant": True})
    with crowded(where, SHORT) as (q, k, v, table, index):
        for keys in (75, 40):
            k, v, index = k[:, :, :keys], v[:, :, :keys], index[:, :keys]
            whole = run(q, k, v, table, index)
            assert_near(whole, exact(q, k, v, bias_of(table, index)))
            for batch in (1, 7):
                assert torch.equal(run(q[-batch:], k[-batch:], v[-batch:], table, index), whole[-batch:])


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("wrong", [ENTRIES, -ENTRIES - 1, 2**32])
def test_one_index_out_of_range_is_an_error(wrong, sm):
    with crowded(sm, SHORT) as operands:
        operands[4][-1, -1] = wrong
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            compiled(biased)(*operands)


@pytest.mark.parametrize("sm", [80, 90])
def test_its_kernels_spill_no_registers(sm):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    operands = [
        x.requires_grad_() for x in (*Sizes(64, 12, 1, 197, 197, 64).operands("cpu"), torch.randn(9, 12).bfloat16())
    ]
    report = cupola.explain(biased, (*operands, torch.zeros(197, 197).long()), target=f"sm_{sm}", backward=True)
    assert [kernel.spilled_bytes for kernel in report.kernels if kernel.kind == "attention"] == [0, 0, 0]
