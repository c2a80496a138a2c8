"""Custom operators that write to their arguments, in both of AOTAutograd's functionalised forms."""

import pytest
import torch

import cupola
from backend.passes.front_ends import library_calls, saved_model
from python.helpers import check, compiled

written_at = []


@torch.library.custom_op("cupola_test::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    written_at.append(total.data_ptr())
    total.add_(x)


@torch.library.custom_op("cupola_test::rotate", mutates_args=["q", "k"])
def rotate(q: torch.Tensor, k: torch.Tensor | None) -> None:
    q.neg_()
    if k is not None:
        k.mul_(3)


@torch.library.custom_op("cupola_test::halve_all", mutates_args=["tensors"])
def halve_all(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    before = tensors[0].sum(), tensors[1].sum()
    for tensor in tensors:
        tensor.div_(2)
    return before


halve_all.register_fake(lambda tensors: (tensors[0].new_empty(()), tensors[0].new_empty(())))


@pytest.fixture(autouse=True, params=[False, True], ids=["v1", "v2"])
def _form(request):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def twice_into_an_input(x, w):
    accumulate(x, w[0])
    accumulate(x, w[1])
    return (x,)


def parts_of_a_product(x, w):
    q, k, v = (x @ w).split([4, 2, 2], 1)
    rotate(q.view(-1, 2, 2), k)
    return q, k, v


def part_of_a_part_of_an_input(x, w):
    rotate(x[:, 2:][:, 1], None)
    accumulate(x[:, :6].view(-1, 2, 3)[:, 1], w[0, :3])
    return (x @ w,)


def a_list_and_results(x, w):
    product = x @ w
    first, second = halve_all([x, product[:, 1:]])
    return first, second, product


@pytest.mark.parametrize(
    "program", [twice_into_an_input, parts_of_a_product, part_of_a_part_of_an_input, a_list_and_results]
)
def test_nothing_is_copied(program, device):
    calls = [(torch.randn(rows, 8, device=device), torch.randn(8, 8, device=device)) for rows in (5, 3)]
    check(program, *calls, dynamic=True)
    report = cupola.explain(program, calls[0])
    assert {kernel.kind for kernel in report.kernels} <= {"matmul"}
    assert {name.partition("::")[0] for name in report.library_calls} <= {"aten", "cupola_test"}


def test_an_input_is_written_where_it_lies(device):
    def program(x, y):
        accumulate(x[:, :6].view(-1, 2, 3)[:, 1], y)

    run, memory = compiled(program), torch.zeros(3, 4, 8, device=device)
    for x in memory[:2]:
        run(x, torch.ones(3, device=device))
        assert written_at[-1] == x[0, 3:].data_ptr()
    assert memory.sum((1, 2)).tolist() == [12, 12, 0]


def test_values_from_before_the_call_keep_the_old_contents(device):
    def program(x, w):
        product = x @ w
        doubled, copy, shifted, other = product * 2, x.clone(), (x + 1).t(), x.exp()
        before = product.clone() @ w
        rotate(product, x)
        accumulate(other[1:], product[0])
        return doubled + product, copy - x, shifted.sum(0), before + product.clone() @ w, other.t() * 2

    check(program, (torch.randn(5, 8, device=device), torch.randn(8, 8, device=device)), rtol=1e-4, atol=1e-4)


def test_backward_sees_the_contents_that_forward_saw(device):
    def program(x, state):
        accumulate(state, torch.ones_like(state))
        return x * (state * 2)

    run, state = compiled(program), torch.zeros(4, device=device)
    x = torch.ones(4, device=device, requires_grad=True)
    first, second = run(x, state), run(x, state)
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in (first, second)] == [[2] * 4, [4] * 4]
    assert state.tolist() == [2] * 4


def through_other_views(x, w):
    product = x @ w
    accumulate(product.diagonal(1), w[0, : x.size(0)])
    accumulate(product[-1], w[1])
    accumulate(product[:, -6::2], w[2, :3])
    return (product,)


def test_every_kind_of_view_is_written_where_it_lies(device):
    args = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device)
    check(through_other_views, args)
    assert {kernel.kind for kernel in cupola.explain(through_other_views, args).kernels} <= {"matmul"}


def test_a_clone_that_must_stay_needs_no_python(device):
    def program(x, state):
        accumulate(state, torch.ones_like(state))
        return x * (state * 2)

    report = cupola.explain(program, (torch.ones(4, device=device, requires_grad=True), torch.zeros(4, device=device)))
    assert report.library_calls == ["cupola_test::accumulate"]


@torch.library.custom_op("cupola_test::negate_and_add", mutates_args=["total"])
def negate_and_add(total: torch.Tensor, x: torch.Tensor) -> None:
    total.neg_().add_(x)


@pytest.mark.parametrize("op", [rotate, negate_and_add])
def test_equal_tensors_stay_apart_in_training(op, device):
    def program(x):
        first, second = x.detach() + 1, x.detach() + 1
        op(first, second)
        return x * first

    check(program, (torch.randn(4, device=device, requires_grad=True),))


def test_a_saved_model_writes_in_place_too(device):
    def program(x, w):
        before = x.clone()
        accumulate(x[1:], w[0])
        accumulate(before, x)
        return before

    args = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device)
    library_calls(saved_model, program, args)
    saved_model(program, args, {})(*args)
    assert written_at[-2] == args[0][1:].data_ptr()
