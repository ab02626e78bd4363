"""Forms of some ops that suit machine code better than their NumPy kernels do.

Each has its op's signature and runs on tensors. One that does not apply returns None.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph.native import products
from gradtape.graph.native.extra_ops import ADD_ROWS, PLACE, TAKE_ROWS
from gradtape.ops.dispatch import apply
from gradtape.ops.index import ARRAY, selected_shape, spelt_out
from gradtape.ops.index_kernels import positions
from gradtape.ops.indexing import Piece, scatter, split_pieces
from gradtape.ops.listeners import current
from gradtape.ops.op import Array, Shape
from gradtape.ops.reductions import reduced_shape
from gradtape.ops.softmax import less_maximum, log_total

_FLOAT32_ROWS = 4096  # that may be added to a table one by one before rounding shows
_FEW_PIECES = 8
_ROW_COST = 32  # elements that a loop moves in the time that NumPy takes for one index
_SMALL = 4096  # elements, below which extra passes cost less than a call of NumPy


def _checked(indices: Array, count: int) -> Array:
    indices = indices.astype(np.int64)
    _require((indices >= -count) & (indices < count))
    return np.where(indices < 0, indices + count, indices)


def _as_rows(shape: Shape, index: Any, arrays: Sequence[Array]) -> tuple[Array, Shape]:
    """The rows that an index with arrays selects, and the shape of the table that they are in.

    A row is made of the last axes, which the index keeps whole. It may be a single element.
    """
    entries, outer = spelt_out(index, len(shape)), shape
    while entries[-1] == slice(None):
        entries, outer = entries[:-1], outer[:-1]
    while index[-1] in (slice(None), ...):
        index = index[:-1]
    # NumPy says where the rows would be if each array held one zero, and where their axes go.
    origins = positions(outer, index, [np.zeros(1, np.intp)] * len(arrays))
    doubled = selected_shape(outer, *[(2,)] * len(arrays), index=index)
    at = list(map(operator.eq, origins.shape, doubled)).index(False)
    rank, after = max([x.ndim for x in arrays]), origins.shape[at + 1 :]
    rows = origins.reshape(origins.shape[:at] + (1,) * rank + after)
    axes = [i for i, x in enumerate([x for x in entries if x is not None]) if x is ARRAY]
    for axis, x in zip(axes, arrays, strict=True):
        steps = _checked(x.reshape(x.shape + (1,) * len(after)), outer[axis])
        rows = steps * math.prod(outer[axis + 1 :]) + rows
    return rows.reshape(-1), (math.prod(outer), math.prod(shape[len(outer) :]))


def _has_rows(index: Any) -> bool:
    return ARRAY in index and bool not in map(type, index)


def _get_rows(x: Array, *arrays: Array, index: Any) -> Array:
    shape = selected_shape(x.shape, *[each.shape for each in arrays], index=index)
    # The table may be a copy, which a few elements of a large array would not pay for.
    is_sparse = index != (ARRAY,) and x.size > _SMALL + _ROW_COST * math.prod(shape)
    if is_sparse or not _has_rows(index):
        return None
    rows, table = _as_rows(x.shape, index, arrays)
    return apply(TAKE_ROWS, (x.reshape(table), rows), {}).reshape(shape)


def _add_rows(piece: Piece, shape: Shape) -> Array:
    values, index, arrays = piece
    terms = math.prod(np.broadcast_shapes(*[x.shape for x in arrays]))
    drifts = values.dtype == np.float32 and terms > _FLOAT32_ROWS
    rows, table = _as_rows(shape, index, arrays)
    if drifts and math.prod(shape) > 2 * values.size + _ROW_COST * rows.size:
        return None  # NumPy widens only the rows that occur, rather than the whole table
    addends = values.astype(np.float64 if drifts else values.dtype).reshape(-1, table[1])
    return apply(ADD_ROWS, (addends, rows), {"shape": table}).astype(values.dtype).reshape(shape)


def _scatter(*inputs: Array, indices: Any, shape: Shape) -> Array:
    pieces = list(split_pieces(inputs, indices))
    if not shape or inputs[0].dtype.kind != "f":
        return None
    if any(map(_has_rows, indices)):
        if len(pieces) == 1:
            return _add_rows(pieces[0], shape)
        if len(pieces) <= _FEW_PIECES and math.prod(shape) <= _SMALL:
            return functools.reduce(operator.add, [scatter([piece], shape) for piece in pieces])

    blocks = [(_block(index, shape), values) for values, index, _ in pieces]
    if any(ranges is None for ranges, _ in blocks):
        return None
    blocks.sort(key=lambda block: [each.start for each in block[0]])
    parts = [values.reshape(tuple(map(len, ranges))) for ranges, values in blocks]
    for axis, length in enumerate(shape):  # as after a split, they may lie end to end
        ends = [0, *[ranges[axis].stop for ranges, _ in blocks]]
        starts = [*[ranges[axis].start for ranges, _ in blocks], length]
        if starts == ends and sum(part.size for part in parts) == math.prod(shape):
            return np.concatenate(parts, axis)
    if len(parts) > _FEW_PIECES:
        return None
    # A few blocks are added in one pass, each read as if zeros lay around it.
    corners = [tuple([each.start for each in ranges]) for ranges, _ in blocks]
    placed = [
        apply(PLACE, (x,), {"shape": shape, "corner": at})
        for x, at in zip(parts, corners, strict=True)
    ]
    return functools.reduce(operator.add, placed, -0.0)  # which keeps the sign of a zero


def _block(template: Any, shape: Shape) -> Any:
    """The range that an index selects along each axis, or None unless it selects a solid block."""
    index = [entry for entry in spelt_out(template, len(shape)) if entry is not None]
    if not all(type(x) is int or (type(x) is slice and x.step in (None, 1)) for x in index):
        return None
    ranges = [range(n)[entry] for n, entry in zip(shape, index, strict=True)]
    return [range(each, each + 1) if type(each) is int else each for each in ranges]


def _roll(x: Array, shift: Shape, axis: Shape) -> Array:
    for steps, along in zip(shift, axis, strict=True):
        if cut := -steps % (x.shape[along] or 1):
            x = np.concatenate(np.split(x, [cut], along)[::-1], along)
    return x


def _power(x: Array, y: Any) -> Array:
    """A small whole or half power, by multiplying."""
    if type(y) not in (int, float) or x.dtype.kind != "f" or not -4 <= y <= 6 or y % 0.5 or not y:
        return None
    # Newer NumPy takes a square root here, which differs from pow at -0.0 and -inf.
    if y == 0.5 and np.signbit(np.power([-0.0, -0.0], y)[0]):
        return np.sqrt(x)
    roots = [np.where(x == -np.inf, np.inf, np.sqrt(x + 0.0))] if y % 1 else []
    factors = [abs(x) if roots else x] * int(abs(y)) + roots
    return functools.reduce(operator.mul, factors if y > 0 else [1 / each for each in factors])


def _logaddexp(x: Array, y: Array) -> Array:
    gap = np.where(x == y, 0, abs(x - y))  # also between equal infinities
    return np.maximum(x, y) + np.log1p(np.exp(-gap)) if gap.dtype.kind == "f" else None


def _norm(x: Array, axis: Shape, keepdims: bool, order: float) -> Array:
    """Lengths, both as they are and in a unit that keeps the squares in range."""
    if order != 2 or x.dtype.kind != "f":
        return None
    limits, total, unit = np.finfo(x.dtype), (x * x).sum(axis), abs(x).max(axis, keepdims=True)
    scaled = x / np.where(np.isfinite(unit) & (unit > 0), unit, 1)
    careful = unit.reshape(total.shape) * np.sqrt((scaled * scaled).sum(axis))
    spoilt = (total < limits.tiny / limits.eps) | (total > limits.max)
    return np.where(spoilt, careful, np.sqrt(total)).reshape(
        unit.shape if keepdims else total.shape
    )


def _center(x: Array, axis: Shape) -> Array:
    """The second pass takes out the rounding of the mean, so that a constant gives zeros."""
    rough = x - x.mean(axis, keepdims=True)
    return rough - rough.mean(axis, keepdims=True)


def _across_slices(combine: Any, x: Array, axis: Shape, keepdims: bool) -> Array:
    """A reduction of a few rows, as in pooling, is one pass over all of them together."""
    lengths = [x.shape[i] for i in axis]
    if (
        not 1 < math.prod(lengths) <= 9
        or x.ndim - 1 in axis
        or x.size < 1024
        or x.dtype.kind != "f"
    ):
        return None
    slices = []
    for indices in np.ndindex(*lengths):
        at = dict(zip(axis, indices, strict=True))
        slices.append(x[tuple([at.get(i, slice(None)) for i in range(x.ndim)])])
    start: list[Array] = [0.0] if combine is np.add else []  # as for NumPy, a sum is never -0.0
    return functools.reduce(combine, start + slices).reshape(reduced_shape(x.shape, axis, keepdims))


def _require(condition: Array) -> None:
    """Reject a run in which this is false. The eager code then raises the proper error."""
    trace = current().listeners[0]
    trace.graph.guards[trace.value_of(condition.all())] = True


def _cross_entropy(logits: Array, labels: Array) -> Array:
    _require((labels >= 0) & (labels < logits.shape[-1]))
    axis = (logits.ndim - 1,)
    shifted, _ = less_maximum(logits, axis)
    chosen = np.where(labels[..., None] == np.arange(logits.shape[-1]), shifted, 0).sum(-1)
    return log_total(shifted, axis)[..., 0] - chosen


def _in_range(x: Array, low: float, high: float, complaint: str) -> Array:
    _require((x >= low) & (x <= high))
    return x


def _holds_nan(*values: Array) -> Array:
    return functools.reduce(operator.or_, [np.isnan(x).any() for x in values])


REWRITES: dict[str, Callable[..., Any]] = {
    "Center": _center,
    "Conv2D": products.conv2d,
    "Conv2DInput": products.conv2d_input,
    "Conv2DKernel": products.conv2d_kernel,
    "CrossEntropy": _cross_entropy,
    "GetItem": _get_rows,
    "HoldsNaN": _holds_nan,
    "InRange": _in_range,
    "LogAddExp": _logaddexp,
    "MatMul": products.matmul,
    "Max": functools.partial(_across_slices, np.maximum),
    "Norm": _norm,
    "Power": _power,
    "Reciprocal": lambda x: 1 / x if x.dtype.kind == "f" else None,
    "Roll": _roll,
    "Scatter": _scatter,
    "Sum": functools.partial(_across_slices, np.add),
    "TileMax": lambda tiles: tiles.max((-4, -2)),
}
