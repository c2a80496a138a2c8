"""What shares a launch on a GPU. The plans need none to be made."""

import pytest
import torch
import torch.nn.functional as F

import cupola


def kinds(fn, *args, **settings):
    return [kernel.kind for kernel in cupola.explain(fn, args, target="sm_90", **settings).kernels]


@pytest.mark.parametrize(("rows", "width", "is_one_pass"), [(4096, 512, True), (64, 512, False), (4096, 16, False)])
def test_a_norms_gradients_take_one_pass_if_its_rows_fill_the_gpu(rows, width, is_one_pass):
    operands = (torch.randn(shape, requires_grad=True) for shape in [(rows, width), width, width])
    found = kinds(lambda x, w, b: F.layer_norm(x, (width,), w, b), *operands, backward=True)
    assert found == ["persistent", "persistent"] if is_one_pass else "column" in found


def test_updates_of_many_tensors_share_a_launch():
    def step(weights, gradients):
        torch._foreach_add_(weights, gradients, alpha=-0.1)

    weights, gradients = ([torch.randn(40_000 + size) for size in range(9)] for _ in range(2))
    assert kinds(step, weights, gradients) == ["multi-tensor"]


def test_kernels_that_feed_each_other_are_not_batched():
    def chain(x, w):
        for _ in range(6):
            x = (x @ w).relu()
        return x

    assert kinds(chain, torch.randn(8, 1024), torch.randn(1024, 1024)) == ["pointwise"] * 6


def test_large_temporaries_are_not_kept_alive_for_a_batch():
    def branches(x, weights):
        return [(x @ w).relu() @ w.t() for w in weights]

    assert "multi-tensor" not in kinds(branches, torch.randn(512, 520), [torch.randn(520, 520 + k) for k in range(6)])


def test_results_that_nothing_reads_are_not_made_early():
    def program(x, weights, biases, large):
        for weight, bias in zip(weights, biases, strict=True):
            x = torch.addmm(bias.float(), x, weight)
        return x, [each * 2 for each in large]

    weights, biases = list(torch.randn(4, 520, 520)), list(torch.randn(4, 520).half())
    args = torch.randn(8, 520), weights, biases, [torch.randn(40_000) for _ in range(4)]
    steps = cupola.explain(program, args, target="sm_90").steps
    assert [step.kind for step in steps] == ["multi-tensor", *["library"] * 4, "multi-tensor"]


def test_a_norm_of_few_rows_says_why_its_gradients_take_two_passes():
    operands = tuple(torch.randn(shape, requires_grad=True) for shape in [(1024, 512), 512, 512])
    report = cupola.explain(lambda x, w, b: F.layer_norm(x, (512,), w, b), operands, backward=True, target="sm_90")
    assert any("the rows must be many" in refusal.reason for refusal in report.refusals)


@pytest.mark.parametrize(("shape", "count"), [((64, 1024), 1), ((64, 1 << 16), 2)])
def test_few_long_rows_are_not_left_to_one_block_each(shape, count):
    assert len(kinds(lambda x, s: x * s.exp().sin(), torch.randn(shape), torch.randn(shape[0], 1))) == count


def test_many_long_operands_do_not_make_one_huge_kernel():
    def program(tensors):
        total = 0
        for x in tensors:
            for _ in range(40):
                x = x.sin() * 1.01
            total = total + x.t()
        return total

    kernels = cupola.explain(program, (list(torch.randn(20, 8, 8)),), target="sm_90").kernels
    assert max(kernel.source[kernel.source.rindex("KERNEL(") :].count("sin") for kernel in kernels) <= 500


def test_padding_does_not_make_an_operand_worth_computing_in_a_matmul():
    def program(tokens, x):
        return tokens @ F.pad(x * 3, (0, 2048))

    assert kinds(program, torch.randn(48, 1024).half(), torch.randn(1024, 2048).half())[0] == "pointwise"


@pytest.mark.parametrize(("is_checked", "guarded_loads"), [(False, 1), (True, 3)])
def test_small_operands_under_padding_need_no_guard_unless_an_index_does(is_checked, guarded_loads):
    def program(x, scales, index):
        return F.pad(x * (scales[index] if is_checked else scales[:9, None]), (3, 2))

    arguments = torch.randn(9, 123), torch.randn(20), torch.randint(20, (9, 123))
    (kernel,) = cupola.explain(program, arguments, target="sm_90").kernels
    body = kernel.source[kernel.source.rindex("KERNEL(") :].splitlines()
    assert sum("if (get(" in line and ", in" in line for line in body) == guarded_loads
