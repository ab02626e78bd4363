"""Flipping, rolling and repeating, mostly built from slices, broadcasts and reshapes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradtape.ops.batching import along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.indexing import along, flat_or_axis
from gradtape.ops.joining import at_least
from gradtape.ops.op import Array, same_shape
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements
from gradtape.ops.reductions import as_axes
from gradtape.ops.shapes import as_shape, broadcast_to, moveaxis, on_axis, ravel, swapaxes
from gradtape.ops.values import identity, zeros


@implements(np.copy)
def copy(a: Array, order: str = "K", subok: bool = False) -> Array:
    """A new tensor with the current value, through which gradients flow."""
    return identity(a)


@implements(np.flip)
def flip(m: Array, axis: Any = None) -> Array:
    """Reverse the order along some axes; by default, along all."""
    m = op_input(m)
    axes = as_axes(axis, m.ndim)
    return m[tuple([slice(None, None, -1 if i in axes else None) for i in range(m.ndim)])]


@implements(np.flipud)
def flipud(m: Array) -> Array:
    """Reverse the order of the rows."""
    return flip(m, (0,))


@implements(np.fliplr)
def fliplr(m: Array) -> Array:
    """Reverse the order of the columns."""
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Array, k: int = 1, axes: Any = (0, 1)) -> Array:
    """Make `k` quarter turns, from the first of two axes towards the second."""
    m = op_input(m)
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][int(k % 4)])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@implements(np.rollaxis)
def rollaxis(a: Array, axis: int, start: int = 0) -> Array:
    """Move an axis so that it lies before the one now at `start`."""
    a = op_input(a)
    axis = normalize_axis_index(axis, a.ndim)
    start = start if start == a.ndim else normalize_axis_index(start, a.ndim)
    return moveaxis(a, axis, start - (axis < start))


rolled = primitive("Roll", np.roll, kind="linear", arity=1, batch=along_axis, shape=same_shape)


@implements(np.roll)
def roll(a: Array, shift: Any, axis: Any = None) -> Array:
    """Shift the elements. Those that leave at one end come in at the other."""
    a = op_input(a)
    if axis is None:
        return roll(ravel(a), shift, 0).reshape(a.shape)
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    shifts, places = np.broadcast_arrays(np.asarray(shift).astype(np.intp), np.array(axes, np.intp))
    return rolled(a, shift=tuple(shifts.tolist()), axis=tuple(places.tolist()))


@implements(np.tile)
def tile(A: Array, reps: Any) -> Array:
    """Repeat the whole array along each axis."""
    reps = as_shape(reps)
    a = at_least(A, len(reps))
    pairs = list(zip((1,) * (a.ndim - len(reps)) + reps, a.shape, strict=True))
    spread = a.reshape([n for _, length in pairs for n in (1, length)])
    copies = broadcast_to(spread, [n for pair in pairs for n in pair])
    return copies.reshape([count * length for count, length in pairs])


@implements(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    """Repeat each element, all equally often or each by its own count."""
    a, axis = flat_or_axis(a, axis)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if np.size(repeats) != 1:
        counts = repeats if isinstance(repeats, list | tuple) else np.asarray(repeats)
        return along(a, axis, np.arange(length).repeat(counts))
    count = int(np.asarray(repeats).item())
    copies = broadcast_to(a.reshape(*before, length, 1, *after), (*before, length, count, *after))
    return copies.reshape(*before, length * count, *after)


@implements(np.resize)
def resize(a: Array, new_shape: Any) -> Array:
    """Fill a new shape with the elements, starting over when they run out."""
    a, shape = ravel(a), as_shape(new_shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"resize got the shape {shape}. No length may be negative.")
    if a.size == 0:
        return zeros(shape, a.dtype)
    size = math.prod(shape)
    return tile(a, -(-size // a.size))[:size].reshape(shape)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Array, subok: bool = False) -> tuple[Array, ...]:
    """The arguments, stretched to their common shape."""
    arrays = list(map(op_input, args))
    shape = np.broadcast_shapes(*[a.shape for a in arrays])
    return tuple([broadcast_to(a, shape) for a in arrays])


@implements(np.meshgrid)
def meshgrid(
    *xi: Array, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    """Coordinate arrays for the grid that some vectors span."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid got indexing={indexing!r}. Use 'xy' or 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    lines = [on_axis(op_input(x), axis, len(xi)) for x, axis in zip(xi, axes, strict=True)]
    return tuple(lines) if sparse else broadcast_arrays(*lines)
