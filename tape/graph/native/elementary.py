"""exp, log, sin and their kin for whole vectors, to within a few units in the last place.

The C library takes one number at a time, which would undo the gain from fusing. Each function
here moves its argument into a small range, and sums a Taylor series there.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gradtape.graph.native.ir import FLOAT64, INT32

Lanes = Any  # a Vector of floats

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")


def _series(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """A polynomial, taken two terms at a time so that fewer steps wait for each other."""
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    *terms, total = [x.times_plus(p[1], p[0]) if len(p) == 2 else x.match(p[0]) for p in pairs]
    square = x * x
    for term in reversed(terms):
        total = total.times_plus(square, term)
    return total


def _shifter(x: Lanes, bias: int) -> Lanes:
    """Adding this rounds to a whole number, and leaves that plus the bias in the low bits."""
    return x.match(1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias)


def _reduced(x: Lanes, period: Fraction, parts: int, bias: int = 0) -> tuple[Lanes, Lanes]:
    """For x = n * period + r with the smallest r: an integer whose low bits are n + bias, and r."""
    shifter = _shifter(x, bias)
    shifted = x.times_plus(float(1 / period), shifter)
    n, left = shifted - shifter, period
    for _ in range(parts):  # the period has more digits than one float holds
        part = float(x.dtype.type(left))
        x, left = n.intrinsic("fma", -part, x), left - Fraction(part)
    return shifted.as_bits(), x


def _as_exponent(bits: Lanes) -> Lanes:
    """The power of two whose exponent field holds the low bits of some integers."""
    return (bits << np.finfo(f"f{bits.dtype.itemsize}").nmant).as_bits()


def _exp_parts(x: Lanes, factors: int) -> tuple[Lanes, Lanes]:
    """For exp(x) = 2**n * (1 + p): n plus the exponent bias of so many factors, and p."""
    n, r = _reduced(x, _LN2, parts=2, bias=factors * (np.finfo(x.dtype).maxexp - 1))
    terms = range(2, 14 if x.dtype == FLOAT64 else 8)
    return n, (r * r).times_plus(_series(r, [1 / math.factorial(k) for k in terms]), r)


def exp(x: Lanes) -> Lanes:
    """e to the power of each lane."""
    info = np.finfo(x.dtype)
    vanishes = x < (info.minexp - info.nmant - 2) * math.log(2)
    top = (info.maxexp + 1) * math.log(2)
    # In two factors, since 2**n alone may be out of range where the result is not.
    n, p = _exp_parts((x > top).select(top, x), factors=2)
    half = n >> 1
    first, second = _as_exponent(half), _as_exponent(n - half)
    return vanishes.select(0, first.times_plus(p, first) * second)


def _less_one(n: Lanes, p: Lanes) -> Lanes:
    """`exp(x) - 1` from the parts of a moderate `exp(x)`."""
    scale = _as_exponent(n)
    return scale.times_plus(p, scale - 1)


def expm1(x: Lanes) -> Lanes:
    """`exp(x) - 1`, accurate near 0."""
    result = _less_one(*_exp_parts((x < -50).select(-50, x), factors=1))
    return x.code.rarely(x > 50, x.equals(0).select(x, result), lambda: exp(x))


def _growth(x: Lanes) -> tuple[Lanes, Lanes]:
    """For exp(2 * abs(x)) = (g + 1) * 2**k, with k > 0 only where g is huge: g and k.

    It is most of the work of tanh and of its slope, and LLVM does it once where both are wanted.
    """
    info, size = np.finfo(x.dtype), 2 * abs(x)
    top = (info.nmant - info.minexp + 4) * math.log(2)  # beyond which the slope is 0
    n, p = _exp_parts((size > top).select(top, size), factors=1)
    most = _shifter(x, bias=info.maxexp - 1 + 60)
    kept = (n.as_bits() < most).select(n.as_bits(), most).as_bits()
    return _less_one(kept, p), n - kept


def tanh(x: Lanes) -> Lanes:
    """The hyperbolic tangent."""
    grown, _ = _growth(x)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sech_squared(x: Lanes) -> Lanes:
    """The slope of tanh, accurate in the tails."""
    grown, k = _growth(x)
    four = _as_exponent(np.finfo(x.dtype).maxexp + 1 - k)  # over 2**k
    return (grown + 1) / ((grown + 2) * (grown + 2)) * four


def cosh(x: Lanes) -> Lanes:
    """The hyperbolic cosine."""
    root = exp(abs(x) * 0.5)  # exp(x) itself overflows a little before cosh does
    half = 0.5 * root * root
    return half + 0.25 / half


def log(x: Lanes) -> Lanes:
    """The natural logarithm."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.tiny)
    bits = subnormal.select(x * 2.0**64, x).as_bits()
    # x = 2**n * m, with m between the square roots of 1/2 and 2.
    n = (bits - x.match(math.sqrt(0.5)).as_bits()) >> info.nmant
    f = (bits - (n << info.nmant)).as_bits() - 1
    power = n.cast(INT32).cast(x.dtype) - subnormal.select(x.match(64), 0)
    # log(m) = 2 * artanh(s)
    s = f / (f + 2)
    z = s * s
    rest = z * _series(z, [2 / k for k in range(3, 25 if x.dtype == FLOAT64 else 13, 2)])
    result = power.times_plus(math.log(2), f - s * (f - rest))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Lanes) -> Lanes:
    """`log(1 + x)`, accurate near 0."""
    u = x + 1
    lost = ((u > 0) & (u < math.inf)).select((x - (u - 1)) / u, 0)  # what rounding u took away
    return u.equals(1).select(x, log(u) + lost)


def _sine(x: Lanes, quarter_turns: int, name: str) -> Lanes:
    n, r = _reduced(x, _HALF_PI, parts=3, bias=quarter_turns)
    z = r * r
    terms = range(1, 9 if x.dtype == FLOAT64 else 6)
    odd = _series(z, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = _series(z, [(-1) ** k / math.factorial(2 * k) for k in terms])
    value = (n & 1).equals(0).select((r * z).times_plus(odd, r), z.times_plus(even, 1))
    value = (n & 2).equals(0).select(value, -value)
    # Far out, the remainder needs more digits of pi than we have, and the C library has them.
    return x.code.rarely(
        abs(x) > (1e8 if x.dtype == FLOAT64 else 1e4), value, lambda: x.intrinsic(name)
    )


def sin(x: Lanes) -> Lanes:
    """The sine, which keeps the sign of a zero."""
    return x.equals(0).select(x, _sine(x, 0, "sin"))


def cos(x: Lanes) -> Lanes:
    """The cosine: the sine, a quarter turn on."""
    return _sine(x, 1, "cos")
