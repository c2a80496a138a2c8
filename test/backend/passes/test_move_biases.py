import pytest
import torch
import torch.nn.functional as F

import cupola
from backend.passes.front_ends import every_front_end, library_calls
from python.helpers import check

MOVE = {"move_bias": True}


def operands(device="cpu"):
    return tuple(torch.randn(shape, device=device) for shape in [(2, 3, 4), (7, 4), (7,), (7, 7)])


def layers(x, first, bias, second):
    return F.gelu(F.linear(x, first, bias)) @ second + bias


@every_front_end
@pytest.mark.parametrize(("options", "matmuls"), [({}, ["addmm", "mm"]), (MOVE, ["mm", "addmm"])], ids=["off", "on"])
def test_a_bias_goes_where_it_is_free(front_end, options, matmuls, device, monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")
    calls = library_calls(front_end, layers, operands(device), options, rtol=1e-4, atol=1e-4)
    assert [name.removeprefix("aten::") for name, _ in calls if name.endswith("mm")] == matmuls


def test_gradients_pass_through(device):
    check(layers, tuple(x.requires_grad_() for x in operands(device)), rtol=1e-4, atol=1e-4, options=MOVE)


@pytest.mark.parametrize(
    "finish",
    [
        lambda product, bias: (product + bias, product),
        lambda product, bias: product.T + bias,
        lambda product, bias: product + bias[:, None],
        lambda product, bias: torch.add(product, bias, alpha=2),
        lambda product, bias: product + bias.double(),
        lambda product, bias: product[1:] + bias,
    ],
    ids=["also returned", "transposed", "for each row", "scaled", "wider", "sliced"],
)
def test_what_only_looks_like_a_bias_stays_out(finish):
    args = torch.randn(4, 4), torch.randn(4)
    assert cupola.explain(lambda x, bias: finish(x @ x, bias), args, options=MOVE).library_calls == ["aten::mm"]
