"""Rules for the ops that are slopes themselves: the second derivatives."""

import numpy as np

from gradtape.gradients.table import derivative
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.slopes import bessel_i, direction, power_term, sinc_derivative, turning


def finite(x: Array) -> Array:
    """`x`, to multiply a slope that has died away at infinity, where 0 * inf would be NaN."""
    return select(np.isinf(x), 0, x)


# A huge x meets a tiny slope first, so that no power of either leaves the range of floats.
derivative("ArcsinSlope", lambda grad, x, out: grad * (x * out) * out * out)
derivative("ArcsinhSlope", lambda grad, x, out: -grad * (finite(x) * out) * out * out)
derivative("ArctanSlope", lambda grad, x, out: grad * -2 * (finite(x) * out) * out)
derivative("ArctanhSlope", lambda grad, x, out: grad * 2 * (x * out) * out)


derivative(
    "Direction",
    lambda grad, x, y: grad * turning(x, y) * direction(y, x),
    lambda grad, x, y, out: -grad * turning(x, y) * out,
)
derivative(
    "Turning",
    lambda grad, x, y, out: grad * -2 * out * turning(y, x),
    lambda grad, x, y, out: grad * (turning(y, x) - out) * (turning(y, x) + out),
)


def _power_term_by_base(grad: Array, x: Array, y: Array, z: Array, *, logs: int) -> Array:
    factor, base, exponent = x, y, z
    slope = power_term(factor * exponent, base, exponent - 1, logs=logs)
    if logs:
        slope = slope + power_term(factor * logs, base, exponent - 1, logs=logs - 1)
    return grad * slope


derivative(
    "PowerTerm",
    lambda grad, y, z, *, logs: grad * power_term(1, y, z, logs=logs),
    _power_term_by_base,
    lambda grad, x, y, z, *, logs: grad * power_term(x, y, z, logs=logs + 1),
    None,
)

derivative("Sinc", lambda grad, x, *, order: grad * sinc_derivative(x, order=order + 1))


def _bessel_i_formula(grad: Array, x: Array, *, order: int) -> Array:
    above = bessel_i(x, order=order + 1)
    return grad * (0.5 * above + 0.5 * bessel_i(x, order=order - 1) if order else above)


derivative("BesselI", _bessel_i_formula)
