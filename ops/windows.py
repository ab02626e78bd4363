"""Sliding windows, and functions applied along an axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import as_strided
from numpy.lib.stride_tricks import sliding_window_view as numpy_windows

from gradtape.ops.batching import along_axis
from gradtape.ops.blocks import zeroed
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import Unsupported, implements
from gradtape.ops.reductions import total_dtype
from gradtape.ops.shapes import as_shape, expand_dims, moveaxis, stack, with_length
from gradtape.ops.values import operand


def _windows_shape(shape: Shape, size: int, axis: int) -> Shape:
    return (*with_length(shape, axis, shape[axis] - size + 1), size)


def _overlapped_shape(shape: Shape, axis: int) -> Shape:
    return with_length(shape[:-1], axis, shape[axis] + shape[-1] - 1)


def _slide(x: Array, size: int, axis: int) -> Array:
    if not 0 <= size <= x.shape[axis]:
        return numpy_windows(x, size, axis)  # which explains; it takes four times as long as this
    shape, strides = _windows_shape(x.shape, size, axis), (*x.strides, x.strides[axis])
    return as_strided(x, shape, strides, writeable=False)


def _overlap_add(windows: Array, axis: int) -> Array:
    shape = _overlapped_shape(windows.shape, axis)
    if windows.shape[axis] < windows.shape[-1]:  # the two axes play the same part: loop the shorter
        windows = windows.swapaxes(axis, -1)
    total = zeroed(shape, total_dtype(windows.dtype, windows.shape[-1]))
    for start in range(windows.shape[-1]):
        place = (slice(None),) * axis + (slice(start, start + windows.shape[axis]),)
        total[place] += windows[..., start]
    return total.astype(windows.dtype, copy=False)


_LINEAR: dict[str, Any] = {"kind": "linear", "arity": 1, "batch": along_axis}
# The windows along one axis, as a new last axis; and its transpose, which adds them up in place.
slide = primitive("Slide", _slide, shape=_windows_shape, **_LINEAR)
overlap_add = primitive("OverlapAdd", _overlap_add, shape=_overlapped_shape, **_LINEAR)


@implements(numpy_windows)
def sliding_window_view(
    x: Array, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Array:
    """Every window of a given shape, with no copy. The windows' own axes come last."""
    if writeable:
        raise Unsupported("writeable=True")
    x, sizes = operand(x), as_shape(window_shape)
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, None, True)
    if len(axes) != len(sizes):
        raise ValueError(
            f"sliding_window_view got the window {sizes} for {len(axes)} axes. Give one length for "
            "each axis, or name the axes with axis=."
        )
    for size, each in zip(sizes, axes, strict=True):
        x = slide(x, size=size, axis=each)
    return x


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Array, *args: Any, **kwargs: Any
) -> Array:
    """Call a function on each line along an axis. The results' axes take that axis's place."""
    arr = operand(arr)
    axis = normalize_axis_index(axis, arr.ndim)
    lines = moveaxis(arr, axis, -1)
    outer = lines.shape[:-1]
    results = stack([func1d(lines[index], *args, **kwargs) for index in np.ndindex(outer)])
    added = results.ndim - 1
    results = results.reshape(outer + results.shape[1:])
    return moveaxis(results, range(len(outer), results.ndim), range(axis, axis + added))


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[..., Any], a: Array, axes: Any) -> Array:
    """Call `func(a, axis)` for each axis in turn, keeping an axis that it removes at length 1."""
    a = operand(a)
    for axis in normalize_axis_tuple(axes, a.ndim, None, True):
        result = operand(func(a, axis))
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError(
                f"apply_over_axes got the shape {result.shape} back for {a.shape}. The function "
                "may remove one axis at most."
            )
        a = result if result.ndim == a.ndim else expand_dims(result, axis)
    return a
