import pytest
import torch
from torch.autograd import forward_ad

from cases.builders import BUILDERS, run

# Torch 2.16's Dynamo raises for these before any backend sees them.
REFUSED_BY_DYNAMO = {"dual_input_gives_a_dual_result", "narrow_source_of_index_copy_raises"}


@pytest.fixture(autouse=True)
def _no_dual_level_left():
    """A case with dual tensors that fails early leaves its level open."""
    yield
    if forward_ad._current_level >= 0:
        forward_ad.exit_dual_level()


@pytest.mark.parametrize("builder", [b for file in BUILDERS.values() for b in file], ids=lambda b: b.__name__)
def test_case(builder, device):
    if builder.__name__ in REFUSED_BY_DYNAMO and torch.__version__ >= "2.16":
        pytest.skip("Dynamo refuses the call")
    if device == "cuda" and run.build(builder, "cpu").rejects is not None:
        pytest.skip("a failed assertion would leave the GPU unusable; test/cases/run.py runs this in a child process")
    with torch._dynamo.config.patch(run.DYNAMO_SETTINGS):
        run.run_case(builder, "cupola", device)
