"""A batch-invariant matmul, put in the place of torch's in the dispatcher, as VLLM_BATCH_INVARIANT=1 does."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor


def _multiply_row_by_row(a: Tensor, b: Tensor) -> Tensor:
    columns = b.t().float()
    return torch.stack([(columns * row).sum(1) for row in a.float()]).to(a.dtype)


@contextlib.contextmanager
def batch_invariant_matmul(device: torch.device) -> Iterator[list[int]]:
    """Yields a list that grows by the number of rows of each product. The `out=` form is not replaced."""
    if device.type == "cuda":
        from vllm_style.gpu_kernels import multiply
    else:
        multiply = _multiply_row_by_row
    products: list[int] = []

    def counted(a: Tensor, b: Tensor) -> Tensor:
        products.append(len(a))
        return multiply(a, b)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("mm", counted, device.type.upper())
        yield products
