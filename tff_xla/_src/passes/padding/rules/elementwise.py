"""Primitives whose padding can reach only the padding of their results."""

from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.padding.registry import Op, rule

_ARITHMETIC = """
    abs add add_any cbrt ceil clamp complex conj div floor fma fmuladd imag integer_pow
    max min mul mulhi neg nextafter one_minus_square polynomial pow real rem round
    rsqrt sign sqrt square sub
"""
_TRANSCENDENTAL = """
    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e
    bessel_i1e cos cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log
    log1p log2 log2p1 logistic polygamma sin sinh sinpi tan tanh tanpi zeta
"""
_LOGICAL = """
    and clz eq eq_to ge gt is_finite le le_to lt lt_to ne not or population_count
    select_n shift_left shift_right_arithmetic shift_right_logical xor
"""
_COPIES = """
    bitcast_convert_type convert_element_type copy device_put name optimization_barrier
    reduce_precision sharding_constraint stage stop_gradient tff_xla_rounded
    tff_xla_high_word
"""


@rule(*(_ARITHMETIC + _TRANSCENDENTAL + _LOGICAL + _COPIES).split())
def _elementwise(op: Op) -> Arrays:
    return op.bind(*op.args)


@rule("igamma", "igamma_grad_a", "igammac", "regularized_incomplete_beta")
def _iterative(op: Op) -> Arrays:
    # These loop until every element has converged.
    return op.bind(*(op.masked(i, 1) for i in range(len(op.args))))
