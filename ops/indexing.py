"""Reading and updating by index: `t[i]`, `t.at[i].set(v)` and `t.at[i].add(v)`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops import buffers
from gradtape.ops.batching import Call, all_batched, batch_size, with_rank
from gradtape.ops.blocks import zeroed
from gradtape.ops.dispatch import apply, primitive
from gradtape.ops.index import ARRAY, Template, fill, parse, selected_shape
from gradtape.ops.index_kernels import add_at, are_tiles, positions, read, write_alone, write_tile
from gradtape.ops.listeners import current
from gradtape.ops.op import OPS, Array, Shape, same_shape
from gradtape.ops.operands import op_input
from gradtape.ops.reductions import total_dtype
from gradtape.ops.shapes import NO_BYTES, broadcast, on_axis
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import cast, is_python_integers

_PLAIN = frozenset({np.ndarray, np.float32, np.float64})


class Piece(NamedTuple):
    """Values that belong at an index of a larger array, which is zero elsewhere."""

    values: Array
    template: Template
    arrays: Sequence[Array]


def split_pieces(inputs: Sequence[Array], indices: Sequence[Template]) -> Iterator[Piece]:
    """The pieces that the flat inputs of a Scatter op stand for."""
    start = 0
    for index in indices:
        stop = start + 1 + index.count(ARRAY)
        yield Piece(inputs[start], index, inputs[start + 1 : stop])
        start = stop


def add_into(total: Array, pieces: Sequence[Piece]) -> None:
    """Add pieces to a plain array in C order."""
    for values, index, arrays in pieces:
        if arrays:
            add_at(total, index, arrays, values)
        else:
            total[index] += values


def _set_item(x: Array, values: Array, *arrays: Array, index: Template) -> Array:
    result = buffers.empty(x.shape, x.dtype)
    result[...] = x
    if values.ndim > 1 and any(array.ndim > 1 for array in arrays):
        # NumPy writes in memory order, which would decide who wins where an index repeats.
        values, arrays = (
            np.asarray(values, order="C"),
            tuple(np.array(a, order="C") for a in arrays),
        )
    result[fill(index, arrays)] = values
    return result


def _add_up(pieces: Sequence[Piece], shape: Shape) -> Array:
    dtype = np.result_type(*{piece.values.dtype for piece in pieces})
    result = buffers.empty(shape, total_dtype(dtype, len(pieces)))
    if result.nbytes >= buffers.LARGE and are_tiles([each.template for each in pieces], shape):
        for values, index, _ in pieces:
            write_tile(result, index, values)
        return result.astype(dtype, copy=False)
    if pieces[0].arrays:
        result.fill(0)
    else:
        first, *pieces = pieces
        write_alone(result, first.template, first.values)
    add_into(result, pieces)
    return result.astype(dtype, copy=False)


def _scatter(*inputs: Array, indices: Sequence[Template], shape: Shape) -> Array:
    if len(indices) > 1 or inputs[0].dtype.char == "e":
        return _add_up(list(split_pieces(inputs, indices)), shape)
    if len(inputs) == 1:
        result = buffers.empty(shape, inputs[0].dtype)
        write_alone(result, indices[0], inputs[0])
    else:
        result = zeroed(shape, inputs[0].dtype)
        add_at(result, indices[0], inputs[1:], inputs[0], is_zero=True)
    return result


def flat_positions(shape: Shape, index: Template, arrays: Sequence[Array]) -> Array:
    """`positions`, for index arrays that may be tensors."""
    if any(isinstance(array, Tensor) for array in arrays):
        return get_item(np.arange(math.prod(shape)).reshape(shape), index, arrays)
    return positions(shape, index, arrays)


def _batched_index(
    shape: Shape, index: Template, arrays: Sequence[Array], is_batched: Sequence[bool], size: int
) -> tuple[Template, list[Array]]:
    """An index into a batch of flattened examples that picks what `index` picks from each."""
    if not any(is_batched):
        return (slice(None), ARRAY), [flat_positions(shape, index, arrays)]
    # Index the position numbers with all examples' arrays at once, then find the batch axis.
    rank = max(np.ndim(x) - batched for x, batched in zip(arrays, is_batched, strict=True))
    aligned = [with_rank(x, rank) if b else x for x, b in zip(arrays, is_batched, strict=True)]
    places = flat_positions(shape, index, aligned)
    roomy = tuple([length or 1 for length in shape])  # so that position 0 exists
    with_one, with_two = (
        selected_shape(roomy, *[(n,) + (1,) * rank] * len(arrays), index=index) for n in (1, 2)
    )
    axis = next(i for i, length in enumerate(with_one) if length != with_two[i])
    places = np.moveaxis(places, axis, 0)
    return (ARRAY, ARRAY), [np.arange(size).reshape(size, *[1] * (places.ndim - 1)), places]


def _is_basic(index: Template) -> bool:
    return not any(entry is ARRAY or type(entry) is bool for entry in index)


def _flat_batch(x: Array) -> Array:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _batch_get_item(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], index: Template
) -> Array:
    x, *arrays = inputs
    if not any(is_batched[1:]) and (_is_basic(index) or index == (ARRAY,)):
        return call(x, *arrays, index=(slice(None), *index))
    if index == (ARRAY,) and not is_batched[0]:
        return call(*inputs, index=index)
    size, shape = batch_size(inputs, is_batched), x.shape[is_batched[0] :]
    index, arrays = _batched_index(shape, index, arrays, is_batched[1:], size)
    if is_batched[0]:
        return call(_flat_batch(x), *arrays, index=index)
    return call(x.reshape(-1), arrays[-1], index=(ARRAY,))


def _batch_set_item(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], index: Template
) -> Array:
    x, values = all_batched(inputs, is_batched)[:2]
    if _is_basic(index):
        return call(x, values, index=(slice(None), *index))
    index, arrays = _batched_index(x.shape[1:], index, inputs[2:], is_batched[2:], len(x))
    return call(_flat_batch(x), values, *arrays, index=index).reshape(x.shape)


def _batch_scatter(
    call: Call,
    inputs: Sequence[Array],
    is_batched: Sequence[bool],
    indices: Sequence[Template],
    shape: Shape,
) -> Array:
    size = batch_size(inputs, is_batched)
    basic, flat = [], []
    for piece, flags in zip(
        split_pieces(inputs, indices), split_pieces(is_batched, indices), strict=True
    ):
        values = piece.values
        values = values if flags.values else np.broadcast_to(values, (size, *values.shape))
        if _is_basic(piece.template):
            basic.append(Piece(values, (slice(None), *piece.template), ()))
        else:
            place = _batched_index(shape, piece.template, piece.arrays, flags.arrays, size)
            flat.append(Piece(values, *place))
    if not flat:
        return scatter(basic, (size, *shape))
    total = scatter(flat, (size, math.prod(shape))).reshape(size, *shape)
    return total + scatter(basic, (size, *shape)) if basic else total


def _check_index(x: Array, *arrays: Array, index: Template) -> None:
    stand_in = np.empty(x.shape, NO_BYTES)
    if math.prod([array.size for array in arrays]) > 256:
        stand_in[fill(index, [array.min() for array in arrays])]
        arrays = tuple([array.max() for array in arrays])  # the extremes tell for all
    stand_in[fill(index, arrays)]


def _check_pieces(*inputs: Array, indices: Sequence[Template], shape: Shape) -> None:
    for _, index, arrays in split_pieces(inputs, indices):
        _check_index(np.empty(shape, NO_BYTES), *arrays, index=index)


_get = primitive(
    "GetItem",
    read,
    kind="linear",
    arity=1,
    check=_check_index,
    batch=_batch_get_item,
    shape=selected_shape,
)
_set = primitive(
    "SetItem",
    _set_item,
    kind="linear",
    check=lambda x, _, *arrays, index: _check_index(x, *arrays, index=index),
    batch=_batch_set_item,
    shape=same_shape,
)
_scattered = primitive(
    "Scatter",
    _scatter,
    kind="linear",
    arity=1,
    batch=_batch_scatter,
    check=_check_pieces,
    shape=lambda *_, indices, shape: shape,
)


def get_item(x: Array, index: Template, arrays: Sequence[Array] = ()) -> Array:
    """`x[index]`, for an index that is already parsed."""
    if arrays:
        return apply(OPS["GetItem"], (x, *arrays), {"index": index})
    return x[index] if type(x) is np.ndarray and current().plain else _get(x, index=index)


def set_item(x: Array, index: Template, arrays: Sequence[Array], values: Array) -> Array:
    """A copy of `x` with other values, of exactly the selected shape, at a parsed index."""
    return _set(x, values, *arrays, index=index)


def scatter(pieces: Sequence[Piece], shape: Shape) -> Array:
    """The sum of the pieces as one dense array: the transpose of indexing."""
    inputs, indices = [], []
    for values, index, arrays in pieces:
        inputs += [values, *arrays]
        indices.append(index)
    if len(inputs) == 1:
        return _scattered(inputs[0], indices=(index,), shape=shape)
    if current().plain and _PLAIN.issuperset(map(type, inputs)):  # as at the end of a loop of reads
        return _add_up(pieces, shape)
    return apply(OPS["Scatter"], inputs, {"indices": tuple(indices), "shape": shape})


def take_index(x: Array, index: Any) -> Array:
    """`x[index]` as an op, even where `x` is a plain array and the index holds tensors."""
    if type(index) is int:
        return _get(x, index=(index,))
    if type(index) is Tensor and index.dtype.kind == "i":
        return apply(OPS["GetItem"], (x, index), {"index": (ARRAY,)})
    return get_item(x, *parse(index, x.shape))


def along(x: Array, axis: int, entry: Any) -> Array:
    """Index one axis, which is counted from the front, and keep the others whole."""
    return take_index(x, (slice(None),) * axis + (entry,))


def index_along(shape: Shape, axis: int, indices: Array) -> tuple[Template, list[Array]]:
    """The parsed index that picks from each line along an axis what its line of indices names."""
    ndim = len(shape)
    arrays = [indices if i == axis else on_axis(np.arange(n), i, ndim) for i, n in enumerate(shape)]
    return (ARRAY,) * ndim, arrays


def flat_or_axis(x: Array, axis: int | None) -> tuple[Array, int]:
    """An op's input and a non-negative axis, for functions that flatten when `axis` is None."""
    x = op_input(x)
    if x.ndim == 0 or (axis is None and x.ndim > 1):
        x = x.reshape(x.size)
    return x, normalize_axis_index(axis or 0, x.ndim)


_GENERALITY = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


class Updates:
    """`t.at[index]`: makes changed copies of a tensor."""

    __slots__ = ("_arrays", "_index", "_x")

    def __init__(self, x: Array, index: Any = ...) -> None:
        self._x = op_input(x)
        self._index, self._arrays = parse(index, x.shape)

    def __getitem__(self, index: Any) -> "Updates":
        return Updates(self._x, index)

    def set(self, values: Array) -> Array:
        """A copy with these values at the index. Where an index repeats, the last one wins."""
        return set_item(self._x, self._index, self._arrays, self._fitted(values, "set"))

    def add(self, values: Array) -> Array:
        """A copy with these values added at the index. Where an index repeats, all are added."""
        piece = Piece(self._fitted(values, "add"), self._index, self._arrays)
        return self._x + scatter([piece], self._x.shape)

    def _fitted(self, given: Array, call: str) -> Array:
        values = op_input(given)
        if values.dtype != self._x.dtype:
            values = self._converted(values, given, call)
        shape = selected_shape(self._x.shape, *[x.shape for x in self._arrays], index=self._index)
        if values.shape == shape:
            return values
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = values[0]
        return broadcast(values, shape=shape)

    def _converted(self, values: Array, given: Array, call: str) -> Array:
        dtype = self._x.dtype
        if _GENERALITY[values.dtype.kind] > _GENERALITY[dtype.kind]:
            raise TypeError(
                f"t.at[i].{call} got {values.dtype} values for a {dtype} tensor, which cannot hold "
                f"them. Convert the tensor first, with t.astype(np.{values.dtype})."
            )
        if is_python_integers(given, values):
            return np.array(given, dtype)  # which refuses those that do not fit
        return cast(values, dtype)
