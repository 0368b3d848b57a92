"""The primitives that compute each element from the operands' elements at its place."""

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

ELEMENTWISE = frozenset((_ARITHMETIC + _TRANSCENDENTAL + _LOGICAL).split())
