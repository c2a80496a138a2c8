"""Matmuls with a fused prologue, on each device and through the host run of the CUDA text."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from bench.weight_formats import FORMATS, Layer

import cupola
from backend.comparison import noise, whole
from conftest import needs_gpu
from host_cuda import has_nvrtc, imitating, nvrtc_log
from kernels.programs import assert_same_bits
from python.helpers import compiled

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(params=["cpu", "sm_90", "cuda"])
def place(request):
    """The tensors' device."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with imitating() if request.param == "sm_90" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def layer(name, device, dtype=BF16, features=40, columns=768, group=64):
    with torch.device(device):
        tensors, weight = FORMATS[name](Layer(features, columns, group, dtype))
    return lambda x, *tensors: F.linear(x, weight(*tensors)), tensors, weight(*tensors)


def assert_is_product(got, x, weight):
    """Only the order of the fp32 additions is free, and the one rounding."""
    x, weight = x.double(), weight.double().mT
    exact = x @ weight
    allowed = exact.abs() * torch.finfo(got.dtype).eps * 0.51 + x.abs() @ weight.abs() * 2**-20 + 2**-24
    assert ((got - exact).abs() <= allowed).all()


def assert_is_one_kernel(fn, *args, **settings):
    report = cupola.explain(fn, args, **settings)
    assert ([kernel.kind for kernel in report.kernels], report.library_calls) == (["matmul"], [])


@pytest.mark.parametrize(("number", "name"), list(enumerate(FORMATS)), ids=list(FORMATS))
def test_each_format_is_one_right_kernel(place, number, name):
    dtype = (BF16, FP16)[number % 2]
    fn, tensors, weight = layer(name, place, dtype)
    x = noise(place, (1, 11, 37)[number % 3], 768, dtype=dtype)
    assert_is_product(compiled(fn)(x, *tensors), x, weight)
    assert_is_one_kernel(fn, x, *tensors)


def test_a_table_may_be_made_of_parts(place):
    def weight(codes, negative, positive):
        return torch.cat([negative, positive])[(codes & 15).long()]

    codes = torch.randint(0, 256, (128, 256), dtype=torch.uint8, device=place)
    tensors = codes, *(noise(place, 8, dtype=BF16) for _ in range(2))
    fn, x = lambda x, *tensors: F.linear(x, weight(*tensors)), noise(place, 4, 256, dtype=BF16)
    assert_is_product(compiled(fn)(x, *tensors), x, weight(*tensors))
    assert_is_one_kernel(fn, x, *tensors)


SECTIONS = {
    "quarters": lambda w: torch.cat([(w >> shift) & 3 for shift in (0, 2, 4, 6)], 1),
    "shifted_halves": lambda w: ((w[:, None] >> 4 * torch.arange(2, device=w.device)[:, None]) & 15).flatten(1),
    "thirds": lambda w: torch.cat([w & 3, (w >> 2) & 7, w >> 5], 1),
}


@pytest.mark.parametrize(("name", "width"), [*((name, 208) for name in SECTIONS), ("quarters", 75)])
def test_sections_of_a_row_may_share_their_bytes(place, name, width):
    codes = torch.randint(0, 256, (40, width), dtype=torch.uint8, device=place)
    weight = SECTIONS[name](codes).to(BF16)
    fn, x = lambda x, codes: F.linear(x, SECTIONS[name](codes).to(BF16)), noise(place, 3, weight.shape[1], dtype=BF16)
    product = compiled(fn)(x, codes)
    assert_is_product(product, x, weight)
    torch.compiler.reset()
    assert torch.equal(compiled(fn, dynamic=True)(x, codes), product)


def test_halves_of_a_row_load_their_bytes_once():
    fn, tensors, _ = layer("int4_halves", "cpu")
    (kernel,) = cupola.explain(fn, (noise("cpu", 5, 768, dtype=BF16), *tensors), target="sm_90").kernels
    assert len(re.findall(r"Packed<u8, \d+> of", kernel.source)) == 1


@pytest.mark.parametrize("name", ["int4_gptq", "int4_halves", "nf4"])
def test_weights_with_symbolic_sizes(place, name):
    fn, tensors, weight = layer(name, place, columns=320)
    x = noise(place, 3, 320, dtype=BF16)
    assert_is_product(compiled(fn, dynamic=True)(x, *tensors), x, weight)
    assert_is_one_kernel(fn, x, *tensors, dynamic=True)


def test_one_program_serves_every_size_of_group(place):
    fn = layer("int4", place)[0]
    run = compiled(fn, dynamic=True)
    before = cupola.stats()["programs_built"]
    for group in (64, 96, 48, 6):
        _, tensors, weight = layer("int4", place, group=group)
        x = noise(place, 3, 768, dtype=BF16)
        assert_is_product(run(x, *tensors), x, weight)
    assert cupola.stats()["programs_built"] - before == 1


def test_a_group_of_symbolic_size_shares_the_load_of_its_scale():
    fn, tensors, _ = layer("int4", "cpu")
    (kernel,) = cupola.explain(fn, (noise("cpu", 3, 768, dtype=BF16), *tensors), dynamic=True, target="sm_90").kernels
    assert "Packed<bf16, 1> of" in kernel.source


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("name", ["int8", "uint8_zero_point", "int4_signed_high_first", "int4_gptq"])
def test_weights_have_eagers_bits(place, name, dtype):
    fn, tensors, weight = layer(name, place, dtype, features=32, columns=128)
    for half in torch.eye(128, device=place, dtype=dtype).chunk(2):
        assert torch.equal(compiled(fn)(half, *tensors), half @ weight.T)


@pytest.mark.parametrize(
    ("name", "features", "columns", "group"),
    [("int8", 131, 333, 1), ("int8_columns_first", 267, 77, 1), ("int4", 3, 630, 42), ("nf4", 1, 6, 6)],
)
def test_sizes_that_divide_by_nothing(place, name, features, columns, group):
    fn, tensors, weight = layer(name, place, BF16, features, columns, group)
    x = noise(place, 5 * columns + 1, dtype=BF16)[1:].view(5, columns)
    assert_is_product(compiled(fn)(x, *tensors), x, weight)


@pytest.mark.parametrize("name", ["int4", "int8_columns_first"])
def test_a_row_has_the_same_bits_among_any_others(place, name):
    fn, tensors, weight = layer(name, place, columns=1088)
    x = noise(place, 200, 1088, dtype=BF16)
    run = compiled(fn, dynamic=True, options={"batch_invariant": True})
    everything = run(x, *tensors)
    assert_is_product(everything, x, weight)
    assert_is_one_kernel(fn, x, *tensors, dynamic=True, options={"batch_invariant": True})
    for rows in (slice(7, 8), slice(60, 73)):
        assert torch.equal(run(x[rows], *tensors), everything[rows])


@pytest.mark.parametrize("rows", [9, 40])
def test_every_cuda_schedule_gives_the_same_bits(rows):
    fn, tensors, _ = layer("int4", "cpu", features=136, columns=1600)
    x = noise("cpu", rows, 1600, dtype=BF16)

    def run_on(**gpu):
        with imitating(**gpu) as report:
            return compiled(fn)(x.clone(), *(tensor.clone() for tensor in tensors)), report

    first, report = run_on()
    for variant in range(1, report.most_variants):
        assert_same_bits(run_on(variant=variant)[0], first)
    assert_same_bits(run_on(sm=80, wide=True)[0], first)


@pytest.mark.parametrize("gpu_place", ["sm_90", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("name", "features", "columns"),
    [("int4", 1416, 2368), ("int8", 712, 832), ("int4_halves", 360, 1024), ("nf4", 1416, 512), ("int4_gptq", 40, 768)],
)
def test_slices_that_are_warps_of_a_block_give_the_same_bits(gpu_place, name, features, columns):
    device = "cuda" if gpu_place == "cuda" else "cpu"
    fn, tensors, weight = layer(name, device, features=features, columns=columns)
    x = noise(device, 5, columns, dtype=BF16)
    with imitating() if gpu_place == "sm_90" else contextlib.nullcontext():
        *early, usual = (compiled(fn, dynamic=False)(x[:rows].clone(), *tensors) for rows in (1, 2, 4, 5))
    assert_is_product(usual, x, weight)
    for result in early:
        assert_same_bits(result, usual[: len(result)])


@pytest.mark.parametrize(("rows", "is_early"), [(1, True), (4, True), (5, False)])
def test_a_small_weight_is_fetched_before_the_wait(rows, is_early):
    fn, tensors, _ = layer("int4", "cpu", features=2048, columns=2048)
    (kernel,) = cupola.explain(fn, (noise("cpu", rows, 2048, dtype=BF16), *tensors), target="sm_90").kernels
    before_wait, _ = kernel.source[kernel.source.index(kernel.name + "(") :].split("wait_for_predecessor")
    assert ("fetch_piece" in before_wait) == is_early
    assert ("clusters" in kernel.schedule) != is_early


def test_a_slice_with_only_the_last_columns_still_has_the_norm():
    fn, tensors, _ = layer("int8", "cpu", features=264, columns=1120)
    x = noise("cpu", 1, 1120, dtype=BF16)

    def normed(x, *tensors):
        return fn(F.rms_norm(x, (1120,)), *tensors)

    with imitating(80):
        result = compiled(normed, dynamic=False)(x, *tensors)
    assert_is_one_kernel(normed, x, *tensors, target="sm_80")
    wanted = normed(x, *tensors).float()
    assert (result - wanted).norm() <= torch.finfo(BF16).eps * wanted.norm()


def test_both_prologues_and_the_epilogue_fuse(place):
    def fn(x, smooth, w, scale, bias, residual):
        weight = F.pad(w, (0, 7)).to(x.dtype) * scale
        return F.relu(F.linear(x * smooth, weight, bias)) * 2 + residual

    x, smooth, *rest = (noise(place, *shape, dtype=BF16) / 8 for shape in [(2, 3, 96), [96], (24, 1), [24], (2, 3, 24)])
    args = x, smooth, whole(place, -128, 128, 24, 89, dtype=torch.int8), *rest
    torch.testing.assert_close(compiled(fn)(*args), fn(*args), atol=2e-2, rtol=1.6e-2)
    assert_is_one_kernel(fn, *args)


@pytest.mark.parametrize("weight_first", [False, True])
def test_batches_with_the_weight_on_either_side(place, weight_first):
    def fn(x, w, scale):
        weight = w.to(x.dtype) * scale
        return torch.bmm(weight, x.mT) if weight_first else torch.bmm(x, weight.mT)

    x, scale = noise(place, 3, 5, 136, dtype=FP16), noise(place, 3, 20, 1, dtype=FP16)
    w = whole(place, -128, 128, 3, 20, 136, dtype=torch.int8)
    result = compiled(fn)(x, w, scale)
    assert_is_product(result.mT if weight_first else result, x, w.half() * scale)
    assert_is_one_kernel(fn, x, w, scale)


@pytest.mark.parametrize(
    "product",
    [lambda x, w: (w @ (x[0] * 2).T).T / 2, lambda x, w: w @ x[0, 0], lambda x, w: x.transpose(0, 1) @ w.T],
    ids=["weight first", "vector", "shared by batches"],
)
def test_other_forms_of_the_product(product):
    (q, scale), weight = FORMATS["int8"](Layer(24, 96, dtype=torch.float32))
    args = noise("cpu", 2, 30, 96), q, scale

    def fn(x, *tensors):
        return product(x, weight(*tensors))

    options = {"batch_invariant": True}
    torch.testing.assert_close(compiled(fn, options=options)(*args), fn(*args), atol=1e-3, rtol=1e-4)
    report = cupola.explain(fn, args, options=options)
    assert not report.library_calls
    assert max(report.kernels, key=lambda kernel: "aten::_to_copy" in kernel.operators).kind == "matmul"


def test_a_broadcast_hides_neither_rows_nor_bytes():
    def reasons(x, w):
        report = cupola.explain(lambda x, w: x.transpose(0, 1) @ w.half(), (x, w), target="sm_90")
        return [refusal.reason for refusal in report.refusals if refusal.second == "aten::bmm"]

    x = noise("cpu", 16, 32, 64, dtype=FP16)
    assert reasons(x, torch.ones(64, 48)) == ["the prologue reads more than it saves"]
    assert reasons(x, torch.ones(64, 48, dtype=torch.int8)) == ["the library is quicker above 64 rows"]


@pytest.mark.parametrize("scale_has_history", [False, True])
def test_gradients_when_the_forward_overwrites_a_scale(scale_has_history):
    def fn(x, q, scale):
        y = x @ (q.float() * scale)
        scale.mul_(0.5)
        return y

    def gradient(run):
        torch.manual_seed(0)
        x, q = noise("cpu", 3, 32).requires_grad_(), whole("cpu", -9, 9, 32, 32, dtype=torch.int8)
        scale = noise("cpu", 32).requires_grad_(scale_has_history).clone()
        return torch.autograd.grad(run(x, q, scale).sum(), x)

    torch.testing.assert_close(gradient(compiled(fn)), gradient(fn))


def test_the_library_takes_over_at_launch(device):
    fn, tensors, weight = layer("int8", device)
    run = compiled(fn)
    for rows, library in [(3, False), (1000, True), (64, False), (2000, True)]:
        x = noise(device, rows, 768, dtype=BF16)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            run(x, *tensors)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            result = run(x, *tensors)
        assert any(event.name == "aten::mm" for event in profile.events()) == library
        torch.testing.assert_close(result, x @ weight.T, atol=0.5, rtol=1.6e-2)


def test_fp32_fuses_on_the_cpu():
    fn, tensors, weight = layer("int4_in_words", "cpu", torch.float32)
    x = noise("cpu", 6, 768)
    assert_is_product(compiled(fn)(x, *tensors), x, weight)
    assert_is_one_kernel(fn, x, *tensors)


def test_a_weight_with_two_readers_is_still_never_stored():
    tensors, weight = FORMATS["nf4"](Layer(40, 128, 64))

    def fn(x, y, *tensors):
        shared = weight(*tensors)
        return F.linear(x, shared), F.linear(y, shared)

    x = noise("cpu", 4, 128, dtype=BF16)
    assert [kernel.kind for kernel in cupola.explain(fn, (x, x + 1, *tensors)).kernels] == ["matmul"] * 2


@pytest.mark.parametrize(
    ("weight", "rows", "target", "reason"),
    [
        (lambda q, w: w.float().exp().bfloat16() + w.flip(0).contiguous() * q, 4, "sm_90", "more than it saves"),
        (lambda q, w: F.pad(w[:60], (0, 0, 0, 4)), 4, "sm_90", "only pads"),
        (lambda q, w: q.bfloat16().softmax(0), 4, "sm_90", "not pointwise"),
        (lambda q, w: q.bfloat16(), 4, "sm_75", "sm_80"),
        (lambda q, w: q.bfloat16(), 2000, "sm_90", "quicker above"),
    ],
)
def test_explain_says_why_a_prologue_is_refused(weight, rows, target, reason):
    args = noise("cpu", rows, 64, dtype=BF16), torch.ones(64, 32, dtype=torch.int8), noise("cpu", 64, 32, dtype=BF16)
    report = cupola.explain(lambda x, q, w: x @ weight(q, w), args, target=target)
    assert len(report.steps) > 1
    assert [reason in refusal.reason for refusal in report.refusals if refusal.second == "aten::mm"] == [True]


@pytest.mark.parametrize(
    ("name", "rows", "sm"), [("int4", 64, 90), ("int4_gptq", 32, 80), ("fp8_through_fp32", 1, 120), ("int4", 4, 90)]
)
def test_kernels_compile_without_spills(name, rows, sm):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    fn, tensors, _ = layer(name, "cpu", features=512, columns=2112)
    (kernel,) = cupola.explain(fn, (noise("cpu", rows, 2112, dtype=BF16), *tensors), target=f"sm_{sm}").kernels
    log = nvrtc_log(kernel.source, sm)
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
