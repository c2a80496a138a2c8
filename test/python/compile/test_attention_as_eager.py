"""What eager lets a program do around attention that it does not fuse, it may also do around fused attention."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from python.helpers import check


def written_out(q, k, v, bias=None):
    scores = q @ k.transpose(-1, -2)
    return (scores if bias is None else scores + bias).softmax(-1) @ v


def operands(device, trains=True):
    return [torch.randn(2, 2, 5, 8, device=device, requires_grad=trains) for _ in range(3)]


eager_fuses_three_axes = pytest.mark.skipif(torch.__version__ >= "2.16", reason="eager fuses it too, and so raises")


@pytest.mark.parametrize("kind", ["plain", "biased", pytest.param("three axes", marks=eager_fuses_three_axes)])
def test_operands_may_be_updated_afterwards(kind, device):
    def program(x, bias):
        x = x * 2
        heads = x.view(2, 5, 2, 8).transpose(1, 2)
        if kind == "three axes":
            x += F.scaled_dot_product_attention(x, x, x + 1)
        else:
            x += written_out(heads, heads, heads, bias if kind == "biased" else None).transpose(1, 2).flatten(2)
        return x

    x, bias = torch.randn(2, 5, 16, device=device) / 4, torch.randn(5, 5, device=device)
    check(program, (x.requires_grad_(), bias), rtol=1e-4, atol=1e-4)


def test_a_view_of_the_result_keeps_its_strides(device):
    def program(*arguments):
        return written_out(*arguments).transpose(1, 2).reshape(2, 5, 2, 8).transpose(1, 2).view(4, 5, 8)

    check(program, (*operands(device), torch.randn(5, 5, device=device)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trains", [False, True])
def test_keys_that_data_selects_may_be_none(trains, device):
    def program(q, k, v, bias):
        kept = (bias > 0).nonzero()[:, 0]
        return written_out(q, k[:, :, kept], v[:, :, kept], None if trains else bias[kept])

    calls = [(*operands(device, trains), sign * torch.linspace(1, 2, 5, device=device)) for sign in (1, -1)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(program, *calls, rtol=1e-4, atol=1e-4)


def test_autocast_inside_the_graph_rounds_the_mask(device):
    """The lowest float32 becomes minus infinity, so its row gives zeros."""

    def program(*arguments):
        with torch.autocast(arguments[0].device.type, torch.bfloat16):
            return checkpoint(F.scaled_dot_product_attention, *arguments, use_reentrant=False)

    mask = torch.zeros(5, 5, device=device)
    mask[1] = torch.finfo().min
    check(program, (*(x[0].bfloat16() for x in operands(device, False)), mask), rtol=3e-2, atol=3e-2)
