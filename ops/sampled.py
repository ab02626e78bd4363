"""Functions known at sample points: making the points, differences, integrals, interpolation."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradtape.ops.batching import Call, all_batched
from gradtape.ops.checks import checked
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import formula_op, where
from gradtape.ops.indexing import along, take_index
from gradtape.ops.joining import at_least
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import implements
from gradtape.ops.shapes import (
    broadcast_to,
    concatenate,
    moveaxis,
    on_axis,
    ravel,
    stack,
    with_length,
)
from gradtape.ops.softmax import as_float
from gradtape.ops.values import cast, common_dtype, operand, weak_operand


@implements(np.linspace)
def linspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """Evenly spaced values from `start` to `stop`."""
    if (num := operator.index(num)) < 0:
        raise ValueError(f"linspace got num={num}. The number of samples may not be negative.")
    floats = common_dtype([weak_operand(start), weak_operand(stop), 1.0])
    working = np.result_type(floats, np.float32)  # float16 stops counting at 2048
    start, stop = np.broadcast_arrays(cast(start, working), cast(stop, working))
    gaps = num - 1 if endpoint else num
    step = (stop - start) / max(gaps, 1)
    counts = np.arange(num, dtype=np.finfo(working).dtype).reshape(num, *[1] * start.ndim)
    values = counts * step + start
    if endpoint and num > 1:
        values = concatenate([values[:-1], stop[None]])
    dtype = floats if dtype is None else np.dtype(dtype)
    values = moveaxis(in_dtype(np.floor(values) if dtype.kind in "iu" else values, dtype), 0, axis)
    return (values, cast(step, floats) if gaps > 0 else np.nan) if retstep else values


@implements(np.logspace)
def logspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    base: Array = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """Values from `base ** start` to `base ** stop`, with evenly spaced exponents."""
    base = weak_operand(base)
    if np.ndim(base):
        start = at_least(start, base.ndim)
    values = moveaxis(np.power(base, linspace(start, stop, num, endpoint)), 0, axis)
    return in_dtype(values, dtype)


@implements(np.geomspace)
def geomspace(
    start: Array,
    stop: Array,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """Values from `start` to `stop`, each a constant multiple of the one before."""
    start, stop = np.broadcast_arrays(operand(start), operand(stop))
    floats = np.result_type(start.dtype, stop.dtype, 1.0, np.dtype(dtype))
    message = "geomspace got an end that is zero, which no constant multiple can reach or leave."
    start = checked(cast(start, floats), (start != 0) & (stop != 0), message)
    stop = cast(stop, floats)
    sign = np.sign(start)
    values = sign * logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    ends = int(endpoint and num > 1)
    values = concatenate([start[None], values[1 : num - ends], stop[None][:ends]])[:num]
    return moveaxis(in_dtype(values, dtype), 0, axis)


def _joined_ends(before: Array, a: Array, after: Array, axis: int) -> Array:
    if before is None and after is None:
        return a
    one_slice = with_length(a.shape, axis, 1)
    parts = [operand(part) for part in (before, a, after) if part is not None]
    parts = [part if part.ndim else broadcast_to(part, one_slice) for part in parts]
    return concatenate(parts, axis)


@implements(np.diff)
def diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array = None, append: Array = None
) -> Array:
    """The differences between neighbours along an axis, taken `n` times over."""
    a = operand(a)
    if n < 0:
        raise ValueError(f"diff got the order n={n}. It may not be negative.")
    if n == 0:
        return a
    axis = normalize_axis_index(axis, a.ndim)
    a = _joined_ends(prepend, a, append, axis)
    for _ in range(n):
        later, earlier = along(a, axis, np.s_[1:]), along(a, axis, np.s_[:-1])
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Array, to_end: Array = None, to_begin: Array = None) -> Array:
    """The differences between neighbours in the flattened array, between optional ends."""
    steps = diff(ravel(ary))
    ends = [end if end is None else ravel(cast(end, steps.dtype)) for end in (to_begin, to_end)]
    return _joined_ends(ends[0], steps, ends[1], 0)


def _slopes(f: Array, axis: int, spacing: Array, edge_order: int) -> Array:
    """Estimates of the derivative along an axis, from parabolas through three points."""
    length = f.shape[axis]
    if length <= edge_order:
        raise ValueError(f"gradient got an axis of length {length}. It needs {edge_order + 1}.")

    def cut(x: Array, start: int | None, stop: int | None) -> Array:
        return along(x, axis, slice(start, stop))

    if np.ndim(spacing) == 0:
        inner = (cut(f, 2, None) - cut(f, None, -2)) / (2 * spacing)
        first = (cut(f, 1, 2) - cut(f, 0, 1)) / spacing
        last = (cut(f, -1, None) - cut(f, -2, -1)) / spacing
    elif spacing.shape == (length,):
        gaps = on_axis(diff(in_dtype(spacing, np.result_type(spacing.dtype, 1.0))), axis, f.ndim)
        chords, before = diff(f, axis=axis) / gaps, cut(gaps, None, -1)
        share = before / (before + cut(gaps, 1, None))
        inner = cut(chords, None, -1) * (1 - share) + cut(chords, 1, None) * share
        first, last = cut(chords, 0, 1), cut(chords, -1, None)
    else:
        raise ValueError(
            f"gradient got spacings of shape {spacing.shape} for an axis of length {length}. "
            "Give one number, or a coordinate for each sample."
        )
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first, last = 2 * first - cut(inner, 0, 1), 2 * last - cut(inner, -1, None)
    return concatenate([first, inner, last], axis, dtype=f.dtype)


@implements(np.gradient)
def gradient(f: Array, *varargs: Array, axis: Any = None, edge_order: int = 1) -> Any:
    """Finite-difference slopes of samples along each axis. For autodiff, see `gt.grad`."""
    f = as_float(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = list(map(weak_operand, varargs)) or [1.0]
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(
            f"gradient got {len(spacings)} spacings for {len(axes)} axes. Give one each."
        )
    if edge_order not in (1, 2):
        raise ValueError(f"gradient got edge_order={edge_order}. Use 1 or 2.")
    slopes = [_slopes(f, *each, edge_order) for each in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements(np.trapezoid)
def trapezoid(y: Array, x: Array = None, dx: Array = 1.0, axis: int = -1) -> Array:
    """The integral along an axis, by the trapezoidal rule."""
    y = operand(y)
    position = normalize_axis_index(axis, y.ndim)
    if x is None:
        widths = weak_operand(dx)
    elif np.ndim(x) == 1:
        widths = on_axis(diff(x), position, y.ndim)
    else:
        widths = diff(x, axis=axis)
    heights = along(y, position, np.s_[1:]) + along(y, position, np.s_[:-1])
    if np.ndim(widths) == 0 and y.dtype.char in "fdFD":
        return np.sum(heights, axis) * (widths / 2)
    if np.ndim(widths) and widths.dtype.char == "d":  # halving the smaller array saves a pass
        return np.sum(heights * (widths / 2), axis)
    return np.sum(widths * heights / 2, axis)


def _neighbours(xp: Array, x: Array) -> tuple[Array, Array]:
    passed, last = xp.searchsorted(x, "right"), len(xp) - 1
    near = np.maximum(passed - 1, 0)
    is_on_last = (near == last) & ~(x > xp[last]) & (last > 0)  # it gets the line to its left
    far = np.minimum(passed, last) - is_on_last
    if np.isinf(xp[0]) or np.isinf(xp[last]):  # a line to infinity keeps its finite end's height
        near = np.where((xp[near] == -np.inf) & (x > -np.inf), far, near)
        far = np.where(np.isinf(xp[near]) | np.isinf(xp[far]), near, far)
    return near, far


def _batch_neighbours(call: Call, inputs: Sequence[Array], is_batched: Sequence[bool]) -> Any:
    if not is_batched[0]:  # one table serves every example's values
        return call(*inputs)
    pairs = map(call, *all_batched(inputs, is_batched))
    return tuple(map(stack, zip(*pairs, strict=True)))


# For each x, the last point that is not beyond it, and the other end of that point's line. Outside
# the points, both are the nearest one.
_find_neighbours = primitive(
    "Neighbours",
    _neighbours,
    differentiable=False,
    batch=_batch_neighbours,
    shape=lambda xp, x: [x, x],
)


@np.errstate(all="ignore")
def _height(x: Array, x0: Array, x1: Array, f0: Array, f1: Array) -> Array:
    slope = (f1 - f0) / (x1 - x0)
    # Next to an infinite or NaN value there is no line: that value fills the interval.
    level = np.where((x == x0) | (x0 == x1), f0, f0 + f1)
    return np.where(np.isfinite(slope), f0 + slope * (x - x0), np.where(np.isnan(x), x, level))


_on_line = formula_op("OnLine", _height)


@implements(np.interp)
def interp(
    x: Array, xp: Array, fp: Array, left: Array = None, right: Array = None, period: Array = None
) -> Array:
    """The line through the points (xp, fp), at `x`. On a point, the slope is that to its right."""
    x, xp, fp = map(operand, (x, xp, fp))
    x, xp = in_dtype(x, float), in_dtype(xp, float)
    fp = in_dtype(fp, complex if fp.dtype.kind == "c" else float)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp got xp of shape {xp.shape} and fp of shape {fp.shape}. Give two vectors of "
            "one length, with at least one point."
        )
    if period is not None:
        period = np.abs(in_dtype(operand(period), float))
        period = checked(period, period != 0, "interp got period=0. For no period, pass None.")
        x, xp, left, right = x % period, xp % period, None, None
        # In rising order, between the last point a period earlier and the first a period later.
        laps, places = np.divmod(np.arange(-1, len(xp) + 1), len(xp))
        order = take_index(np.argsort(xp), places)
        xp, fp = take_index(xp, order) + laps * where(laps != 0, period, 0), take_index(fp, order)

    ends = _find_neighbours(xp, x)
    result = _on_line(x, *[take_index(table, end) for table in (xp, fp) for end in ends])
    result = result if left is None else where(x < xp[0], left, result)
    return result if right is None else where(x > xp[-1], right, result)
