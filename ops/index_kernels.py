"""Fast ways to read and add at an index. NumPy is quickest with one vector of flat positions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.blocks import filled, pooled, zeroed
from gradtape.ops.index import ARRAY, Template, axes_used, fill, selected_shape
from gradtape.ops.op import Array, Shape
from gradtape.ops.reductions import total_dtype

_add = pooled(np.add)
_WHOLE = slice(None)
_FEW = 256  # elements; too few to drift when added, or to pay for finding their flat positions
_MANY = 16 * _FEW  # elements; enough to pay for a few more calls of NumPy
_ROUNDS = 16  # terms of one total; too few to drift
_WIDE = 512  # elements in a row, from which it pays to add rows one at a time


def _first_indexed_axis(index: Template, count: int, ndim: int) -> int | None:
    """Where the arrays of an index start, if they are side by side and all else is kept whole."""
    start = index.index(ARRAY) if count else 0
    before, after = index[:start], index[start + count :]
    if not count or any(entry != _WHOLE for entry in after):
        return None
    if before == (...,):
        return ndim - count - len(after) if ndim >= count + len(after) else None
    return start if len(index) <= ndim and all(entry == _WHOLE for entry in before) else None


def _from_the_front(array: Array, length: int) -> Array:
    """Checked indices along an axis, with the negative ones counted from the front."""
    array = np.asarray(array, np.intp)
    if array.view(np.uintp).max(initial=0) < length:  # seen like this, a negative index is huge
        return array
    # Shifting leaves all ones for a negative index, and all zeros for any other.
    result = buffers.empty(array.shape, np.intp)
    np.right_shift(array, 8 * array.itemsize - 1, out=result)
    result &= length
    result += array
    if array.size and result.view(np.uintp).max() >= length:
        stray = array[result.view(np.uintp) >= length][0]
        raise IndexError(f"The index {stray} is out of bounds for an axis of length {length}.")
    return result


def positions(shape: Shape, index: Template, arrays: Sequence[Array]) -> Array:
    """For each element that an index selects, its position in the flattened array."""
    if math.prod(shape) <= _MANY:
        return np.asarray(np.arange(math.prod(shape)).reshape(shape)[fill(index, arrays)])
    selected_shape(shape, *[()] * len(arrays), index=index)  # NumPy checks the entries' number
    # A position is a sum of offsets: one from each slice, and one from all else together.
    lines: list[Array] = []
    picks, is_pick, axis = [], [], 0
    for entry in fill(index if ... in index else (*index, ...), arrays):
        is_pick.append(not (entry is None or entry is ... or type(entry) is slice))
        if is_pick[-1]:
            place = len(lines)
        if entry is None:
            lines.append(np.zeros(1, np.intp))
        elif type(entry) is bool:
            picks.append(np.zeros(int(entry), np.intp))
        else:
            for _ in range(len(shape) - sum(map(axes_used, index)) if entry is ... else 1):
                offsets = _offsets(entry, shape[axis], math.prod(shape[axis + 1 :]))
                (picks if is_pick[-1] else lines).append(offsets)
                axis += 1
    if picks:  # their axes stay in place if they are side by side, and otherwise come first
        together = all(is_pick[is_pick.index(True) :][: len(picks)])
        lines.insert(place if together else 0, functools.reduce(_sum_of, picks))
    total = lines.pop()
    for line in reversed(lines):
        total = _sum_of(line.reshape(line.shape + (1,) * total.ndim), total)
    return total


def _offsets(entry: Any, length: int, stride: int) -> Array:
    """How far along the flattened array each element lies that an entry selects from one axis."""
    if entry is ... or type(entry) is slice:
        return np.arange(*(_WHOLE if entry is ... else entry).indices(length)) * stride
    places = _from_the_front(entry, length)
    return places if stride == 1 else np.asarray(places * stride)


def _sum_of(a: Array, b: Array) -> Array:
    try:
        return _add(a, b)
    except ValueError:
        raise IndexError(f"Index arrays of shapes {a.shape} and {b.shape} do not match.") from None


def read(x: Array, *arrays: Array, index: Template) -> Array:
    """`x[index]`."""
    if not arrays:
        return x[index]
    # `take` is several times faster, but it starts with a copy of an array that is not in C order.
    if index == (ARRAY,) and x.ndim and (x.flags.c_contiguous or len(x) <= np.size(arrays[0])):
        return x.take(arrays[0], 0)
    if x.nbytes >= buffers.LARGE and x.flags.c_contiguous:
        start = _first_indexed_axis(index, len(arrays), x.ndim)
        if start is not None and len(arrays) == 1:
            return x.take(arrays[0], start)
        if start == 0 and len(arrays) == x.ndim and max(map(np.size, arrays)) > _MANY:
            return x.take(positions(x.shape, index, arrays))
    return x[fill(index, arrays)]


def write_alone(total: Array, index: Template, values: Array) -> None:
    """Fill `total` with values at an index that has no arrays, and with zeros elsewhere."""
    if total.nbytes < buffers.LARGE:
        total.fill(0)
    elif 2 * values.size > total.size and all(type(x) is slice and x.step is None for x in index):
        for axis, entry in enumerate(index):  # only the margins need clearing
            start, stop, _ = entry.indices(total.shape[axis])
            total[(*index[:axis], slice(start))] = total[(*index[:axis], slice(stop, None))] = 0
    else:
        filled(total, 0)
    total[index] = values


def are_tiles(indices: Sequence[Template], shape: Shape) -> bool:
    """Whether the indices, like those of a split, cut one axis into parts that cover it once."""
    axis = len(indices[0]) - 1
    for index in indices:
        if not index or index[:-1] != (_WHOLE,) * axis or type(index[-1]) not in (int, slice):
            return False
    visits = np.zeros(shape[axis], np.intp)
    for index in indices:
        visits[index[-1]] += 1
    return bool(visits.min() == visits.max() == 1)


def write_tile(total: Array, index: Template, values: Array) -> None:
    """`total[index] = values`. Short rows go as single items, since NumPy is slow to start one."""
    tile = total[(*index, ...)]
    is_like = tile.ndim > 1 and tile.shape == values.shape and tile.dtype == values.dtype
    if is_like and tile.strides[-1] == values.strides[-1] == tile.itemsize and tile.size:
        row = f"V{tile.shape[-1] * tile.itemsize}"
        tile, values = tile.view(row), values.view(row)
    tile[...] = values


def add_at(
    total: Array, index: Template, arrays: Sequence[Array], values: Array, is_zero: bool = False
) -> None:
    """`np.add.at` into a C-ordered array: many times faster, and with no drift in float32.

    `is_zero` promises that the total holds only zeros so far.
    """
    if values.size <= _FEW or not total.size:
        return np.add.at(total, fill(index, arrays), values)
    values = values.astype(total.dtype, copy=False)
    if index == (ARRAY,):  # whole rows, as in an embedding
        rows = _from_the_front(arrays[0], len(total)).reshape(-1)
        table, terms = total.reshape(len(total), -1), values.reshape(len(rows), -1)
        return _add_rows(table, rows, terms, is_zero)
    places = positions(total.shape, index, arrays).reshape(-1)
    return _add_rows(total.reshape(-1, 1), places, values.reshape(-1, 1))


def _rounds(rows: Array) -> list[Array]:
    """Where the rows are, in a few sets that each repeat none. Empty if it would take many."""
    order = rows.argsort(kind="stable")
    ordered = rows[order]
    earlier = np.arange(len(rows)) - ordered.searchsorted(ordered)  # times that its row came before
    count = earlier.max() + 1
    return [order[earlier == n] for n in range(count)] if count <= _ROUNDS else []


def _add_rows(total: Array, rows: Array, values: Array, is_zero: bool = False) -> None:
    if total.shape[1] >= 32 and len(rows) >= 8 * len(total) and values.size >= _MANY * len(total):
        # Each total has many terms, so gather them and add them up at once.
        values = np.ascontiguousarray(values)  # or else `take` would copy them all for each group
        ends = np.bincount(rows, minlength=len(total)).cumsum()
        for line, group in zip(
            total, np.split(rows.argsort(kind="stable"), ends[:-1]), strict=True
        ):
            line += np.add.reduce(values.take(group, 0), 0, total_dtype(total.dtype, len(rows)))
    elif 32 <= total.shape[1] < _WIDE and values.size >= 2**14 and (rounds := _rounds(rows)):
        if is_zero:
            first = rounds.pop(0)
            total[rows[first]] = values[first]
        for chosen in rounds:
            total[rows[chosen]] += values[chosen]
    elif total.dtype.char in "fF" and len(rows) > _FEW:
        # One row may come up often enough to drift, so add in double precision first.
        found: Array = slice(None)
        if len(rows) * 4 < len(total):  # only the rows that occur need a total
            found, rows = np.unique(rows, return_inverse=True)
        count = len(total) if type(found) is slice else len(found)
        wide = zeroed((count, total.shape[1]), np.result_type(total.dtype, float))
        _add_rows(wide, rows, values)
        total[found] += wide
    elif total.shape[1] >= _WIDE:
        for row, value in zip(rows.tolist(), values, strict=True):
            line = total[row]
            line += value
    else:
        places = rows if total.shape[1] == 1 else positions(total.shape, (ARRAY,), [rows])
        # Only on vectors of one dtype does NumPy take its fast path.
        terms = values.astype(total.dtype, copy=False).reshape(-1)
        np.add.at(total.reshape(-1), places.reshape(-1), terms)
