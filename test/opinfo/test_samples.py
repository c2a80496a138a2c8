import random

import pytest
import torch

import cupola
from opinfo import errors, layouts, page
from opinfo.exceptions import EXCEPTIONS
from opinfo.judge import judge
from opinfo.samples import sample_names

SHARES, SAMPLES_IN_A_SHARE = 4, 75


@pytest.mark.parametrize("share", range(SHARES))
def test_samples_match_eager(share, device):
    names = [name for name in sample_names(device) if name.rpartition(" ")[0] not in EXCEPTIONS]
    chosen = random.Random(0).sample(names, SHARES * SAMPLES_IN_A_SHARE)[share::SHARES]
    results = {name: judge(name, device) for name in chosen}
    assert {name: result["why"] for name, result in results.items() if result["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results.values()) > 0.8 * len(chosen)


@pytest.mark.parametrize(
    ("spoil", "why"),
    [(lambda y: y * 1.001, "result 0 differs"), (lambda y: 2 * y - y.detach(), "gradient 0 differs")],
    ids=["result", "gradient"],
)
def test_a_wrong_backend_fails(spoil, why):
    result = judge("cosh float32 0", backend=lambda graph, _: lambda *args: [spoil(y) for y in graph(*args)])
    assert result["status"] == "failed"
    assert why in result["why"]


def failures_among(sweep, names, device):
    results = {name: sweep.judge(name, device, cupola.backend) for name in names}
    assert sum(result["status"] == "passed" for result in results.values()) > len(names) / 20
    return {name: result["why"] for name, result in results.items() if result["status"] == "failed"}


def test_error_inputs_raise(device):
    """Dynamo rejects most by itself. These entries have some that it lets through."""
    entries = "bucketize", "index_add", "masked_scatter", "nn.functional.avg_pool3d", "scatter_add"
    assert failures_among(errors, errors.sample_names(device, entries), device) == {}


def test_results_have_eagers_strides(device):
    assert failures_among(layouts, random.Random(0).sample(layouts.sample_names(device), 100), device) == {}


def test_a_backend_that_loses_a_layout_or_an_error_fails():
    def contiguous(graph, _):
        return lambda *args: [y.contiguous() for y in graph(*args)]

    def careless(graph, _):
        return lambda *args: [torch.zeros(1) for _ in graph.graph.output_node().args[0]]

    assert layouts.judge("cosh permuted 0", "cpu", contiguous)["status"] == "failed"
    assert errors.judge("gather error 4", "cpu", careless)["status"] == "failed"


def test_the_page_tells_generated_operators_from_called_ones():
    """`python -m opinfo.page` brings it up to date."""
    text = page.PAGE.read_text()
    assert text == page.page(text, {sweep: [] for sweep in page.SWEEPS})
