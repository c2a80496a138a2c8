import pytest
import torch

from python.helpers import check


@pytest.mark.parametrize(
    ("sizes", "strides", "offset"),
    [
        ((6, 4, 4), (28, 6, 1), 3),
        ((2, 3, 4, 3), (84, 28, 8, 1), 1),  # Its last row's stride reaches into the next matrix.
        ((2, 3, 2, 5), (84, 28, 5, 1), 0),
        ((5, 4, 4), (28, 7, 1), 5),
        ((3, 2, 4, 4), (28, 84, 6, 1), 3),
        ((6, 4, 4), (28, 3, 1), 0),
        ((6, 4, 3), (28, 6, 2), 1),
    ],
)
def test_the_gradient_of_a_window(sizes, strides, offset):
    check(lambda x: x.sin().as_strided(sizes, strides, offset).mT.exp(), (torch.randn(2, 3, 4, 7, requires_grad=True),))
