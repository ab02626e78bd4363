"""Slopes whose textbook formulas overflow, cancel or divide zero by zero.

Each is an op with a rule of its own, so that second derivatives keep their digits too.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from gradtape.ops.elementwise import formula_op
from gradtape.ops.op import Array

_HANDFUL = 8  # elements


def _arcsin_slope(x: Array) -> Array:
    if x.dtype.kind == "c":
        # Subtracting keeps the sign of a zero imaginary part, which picks the side of the cut.
        left, right = -(x - 1), x - -1
        with np.errstate(all="ignore"):
            product = left * right
        if np.isfinite(product).all():  # then one root will do, and they are slow
            return 1 / np.sqrt(product)
        return 1 / np.sqrt(left) / np.sqrt(right)
    return 1 / np.sqrt((1 - x) * (1 + x))


def _arctanh_slope(x: Array) -> Array:
    return 1 / (1 - x) / (1 + x)


def _arctan_slope(x: Array) -> Array:
    return _arctanh_slope(x * 1j) if x.dtype.kind == "c" else 1 / (1 + x * x)


def _arcsinh_slope(x: Array) -> Array:
    if x.dtype.kind == "c":
        return _arcsin_slope(x * 1j)
    # Where the square overflows, the 1 beside it stopped counting long before.
    return np.maximum(1 / np.sqrt(1 + x * x), 1 / (1 + np.abs(x)))


arcsin_slope = formula_op("ArcsinSlope", _arcsin_slope, arity=1)
arctan_slope = formula_op("ArctanSlope", _arctan_slope, arity=1)
arcsinh_slope = formula_op("ArcsinhSlope", _arcsinh_slope, arity=1)
arctanh_slope = formula_op("ArctanhSlope", _arctanh_slope, arity=1)


def _scaled(x: Array, y: Array) -> tuple[Array, Array, Array, Array]:
    """Two sides divided by the longer one, their sum of squares, and that longer side."""
    limits = np.finfo(np.result_type(x, y))
    x, y = (np.minimum(np.maximum(side, limits.min), limits.max) for side in (x, y))
    longer = np.maximum(np.maximum(np.abs(x), np.abs(y)), limits.smallest_subnormal)
    x, y = x / longer, y / longer
    return x, y, np.maximum(x * x + y * y, 1), longer  # the sum is below 1 only at the origin


def _direction(x: Array, y: Array) -> Array:
    x, _, squares, _ = _scaled(x, y)
    return x / np.sqrt(squares)


def _turning(x: Array, y: Array) -> Array:
    _, y, squares, longer = _scaled(x, y)
    return y / squares / longer


# The slopes of hypot(x, y) and arctan2(x, y) by x, for sides of any size. Both are 0 at the origin.
direction = formula_op("Direction", _direction, arity=2)
turning = formula_op("Turning", _turning, arity=2)


def _power_term(factor: Array, x: Array, y: Array, power: Array = None, *, logs: int) -> Array:
    x = np.asarray(x, np.result_type(factor, x, y, 1.0))
    with np.errstate(all="ignore"):
        term = factor * (x**y if power is None else power)
        if np.isinf(term).any():  # a tiny factor may bring back a power that overflowed
            term = np.where(
                np.isinf(term) & (abs(x) > 0) & (abs(x) < 1), factor * x ** (y + 1) / x, term
            )
        if logs:
            # At 0 a positive power beats any logarithm, and a negative one has no slope by y.
            at_zero = np.where(np.real(y) > 0, 1, np.where(y == 0, 0, np.nan)).astype(x.dtype)
            term = term * np.log(np.where(x == 0, at_zero, x)) ** logs
    return np.where(factor == 0, 0, term)


# factor * x**y * log(x)**logs, and 0 where the factor is. Every derivative of x**y is a sum of
# such terms, and none of them is 0 * inf. A fourth input, with no gradient, may supply x**y.
power_term = formula_op("PowerTerm", _power_term)


def one_by_one(steps: Callable[[Array], Array], x: Array) -> Array:
    """`steps(x)`, for a long chain of arithmetic, which a few elements pass quickest as scalars."""
    if type(x) is not np.ndarray or not 0 < x.size <= _HANDFUL:
        return steps(x)
    return np.array(list(map(steps, x.flat))).reshape(x.shape)


def polynomial(coefficients: list[Array], x: Array) -> Array:
    """The value of a polynomial whose coefficients start with the constant."""
    horner = functools.partial(_horner, coefficients)
    return one_by_one(horner, x) if isinstance(coefficients[-1], float) else horner(x)


def _horner(coefficients: list[Array], x: Array) -> Array:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _sinc(x: Array, order: int) -> Array:
    if order == 0:
        return np.sinc(x)
    near = np.abs(x) < 0.25
    # Away from 0, differentiate t * f(t) = sin(t) again and again, with t = pi * x.
    t = np.pi * np.where(near, 1, x)
    angle = np.pi * (x - 2 * np.rint(x.real / 2))  # whole turns go first, which is exact
    waves = np.sin(angle), np.cos(angle)
    far = waves[0] / t
    for n in range(1, order + 1):
        far = ((-1) ** (n // 2) * waves[n % 2] - n * far) / t
    # Near 0 that cancels, so differentiate the Taylor series instead.
    t = np.pi * np.where(near, x, 0)
    close = polynomial(_sinc_series(order), t * t)
    return np.pi**order * np.where(near, close * t if order % 2 else close, far)


@functools.cache
def _sinc_series(order: int) -> list[float]:
    first = (order + 1) // 2
    terms = range(first, first + 9)
    return [(-1) ** k / ((2 * k + 1) * math.factorial(2 * k - order)) for k in terms]


# The derivative of sinc of the given order.
sinc_derivative = formula_op("Sinc", _sinc, arity=1)


def bessel_tail(order: Array, terms: int) -> list[Array]:
    """The coefficients of I(order, x) * sqrt(2 pi x) / exp(x) as a series in 1 / x."""
    series = [1.0]
    for k in range(1, terms):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order * order) / (8 * k))
    return series


def _bessel_i(x: Array, order: int) -> Array:
    if order == 0:
        return np.i0(x)
    size = np.abs(x).astype(np.float64)
    low, high = np.minimum(size, 20), np.clip(size, 20, 1000)
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(36)]
    near = polynomial(series, low * low / 4) * (low / 2) ** order
    root = np.exp(high / 2)  # exp(x) alone overflows before the result does
    far = root * polynomial(bessel_tail(order, 24), 1 / high) / np.sqrt(2 * np.pi * high) * root
    return (np.where(size < 20, near, far) * np.sign(x) ** order).astype(x.dtype)


# The modified Bessel function of a whole order. NumPy has only the order 0.
bessel_i = formula_op("BesselI", _bessel_i, arity=1)
