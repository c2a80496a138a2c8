import pytest
import torch

import cupola
from cupola._compile.backend import parse_options
from cupola._compile.trace import translate
from python.helpers import check, compiled


@torch.library.custom_op("cupola_test::scale_into", mutates_args=["out"])
def scale_into(out: torch.Tensor, x: torch.Tensor, factor: float) -> None:
    if factor < 0:
        raise ValueError("the factor is negative")
    out.copy_(x * factor)


def test_custom_op_that_writes_to_a_slice(device):
    def program(buffer, x):
        scale_into(buffer[:, 2:5], x + 1, 3.0)
        return buffer.sum(1)

    check(program, (torch.randn(4, 8, device=device), torch.randn(4, 3, device=device)))


def test_python_errors_reach_the_caller():
    with pytest.raises(ValueError, match="the factor is negative"):
        compiled(lambda out, x: scale_into(out, x, -1.0))(torch.zeros(3), torch.ones(3))


def test_ops_with_effects_run_in_order(capfd):
    def program(x):
        torch.ops.aten._print("first")
        torch.ops.aten._print("second")
        return x + 1

    assert compiled(program)(torch.zeros(2)).tolist() == [1, 1]
    assert capfd.readouterr().out.split() == ["first", "second"]
    assert cupola.explain(program, (torch.zeros(2),)).library_calls == ["aten::_print"] * 2


@pytest.mark.skipif(torch.__version__ < "2.16", reason="AOTAutograd drops the check")
@pytest.mark.parametrize("trains", [False, True])
def test_a_singular_matrix_raises(trains):
    def program(x):
        return torch.linalg.inv(x * 2)

    run = compiled(program)
    check(program, (torch.eye(3).requires_grad_(trains),))
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        run(torch.zeros(3, 3, requires_grad=trains))


def test_sparse_values_pass_through():
    def program(indices, values, x):
        matrix = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
            2, 0, [3, 3], indices, values * 2, dtype=x.dtype, layout=torch.sparse_coo, device=x.device
        )
        return (matrix.to_dense() + x,)

    args = torch.tensor([[0, 2], [1, 2]]), torch.randn(2), torch.randn(3, 3)
    module = torch.fx.experimental.proxy_tensor.make_fx(program, tracing_mode="fake")(*args)
    run = translate(module, parse_options({}))
    torch.testing.assert_close(run(list(args)), list(program(*args)))
