"""The matmuls that only batch_invariant asks for: every dense one on the CPU, and those in fp32 on a GPU."""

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
INVARIANT = {"batch_invariant": True}
ODD = Sizes(37, 75, 141, torch.float32)


@contextlib.contextmanager
def placed(where, multiprocessors=2):
    """Gives the tensors' device. A number is a GPU that the host imitates."""
    with imitating(where, multiprocessors=multiprocessors) if isinstance(where, int) else contextlib.nullcontext():
        yield "cuda" if where == "cuda" else "cpu"


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    # Setting that sets these too, and Dynamo's guards tell "ieee" from the default.
    backends = {
        backend: backend.fp32_precision for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
    }
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision(before)
    for backend, precision in backends.items():
        backend.fp32_precision = precision


def check(name, sizes, where, **settings):
    program = PROGRAMS[name]
    with placed(where, **settings) as device:
        operands = program.operands(replace(sizes, device=device))
        assert_agrees(compiled(program.fn, options=INVARIANT), program, operands)
        report = cupola.explain(program.fn, operands, options=INVARIANT)
    assert report.library_calls == []
    return report.kernels


@pytest.mark.parametrize("where", ["cpu", 90, GPU])
@pytest.mark.parametrize(("name", "across"), [("bias_residual", False), ("batched", True)])
def test_odd_sizes_in_either_layout_take_an_epilogue(name, across, where):
    (kernel,) = check(name, replace(ODD, tokens_across=across, weights_across=across), where)
    assert kernel.kind == "matmul"


@pytest.mark.parametrize(("where", "across"), [("cpu", False), ("cpu", True)])
def test_bfloat16_of_an_odd_depth(where, across):
    check("plain", replace(ODD, dtype=torch.bfloat16, tokens_across=across, weights_across=across), where)


@pytest.mark.parametrize(
    ("where", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        ("cpu", torch.float16),
        (90, torch.float32),
        pytest.param("cuda", torch.float32, marks=needs_gpu),
    ],
    ids=str,
)
def test_a_token_has_the_same_bits_in_any_batch_and_layout(where, dtype):
    with placed(where) as device:
        x, w = torch.randn(300, 260, device=device).to(dtype), torch.randn(80, 260, device=device).to(dtype)
        ours = compiled(F.linear, options=INVARIANT, dynamic=True)
        whole = ours(x, w)
        torch.testing.assert_close(whole, F.linear(x.double(), w.double()).to(dtype), rtol=1e-2, atol=1e-3)
        assert_same_bits([ours(x[-21:], w), ours(x[:1], w.T.contiguous().T)], [whole[-21:], whole[:1]])


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["bias_residual", "halves", "siblings", "batched"])
@pytest.mark.parametrize(("tokens", "depth"), [(1, 64), (5, 1856)])
def test_few_tokens_take_short_tiles(tokens, depth, name, where):
    (kernel,) = check(name, Sizes(tokens, 192, depth), where, multiprocessors=64)
    assert "on mma.sync" in kernel.schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [72, 200])
def test_a_short_tile_has_the_bits_of_a_tall_one(features, dtype, where):
    with placed(where, multiprocessors=8) as device:
        x, w = (torch.randn(rows, 704, device=device).to(dtype) for rows in (70, features))
        ours = compiled(F.linear, options=INVARIANT)
        assert_same_bits([ours(x[:1], w), ours(x[-16:], w)], [ours(x, w)[:1], ours(x, w)[-16:]])


def test_a_gathered_weight_is_summed_alike_for_few_tokens_and_many():
    def program(x, w, chosen):
        return torch.bmm(x[:, None], w[chosen].mT)

    x, w, chosen = torch.randn(12, 200), torch.randn(3, 20, 200), torch.randint(3, (12,))
    ours = compiled(program, options=INVARIANT)
    assert_same_bits([ours(x[:1], w, chosen[:1])], [ours(x, w, chosen)[:1]])


def test_a_bias_is_rounded_alike_whether_or_not_the_input_is_contiguous():
    x, w, bias = (torch.randn(shape).bfloat16() for shape in [(3, 5, 64), (64, 64), (64,)])
    ours = compiled(lambda x: F.linear(x[:, -2:], w, bias), options=INVARIANT)
    assert_same_bits([ours(x[:1])], [ours(x)[:1]])


def test_a_matrix_times_a_vector_has_the_bits_of_a_linear_layer():
    w, x = torch.randn(70, 200), torch.randn(9, 200)
    assert_same_bits([compiled(torch.mv, options=INVARIANT)(w, x[0])], [compiled(F.linear, options=INVARIANT)(x, w)[0]])


def experts(x, order, w, ends):
    rows = torch._grouped_mm(x[order], w.mT, ends)
    return torch.where(torch.arange(len(order), device=x.device)[:, None] < ends[-1], rows, 7)


@pytest.mark.parametrize(("where", "dtype"), [("cpu", torch.bfloat16), (75, torch.bfloat16)], ids=str)
def test_experts_gather_their_tokens_and_may_have_none(where, dtype):
    with placed(where):
        sizes = Sizes(50, 24, 72, dtype)
        ends = torch.tensor([0, 3, 3, 300, 320], dtype=torch.int32)
        x, order, w = sizes.x(), torch.randint(50, (326,)), sizes.w(len(ends))
        ours = compiled(experts, options=INVARIANT)
        assert torch.equal(ours(x, order, w, ends), experts(x, order, w, ends))
        assert cupola.explain(experts, (x, order, w, ends), options=INVARIANT).library_calls == []
        order[7] = 50
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            ours(x, order, w, ends)


@pytest.mark.parametrize("where", [80, GPU])
@pytest.mark.usefixtures("tf32")
def test_float32_follows_torchs_switch_for_tf32(where):
    with placed(where) as device:
        # With 11 bits, the first of these rounds up and the second down.
        x = torch.tensor([1 + 2**-11 + 2**-12, 1 + 2**-12], device=device).repeat(65)[:, None] * torch.eye(
            130, device=device
        )
        w = Sizes(1, 70, 130, torch.float32, device).w()
        rounded = torch.tensor([1 + 2**-10, 1], device=device).repeat(65)[:, None] * w.T
        ours = compiled(F.linear, options=INVARIANT, dynamic=True)
        assert torch.equal(ours(x, w), rounded)
        assert torch.equal(ours(x[:3], w), rounded[:3])
        torch.set_float32_matmul_precision("highest")
        assert torch.equal(ours(x[:3], w), x.diagonal()[:3, None] * w.T[:3])


@pytest.mark.parametrize(
    ("sm", "tokens", "as_tf32"), [(75, 4096, False), (90, 4096, False), (90, 1, False), (80, 4096, True)]
)
def test_kernels_compile_without_spills(sm, tokens, as_tf32, request):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    if as_tf32:
        request.getfixturevalue("tf32")
    program = PROGRAMS["bias_residual"]
    operands = program.operands(Sizes(tokens, 1024, 512, torch.float32))
    (kernel,) = cupola.explain(program.fn, operands, options=INVARIANT, target=f"sm_{sm}").kernels
    assert ("TF32" in kernel.schedule) == as_tf32
    log = nvrtc_log(kernel.source, sm)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.mark.parametrize(
    ("sizes", "is_ours"),
    [((8, 64, 64), True), ((256, 256, 256), True), ((1, 1024, 64), False), ((512, 256, 256), False)],
)
def test_a_small_product_in_float32_is_ours_and_exact_by_default(sizes, is_ours, tf32):
    tokens, depth, features = sizes
    args = torch.randn(tokens, depth), torch.randn(features, depth)
    report = cupola.explain(lambda x, w: F.linear(x, w).relu(), args, target="sm_90")
    assert report.library_calls == ([] if is_ours else ["aten::mm"])
    assert ("in fp32" in report.kernels[0].schedule) == is_ours
