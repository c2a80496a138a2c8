import functools

import pytest
import torch

from vllm_style.piecewise import TracedModel
from vllm_style.serving import MOST_TOKENS, decoder


@pytest.fixture(autouse=True)
def _fresh_start():
    """Replaces the reset before each test, which would drop the traces that a module's tests share."""


@pytest.fixture(scope="module")
def trace():
    """Gives a decoder and its traced form."""
    torch.compiler.reset()

    @functools.cache
    def once(device, dtype, custom_ops):
        model = decoder(device, dtype, custom_ops=custom_ops)
        return model, TracedModel(model, MOST_TOKENS)

    return lambda device, dtype=torch.float32, custom_ops=False: once(device, dtype, custom_ops)
