"""The rest of NumPy's ufuncs, and its other functions that work element by element."""

import math
from typing import Any

import numpy as np
from numpy._core.umath import clip as clip_ufunc  # type: ignore[attr-defined]
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops import buffers
from gradtape.ops.batching import along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import clip, floor_divide, power, remainder, select, trunc
from gradtape.ops.matrices import float_input, holds_everywhere
from gradtape.ops.op import Array, same_shape
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import IMPLEMENTATIONS, Unsupported, implements, ufunc_op
from gradtape.ops.slopes import bessel_i, sinc_derivative
from gradtape.ops.softmax import as_float
from gradtape.ops.values import cast, operand

reciprocal = ufunc_op("Reciprocal", np.reciprocal)
cbrt = ufunc_op("Cbrt", np.cbrt)
fabs = ufunc_op("Fabs", np.fabs)
fmax = ufunc_op("Fmax", np.fmax)
fmin = ufunc_op("Fmin", np.fmin)
fmod = ufunc_op("Fmod", np.fmod)
hypot = ufunc_op("Hypot", np.hypot)

exp2 = ufunc_op("Exp2", np.exp2)
log2 = ufunc_op("Log2", np.log2)
log10 = ufunc_op("Log10", np.log10)
logaddexp = ufunc_op("LogAddExp", np.logaddexp)
logaddexp2 = ufunc_op("LogAddExp2", np.logaddexp2)

arcsin = ufunc_op("Arcsin", np.arcsin)
arccos = ufunc_op("Arccos", np.arccos)
arctan = ufunc_op("Arctan", np.arctan)
arctan2 = ufunc_op("Arctan2", np.arctan2)
arcsinh = ufunc_op("Arcsinh", np.arcsinh)
arccosh = ufunc_op("Arccosh", np.arccosh)
arctanh = ufunc_op("Arctanh", np.arctanh)
degrees = ufunc_op("Degrees", np.degrees)
radians = ufunc_op("Radians", np.radians)


@implements(np.rad2deg)
def rad2deg(x: Array, /) -> Array:
    """Angles in radians, as degrees."""
    return degrees(x)


@implements(np.deg2rad)
def deg2rad(x: Array, /) -> Array:
    """Angles in degrees, as radians."""
    return radians(x)


copysign = ufunc_op("CopySign", np.copysign)
heaviside = ufunc_op("Heaviside", np.heaviside)
nextafter = ufunc_op("NextAfter", np.nextafter)
spacing = ufunc_op("Spacing", np.spacing)


def _ldexp(x: Array, n: Array) -> Array:
    """NumPy scales one number at a time. A product with exact powers of two rounds the same."""
    is_large = type(x) is type(n) is np.ndarray and x.nbytes >= buffers.LARGE
    if is_large and x.dtype.char in "fd" and n.dtype.kind == "i" and n.shape == x.shape:
        limits = np.finfo(x.dtype)
        if limits.minexp <= n.min() and n.max() < limits.maxexp:
            bits = buffers.empty(n.shape, f"i{x.itemsize}")
            np.add(n, limits.maxexp - 1, out=bits, dtype=bits.dtype)
            bits <<= limits.nmant
            return np.multiply(x, bits.view(x.dtype), out=bits.view(x.dtype))
    return np.ldexp(x, n)


ldexp = ufunc_op("Ldexp", np.ldexp, _ldexp, large_kernel=None)

signbit = ufunc_op("SignBit", np.signbit, differentiable=False)
gcd = ufunc_op("Gcd", np.gcd, differentiable=False)
lcm = ufunc_op("Lcm", np.lcm, differentiable=False)
bitwise_count = ufunc_op("BitwiseCount", np.bitwise_count, differentiable=False)

IMPLEMENTATIONS[clip_ufunc] = clip  # where `array.clip(low, high)` ends up


@implements(np.float_power)
def float_power(x1: Array, x2: Array, /) -> Array:
    """`x1 ** x2` in double precision at least."""
    x1, x2 = op_input(x1), op_input(x2)
    return power(in_dtype(x1, np.result_type(x1.dtype, x2.dtype, np.float64)), x2)


@implements(np.divmod)
def divmod(x1: Array, x2: Array, /) -> tuple[Array, Array]:
    """The quotient, rounded down, and the remainder."""
    return floor_divide(x1, x2), remainder(x1, x2)


_fraction = primitive("Fraction", lambda x: np.modf(x)[0], kind="elementwise", arity=1)
_frexp = primitive("Frexp", np.frexp, kind="elementwise")


@implements(np.modf)
def modf(x: Array, /) -> tuple[Array, Array]:
    """The fractional and the whole part."""
    fraction = _fraction(x)
    return fraction, trunc(cast(x, fraction.dtype))


@implements(np.frexp)
def frexp(x: Array, /) -> tuple[Array, Array]:
    """The mantissa and the power of two."""
    return _frexp(x)  # type: ignore[no-any-return]


@implements(np.sinc)
def sinc(x: Array) -> Array:
    """`sin(pi * x) / (pi * x)`, which is smooth at 0."""
    return sinc_derivative(float_input(x), order=0)


@implements(np.i0)
def i0(x: Array) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return bessel_i(as_float(x), order=0)


@implements(np.angle)
def angle(z: Array, deg: bool = False) -> Array:
    """The phase of complex numbers. At 0 its gradient is 0."""
    z = operand(z)
    phase = arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return phase * (180 / math.pi) if deg else phase


@implements(np.nan_to_num)
def nan_to_num(
    x: Array, copy: bool = True, nan: Array = 0.0, posinf: Array = None, neginf: Array = None
) -> Array:
    """Replace NaN and the infinities by numbers. What is replaced gets no gradient."""
    if not copy:
        raise Unsupported("copy=False, which works in place")
    x = operand(x)
    if x.dtype.kind == "c":
        real, imag = (nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + 1j * imag
    if x.dtype.kind != "f":
        return x
    largest = np.finfo(x.dtype).max
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    above, below, neither = (in_dtype(operand(each), x.dtype) for each in (*ends, nan))
    return select(np.isfinite(x), x, select(x > 0, above, select(x < 0, below, neither)))


_unwrap = primitive("Unwrap", np.unwrap, arity=1, batch=along_axis, shape=same_shape)


@implements(np.unwrap)
def unwrap(p: Array, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Array:
    """Add whole periods, so that neighbours along an axis do not jump."""
    p = operand(p)
    discont = None if discont is None else float(discont)
    period = int(period) if isinstance(period, int | np.integer) else float(period)
    return _unwrap(p, discont=discont, axis=normalize_axis_index(axis, p.ndim), period=period)


# The dtype of these results depends on the values, and under `vmap` on all examples together.


@implements(np.real_if_close)
def real_if_close(a: Array, tol: float = 100) -> Array:
    """The real parts, if all the imaginary parts are negligible."""
    a = operand(a)
    if a.dtype.kind != "c":
        return a
    limit = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if holds_everywhere(np.abs(a.imag) < limit) else a


def _complex_outside(x: Array, low: float, high: float = math.inf) -> Array:
    """`x`, made complex if any value lies outside the range on which a function is real."""
    x = operand(x)
    if x.dtype.kind == "c" or holds_everywhere(~((x < low) | (x > high))):
        return x
    return cast(x, np.result_type(x.dtype, np.complex64))


def _continued(ufunc: np.ufunc, *real_range: float) -> None:
    def function(x: Array) -> Array:
        return ufunc(_complex_outside(x, *real_range))

    implements(getattr(np.emath, ufunc.__name__))(function)


for _root_or_logarithm in (np.sqrt, np.log, np.log2, np.log10):
    _continued(_root_or_logarithm, 0)
for _inverse in (np.arcsin, np.arccos, np.arctanh):
    _continued(_inverse, -1, 1)


@implements(np.emath.logn)
def _logn(n: Array, x: Array) -> Array:
    return np.log(_complex_outside(x, 0)) / np.log(_complex_outside(n, 0))


@implements(np.emath.power)
def _continued_power(x: Array, p: Array) -> Array:
    p = operand(p)
    return power(_complex_outside(x, 0), p if holds_everywhere(~(p.real < 0)) else p * 1.0)
