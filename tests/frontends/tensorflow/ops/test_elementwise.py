import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw = tf.raw_ops
EDGES = [0.0, -0.0, 0.3, 0.5, -0.5, 1, -1, 1.5, 2.5, -7.25, 20, np.inf, -np.inf, np.nan]
COMPLEX = np.complex64([0.5 + 2j, -1.5 - 0.25j, 0.1 - 0.7j])

ANALYTIC = """Neg Sign Inv Reciprocal Square Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid Sin
    Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"""
REAL = "Abs Ceil Floor Rint Round IsFinite IsInf IsNan"
FIELD = "Add AddV2 Sub Mul Div RealDiv SquaredDifference Pow Equal NotEqual"
GUARDED = "DivNoNan MulNoNan Xdivy Xlogy Xlog1py"
ORDER = "Maximum Minimum Greater GreaterEqual Less LessEqual"
GRADIENTS = "InvGrad ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad"
BITS = "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"
DIVISIONS = "FloorDiv FloorMod TruncateDiv"


def pairs(left, right, dtype):
    return np.array(list(itertools.product(left, right)), dtype).T


def signed(dtype):
    return [np.iinfo(dtype).min + 1, -7, -1, 0, 1, 2, 7, 70, np.iinfo(dtype).max]


TABLE = {
    "float32": (f"{ANALYTIC} {REAL}", np.float32([EDGES])),
    "float64": ("Sign Rsqrt Log1p Sigmoid Tanh Round", np.float64([EDGES])),
    "float16": ("Round IsFinite Sqrt Tanh Sigmoid", np.float16([EDGES])),
    "complex": ("Sign Sqrt Exp Log Real Imag Conj Angle ComplexAbs", [COMPLEX]),
    "int32": (
        "Abs Neg Sign Square Round Invert PopulationCount",
        np.int32([[-5, 0, 9]]),
    ),
    "empty": ("Abs Exp IsNan", np.zeros((1, 0, 2), np.float32)),
    "float32 pairs": (
        f"{FIELD} {GUARDED} {ORDER} {GRADIENTS} {DIVISIONS} Mod TruncateMod Atan2 "
        "ApproximateEqual Complex",
        pairs(EDGES, EDGES, np.float32),
    ),
    "float64 pairs": (
        f"Pow {DIVISIONS} NextAfter",
        pairs(EDGES[2:], EDGES[2:], np.float64),
    ),
    "bfloat16 pairs": ("AddV2 Maximum Less", pairs(EDGES, EDGES, jnp.bfloat16)),
    "complex pairs": (
        f"{FIELD} {GUARDED} {GRADIENTS}",
        pairs(COMPLEX, COMPLEX, np.complex64),
    ),
    "int32 pairs": (
        f"AddV2 Sub Mul SquaredDifference Equal {ORDER} {BITS}",
        pairs(signed(np.int32), signed(np.int32), np.int32),
    ),
    "uint8 pairs": (
        "Sub Div FloorDiv FloorMod Less LeftShift RightShift",
        pairs([0, 7, 255], [1, 2, 9, 255], np.uint8),
    ),
    "int64 quotients": (
        f"Div {DIVISIONS} Mod TruncateMod",
        pairs(signed(np.int64), [-7, -2, -1, 1, 3], np.int64),
    ),
    "int32 powers": ("Pow", pairs([-3, -1, 0, 2, 3], [0, 1, 5, 64, 131], np.int32)),
    "booleans": ("LogicalAnd LogicalOr Equal", pairs([0, 1], [0, 1], bool)),
    "negation": ("LogicalNot", np.array([[True, False]])),
    "special": (
        "Erf Erfc Erfinv Ndtri Lgamma Digamma BesselI0 BesselI0e BesselI1 BesselI1e",
        np.float32([EDGES[:-3]]),
    ),
    "special pairs": (
        "Igamma Igammac IgammaGradA RandomGammaGrad Zeta",
        np.float32([[4], [3]]),
    ),
    "polygamma": ("Polygamma", pairs([0, 1, 3], [0.25, 3], np.float64)),
    "beta": ("Betainc", np.float64([[0.5, 2, 2], [1.5, 3, 1], [0.2, 0.7, 1]])),
    "vectors": ("Cross", harness.floats(2, 4, 3)),
}


@harness.parametrize(
    "name",
    TABLE,
    quick=["float64", "float32 pairs", "int64 quotients", "booleans", "polygamma"],
)
def test_at_the_edges(name):
    ops, args = TABLE[name]

    def apply(*operands):
        return [getattr(raw, op).__wrapped__(*operands) for op in ops.split()]

    tolerance = 2e-3 if name == "float16" else 1e-5
    harness.check_compiled(apply, *args, rtol=tolerance)


@pytest.mark.slow
def test_broadcasting_over_an_unknown_batch():
    def fn(x, row, n):
        return (
            (x + row, x * x[:, :1], tf.math.divide_no_nan(row, x), x**2, x > row),
            (7 // n, 7 % n, n**3, 2**n, tf.add_n([x, x, x])),
            raw.AccumulateNV2(inputs=[x, x], shape=[None, 4]),
            raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.25),
            raw.Select(condition=n > 2, x=x, y=-x),
            tf.where(x > 0, row, 0.0),
            raw.Equal(x=x, y=row[:3], incompatible_shape_error=False),
        )

    args = harness.floats(3, 4), harness.floats(4), np.int32([1, 2, 3])
    harness.check_compiled(fn, *args, batched=[0, 2])


def test_floats_are_divided_exactly_before_rounding():
    def fn(x):
        return x // 41.0, x % 41.0, tf.truncatediv(x, 41.0)

    harness.check(fn, np.arange(-9, 9, dtype=np.float32) * 41, batched=[0])


def test_strings_are_added_compared_and_chosen():
    def fn(x, flags):
        return x + "!", x[0] + x[1], tf.equal(x, "a"), tf.where(flags, x, "none")

    harness.check(fn, ["a", "b\0"], [True, False], compiles=False)


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Div", "FloorDiv", "FloorMod", "TruncateMod", "Pow"])
def test_integer_errors(op):
    fn = getattr(raw, op).__wrapped__
    harness.check_raises(fn, np.int32([4, 5]), np.int32([0, -1]), match="Integer")
    harness.check(fn, np.int32([]), np.int32([0]))


NUMBERS = [tf.bool, tf.int8, tf.uint8, tf.int16, tf.int32, tf.uint32, tf.int64]
NUMBERS += [tf.uint64, tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64]


@pytest.mark.slow
def test_casts():
    def fn(*values):
        return [tf.cast(x, dtype) for x in values for dtype in NUMBERS]

    floats = np.float32([0, 0.9, 1.5, 100.7])
    harness.check_compiled(
        fn, floats, floats + 1j, np.int64([-3, 300, 2**33]), [True, False]
    )


@pytest.mark.slow
def test_casts_of_floats_that_do_not_fit():
    def fn(x, y):
        wide = [tf.cast(x, dtype) for dtype in (tf.int32, tf.int64, tf.bool)]
        return wide, [tf.cast(y, dtype) for dtype in (tf.uint8, tf.int8, tf.uint32)]

    harness.check(fn, np.float32([*EDGES, 3e9, -3e9, 1e30]), np.float32([-1.5, 300]))


def test_a_cast_to_fewer_bits_and_back_rounds():
    def fn(x):
        return [tf.cast(tf.cast(x, t), x.dtype) for t in (tf.float16, tf.bfloat16)]

    harness.check_compiled(fn, harness.floats(8), rtol=0, atol=0)


@pytest.mark.slow
def test_bitcasts():
    def fn(x, z):
        parts = [tf.bitcast(x, t) for t in (tf.int32, tf.uint8, tf.int64)]
        return parts, tf.bitcast(x, tf.complex64), tf.bitcast(z, tf.float32)

    harness.check(fn, harness.floats(3, 2), COMPLEX, batched=[0])


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Igamma", "Igammac", "IgammaGradA"])
def test_incomplete_gamma_functions_at_their_ends(op):
    a, x = np.meshgrid(*[np.float32([-np.inf, -1, 0, 1, 2, np.inf, np.nan])] * 2)
    harness.check(lambda a, x: getattr(tf.raw_ops, op)(a=a, x=x), a, x, rtol=1e-4)
