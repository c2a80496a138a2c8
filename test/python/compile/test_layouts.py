import pytest
import torch
import torch.nn.functional as F

from cupola._compile.layouts import RULES, contiguous
from python.helpers import check, compiled


def channels_last(device, *shape):
    return torch.randn(shape[0], *shape[2:], shape[1], device=device).movedim(-1, 1)


def assert_eagers_strides(fn, *args, **settings):
    for i, (ours, eagers) in enumerate(zip(compiled(fn, **settings)(*args), fn(*args), strict=True)):
        assert ours.stride() == eagers.stride(), i
        torch.testing.assert_close(ours, eagers, equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_images_have_eagers_strides_and_so_has_what_follows(device, dynamic):
    def fn(x, volume):
        padded = [F.pad(z, (1, 2) * (z.dim() - 2), mode) for z in (x, volume) for mode in ("reflect", "replicate")]
        shuffled = F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)
        return [y * 2 for y in (*padded, *shuffled, x.roll((1, 2), (2, 3)), F.logsigmoid(x))]

    images = channels_last(device, 2, 8, 4, 6), channels_last(device, 2, 3, 4, 5, 6)
    assert_eagers_strides(fn, *images, dynamic=dynamic)


def test_a_gpus_layouts_with_symbolic_sizes(monkeypatch):
    """A GPU's shuffles are contiguous, so their strides are other expressions than their input's."""

    def fn(x):
        return F.channel_shuffle(x, 2), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)

    for name in ("channel_shuffle", "pixel_shuffle", "pixel_unshuffle"):
        monkeypatch.setitem(RULES, f"aten::{name}", contiguous)
    x = channels_last("cpu", 2, 8, 4, 6)
    for ours, eagers in zip(compiled(fn, dynamic=True)(x), fn(x), strict=True):
        assert ours.is_contiguous()
        assert torch.equal(ours, eagers)


def test_operands_that_disagree(device):
    def fn(a, b):
        return a.copysign(b), a // b, torch.xlogy(a, b), a.logical_and(b), a.logaddexp(b), 2**a, a.ldexp(b)

    assert_eagers_strides(fn, torch.rand(5, 4, 3, device=device).permute(2, 1, 0), torch.rand(4, 5, device=device) + 1)


def test_what_follows_a_transform(device):
    def fn(x):
        spectra = torch.fft.rfft(x, dim=1), torch.fft.rfft2(x), torch.fft.fftn(x * 1j)
        return *(z.abs() for z in spectra), torch.fft.irfft2(spectra[1]) * 2

    assert_eagers_strides(fn, torch.randn(6, 4, 8, device=device).permute(2, 0, 1))


def test_a_reshape_that_only_eagers_layout_makes_a_copy():
    """AOTAutograd would rebuild the second result as a view of the first, if its two passes saw different strides."""

    def fn(x):
        y = F.pad(x, (1, 1, 1, 1), "reflect")
        return y, y.flatten(1)

    check(fn, (channels_last("cpu", 2, 3, 4, 5).requires_grad_(),))


def test_strides_that_dynamo_has_read_stay_true():
    def windows(x):
        y = F.pad(x, (1, 1, 1, 1), "reflect")
        return y.as_strided((*x.shape, 3), (*y.stride(), y.stride(3))).sum(-1)

    check(windows, (channels_last("cpu", 2, 3, 4, 5),))


@torch.library.custom_op("layouts::transposed", mutates_args=())
def transposed(x: torch.Tensor) -> torch.Tensor:
    return x.t().clone(memory_format=torch.contiguous_format).t()


transposed.register_fake(lambda x: x.new_empty(x.shape))


def test_a_result_of_the_library_is_returned_as_it_is(device):
    assert_eagers_strides(lambda x: [transposed(x)], torch.randn(3, 4, device=device))


def test_every_rule_is_for_an_operator():
    for name in RULES:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        assert getattr(getattr(torch.ops.aten, packet), overload or "default").name() == name


@pytest.mark.filterwarnings("ignore:cupola. CUPOLA_CXX")
def test_a_depthwise_convolution_keeps_eagers_strides_with_no_host_compiler(monkeypatch):
    def fn(x, weight):
        y = F.conv1d(x, weight, padding="same", groups=2, dilation=2)
        return y, torch.zeros_like(y)

    monkeypatch.setenv("CUPOLA_CXX", "no compiler")
    assert_eagers_strides(fn, torch.randn(4, 2).T, torch.randn(4, 1, 2).permute(2, 1, 0))
