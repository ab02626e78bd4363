"""Sums, means and extremes over axes."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import divide, maximum, minimum, where
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.shapes import broadcast_to, reshaped
from gradtape.ops.values import cast

_RUN = 256  # terms that may be added one after another before rounding starts to show
_add_up: Any = np.add.reduce  # np.sum is this, behind a wrapper that costs more than a small sum
_SHORT = 16  # NumPy is slow along an innermost axis that is shorter than this


def as_axes(axis: Any, ndim: int) -> Shape:
    """NumPy's `axis` argument as a sorted tuple of non-negative axes."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if ndim == 0 and axis in (0, -1):
        return ()
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def reduced_shape(shape: Shape, axis: Shape, keepdims: bool = True) -> Shape:
    """The shape that is left after a reduction."""
    if keepdims:
        return tuple([1 if i in axis else length for i, length in enumerate(shape)])
    return tuple([length for i, length in enumerate(shape) if i not in axis])


def as_rows(x: Array, axis: Shape) -> Array:
    """The array with the axes to reduce moved to the end, and made into one."""
    if axis == (x.ndim - 1,):
        return x
    kept = [i for i in range(x.ndim) if i not in axis]
    length = math.prod([x.shape[i] for i in axis])
    return x.transpose([*kept, *axis]).reshape(*[x.shape[i] for i in kept], length)


def total_dtype(dtype: np.dtype[Any], terms: int) -> np.dtype[Any]:
    """A dtype in which this many terms can be added one after another, with no drift."""
    drifts = dtype.char == "e" or (dtype.kind in "fc" and terms > _RUN)
    return np.result_type(dtype, np.float64) if drifts else dtype


@functools.lru_cache(64)
def _ones(length: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    return np.ones(length, dtype)


def sum_kernel(x: Array, axis: Shape, keepdims: bool) -> Array:
    """`np.sum`, without the drift of a long running total in a narrow dtype."""
    if x.dtype.char == "e":
        return _add_up(x, axis, np.float64, None, keepdims).astype(x.dtype)
    if x.size <= _RUN or not axis or x.dtype.char not in "?fdF":
        return _add_up(x, axis, None, None, keepdims)

    count = math.prod([x.shape[i] for i in axis])
    if x.dtype.char == "?":  # the narrower the counters, the more of them are added at once
        return _add_up(x, axis, np.min_scalar_type(count), None, keepdims).astype(np.intp)
    # A complex product with one would turn infinity into NaN.
    if x.dtype.kind == "f" and x.flags.c_contiguous and axis[-1] - axis[0] == len(axis) - 1:
        # Seen as (before, count, after), the sum is a product with ones, which BLAS does best.
        after = math.prod(x.shape[axis[-1] + 1 :])
        shape = reduced_shape(x.shape, axis, keepdims)
        if after == 1 and count > 4 * _RUN:  # BLAS keeps at least four totals along a row
            return _add_up(x, axis, None, None, keepdims)  # pairwise, so already accurate
        if after == 1:
            return x.reshape(-1, count).dot(_ones(count, x.dtype)).reshape(shape)
        if x.size == count * after:
            return _sum_rows(x.reshape(count, after)).reshape(shape)
        if count <= _RUN:
            return (_ones(count, x.dtype) @ x.reshape(-1, count, after)).reshape(shape)
    return _add_up(x, axis, total_dtype(x.dtype, count), None, keepdims).astype(x.dtype, copy=False)


def _sum_rows(rows: Array) -> Array:
    if len(rows) <= _RUN:
        return _ones(len(rows), rows.dtype).dot(rows)
    whole = len(rows) - len(rows) % _RUN
    partial_sums = _sum_rows(rows[:whole].reshape(_RUN, -1)).reshape(-1, rows.shape[1])
    return _sum_rows(partial_sums) + _sum_rows(rows[whole:])


def extreme_kernel(ufunc: Any, x: Array, axis: Shape, keepdims: bool) -> Array:
    """`np.maximum.reduce` or `np.minimum.reduce`."""
    if axis == (x.ndim - 1,) and x.shape[-1] <= _SHORT and x.size > 32 * x.shape[-1]:
        columns = np.ascontiguousarray(x.reshape(-1, x.shape[-1]).T)
        return ufunc.reduce(columns, 0).reshape(reduced_shape(x.shape, axis, keepdims))
    return ufunc.reduce(x, axis, None, None, keepdims)


summed = primitive("Sum", sum_kernel, kind="reduction", arity=1)
_max = primitive("Max", functools.partial(extreme_kernel, np.maximum), kind="reduction", arity=1)
_min = primitive("Min", functools.partial(extreme_kernel, np.minimum), kind="reduction", arity=1)


def masked(a: Array, mask: Array, neutral: Array) -> Array:
    """Apply a reduction's `where` argument, by filling in a value that changes nothing."""
    return a if mask is True else where(broadcast_to(mask, a.shape), a, a.dtype.type(neutral))


@implements(np.sum)
def sum(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """The sum over the given axes."""
    if dtype is out is initial is None and where is True:
        a = op_input(a)
        return summed(a, axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
    refuse(out=out)
    a = in_dtype(op_input(a), dtype)
    total = summed(masked(a, where, 0), axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
    if initial is not None:
        total = total + cast(initial, total.dtype)
    return in_dtype(total, dtype)


@implements(np.mean)
def mean(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Array = True,
) -> Array:
    """The mean over the given axes."""
    refuse(out=out)
    a = op_input(a)
    if dtype is None and a.dtype.char not in "fdgFDG":
        # A float16 or integer total could overflow.
        wide = mean(a, axis, np.float64, None, keepdims, where=where)
        return cast(wide, a.dtype) if a.dtype.kind == "f" else wide
    axes = as_axes(axis, a.ndim)
    total = sum(a, axes, dtype, keepdims=keepdims, where=where)
    count: Array = math.prod([a.shape[i] for i in axes])
    if where is not True:
        count = sum(broadcast_to(where, a.shape), axes, keepdims=keepdims)
    return in_dtype(divide(total, count), total.dtype)


def extreme(
    reduce: Any, combine: Any, a: Array, axis: Any, keepdims: bool, initial: Array, mask: Array
) -> Array:
    """`max` or `min`, given the op that reduces and the op that picks between two."""
    a = op_input(a)
    axes, keepdims = as_axes(axis, a.ndim), bool(keepdims)
    if initial is None:
        if mask is not True:
            raise ValueError("max or min got where= but no initial=. Give the value to start from.")
        return reduce(a, axis=axes, keepdims=keepdims)
    initial = cast(initial, a.dtype)
    if a.size == 0:
        return cast(summed(a, axis=axes, keepdims=keepdims), a.dtype) + initial
    a = a if mask is True else where(mask, a, initial)
    return combine(reduce(a, axis=axes, keepdims=keepdims), initial)


@implements(np.max, np.amax)
def max(
    a: Array,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """The largest value over the given axes. Ties share the gradient evenly."""
    refuse(out=out)
    return extreme(_max, maximum, a, axis, keepdims, initial, where)


@implements(np.min, np.amin)
def min(
    a: Array,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """The smallest value over the given axes. Ties share the gradient evenly."""
    refuse(out=out)
    return extreme(_min, minimum, a, axis, keepdims, initial, where)


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """Undo broadcasting: add up the copies that stretched `shape` into the shape of `x`."""
    added = x.ndim - len(shape)
    stretched = [added + i for i, length in enumerate(shape) if length != x.shape[added + i]]
    total = summed(x, axis=(*range(added), *stretched), keepdims=bool(stretched))
    return total if total.shape == shape else reshaped(total, shape=shape)
