"""What the profiler and the log show."""

import logging
import logging.handlers

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import cupola
from python.helpers import compiled


def test_steps_show_in_the_profiler_under_their_names(device, monkeypatch):
    monkeypatch.setenv("CUPOLA_MATMUL", "library")

    def program(x, w, flag):
        return torch.cond(flag, torch.sin, torch.cos, ((x @ w).relu() + 1,))

    arguments = torch.randn(4, 8, device=device), torch.randn(8, 8, device=device), torch.tensor(True)
    function = compiled(program)
    expected = function(*arguments)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, acc_events=True) as profiler:
        assert torch.equal(function(*arguments), expected)
    wanted = ["aten::mm", "fused_relu_add", "cupola::cond", "fused_sin"]
    events = [event for event in profiler.events() if event.name in wanted]
    assert [event.name for event in events] == wanted
    assert events[1].input_shapes == [[4, 8], [4, 8]]


@pytest.fixture
def logged():
    logger, handler = logging.getLogger("cupola"), logging.handlers.BufferingHandler(capacity=1000)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    yield handler.buffer
    logger.removeHandler(handler)
    logger.setLevel(level)


def test_the_library_logs_through_python_and_only_while_compiling(logged):
    function = compiled(lambda x: x.sinh() * 0.3217)
    function(torch.randn(3))
    levels = {record.getMessage().partition(" in ")[0]: record.levelname for record in logged}
    assert levels == {
        "planned a graph: operators 2, kernels 1, library calls 0": "INFO",
        "a graph of 4 nodes was traced": "INFO",
        "kernels to compile: 1": "INFO",
        "compiling fused_sinh_mul_phase0": "DEBUG",
    }
    logged.clear()
    function(torch.randn(3))
    assert not logged


@pytest.mark.parametrize(
    ("value", "level"), [("", None), ("0", None), ("1", logging.INFO), ("DEBUG", logging.DEBUG), ("loud", logging.INFO)]
)
def test_the_variable_sets_the_level(value, level, monkeypatch, capfd):
    monkeypatch.setenv("CUPOLA_LOG", value)
    assert cupola._C.wanted_log_level() == level
    assert ("must be off, info or debug" in capfd.readouterr().err) == (value == "loud")
