"""The text that GPUs get, run on the host."""

import pytest
import torch
import torch.nn.functional as F

import cupola
from cases.builders import BUILDERS, run
from host_cuda import imitating
from kernels.programs import PROGRAMS, assert_agrees_with_eager, assert_same_bits, randn, row_and_column_sums
from python.helpers import compiled


def run_on(program, *, dynamic=False, **gpu):
    # With one multiprocessor, small tensors are offered the schedules of large ones.
    with imitating(multiprocessors=1, **gpu) as report:
        torch.manual_seed(0)
        operands = program.operands()
        results = compiled(program, dynamic=dynamic)(*operands)
    return operands, results, report


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_schedule_gives_the_same_right_answer(name):
    program = PROGRAMS[name]
    operands, results, report = run_on(program)
    assert report.families >= program.families
    assert_agrees_with_eager(results, program, operands)
    for variant in range(1, report.most_variants):
        assert_same_bits(run_on(program, variant=variant)[1], results)
    assert_same_bits(run_on(program, sm=80, wide=True)[1], results)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "pointwise"])
def test_symbolic_sizes_change_no_bit(name):
    assert_same_bits(run_on(PROGRAMS[name], dynamic=True)[1], run_on(PROGRAMS[name])[1])


@pytest.mark.parametrize("name", ["pointwise", "odd_rows", "scans", "many_tensors"])
def test_nothing_beside_a_tensor_is_read_if_torch_does_not_round_allocations(name, monkeypatch):
    usual = run_on(PROGRAMS[name])[1]
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    assert_same_bits(run_on(PROGRAMS[name])[1], usual)


@pytest.mark.parametrize(("name", "sm", "family"), [("block_rows", 90, "looped"), ("cluster_rows", 80, "split")])
def test_rows_that_are_not_held_are_among_the_variants(name, sm, family):
    assert family in run_on(PROGRAMS[name], sm=sm, variant=1)[2].families


def test_odd_rows_may_be_updated_in_place_on_their_way_through_shared_memory():
    def program(x):
        x[1:-1].sub_(x[1:-1].amax(-1, keepdim=True))

    with imitating():
        x = randn(39, 77, dtype=torch.bfloat16)
        wanted = x.clone()
        program(wanted)
        compiled(program)(x)
        assert torch.equal(x, wanted)
        assert "through shared memory" in cupola.explain(program, (x,)).kernels[0].schedule


@pytest.mark.parametrize(("length", "axis"), [(5, 1), (700, 1), (700, 0), (20001, 1), (131081, 1)])
def test_exponentials_summed_in_one_pass_keep_infinities_and_nans(length, axis):
    def program(x):
        sums = x.log_softmax(axis), x.logsumexp(axis), (x - x.amax(axis, keepdim=True)).exp().sum(axis)
        return (*sums, x.softmax(axis)) if length > 1 << 17 else sums

    with imitating():
        x = randn(8, length) * 20
        x[0], x[1, :-1], x[2, 1], x[3, 2], x[4, ::2] = -torch.inf, -torch.inf, torch.inf, torch.nan, torch.inf
        x[5], x[6] = torch.finfo(x.dtype).min, x[6].sort().values
        x = x if axis == 1 else x.T.contiguous()
        torch.testing.assert_close(compiled(program)(x), program(x), equal_nan=True)
    assert not any("= Sum<" in kernel.source for kernel in cupola.explain(program, (x,), target="sm_90").kernels)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_totals_of_no_rows_are_zero():
    def program(x, keep):
        return row_and_column_sums(x[keep].flatten(0, 1))

    x = randn(600, 4, 512)
    with imitating() as report:
        ours = compiled(program)
        for keep in (torch.arange(600) < 2, torch.arange(600) < 0):
            torch.testing.assert_close(ours(x, keep), program(x, keep))
    assert "column" not in report.families


def test_one_program_serves_changing_sizes_and_alignment():
    def program(x):
        return x.softmax(1), x.sum(0), (x.T + 1).contiguous()

    with imitating():
        ours = compiled(program, dynamic=True)
        for rows, columns, skew in [(20, 64, 0), (20, 64, 1), (300, 33, 0), (2, 1500, 3)]:
            x = randn(rows, columns, skew=skew)
            assert_agrees_with_eager(ours(x), program, [x])


@pytest.mark.parametrize("dynamic", [False, True])
def test_rotating_queries_and_keys_is_one_kernel(dynamic):
    def program(qk, table, positions):
        cos, sin = table[positions].unsqueeze(1).chunk(2, -1)
        halves = (part.unflatten(1, (-1, 32)).chunk(2, -1) for part in qk.split([128, 64], 1))
        return [torch.cat([low * cos - high * sin, high * cos + low * sin], -1) for low, high in halves]

    with imitating():
        ours, table = compiled(program), randn(9, 32, dtype=torch.bfloat16)
        for tokens in (7, 16):
            operands = randn(tokens, 192, dtype=torch.bfloat16), table, torch.randint(9, (tokens,))
            if dynamic:
                torch._dynamo.mark_dynamic(operands[0], 0)
                torch._dynamo.mark_dynamic(operands[2], 0)
            assert_same_bits(ours(*operands), program(*operands))
    assert len(cupola.explain(program, operands, target="sm_90").kernels) == 1


def test_random_numbers_are_the_cpu_kernels():
    def program(x):
        return torch.nn.functional.dropout(x, 0.3), torch.rand(9, 7).T.contiguous()

    x = randn(1001)
    torch.manual_seed(1)
    on_cpu = compiled(program)(x)
    with imitating():
        torch.manual_seed(1)
        assert_same_bits(compiled(program)(x), on_cpu)


def test_a_checkpoint_draws_again_what_it_drew():
    def block(x):
        return torch.nn.functional.dropout(x @ x.T, 0.5).sin()

    def result_and_gradient(program):
        torch.manual_seed(1)
        y = compiled(program)(x)
        return y, *torch.autograd.grad(y.sum(), x)

    x = (randn(36, 20) / 4).requires_grad_()
    on_cpu = result_and_gradient(block)
    with imitating():
        recomputed = result_and_gradient(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))
    torch.testing.assert_close(recomputed, on_cpu, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("program", [torch.neg, lambda x: x[::3] + 1], ids=["vectors", "elements"])
def test_the_host_run_traps_an_access_past_the_end(program):
    with imitating():
        x = randn(400)
        ours = compiled(program)
        ours(x)
        x.untyped_storage().resize_(399 * 4)
        with pytest.raises(RuntimeError, match="outside the kernel's tensors"):
            ours(x)


@pytest.mark.parametrize("builder", BUILDERS["edge_cases"], ids=lambda builder: builder.__name__)
def test_edge_case(builder):
    with imitating(), torch._dynamo.config.patch(run.DYNAMO_SETTINGS):
        run.run_case(builder, "cupola", "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_row_divided_by_its_scale_is_exact_at_every_size(dtype):
    def program(x, scale):
        quotient = x / scale
        if dtype == torch.int8:
            return quotient.round().clamp(-127, 127).to(dtype)
        return quotient if dtype == torch.float32 else quotient.clamp(-448, 448).to(dtype)

    torch.manual_seed(0)
    powers = torch.tensor([-140.0, -110, -70, -45, -8, 0, 6, 45, 70, 120]).exp2()
    x = torch.randn(10, 10, 256) * powers[:, None, None]
    x[..., :4] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf])
    scale = (torch.rand(10, 10, 1) + 1) * powers[:, None]
    with imitating():
        assert_same_bits([compiled(program)(x, scale)], [program(x, scale)])


def test_ranges_settle_no_check_of_another_branch_and_no_huge_index():
    def program(x, chosen):
        return torch.where(torch.arange(10) < 16, x, x[chosen])

    x = torch.randn(10)
    with imitating():
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            compiled(program)(x, torch.full((10,), 99))
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            compiled(lambda x: x[torch.arange(10) + 2**32])(x)
        assert torch.equal(compiled(lambda x: x[(torch.arange(10) + 2**32).int() - 10])(x), x)


def test_a_log_sum_exp_has_its_own_bits_before_a_matmul():
    def program(x, w):
        total = x.float().logsumexp(-1, True)
        return F.linear((x.float() - total).bfloat16(), w), total

    torch.manual_seed(0)
    rows, w = randn(100, 2, 1024, dtype=torch.bfloat16), randn(16, 1024, dtype=torch.bfloat16)
    with imitating():
        fused, alone = compiled(program), compiled(lambda x: x.float().logsumexp(-1, True))
        assert_same_bits([torch.stack([fused(x, w)[1] for x in rows])], [alone(rows)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_tensors_may_be_freed_on_the_other_side_of_a_host_run():
    x = torch.randn(64, 64)
    packed = x.to_mkldnn()
    with imitating():
        packed = packed.to_dense().to_mkldnn()
    assert torch.equal(packed.to_dense(), x)
    del packed
