import pytest
import torch
import torch.nn.functional as F

from tests.frontends.torch.compare import assert_same


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("permuted", [False, True])
def test_convolutions(permuted):
    def fn(x, w, b):
        return (
            F.conv2d(x, w, b, (2, 1), 1, groups=2).relu(),
            F.conv_transpose2d(x, w, None, 2, 1, (1, 0), groups=2, dilation=(1, 2)),
        )

    assert_same(
        fn, *draw((3, 6, 5, 7), (6, 3, 3, 2), 6), varying=[0], permuted=permuted
    )
