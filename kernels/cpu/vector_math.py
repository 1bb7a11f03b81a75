"""Transcendental functions on fp32 vectors, for those that activations use often. All propagate NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

from moe_compile.kernels.cpu.ir_builder import FLOAT, INT32, Value

_LN2_HIGH = 355 / 512  # has few enough bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_MIN_EXP_INPUT, _MAX_EXP_INPUT = -87.3, 89.0  # the result is subnormal below the first, and overflows at the second
# Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE, _ERFC_COEFFICIENTS = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. `coefficients` start with the constant term."""
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.call_intrinsic("fma", x, coefficient)
    return result


def _compute_small_expm1(x: Value) -> Value:
    """Return the Taylor series, for |x| ≤ ln(2) / 2."""
    return x * evaluate_polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])


def compute_exp(x: Value) -> Value:
    """Return exp(x). Results below 1.2e-38 are 0, since subnormal operands are slow on some processors."""
    clamped = (x > _MIN_EXP_INPUT).select(x, _MIN_EXP_INPUT).minimum(_MAX_EXP_INPUT)
    exponent = (clamped * math.log2(math.e)).call_intrinsic("roundeven").minimum(_EXPONENT_BIAS)
    reduced = exponent.call_intrinsic("fma", -_LN2_LOW, exponent.call_intrinsic("fma", -_LN2_HIGH, clamped))
    power = ((exponent.convert("fptosi", INT32) + _EXPONENT_BIAS) << _MANTISSA_BITS).convert("bitcast", FLOAT)
    result = (_compute_small_expm1(reduced) + 1) * power
    return (x > _MIN_EXP_INPUT).select(result, x.maximum(0))


def compute_expm1(x: Value) -> Value:
    return (x.call_intrinsic("fabs") < math.log(2) / 2).select(_compute_small_expm1(x), compute_exp(x) - 1)


def compute_sigmoid(x: Value) -> Value:
    return 1 / (1 + compute_exp(-x))


def compute_silu_gradient(grad: Value, x: Value) -> Value:
    gate = compute_sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def compute_tanh(x: Value) -> Value:
    decay = compute_expm1(-2 * x.call_intrinsic("fabs"))
    return (decay / (decay + 2)).call_intrinsic("copysign", x)


def compute_erf(x: Value) -> Value:
    magnitude, square = x.call_intrinsic("fabs"), x * x
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]
    t = 1 / (1 + _ERFC_SCALE * magnitude)
    complement = t * evaluate_polynomial(t, _ERFC_COEFFICIENTS) * compute_exp(-square)
    large = (1 - complement).call_intrinsic("copysign", x)
    return (magnitude < 0.6).select(x * evaluate_polynomial(square, series), large)


def compute_log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.select(x * 2.0**_MANTISSA_BITS, x).convert("bitcast", INT32)
    exponent = ((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS).convert("sitofp", FLOAT)
    exponent = is_subnormal.select(exponent - _MANTISSA_BITS, exponent)
    mantissa = ((bits & (2**_MANTISSA_BITS - 1)) | (_EXPONENT_BIAS << _MANTISSA_BITS)).convert("bitcast", FLOAT)
    is_large = mantissa > math.sqrt(2)
    mantissa, exponent = is_large.select(mantissa * 0.5, mantissa), is_large.select(exponent + 1, exponent)
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 · atanh(ratio)
    result = ratio * evaluate_polynomial(ratio * ratio, [2 / n for n in range(1, 11, 2)]) + exponent * math.log(2)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def compute_log1p(x: Value) -> Value:
    rounded = 1 + x
    corrected = compute_log(rounded) * (x / (rounded - 1))
    return (rounded.equals(1) | x.equals(math.inf)).select(x, corrected)
