"""Joining arrays and cutting them apart. All of it is `concatenate` and slicing."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops.indexing import along, flat_or_axis
from gradtape.ops.op import Array
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements
from gradtape.ops.shapes import broadcast_to, concatenate, moveaxis, with_length
from gradtape.ops.values import cast, operand


def at_least(a: Array, rank: int) -> Array:
    """An array with axes of length 1 added in front, until it has this rank."""
    return operand(_with_rank(a, rank))


def _with_rank(a: Array, rank: int) -> Array:
    a = op_input(a)
    return a if a.ndim >= rank else a.reshape((1,) * (rank - a.ndim) + a.shape)


def _with_depth(a: Array) -> Array:
    a = op_input(a)
    return a if a.ndim > 2 else a.reshape((1,) * (2 - a.ndim) + a.shape + (1,))


def _one_or_all(results: list[Array]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.atleast_1d)
def atleast_1d(*arys: Array) -> Any:
    """Each argument with one axis or more."""
    return _one_or_all([at_least(a, 1) for a in arys])


@implements(np.atleast_2d)
def atleast_2d(*arys: Array) -> Any:
    """Each argument with two axes or more. A vector becomes a row."""
    return _one_or_all([at_least(a, 2) for a in arys])


@implements(np.atleast_3d)
def atleast_3d(*arys: Array) -> Any:
    """Each argument with three axes or more. A matrix gains its axis at the end."""
    return _one_or_all([operand(_with_depth(a)) for a in arys])


@implements(np.vstack)
def vstack(tup: Any, *, dtype: Any = None) -> Array:
    """Join along the first axis, taking vectors as rows."""
    return concatenate([_with_rank(a, 2) for a in tup], 0, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None) -> Array:
    """Join along the second axis, or vectors end to end."""
    parts = [_with_rank(a, 1) for a in tup]
    return concatenate(parts, 1 if parts and parts[0].ndim > 1 else 0, dtype=dtype)


@implements(np.dstack)
def dstack(tup: Any) -> Array:
    """Join along the third axis."""
    return concatenate([_with_depth(a) for a in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Array:
    """Join along the second axis, taking vectors as columns."""
    return concatenate([a if a.ndim > 1 else a.reshape(a.size, 1) for a in map(op_input, tup)], 1)


@implements(np.append)
def append(arr: Array, values: Array, axis: int | None = None) -> Array:
    """Add values at the end of an axis, or of the flattened array."""
    return concatenate([arr, values], axis)


@implements(np.block)
def block(arrays: Any) -> Array:
    """Assemble nested lists of blocks. The innermost lists join along the last axis."""

    def assemble(blocks: Any) -> tuple[Array, int]:
        if isinstance(blocks, tuple):
            raise TypeError("block got a tuple. Arrange the blocks with lists.")
        if not isinstance(blocks, list):
            return operand(blocks), 0
        found = [assemble(each) for each in blocks]
        depths = {depth + 1 for _, depth in found}
        if len(depths) != 1:
            raise ValueError("block got an empty or unevenly nested list. Nest all blocks alike.")
        depth = depths.pop()
        rank = max(depth, *[part.ndim for part, _ in found])
        return concatenate([at_least(part, rank) for part, _ in found], -depth), depth

    return assemble(arrays)[0]


@implements(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Cut at the given positions, or into a number of nearly equal parts."""
    ary = operand(ary)
    axis = normalize_axis_index(axis, ary.ndim)
    if type(indices_or_sections) is not int and np.ndim(indices_or_sections):
        cuts = list(indices_or_sections)
    elif (sections := int(indices_or_sections)) > 0:
        length, longer = divmod(ary.shape[axis], sections)
        cuts = [i * length + min(i, longer) for i in range(1, sections)]
    else:
        raise ValueError(f"A split got {sections} sections. Ask for one or more.")
    return [along(ary, axis, slice(*ends)) for ends in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Cut at the given positions, or into a number of equal parts."""
    parts = array_split(ary, indices_or_sections, axis)
    if parts[0].shape != parts[-1].shape and not np.ndim(indices_or_sections):
        raise ValueError(
            f"split got an axis of length {np.shape(ary)[axis]}, which has no equal division into "
            f"{len(parts)} parts. Use np.array_split."
        )
    return parts


def _split_axis(ary: Array, indices_or_sections: Any, axis: int, rank: int) -> list[Array]:
    if np.ndim(ary) < rank:
        raise ValueError(f"This split needs {rank} axes or more, and got {np.ndim(ary)}.")
    return split(ary, indices_or_sections, axis)


@implements(np.vsplit)
def vsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    """`split` along the first axis."""
    return _split_axis(ary, indices_or_sections, 0, rank=2)


@implements(np.hsplit)
def hsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or along a vector."""
    return _split_axis(ary, indices_or_sections, int(np.ndim(ary) > 1), rank=1)


@implements(np.dsplit)
def dsplit(ary: Array, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return _split_axis(ary, indices_or_sections, 2, rank=3)


@implements(np.unstack)
def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices along an axis: the reverse of `stack`."""
    return tuple(moveaxis(x, axis, 0))


@implements(np.delete)
def delete(arr: Array, obj: Any, axis: int | None = None) -> Array:
    """Leave out the slices that an index, slice or mask names."""
    arr, axis = flat_or_axis(operand(arr), axis)
    length = arr.shape[axis]
    if isinstance(obj, int | np.integer) and type(obj) is not bool and -length <= obj < length:
        position = int(obj) % length
        before, _, after = array_split(arr, [position, position + 1], axis)
        return concatenate([before, after], axis)
    # The places to leave out decide the result's shape, so they are read as plain numbers.
    places = obj if isinstance(obj, slice | list | tuple) else np.asarray(obj)
    return along(arr, axis, np.delete(np.arange(length), places))


@implements(np.insert)
def insert(arr: Array, obj: Any, values: Array, axis: int | None = None) -> Array:
    """Put values before the given positions."""
    arr, axis = flat_or_axis(operand(arr), axis)
    length, values = arr.shape[axis], cast(values, arr.dtype)
    places = np.arange(length)[obj] if isinstance(obj, slice) else np.asarray(obj)
    if places.dtype == bool:
        places = np.flatnonzero(places)
    places = places if places.size else places.astype(np.intp)
    if places.ndim > 1:
        raise ValueError(f"insert got positions of shape {places.shape}. Give one, or a vector.")
    if np.any((places < -length) | (places > length)):
        raise IndexError(f"insert got the positions {places} for an axis of length {length}.")

    values = at_least(values, arr.ndim)
    if places.ndim == 0:  # the values are then a sequence of whole slices
        values = moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    values = broadcast_to(values, with_length(arr.shape, axis, count))
    if places.size == 1:
        before, after = array_split(arr, [places.item()], axis)
        return concatenate([before, values, after], axis)
    order = np.insert(np.arange(length), places, np.arange(length, length + count))
    return along(concatenate([arr, values], axis), axis, order)
