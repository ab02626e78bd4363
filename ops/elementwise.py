"""Ops that work element by element."""

import operator
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.blocks import blockwise, pooled
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array
from gradtape.ops.overrides import IMPLEMENTATIONS, Unsupported, implements, refuse, ufunc_op
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import cast, identity, operand

add = ufunc_op("Add", np.add, operator.add)
subtract = ufunc_op("Subtract", np.subtract, operator.sub)
multiply = ufunc_op("Multiply", np.multiply, operator.mul)
divide = ufunc_op("Divide", np.divide, operator.truediv)
negative = ufunc_op("Negative", np.negative, operator.neg)
remainder = ufunc_op("Remainder", np.remainder)
floor_divide = ufunc_op("FloorDivide", np.floor_divide)
square = ufunc_op("Square", np.square)
sqrt = ufunc_op("Sqrt", np.sqrt)
_power = ufunc_op("Power", np.power)
absolute = ufunc_op("Absolute", np.absolute)
_large_conjugate = pooled(np.conjugate)
conjugate = ufunc_op(
    "Conjugate",
    np.conjugate,
    lambda x: x if x.dtype.kind == "f" else np.conj(x),
    large_kernel=lambda x: x if x.dtype.kind == "f" else _large_conjugate(x),
)
maximum = ufunc_op("Maximum", np.maximum)
minimum = ufunc_op("Minimum", np.minimum)

exp = ufunc_op("Exp", np.exp)
expm1 = ufunc_op("Expm1", np.expm1)
log = ufunc_op("Log", np.log)
log1p = ufunc_op("Log1p", np.log1p)
sin = ufunc_op("Sin", np.sin)
cos = ufunc_op("Cos", np.cos)
tan = ufunc_op("Tan", np.tan)
sinh = ufunc_op("Sinh", np.sinh)
cosh = ufunc_op("Cosh", np.cosh)
tanh = ufunc_op("Tanh", np.tanh)

sign = ufunc_op("Sign", np.sign)
floor = ufunc_op("Floor", np.floor)
ceil = ufunc_op("Ceil", np.ceil)
rint = ufunc_op("Rint", np.rint)
trunc = ufunc_op("Trunc", np.trunc)

less = ufunc_op("Less", np.less, differentiable=False)
less_equal = ufunc_op("LessEqual", np.less_equal, differentiable=False)
greater = ufunc_op("Greater", np.greater, differentiable=False)
greater_equal = ufunc_op("GreaterEqual", np.greater_equal, differentiable=False)
equal = ufunc_op("Equal", np.equal, differentiable=False)
not_equal = ufunc_op("NotEqual", np.not_equal, differentiable=False)
isnan = ufunc_op("IsNan", np.isnan, differentiable=False)
isinf = ufunc_op("IsInf", np.isinf, differentiable=False)
isfinite = ufunc_op("IsFinite", np.isfinite, differentiable=False)
logical_and = ufunc_op("LogicalAnd", np.logical_and, differentiable=False)
logical_or = ufunc_op("LogicalOr", np.logical_or, differentiable=False)
logical_xor = ufunc_op("LogicalXor", np.logical_xor, differentiable=False)
logical_not = ufunc_op("LogicalNot", np.logical_not, differentiable=False)
bitwise_and = ufunc_op("BitwiseAnd", np.bitwise_and, differentiable=False)
bitwise_or = ufunc_op("BitwiseOr", np.bitwise_or, differentiable=False)
bitwise_xor = ufunc_op("BitwiseXor", np.bitwise_xor, differentiable=False)
invert = ufunc_op("Invert", np.invert, differentiable=False)
left_shift = ufunc_op("LeftShift", np.left_shift, differentiable=False)
right_shift = ufunc_op("RightShift", np.right_shift, differentiable=False)


def formula_op(name: str, formula: Any, **traits: Any) -> Any:
    """Define an elementwise op whose kernel is a NumPy expression of several steps."""
    return primitive(name, formula, kind="elementwise", large_kernel=blockwise(formula), **traits)


def power(x: Array, y: Array) -> Array:
    """`x ** y`."""
    if type(y) in (int, float) and y == 2 and isinstance(x, Tensor) and x.dtype.kind == "f":
        return square(x)
    return _power(x, y)


IMPLEMENTATIONS[np.power] = power


@implements(np.positive)
def positive(x: Array, /) -> Array:
    """The same values, as `+x` gives them."""
    return identity(x)


@np.errstate(all="ignore")
def _sech_squared(x: Array) -> Array:
    rising = np.exp(x)  # several times faster than cosh
    if x.dtype.kind != "c":
        sech = 2 / (rising + 1 / rising)
        return sech * sech
    total = np.reciprocal(rising)
    total += rising
    half = np.reciprocal(total)
    if np.count_nonzero(np.isnan(half)):  # as 1 / inf is, among complex numbers
        half = np.where(np.isinf(rising) | np.isinf(total) | (rising == 0), 0, half)
    half += half
    half *= half
    return half


# The slope of tanh. The familiar 1 - tanh(x)**2 has no correct digits in the tails.
sech_squared = formula_op("SechSquared", _sech_squared, arity=1)

_real = primitive("Real", lambda x: x.real, kind="elementwise", arity=1)
_imag = primitive("Imag", lambda x: x.imag, kind="elementwise", arity=1)


@implements(np.real)
def real(val: Array) -> Array:
    """The real part."""
    return _real(val)


@implements(np.imag)
def imag(val: Array) -> Array:
    """The imaginary part."""
    return _imag(val)


@implements(np.astype)
def astype(x: Array, dtype: Any, /, *, copy: bool = True) -> Array:
    """The values in another dtype."""
    return cast(x, dtype)


_round = primitive("Round", np.round, kind="elementwise", arity=1)


@implements(np.round, np.around)
def round(a: Array, decimals: int = 0, out: None = None) -> Array:
    """Round to a number of decimals, with halves going to the even side."""
    refuse(out=out)
    return _round(operand(a), decimals=operator.index(decimals))


@implements(np.fix)
def fix(x: Array, out: None = None) -> Array:
    """Round towards zero."""
    refuse(out=out)
    return trunc(x)


_RARE = 1 / 100


def large_where(condition: Array, x: Array, y: Array) -> Array:
    """`np.where` into a reused buffer, and as fast for a random mask as for a regular one."""
    dtype = np.result_type(x, y)
    if dtype.char not in "efd" or np.asarray(condition).dtype != bool:
        return np.where(condition, x, y)
    shape, bits = np.broadcast(condition, x, y).shape, f"i{dtype.itemsize}"
    x, y = np.asarray(x, dtype), np.asarray(y, dtype)
    if np.ndim(condition) == 0:
        return np.broadcast_to(x if condition else y, shape)
    result, share = buffers.empty(shape, dtype), np.count_nonzero(condition) / (condition.size or 1)
    if min(share, 1 - share) < _RARE:  # start from the usual case, and mend the exceptions
        usual, rare, places = (y, x, condition) if share < _RARE else (x, y, ~condition)
        result[...] = usual
        np.copyto(result, rare, where=places)
        return result
    # Multiplying bit patterns by 0 or 1 has no branch to mispredict, and unlike a float product
    # it also clears NaN.
    result, x, y = result.view(bits), x.view(bits), y.view(bits)
    if y.ndim == 0 and y == 0:  # what every selecting rule asks for
        return np.multiply(x, condition, out=result).view(dtype)
    np.bitwise_xor(x, y, out=result)
    result *= condition
    result ^= y
    return result.view(dtype)


select = primitive("Where", np.where, kind="elementwise", large_kernel=large_where)


@implements(np.where)
def where(condition: Array, x: Array = None, y: Array = None, /) -> Array:
    """Elements of `x` where the condition holds, else of `y`. Those left out get no gradient."""
    if x is None and y is None:
        return np.nonzero(operand(condition))
    if x is None or y is None:
        raise ValueError("np.where got only one of x and y. Give both, or neither.")
    condition = operand(condition)
    return select(condition if condition.dtype == bool else condition != 0, x, y)


_clip = formula_op("Clip", lambda x, low, high: np.minimum(np.maximum(x, low), high))


@implements(np.clip)
def clip(
    a: Array,
    a_min: Array = None,
    a_max: Array = None,
    out: None = None,
    *,
    min: Array = None,
    max: Array = None,
) -> Array:
    """Limit the values to a range. Exactly on a bound, the gradient goes to the value."""
    refuse(out=out)
    a = operand(a)
    if a.dtype.kind == "c":
        raise Unsupported("complex numbers")
    low = a_min if min is None else min
    high = a_max if max is None else max
    if a.dtype.kind == "f":
        low, high = -np.inf if low is None else low, np.inf if high is None else high
    elif a.dtype.kind in "iu":  # a bound beyond the dtype's range limits nothing
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    if low is None or high is None:
        a = a if low is None else maximum(a, low)
        return a if high is None else minimum(a, high)
    return _clip(a, low, high)


def conj(x: Array) -> Array:
    """The complex conjugate, at no cost for real values."""
    if x.dtype.kind != "c":
        return x
    return np.conj(x) if x.nbytes < buffers.LARGE else conjugate(x)
