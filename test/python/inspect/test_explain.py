import itertools
from html.parser import HTMLParser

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
        report = cupola.explain(layer, inputs(), target="sm_75")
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
    [
        ({"target": "h100"}, "h100"),
        ({"options": {"speed": True}}, "speed"),
        ({"backward": True}, "gradient"),
        ({"measure": True, "target": "sm_90"}, "target"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        cupola.explain(lambda x: x + 1, (torch.randn(3),), **settings)


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(2))

    def forward(self, x):
        for linear in self.layers:
            x = linear(x)
            x = x.tanh() * 2
        return x


def test_a_step_with_no_line_is_placed_by_its_module():
    report = cupola.explain(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()), (torch.randn(2, 4),))
    assert "module 1" in str(report)


def test_a_decorated_forward_keeps_the_modules_names():
    def decorated(*args):
        return Stack.forward(*args)

    model = type("Decorated", (Stack,), {"forward": decorated})()
    assert cupola.explain(model, (torch.randn(4, 16),)).steps[0].modules == ("layers.0",)


def test_steps_know_their_lines_modules_and_producers():
    report = cupola.explain(compiled(Stack()), (torch.randn(4, 16),), backward=True)
    assert report.name == "Stack"
    first, second = report.steps[:2]
    assert [(step.kind, step.graph) for step in (first, second)] == [("library", "forward"), ("pointwise", "forward")]
    assert [line.text for line in first.lines + second.lines] == ["x = linear(x)", "x = x.tanh() * 2"]
    assert first.lines[0].file == __file__
    assert [step.modules for step in report.steps[:4:2]] == [("layers.0",), ("layers.1",)]
    assert [step.producers for step in report.steps[:4]] == [(), (0,), (1,), (2,)]
    assert (first.reads, first.writes) == (("f32[16]", "f32[4, 16]", "f32[16, 16]"), ("f32[4, 16]",))
    assert first.bytes == 4 * (16 + 64 + 256 + 64)

    gradient = next(kernel for kernel in report.kernels if "aten::tanh_backward" in kernel.operators)
    assert gradient.graph == "backward"
    assert "x = x.tanh() * 2" in str(gradient)


def test_lines_stay_right_after_quantised_regions_and_host_calls():
    def program(x, flag):
        x = torch._higher_order_ops.InvokeQuant()(lambda x: (x.abs(),), x)[0]
        x = torch.cond(flag, lambda x: x.sin(), lambda x: x.cos(), (x,))
        return x.exp()

    report = cupola.explain(program, (torch.randn(4), torch.tensor(True)))
    assert [kernel.graph for kernel in report.kernels] == ["forward"] * 2 + [f"forward, subgraph {n}" for n in (1, 2)]
    assert report.library_calls == ["cupola::cond"]
    assert [line.text for line in report.kernels[1].lines] == ["return x.exp()"]


def test_each_schedule_says_what_it_is_and_why():
    def program(rows, long_row, square):
        return rows.softmax(1), long_row.softmax(0), rows.sum(0), square.t().contiguous(), long_row.cumsum(0)

    arguments = torch.empty(512, 4096), torch.empty(1 << 19), torch.empty(128, 128)
    kernels = {kernel.kind: kernel for kernel in cupola.explain(program, arguments, target="sm_90").kernels}
    assert "512 rows of 4096" in kernels["persistent"].schedule
    assert "4096 columns of 512" in kernels["column"].schedule
    words = {"persistent": "registers", "split": "524288", "column": "innermost", "tiled": "tiles", "scan": "before"}
    assert all(word in kernels[kind].reason for kind, word in words.items())


def test_registers_come_from_nvrtc():
    (on_cpu,) = cupola.explain(torch.sin, (torch.randn(8),)).kernels
    assert (on_cpu.target, on_cpu.registers, on_cpu.spilled_bytes) == ("cpu", None, None)
    (kernel,) = cupola.explain(torch.sin, (torch.randn(8),), target="sm_80").kernels
    if cupola._C.assembler_log("", 80) is None:
        pytest.skip("needs NVRTC")
    assert 4 < kernel.registers < 256
    assert kernel.spilled_bytes == 0
    assert f"{kernel.registers} on sm_80" in str(kernel)


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x * 2
        torch._dynamo.graph_break()  # second
    return x


def breaks_at_once(x):
    print("first")
    return breaks_in_a_loop(x.sin())


def test_graph_breaks_are_listed_even_where_no_graph_ends():
    for _ in range(2):
        report = cupola.explain(breaks_at_once, (torch.randn(4),))
        assert [each.line.text for each in report.graph_breaks] == [
            'print("first")',
            "torch._dynamo.graph_break()  # second",
        ]
    assert all(each.reason in str(report) and each.reason in each.details for each in report.graph_breaks)


@pytest.fixture
def made_up_times():
    """A timer that runs what it is given, and says that each batch of calls is a little quicker than the last."""
    clock = itertools.count(1)

    def timer(work, prepare, _device, count):
        for _ in range(min(count, 2)):
            prepare()
            work()
        return [next(clock) ** -1] * count

    cupola.register_timer("cpu", timer)
    yield
    cupola.register_timer("cpu", None)


@pytest.mark.usefixtures("made_up_times")
def test_measuring_repeats_steps_but_not_their_effects(monkeypatch):
    def program(x, w, count):
        count.add_(1)
        return (x @ w).relu() * 3

    monkeypatch.setattr("cupola._inspect.stopwatch.COPIED_BYTES", 1 << 10)
    monkeypatch.setattr("cupola._inspect.stopwatch.LARGEST_MATMUL", {"cpu": 128})
    (x, w), count = inputs(), torch.zeros(3)
    report = cupola.explain(program, (x, w, count), backward=True, measure=True)
    assert count.tolist() == [1, 1, 1]
    assert x.grad is None
    assert {step.graph for step in report.steps} == {"forward", "backward"}
    for step in report.steps:
        floor = step.bytes / report.bandwidths["cpu"] / 1e3
        assert step.floor_share == pytest.approx(floor / step.microseconds)
        at_full_rate = step.flops / report.flop_rates["f32 on cpu"] / 1e3
        assert step.rate_share == (pytest.approx(at_full_rate / step.microseconds) if step.flops else None)
    in_kernels = sum(kernel.microseconds for kernel in report.kernels)
    assert 0 < report.kernel_share == pytest.approx(in_kernels / report.microseconds)
    times = [float(row.split()[1].replace(",", "")) for row in str(report).split("\n\n")[1].splitlines()[1:]]
    assert len(set(times)) == len(report.steps)
    assert times == sorted(times, reverse=True)
    assert "Time, slowest first" in report._repr_html_()


def test_measuring_on_the_device(device):
    report = cupola.explain(layer, [x.to(device) for x in inputs()], measure=True)
    assert [step.microseconds is not None for step in report.steps] == [True, True]
    assert [name.partition(":")[0] for name in report.bandwidths] == [device]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    def program(x):
        return x + x.sum(1)[None, :]  # </code><img src="x"> & é

    report = cupola.explain(program, (torch.randn(512, 512),))
    report.save(tmp_path / "report.html")
    saved = (tmp_path / "report.html").read_text(encoding="utf-8")
    page = Page(saved)
    for kernel in report.kernels:
        assert all(text in page.text for text in (kernel.name, kernel.reason, kernel.lines[0].text))
        assert all(line in page.text for line in kernel.source.splitlines())
        assert kernel.name in saved.split(f"{kernel.name}</span> <small>")[1].split("<pre")[1].splitlines()[0]
    assert report.refusals[0].reason in page.text
    assert [attributes["id"] for tag, attributes in page.tags if tag == "path"] == ["edge0"]
    assert not [tag for tag, attributes in page.tags if {"src", "href"} & attributes.keys()]

    ((tag, attributes),) = Page(report._repr_html_()).tags
    assert (tag, attributes["srcdoc"]) == ("iframe", saved)


def test_a_function_with_no_graph_has_a_page():
    assert "no kernel" in cupola.explain(lambda: 1)._repr_html_()
