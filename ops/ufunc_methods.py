"""`reduce`, `accumulate`, `reduceat` and `outer`, for every NumPy ufunc of two inputs."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops.cumulative import reduced_dtype, running_extreme, scan
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import where as choose
from gradtape.ops.indexing import along
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import IMPLEMENTATIONS, Unsupported
from gradtape.ops.reductions import as_axes, as_rows, masked, reduced_shape, total_dtype
from gradtape.ops.segments import segment_max, segment_sum
from gradtape.ops.shapes import broadcast_to, concatenate, stack
from gradtape.ops.values import cast, operand

_REDUCTIONS: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
}
_RUNNING: dict[np.ufunc, Any] = {np.add: np.cumsum, np.multiply: np.cumprod}
# These may combine their elements in any grouping. The rest go from left to right.
_ASSOCIATIVE = {
    *_REDUCTIONS,
    *(np.hypot, np.logaddexp, np.logaddexp2, np.gcd),
    *(np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor),
}
_LONG = 4096  # elements in a run, from which it pays to reduce each run by itself


def _log_total_kernel(x: Array, axis: Shape, keepdims: bool) -> Array:
    wide = total_dtype(x.dtype, math.prod([x.shape[i] for i in axis]))
    total = np.logaddexp.reduce(x, axis, wide, keepdims=keepdims)  # type: ignore[call-overload]
    return total.astype(x.dtype, copy=False)


# Slower than logsumexp, but it keeps every digit of a result close to 0.
_log_total = primitive("LogAddExpReduce", _log_total_kernel, kind="reduction", arity=1)


def _converted(ufunc: np.ufunc, array: Array, dtype: Any) -> Array:
    """The input of one op, in the dtype of the result."""
    array = op_input(array)
    return in_dtype(array, reduced_dtype(ufunc, array.dtype, dtype))


def reduce(
    ufunc: np.ufunc,
    array: Array,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """`ufunc.reduce`: combine all elements along the given axes."""
    x = _converted(ufunc, operand(array), dtype)
    axes = as_axes(axis, x.ndim)
    if ufunc in _REDUCTIONS:
        total = _REDUCTIONS[ufunc](x, axes, keepdims=keepdims, initial=initial, where=where)
        return in_dtype(total, x.dtype)
    if ufunc is np.logaddexp and initial is None and x.ndim and x.size:
        return _log_total(masked(x, where, -np.inf), axis=axes, keepdims=bool(keepdims))
    if where is not True and ufunc.identity is None:
        raise Unsupported("the argument where=")
    if len(axes) > 1 and ufunc not in _ASSOCIATIVE:
        raise ValueError(f"{ufunc.__name__}.reduce got several axes. Order matters, so give one.")

    identity = None if ufunc.identity is None else cast(ufunc.identity, x.dtype)
    rows = as_rows(x if where is True else choose(where, x, identity), axes)
    if (first := identity if initial is None else initial) is not None:
        rows = concatenate([broadcast_to(cast(first, x.dtype), (*rows.shape[:-1], 1)), rows], -1)
    if rows.shape[-1] == 0:
        raise ValueError(f"{ufunc.__name__}.reduce got no elements. Give it initial=.")
    while ufunc in _ASSOCIATIVE and (half := rows.shape[-1] // 2):
        pairs = ufunc(rows[..., :half], rows[..., half : 2 * half])
        rows = concatenate([pairs, rows[..., -1:]], -1) if rows.shape[-1] % 2 else pairs
    if ufunc is np.subtract:
        total = rows[..., 0] - np.sum(rows[..., 1:], -1, x.dtype)
    else:
        total = functools.reduce(ufunc, np.unstack(rows, axis=-1))
    return total.reshape(reduced_shape(x.shape, axes, keepdims))


def accumulate(ufunc: np.ufunc, array: Array, axis: int = 0, dtype: Any = None) -> Array:
    """`ufunc.accumulate`: the running results along an axis."""
    x = _converted(ufunc, array, dtype)
    axis = normalize_axis_index(axis or 0, x.ndim)
    if ufunc in _RUNNING:
        return _RUNNING[ufunc](x, axis, x.dtype)
    if ufunc in (np.maximum, np.minimum) and x.dtype.kind in "fc":
        return running_extreme(x, axis=axis, largest=ufunc is np.maximum)
    x = operand(x)
    if ufunc in _ASSOCIATIVE or x.shape[axis] == 0:
        return scan(lambda a, b: [ufunc(a, b)], x.swapaxes(axis, -1))[0].swapaxes(axis, -1)
    return stack(itertools.accumulate(np.unstack(x, axis=axis), ufunc), axis)


def reduceat(
    ufunc: np.ufunc, array: Array, indices: Array, axis: int = 0, dtype: Any = None
) -> Array:
    """`ufunc.reduceat`: reduce from each index to the next, or just take it if that is no later."""
    x = _converted(ufunc, operand(array), dtype)
    axis = normalize_axis_index(axis, x.ndim)
    starts = np.asarray(indices).astype(np.intp, casting="same_kind" if len(indices) else "unsafe")
    if np.any((starts < 0) | (starts >= x.shape[axis])):
        raise IndexError(
            f"reduceat got the indices {starts} for an axis of length {x.shape[axis]}."
        )
    lengths = np.maximum(np.diff(starts, append=x.shape[axis]), 1)
    has_segment_op = ufunc in (np.add, np.maximum, np.minimum)
    if len(starts) and (not has_segment_op or lengths.mean() * (x.size // x.shape[axis]) > _LONG):
        runs = [along(x, axis, np.s_[i : i + n]) for i, n in zip(starts, lengths, strict=True)]
        return stack([reduce(ufunc, run, axis, x.dtype) for run in runs], axis)

    ids = np.arange(len(starts)).repeat(lengths)
    places = np.arange(len(ids)) + (starts + lengths - lengths.cumsum())[ids]
    rows = along(x.swapaxes(0, axis), 0, places)
    if ufunc is np.minimum:
        mirror = np.invert if x.dtype.kind in "biu" else np.negative
        result = mirror(segment_max(mirror(rows), ids, len(starts)))
    else:
        result = (segment_sum if ufunc is np.add else segment_max)(rows, ids, len(starts))
    return in_dtype(result, x.dtype).swapaxes(0, axis)


def outer(ufunc: np.ufunc, a: Array, b: Array, /, dtype: Any = None) -> Array:
    """`ufunc.outer`: the ufunc of every pair of elements."""
    a, b = (in_dtype(operand(x), dtype) for x in (a, b))
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


for _ufunc in vars(np).values():
    if isinstance(_ufunc, np.ufunc) and _ufunc.nin == 2 and _ufunc.signature is None:
        for _method in (reduce, accumulate, reduceat, outer) if _ufunc.nout == 1 else (outer,):
            IMPLEMENTATIONS[_ufunc, _method.__name__] = functools.partial(_method, _ufunc)
