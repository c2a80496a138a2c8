import pytest
import torch
import torch.nn.functional as F

import cupola
from python.helpers import compiled


def layer(x, w):
    return F.layer_norm(F.gelu(x @ w) + x, (64,))


def inputs(rows=8):
    return torch.randn(rows, 64, requires_grad=True), torch.randn(64, 64)


def test_cuda_kernels_for_cpu_tensors():
    before = cupola.stats()["kernels_compiled"]
    with torch.no_grad():
        report = cupola.explain(layer, inputs(), target="sm_90")
    (kernel,) = report.kernels
    assert kernel.kind == "persistent"
    assert "__global__" in kernel.source
    assert report.library_calls == ["aten::mm"]
    assert cupola.stats()["kernels_compiled"] == before
    assert all(word in str(report) for word in (kernel.name, "persistent", "aten::mm"))


def test_kernels_are_for_the_tensors_device_by_default(device):
    report = cupola.explain(lambda *, x: x.sin() + 1, kwargs={"x": torch.randn(8, device=device)}, dynamic=True)
    assert ["__global__" in kernel.source for kernel in report.kernels] == [device == "cuda"]


def test_backward_adds_its_graph():
    x, w = inputs()
    assert cupola.explain(layer, (x, w)).library_calls == ["aten::mm"]
    assert cupola.explain(layer, (x, w), backward=True).library_calls == ["aten::mm"] * 2
    assert x.grad is None


def test_every_graph_between_breaks_is_reported():
    def program(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    assert [k.operators for k in cupola.explain(program, (torch.randn(4),)).kernels] == [("aten::sin",), ("aten::cos",)]


def test_a_refusal_gives_its_reason():
    report = cupola.explain(lambda x: x + x.sum(1)[None, :], (torch.randn(512, 512),), target="sm_90")
    assert len(report.kernels) == 2
    assert report.refusals
    assert all(refusal.reason and refusal.reason in str(report) for refusal in report.refusals)


def test_explaining_does_not_use_up_recompiles():
    def program(x):
        return x + 1

    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(2, 6):
            assert len(cupola.explain(program, (torch.randn(size),)).kernels) == 1
        assert compiled(program)(torch.zeros(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"target": "h100"}, "h100"), ({"options": {"speed": True}}, "speed"), ({"backward": True}, "gradient")],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        cupola.explain(lambda x: x + 1, (torch.randn(3),), **settings)
