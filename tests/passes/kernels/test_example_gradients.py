"""The kernels take a convolution's gradient for each example where its factors lie."""

import jax
import numpy as np
import pytest
from jax import lax

from tests.passes.kernels import cases
from tff_xla._src.passes import kernels

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not kernels.status().instruction_set,
    reason="The kernels are off.",
)


def whole(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("numbers", "image", "window", "stride", "padding"),
    [
        (("NHWC", "HWIO", "NHWC"), (1, 8, 7, 9), (3, 3, 9, 20), 1, "VALID"),
        (("NHWC", "HWIO", "NHWC"), (1, 8, 7, 3), (3, 2, 3, 9), 2, "SAME"),
        (("NCHW", "OIHW", "NCHW"), (1, 9, 8, 7), (12, 9, 3, 3), 1, "SAME"),
        (("NHWC", "HWIO", "NHWC"), (2, 8, 7, 5), (1, 1, 5, 1), 1, "SAME"),
    ],
)
def test_a_gradient_for_each_example(numbers, image, window, stride, padding, sparse):
    def convolve(kernel, x):
        moves = [stride] * 2, padding, None, None
        return lax.conv_general_dilated(x, kernel, *moves, numbers)

    def gradient(x, g):
        g = jax.nn.relu(g) if sparse else g
        return jax.vjp(convolve, np.zeros(window, np.float32), x)[1](g)[0]

    g = whole(5, *jax.eval_shape(convolve, whole(*window), whole(*image)).shape)
    with cases.everywhere():
        program = cases.compare(jax.vmap(gradient), whole(5, *image), g)
    if image[0] == 1:
        products = [name for name in cases.called(program) if name != "loop"]
        assert products == ["sparse_product" if sparse else "product"]
        names = {eqn.primitive.name for eqn in program.jaxpr.eqns}
        assert "transpose" not in names or numbers[0] == "NCHW"
