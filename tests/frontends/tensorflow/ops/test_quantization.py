import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness

tf = harness.tf
q = tf.quantization
# Round numbers often fall halfway between two levels.
X = np.float32(np.arange(-300, 300).reshape(-1, 4) / 200)
LOW, HIGH = np.float32([-1, 0, 0.25, -0.7]), np.float32([1, 0, 1.25, -0.1])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"num_bits": 3, "narrow_range": True}])
def test_fake_quantisation(options):
    fns = [
        lambda x, a, b: q.fake_quant_with_min_max_args(x, **options),
        lambda x, a, b: q.fake_quant_with_min_max_args(x, -1, 1, **options),
        lambda x, a, b: q.fake_quant_with_min_max_vars(x, a[0], b[0], **options),
        lambda x, a, b: q.fake_quant_with_min_max_vars(x, a[1], b[1], **options),
        lambda *args: q.fake_quant_with_min_max_vars_per_channel(*args, **options),
    ]
    harness.check_compiled(gradients.of_each(fns), X, LOW, HIGH, batched=[0])


def test_quantising_and_back():
    fn = q.quantize_and_dequantize_v2
    fns = [
        lambda x: fn(x, -1, 0.5, range_given=True),
        lambda x: fn(x, 0, 1, False, 4, True, "HALF_UP"),
        lambda x: fn(x, LOW, HIGH, narrow_range=True, axis=1),
        lambda x: tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0, input_max=0),
    ]
    harness.check_compiled(gradients.of_each(fns), X, batched=[0])
