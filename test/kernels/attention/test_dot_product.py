"""scaled_dot_product_attention on a GPU, and through the host run of the CUDA text."""

import re

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cupola
from conftest import needs_gpu
from host_cuda import has_nvrtc, nvrtc_log
from kernels.attention.cases import MASKS, Sizes, added, assert_near, attend, distances, exact, filled, placed
from python.helpers import compiled

GPU = pytest.param("cuda", marks=needs_gpu)
LIBRARIES = "FLASH", "EFFICIENT", "CUDNN"
FEW, MANY = Sizes(2, 1, 3, 2, 300, 64), Sizes(2, 1, 2, 75, 139, 32)


def the_kernel(program, operands, **settings):
    report = cupola.explain(program, operands, **settings)
    assert report.library_calls == []
    (kernel,) = [kernel for kernel in report.kernels if kernel.kind == "attention"]
    return kernel


def masked_by(name):
    return lambda q, k, v, lengths: attend(q, k, v, MASKS[name](q, k, lengths))


def check(name, sizes, where):
    with placed(where) as device:
        q, k, v = sizes.operands(device)
        lengths = torch.tensor([sizes.keys - 9, sizes.keys * 3 // 5][: sizes.batch], device=device)
        assert_near(compiled(masked_by(name))(q, k, v, lengths), exact(q, k, v, MASKS[name](q, k, lengths)))
        return the_kernel(masked_by(name), (q, k, v, lengths))


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["none", "window", "lowest", "slopes"])
def test_few_queries(name, where):
    assert "mma.sync" in check(name, FEW, where).schedule


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("name", ["window", "padded", "large", "slopes_filled", "by_head"])
def test_many_queries(name, where):
    check(name, MANY, where)


@pytest.mark.parametrize("where", [86, GPU])
@pytest.mark.parametrize(("width", "queries"), [(40, 1), (72, 16), (96, 5), (256, 9)])
def test_widths_and_splits(width, queries, where):
    kernel = check("filled", Sizes(1, 1, 4, queries, 650, width, torch.float16), where)
    assert "splits" in kernel.schedule


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize("width", [80, 256])
def test_causal_where_it_is_asked_for(width, where, monkeypatch):
    def program(q, k, v):
        return attend(q, k, v, is_causal=True, scale=0.07)

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device:
        operands = Sizes(1, 1, 1, 150, 150, width, torch.float16).operands(device)
        earlier = torch.ones(150, 150, dtype=torch.bool, device=device).tril()
        assert_near(compiled(program)(*operands), exact(*operands, earlier, scale=0.07))
        kernel = the_kernel(program, operands)
    assert where == "cuda" or ("wgmma" in kernel.schedule) == (where == 90)


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])
def test_a_row_with_every_key_hidden(sizes, where):
    """Minus infinity gives zeros, and the lowest number the mean of all values, in the skipped tiles too."""
    with placed(where) as device:
        q, k, v = sizes.operands(device)
        ours, mask = compiled(attend), filled(q, k, torch.tensor([1, 0], device=device))
        for fill, wanted in (-torch.inf, 0 * v), (torch.finfo(q.dtype).min, v):
            result = ours(q, k, v, added(q, mask, fill))
            assert_near(result, exact(q, k, v, added(q, mask, fill)))
            assert_near(result[:, :1, 0], wanted.double().mean(2))
        the_kernel(attend, (q, k, v, added(q, mask, fill)))


@pytest.mark.parametrize("where", [90, GPU])
def test_a_bias_may_hide_every_key_that_a_finite_mask_leaves(where):
    def program(q, k, v, bias, padding):
        return attend(q, k, v, bias + padding)

    with placed(where) as device:
        q, k, v = Sizes(1, 2, 1, 192, 192, 16).operands(device)
        keys = torch.arange(192, device=device)
        bias = torch.randn(1, 2, 192, 192).to(q).masked_fill(keys > keys[:, None], -torch.inf)
        padding = torch.where(keys < 70, torch.finfo(q.dtype).min, 0).to(q)
        assert_near(compiled(program)(q, k, v, bias, padding), exact(q, k, v, bias + padding))
        the_kernel(program, (q, k, v, bias, padding))


@pytest.mark.parametrize("where", [90, GPU])
def test_only_the_filled_part_of_a_cache_is_read(where):
    def step(q, new_k, new_v, k, v, lengths):
        k.index_copy_(2, lengths - 1, new_k)
        v.index_copy_(2, lengths - 1, new_v)
        return attend(q, k, v, filled(q, k, lengths))

    with placed(where) as device:
        q, k, v = Sizes(1, 2, 4, 1, 1024, 64).operands(device)
        _, new_k, new_v = Sizes(1, 2, 4, 1, 1, 64).operands(device)
        k[:, :, 256:] = v[:, :, 256:] = torch.nan
        operands = q, new_k, new_v, k, v, torch.tensor([200], device=device)
        assert_near(compiled(step)(*operands), exact(q, k[:, :, :200], v[:, :, :200]))
        assert torch.equal(k[:, :, 199:200], new_k)
        assert "skipped" in the_kernel(step, operands).reason


@pytest.mark.parametrize("where", [90, GPU])
def test_one_graph_serves_every_length(where):
    with placed(where) as device:
        ours = compiled(masked_by("filled"), dynamic=True)
        for queries, keys in (3, 67), (40, 128):
            q, k, v = Sizes(2, 4, 2, queries, keys, 32).operands(device)
            lengths = torch.tensor([keys, 50], device=device)
            assert_near(ours(q, k, v, lengths), exact(q, k, v, filled(q, k, lengths)))


@pytest.mark.parametrize("where", [90, GPU])
def test_views_of_one_projection_at_any_address(where):
    def program(projected):
        return attend(*projected.unflatten(2, (3, 2, 40)).permute(2, 0, 3, 1, 4))

    with placed(where) as device:
        ours = compiled(program)
        for skew in 0, 3:
            projected = torch.randn(skew + 20 * 240).to(device, torch.bfloat16)[skew:].view(1, 20, 240)
            assert_near(ours(projected), exact(*projected.unflatten(2, (3, 2, 40)).permute(2, 0, 3, 1, 4)))
        the_kernel(program, (projected,))


@pytest.mark.parametrize("where", [90, GPU])
def test_a_batch_invariant_token_has_the_same_bits_in_prefill_decode_and_training(where):
    options = {"batch_invariant": True}
    with placed(where) as device:
        q, k, v = Sizes(2, 1, 2, 100, 200, 64).operands(device)
        prefill = compiled(lambda *operands: attend(*operands, is_causal=True), options=options)
        decode = compiled(masked_by("filled"), options=options)
        whole = prefill(q, k[:, :, :100], v[:, :, :100])
        one = decode(q[1:, :, 80:81], k[1:], v[1:], torch.tensor([81], device=device))
        assert torch.equal(one, whole[1:, :, 80:81])
        with torch.enable_grad():
            assert torch.equal(prefill(q.requires_grad_(), k[:, :, :100], v[:, :, :100]), whole)


@pytest.mark.parametrize("where", [90, GPU])
def test_a_saved_model_has_the_kernel_too(where, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, lengths):
            return attend(q, k, v, filled(q, k, lengths))

    with placed(where) as device:
        q, k, v = FEW.operands(device)
        k[:, :, 256:] = torch.nan  # Only our kernel skips these.
        lengths = torch.tensor([100, 9], device=device)
        cupola.save(torch.export.export(Model(), (q, k, v, lengths)), tmp_path / "model")
        ours = cupola.load(tmp_path / "model")(q, k, v, lengths)
        assert_near(ours, exact(q, k, v, filled(q, k, lengths)))


@pytest.mark.parametrize(
    ("where", "backend"),
    [
        (90, SDPBackend.FLASH_ATTENTION),
        *(pytest.param("cuda", getattr(SDPBackend, f"{name}_ATTENTION"), marks=needs_gpu) for name in LIBRARIES),
    ],
)
def test_the_librarys_backward_pass_follows_our_forward_pass(where, backend, monkeypatch):
    def mask_of(q, k):
        if where == "cuda" and backend == SDPBackend.FLASH_ATTENTION:
            return None
        # cuDNN's own result for a row with no visible key is not zero.
        shortest = 100 if backend == SDPBackend.CUDNN_ATTENTION else 60
        return filled(q, k, torch.tensor([130, shortest], device=q.device))

    def program(q, k, v):
        return attend(q, k, v, mask_of(q, k))

    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    with placed(where) as device, torch.enable_grad(), sdpa_kernel(backend):
        operands = [x.requires_grad_() for x in MANY.operands(device)]
        gradient = torch.randn_like(operands[0])
        ours = torch.autograd.grad(compiled(program)(*operands), operands, gradient)
        wanted = torch.autograd.grad(exact(*operands, mask_of(*operands[:2])), operands, gradient.double())
        the_kernel(program, operands)
    for mine, other in zip(ours, wanted, strict=True):
        assert (mine - other).norm() < torch.finfo(mine.dtype).eps * other.norm()


@pytest.mark.parametrize("where", [90, GPU])
@pytest.mark.parametrize("layout", ["repeated", "shared_by_batch", "one_line", "misaligned"])
def test_tensor_maps_load_what_has_strides(layout, where):
    def program(q, k, v):
        return attend(q, k, v, distances(q, k) < 40)

    with placed(where) as device:
        q, k, v = Sizes(2, 2, 2, 75, 210, 72).operands(device)
        if layout == "shared_by_batch":
            k = k[:1].expand_as(v)
        elif layout == "one_line":
            k = k[:, :, :1].expand_as(v)
        elif layout == "misaligned":
            k = torch.cat([k[..., :1], k], -1)[..., 1:]
        assert_near(compiled(program)(q, k, v), exact(q, k, v, distances(q, k) < 40))
        schedule = the_kernel(program, (q, k, v)).schedule
    assert ("tensor maps" in schedule) == (layout in ("repeated", "shared_by_batch") and "wgmma" in schedule)


def test_layers_share_their_table_and_store_no_mask():
    def program(q, k, v, lengths):
        mask = filled(q, k, lengths)
        return attend(attend(q, k, v, mask), k, v, mask)

    operands = *Sizes(2, 2, 1, 512, 512, 64).operands("cpu"), torch.tensor([512, 300])
    one, two = (cupola.explain(fn, operands, target="sm_90").kernels for fn in (masked_by("filled"), program))
    assert [kernel.kind for kernel in two] == [*(kernel.kind for kernel in one), "attention"]
    assert all(kernel.bytes < 512 * 512 for kernel in one[:-1])


@pytest.mark.parametrize(
    ("sizes", "name", "target"),
    [
        (MANY, "none", "sm_90"),
        (MANY, "none", "sm_80"),
        (FEW, "filled", "sm_75"),
        (Sizes(2, 1, 2, 75, 139, 32, torch.float32), "none", "sm_90"),
        (Sizes(2, 1, 3, 2, 300, 264), "filled", "sm_90"),
    ],
)
def test_the_library_keeps_the_rest(sizes, name, target):
    report = cupola.explain(masked_by(name), (*sizes.operands("cpu"), torch.tensor([9, 9])), target=target)
    assert len(report.library_calls) == 1
    assert "attention" not in [kernel.kind for kernel in report.kernels]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["filled", "slopes"])
def test_a_computed_mask_or_bias_takes_our_kernel(name, dtype, target):
    operands = *Sizes(2, 1, 2, 75, 139, 32, dtype).operands("cpu"), torch.tensor([9, 9])
    report = cupola.explain(masked_by(name), operands, target=target)
    assert report.library_calls == []
    assert "attention" in [kernel.kind for kernel in report.kernels]


def test_the_library_keeps_a_stored_bias_with_no_mask():
    report = cupola.explain(attend, (*MANY.operands("cpu"), torch.randn(1, 2, 75, 139).bfloat16()), target="sm_90")
    assert len(report.library_calls) == 1


@pytest.mark.parametrize(("name", "calls"), [("filled", 0), ("lowest", 1), ("none", 1)])
def test_training_takes_our_forward_pass_under_a_boolean_mask(name, calls):
    operands = *(x.requires_grad_() for x in MANY.operands("cpu")), torch.tensor([9, 9])
    assert len(cupola.explain(masked_by(name), operands, target="sm_90").library_calls) == calls


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("CUPOLA_ATTENTION", "flash")
    with pytest.raises(Exception, match="CUPOLA_ATTENTION must be auto, cupola or library"):
        compiled(attend)(*FEW.operands("cpu"))


@pytest.mark.parametrize("sm", [80, 90, 120])
def test_kernels_compile_without_spills(sm, monkeypatch):
    if not has_nvrtc():
        pytest.skip("this torch brings no NVRTC")
    monkeypatch.setenv("CUPOLA_ATTENTION", "cupola")
    for sizes in Sizes(1, 8, 4, 1, 4096, 128), Sizes(1, 8, 4, 1024, 1024, 128):
        operands = *sizes.operands("cpu"), torch.tensor([9])
        log = nvrtc_log(the_kernel(masked_by("filled"), operands, target=f"sm_{sm}").source, sm)
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        assert "Performance Loss" not in log


@pytest.mark.parametrize("where", [80, 90, GPU])
@pytest.mark.parametrize(
    ("width", "stored", "dtype"),
    [
        (100, 100, torch.bfloat16),
        (18, 18, torch.half),
        (21, 21, torch.half),
        (20, 24, torch.half),
        (9, 9, torch.float32),
    ],
    ids=str,
)
def test_decoding_copies_no_cache_whatever_its_width(width, stored, dtype, where):
    def program(q, k, v, lengths):
        return attend(q, k, v, filled(q, k, lengths))

    with placed(where) as device:
        q, k, v = Sizes(2, 2, 2, 3, 333, stored, dtype).operands(device)
        k[..., width:] = v[..., width:] = torch.nan
        # The next head's are the elements that follow a line.
        k[0, 1] = v[0, 1] = torch.nan
        operands = *(x[..., :width] for x in (q, k, v)), torch.tensor([333, 70], device=device)
        wanted = exact(*operands[:3], filled(q, k, operands[3]))
        error = max(torch.finfo(dtype).eps, 1e-5)
        torch.testing.assert_close(
            compiled(program)(*operands).double(), wanted, rtol=error, atol=error, equal_nan=True
        )
        report = cupola.explain(program, operands)
    assert [x for step in report.steps for x in step.writes if "333" in x] == []
