"""Ops that rearrange elements without changing them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradtape.ops import buffers
from gradtape.ops.batching import Call, along_axis, with_rank
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import IMPLEMENTATIONS, Unsupported, implements, refuse
from gradtape.ops.values import operand

NO_BYTES = np.dtype([])  # an array of these has a shape, and takes no memory


def as_shape(shape: Any) -> Shape:
    """An integer, or a sequence of them, as a tuple."""
    if type(shape) is int:
        return (shape,)
    if isinstance(shape, (tuple, list)) or np.ndim(shape):
        return tuple(map(operator.index, shape))
    return (operator.index(shape),)


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    """A shape with another length for one axis, which is counted from the front."""
    return (*shape[:axis], length, *shape[axis + 1 :])


def on_axis(x: Array, axis: int, ndim: int) -> Array:
    """The elements in a line, shaped to broadcast along one of several axes."""
    return x.reshape(with_length((1,) * ndim, axis, x.size))


def _large_reshape(x: Array, shape: Shape) -> Array:
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        result = buffers.empty(x.shape, x.dtype)
        result[...] = x
        return result.reshape(shape)


def _batch_reshape(call: Call, inputs: Sequence[Array], _: Any, shape: Shape) -> Array:
    (x,) = inputs
    return call(x, shape=(len(x), *shape))


reshaped = primitive(
    "Reshape",
    lambda x, shape: x.reshape(shape),
    kind="linear",
    arity=1,
    large_kernel=_large_reshape,
    batch=_batch_reshape,
    shape=lambda _, shape: shape,
)


@functools.lru_cache(1024)
def _in_full(old: Shape, new: Shape) -> Shape:
    """NumPy fills in a -1, or explains a mismatch, on an array of zero-byte elements."""
    return np.empty(old, NO_BYTES).reshape(new).shape


@implements(np.reshape)
def reshape(a: Array, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in another shape, of which one length may be -1."""
    a, shape = op_input(a), as_shape(shape)
    if order == "F":
        return transpose(reshape(transpose(a), shape[::-1]))
    if order not in ("C", None):
        raise Unsupported(f"order={order!r}, which depends on the layout in memory")
    return reshaped(a, shape=_in_full(a.shape, shape))


@implements(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    """The elements as a vector."""
    return reshape(a, -1, order)


@implements(np.expand_dims)
def expand_dims(a: Array, axis: Any) -> Array:
    """Insert axes of length 1."""
    a, axis = op_input(a), as_shape(axis)
    shape = list(a.shape)
    for position in sorted(normalize_axis_tuple(axis, a.ndim + len(axis))):
        shape.insert(position, 1)
    return reshaped(a, shape=tuple(shape))


@implements(np.squeeze)
def squeeze(a: Array, axis: Any = None) -> Array:
    """Remove axes of length 1."""
    a = op_input(a)
    return reshaped(a, shape=np.empty(a.shape, NO_BYTES).squeeze(axis).shape)


def _batch_transpose(call: Call, inputs: Sequence[Array], _: Any, axes: Shape) -> Array:
    return call(*inputs, axes=(0, *[axis + 1 for axis in axes]))


transposed = primitive(
    "Transpose",
    lambda x, axes: x.transpose(axes),
    kind="linear",
    arity=1,
    batch=_batch_transpose,
    shape=lambda shape, axes: tuple(shape[axis] for axis in axes),
)


@implements(np.transpose)
def transpose(a: Array, axes: Any = None) -> Array:
    """Permute the axes; by default, reverse them."""
    a = op_input(a)
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    return transposed(a, axes=tuple(order))


@implements(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    """Exchange two axes."""
    a = op_input(a)
    order = list(range(ndim := a.ndim))
    first, second = normalize_axis_index(axis1, ndim), normalize_axis_index(axis2, ndim)
    order[first], order[second] = second, first
    return transposed(a, axes=tuple(order))


@implements(np.moveaxis)
def moveaxis(a: Array, source: Any, destination: Any) -> Array:
    """Move axes to new positions, keeping the others in order."""
    a = op_input(a)
    if type(source) is type(destination) is int:
        order = list(range(a.ndim))
        moved = order.pop(normalize_axis_index(source, a.ndim))
        order.insert(normalize_axis_index(destination, a.ndim), moved)
        return transposed(a, axes=tuple(order))
    # Let NumPy move the axes of an empty array whose lengths are their own positions.
    lengths = np.moveaxis(np.empty(range(a.ndim), NO_BYTES), source, destination).shape
    return transposed(a, axes=lengths)


def broadcast_kernel(x: Array, shape: Shape) -> Array:
    """`np.broadcast_to`."""
    if x.ndim == 0:  # the gradient of every full sum; np.broadcast_to takes five times as long
        view = np.ndarray(shape, x.dtype, np.array(x), 0, (0,) * len(shape))
        view.setflags(write=False)
        return view
    return np.broadcast_to(x, shape)


def _batch_broadcast(call: Call, inputs: Sequence[Array], _: Any, shape: Shape) -> Array:
    (x,) = inputs
    return call(with_rank(x, len(shape)), shape=(len(x), *shape))


broadcast = primitive(
    "BroadcastTo",
    broadcast_kernel,
    kind="linear",
    arity=1,
    batch=_batch_broadcast,
    shape=lambda _, shape: shape,
)


@implements(np.broadcast_to)
def broadcast_to(array: Array, shape: Any, subok: bool = False) -> Array:
    """Repeat the values along new or length-1 axes."""
    shape = as_shape(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"broadcast_to got the shape {shape}. Give each length in full.")
    return broadcast(array, shape=shape)


def _concatenated_shape(*shapes: Shape, axis: int) -> Shape:
    return with_length(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _large_concatenate(*parts: Array, axis: int) -> Array:
    shape = _concatenated_shape(*[part.shape for part in parts], axis=axis)
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate(parts, axis, out=buffers.empty(shape, dtype))


def _stacked(*parts: Array, axis: int) -> Array:
    if axis == 0:
        return np.array(parts)
    new_axis = (*[slice(None)] * axis, None)
    return np.concatenate([part[new_axis] for part in parts], axis)


_concatenate = primitive(
    "Concatenate",
    lambda *parts, axis: np.concatenate(parts, axis),
    kind="linear",
    large_kernel=_large_concatenate,
    batch=along_axis,
    shape=_concatenated_shape,
)
_stack = primitive(
    "Stack",
    _stacked,
    kind="linear",
    batch=along_axis,
    shape=lambda *shapes, axis: (*shapes[0][:axis], len(shapes), *shapes[0][axis:]),
)


def _parts(arrays: Any, dtype: Any, call: str) -> list[Array]:
    parts = list(map(op_input, arrays))
    if not parts:
        raise ValueError(f"{call} got no arrays. It needs at least one.")
    return parts if dtype is None else [in_dtype(x, dtype) for x in parts]


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Join arrays along an existing axis."""
    refuse(out=out)
    parts = _parts(arrays, dtype, "concatenate")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    ndim = parts[0].ndim
    for part in parts[1:]:
        if part.ndim != ndim:
            shapes = [part.shape for part in parts]
            raise ValueError(f"concatenate got the shapes {shapes}. Give them equally many axes.")
    return _concatenate(*parts, axis=normalize_axis_index(axis, ndim))


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: None = None, *, dtype: Any = None) -> Array:
    """Join arrays of one shape along a new axis."""
    refuse(out=out)
    parts = _parts(arrays, dtype, "stack")
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ValueError(f"stack got the shapes {sorted(shapes)}. Give them all the same shape.")
    return _stack(*parts, axis=normalize_axis_index(axis, parts[0].ndim + 1))


@implements(np.shape)
def shape(a: Array) -> Shape:
    """The length of each axis."""
    return operand(a).shape if isinstance(a, list | tuple) else getattr(a, "shape", ())


@implements(np.ndim)
def ndim(a: Array) -> int:
    """The number of axes."""
    return len(IMPLEMENTATIONS[np.shape](a))


@implements(np.size)
def size(a: Array, axis: Any = None) -> int:
    """The number of elements, in all or along some axes."""
    return np.size(np.empty(shape(a), NO_BYTES), axis)
