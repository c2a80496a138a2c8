"""Dense matmuls on a GPU, and through the host run of the CUDA text."""

import contextlib
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import cupola
from conftest import needs_gpu
from host_cuda import has_nvrtc, imitating, nvrtc_log
from kernels.matmul.products import PROGRAMS, Sizes, assert_agrees
from kernels.programs import assert_same_bits
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
MANY, FEW, HANDFUL = Sizes(200, 192, 136), Sizes(13, 192, 520), Sizes(2, 192, 520)


@pytest.fixture(autouse=True)
def _ours(monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "cupola")


@contextlib.contextmanager
def placed(where, **settings):
    """Gives the tensors' device. Two multiprocessors make each block take several tiles."""
    with contextlib.nullcontext() if where == "cuda" else imitating(where, **{"multiprocessors": 2, **settings}):
        yield "cuda" if where == "cuda" else "cpu"


def check(name, sizes, where, kinds=("matmul",), **settings):
    program = PROGRAMS[name]
    with placed(where, **settings) as device:
        operands = program.operands(replace(sizes, device=device))
        assert_agrees(compiled(program.fn), program, operands)
        report = cupola.explain(program.fn, operands)
    assert (tuple(kernel.kind for kernel in report.kernels), report.library_calls) == (kinds, [])
    return report.kernels[kinds.index("matmul")]


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", PROGRAMS)
def test_many_tokens_take_their_neighbours(name, where):
    kernel = check(name, MANY, where, ("persistent", "matmul") if name == "normed" else ("matmul",))
    assert "tiles of" in kernel.schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["batch_norm", "bias_residual", "gated"])
def test_a_shallow_product_hands_tiles_over_while_others_are_finished(name, where):
    kernel = check(name, Sizes(100_100 if where == "cuda" else 1500, 144, 24), where)
    assert "2 tiles being finished" in kernel.schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize(("name", "depth"), [("bias_residual", 16), ("bias_residual", 144), ("gated", 72)])
def test_weights_that_every_tile_has_stay_in_their_stages(name, depth, where):
    kernel = check(name, Sizes(300_100 if where == "cuda" else 3100, 24, depth), where)
    assert "weights kept" in kernel.schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_handful_of_tokens_take_their_neighbours(name, where):
    kernel = check(name, HANDFUL, where, ("matmul", "column") if name == "column_sums" else ("matmul",))
    assert "tokens in a block" in kernel.schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["siblings", "added", "into_cache", "batched", "in_place", "whole_addend"])
def test_few_tokens_take_their_neighbours_in_short_tiles(name, where):
    assert re.search("tiles of (16|32) by", check(name, FEW, where, multiprocessors=132).schedule)


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize(("tokens_across", "weights_across"), [(False, True), (True, False), (True, True)])
def test_operands_in_either_layout(where, tokens_across, weights_across):
    sizes = replace(MANY, dtype=torch.float16, tokens_across=tokens_across, weights_across=weights_across)
    assert "by threads" not in check("gated", sizes, where).schedule


@pytest.mark.parametrize("sm", [80, 86])
@pytest.mark.parametrize("name", ["bias_residual", "added", "column_sums"])
def test_tiles_without_warp_groups(name, sm):
    assert "mma.sync" in check(name, MANY, sm).schedule


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize(
    "sizes",
    [
        Sizes(2, 72, 2056),
        Sizes(16, 72, 2056),
        Sizes(50, 200, 2048, torch.float16),
        Sizes(1, 136, 2048, weights_across=True),
    ],
    ids=lambda sizes: str(sizes.tokens),
)
def test_few_tokens_cut_a_long_depth_into_slices(sizes, where):
    assert "1 slice" not in check("bias_residual", sizes, where, multiprocessors=132).schedule


@pytest.mark.parametrize("where", [90, GPU])
def test_few_tiles_of_many_tokens_cut_a_long_depth_into_slices(where):
    sizes = Sizes(136, 64, 4096, tokens_across=True, weights_across=True)
    assert " slices" in check("gated", sizes, where, multiprocessors=132).schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("tokens", [2, 5, 131])
def test_a_later_call_may_have_any_address_and_stride(where, tokens):
    def inside(rows, columns, pitch, skip):
        room = torch.full((rows + 9, pitch), torch.nan, device=device, dtype=torch.bfloat16)
        return room[1 : rows + 1, skip : skip + columns].copy_(torch.randint(-1, 2, (rows, columns)))

    def program(x, w):
        return (x @ w).relu() + 1

    with placed(where) as device:
        ours = compiled(program)
        for pitch, skip in (88, 8), (88, 3), (85, 0):
            operands = inside(tokens, 75, pitch, skip), inside(75, 69, pitch, skip)
            assert torch.equal(ours(*operands), program(*operands))


@pytest.mark.parametrize("where", [90, GPU])
def test_one_graph_serves_every_number_of_tokens(where):
    program = PROGRAMS["gated"]
    with placed(where) as device:
        ours = compiled(program.fn, dynamic=True)
        for tokens in 150, 2, 33, 65:
            assert_agrees(ours, program, program.operands(Sizes(tokens, 64, 128, device=device)))


@pytest.mark.parametrize("where", [90, GPU])
def test_the_product_is_rounded_before_its_epilogue(where):
    def program(x, w):
        return F.linear(x, w).float() - 512

    with placed(where) as device:
        sizes = Sizes(70, 64, 128, device=device)
        operands = sizes.x().abs() * 3, sizes.w().abs() * 3
        assert torch.equal(compiled(program)(*operands), program(*operands))


@pytest.mark.parametrize("where", [90, GPU])
def test_a_fused_norm_or_column_sum_changes_no_bit(where):
    def norm(x):
        return F.rms_norm(x, x.shape[-1:])

    def product(x, w):
        return F.linear(x, w).float().square()

    with placed(where) as device:
        x, w = torch.randn(2, 2056, device=device).bfloat16(), torch.randn(24, 2056, device=device).bfloat16()
        assert_same_bits(
            [compiled(lambda x, w: F.linear(norm(x), w))(x, w)], [compiled(F.linear)(compiled(norm)(x), w)]
        )
        x, w = torch.randn(600, 64, device=device).bfloat16(), torch.randn(64, 64, device=device).bfloat16()
        fused = compiled(lambda x, w: product(x, w).sum(0))(x, w)
        assert_same_bits([fused], [compiled(lambda y: y.sum(0))(compiled(product)(x, w))])


@pytest.mark.parametrize("where", [90, GPU])
def test_batch_invariant_gives_a_token_the_same_bits_in_any_batch(where):
    with placed(where, multiprocessors=132) as device:
        x, w = torch.randn(140, 1544, device=device).bfloat16(), torch.randn(64, 1544, device=device).bfloat16()
        ours = compiled(F.linear, options={"batch_invariant": True})
        assert_same_bits([ours(x[:1], w), ours(x[:20], w)], [ours(x, w)[:1], ours(x, w)[:20]])


def test_an_index_out_of_range_in_an_epilogue_is_an_error():
    program = PROGRAMS["into_cache"]
    with placed(90):
        *operands, slots = program.operands(MANY)
        slots[-1] = MANY.tokens + 5
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            compiled(program.fn)(*operands, slots)


def experts(x, order, w, ends):
    gate, up = torch._grouped_mm(x[order // 2], w.mT, ends).chunk(2, -1)
    return torch.where(torch.arange(len(order), device=x.device)[:, None] < ends[-1], gate.relu() * up, 7)


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize("ends", [(0, 3, 3, 14, 20), (0, 150, 150, 290, 300), (*range(2, 80, 2),)], ids=len)
def test_experts_gather_their_tokens_and_may_have_none(where, ends):
    rows = ends[-1] + 6
    with placed(where) as device:
        sizes = Sizes(rows // 2, 128, 72, device=device)
        ends = torch.tensor(ends, dtype=torch.int32, device=device)
        operands = sizes.x(), torch.randperm(rows, device=device), sizes.w(len(ends)), ends
        assert torch.equal(compiled(experts)(*operands), experts(*operands))
        report = cupola.explain(experts, operands)
    assert ([kernel.kind for kernel in report.kernels], report.library_calls) == (["matmul"], [])


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize(
    ("tokens", "for_each_row", "rough"), [(4, True, False), (144, True, False), (144, False, True)]
)
def test_scaled_products_of_fp8_take_an_epilogue(where, tokens, for_each_row, rough):
    def program(x, w, of_x, of_w, bias):
        return torch._scaled_mm(x, w.T, of_x, of_w, bias, out_dtype=torch.bfloat16, use_fast_accum=rough).relu()

    with placed(where) as device:
        sizes = Sizes(tokens, 80, 272, device=device)
        x, w, bias = sizes.x(), sizes.w(), sizes.signs(80)
        shapes = [(tokens, 1), (1, 80)] if for_each_row else [(), ()]
        scales = [torch.randint(-2, 3, shape, device=device).float().exp2() for shape in shapes]
        operands = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), *scales, bias
        want = (x.float() @ w.float().T * scales[0] * scales[1] + bias).bfloat16().relu()
        assert torch.equal(compiled(program)(*operands), want)
        if where == "cuda" or not for_each_row:  # explain also runs torch's operator, which on the CPU takes one scale.
            assert [kernel.kind for kernel in cupola.explain(program, operands).kernels] == ["matmul"]


@pytest.mark.parametrize("sm", [80, 86, 90, 100, 120])
def test_kernels_compile_without_spills(sm):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    cases = [
        ("gated", Sizes(4096, 2048, 1024)),
        ("bias_residual", Sizes(4096, 2048, 1024)),
        ("siblings", Sizes(4096, 2048, 1024)),
        ("into_cache", Sizes(4096, 2048, 1024)),
        ("gated", Sizes(16, 8192, 2048)),
        ("plain", Sizes(16, 2048, 8256)),
    ]
    for name, sizes in [*cases, ("normed", Sizes(1, 2048, 2048))]:
        (kernel,) = cupola.explain(PROGRAMS[name].fn, PROGRAMS[name].operands(sizes), target=f"sm_{sm}").kernels
        log = nvrtc_log(kernel.source, sm)
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, f"{name}:\n{log}"
        assert "Performance Loss" not in log


def test_a_transposed_store_of_many_tokens_is_no_epilogue(monkeypatch):
    monkeypatch.delenv("CUPOLA_MATMUL")
    args = torch.zeros(64, 128, 64).bfloat16(), torch.zeros(512, 64).bfloat16()
    kinds = [
        [step.kind for step in cupola.explain(program, args, target="sm_90").steps]
        for program in (lambda x, w: F.linear(x, w).relu(), lambda x, w: F.linear(x, w).relu().mT.contiguous())
    ]
    assert kinds[0] == ["matmul"]
    assert kinds[1][-1] == "tiled"


def test_a_gate_joins_the_products_that_it_reads_through_views():
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    operands = [torch.randn(sizes).bfloat16() for sizes in [(1, 1, 256), (512, 256), (512, 256), (256, 512)]]
    first, _ = cupola.explain(mlp, operands, target="sm_90").kernels
    assert first.writes == ("bf16[1, 1, 512]",)
