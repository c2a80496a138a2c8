"""explain() says why each matmul is Cupola's or the library's."""

import pytest
import torch
import torch.nn.functional as F

import cupola


def operands(tokens=2048, dtype=torch.bfloat16):
    return torch.zeros(tokens, 64, dtype=dtype), torch.zeros(2048, 64, dtype=dtype)


def choice(fn, args, target="sm_90", **settings):
    report = cupola.explain(fn, args, target=target, **settings)
    (matmul,) = report.matmuls
    assert all(matmul.reason in text for text in (str(report), str(matmul)))
    return f"{matmul.kind}: {matmul.reason}"


def activated(x, w):
    return F.linear(x, w).relu()


@pytest.mark.parametrize(
    ("fn", "args", "target", "expected"),
    [
        (F.linear, {"tokens": 4}, "sm_90", "matmul: The tokens are few"),
        (activated, {}, "sm_90", "matmul: It does the work of its neighbours"),
        (F.linear, {}, "sm_90", "library: No neighbour was fused"),
        (activated, {}, "sm_80", "library: The product is too large to stream, and without wgmma"),
        (activated, {"tokens": 4}, "sm_75", "library: In float32, or before sm_80"),
        (activated, {"dtype": torch.float32}, "sm_90", "library: In float32, or before sm_80"),
        (activated, {"tokens": 4}, None, "library: On the CPU"),
        (F.linear, {"tokens": 4, "dtype": torch.int64}, None, "library: Its result is not a float"),
        (lambda x, w: torch._int_mm(x, w.T), {"tokens": 32, "dtype": torch.int8}, None, "library: Cupola has no"),
    ],
)
def test_the_rule_that_decided(fn, args, target, expected):
    assert choice(fn, operands(**args), target).startswith(expected)


@pytest.mark.parametrize(("asked", "tokens", "kind"), [("library", 4, "library"), ("cupola", 2048, "matmul")])
def test_a_choice_that_was_asked_for(asked, tokens, kind, monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", asked)
    assert choice(F.linear, operands(tokens)).startswith(f"{kind}: It was asked for")


def test_batch_invariant_is_named():
    assert "batch_invariant" in choice(F.linear, operands(4), options={"batch_invariant": True})


def test_each_matmul_has_its_own_reason_in_both_passes():
    def fn(x, w, v):
        return F.linear(x, w), F.linear(x.float(), v)

    x, w = operands()
    report = cupola.explain(fn, (x, w.requires_grad_(), w.detach().float()), target="sm_90", backward=True)
    found = [(matmul.graph, matmul.reason.split()[0]) for matmul in report.matmuls]
    assert found == [("forward", "No"), ("forward", "In"), ("backward", "No")]


def test_other_library_calls_have_a_reason_too():
    (step,) = (report := cupola.explain(torch.linalg.matrix_exp, (torch.eye(3),))).steps
    assert (step.reason, report.matmuls) == ("Cupola has no kernel for this operator.", [])
