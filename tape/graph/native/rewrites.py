"""Forms of some ops that suit machine code better than their NumPy kernels do.

Each has its op's signature and runs on tensors. One that does not apply returns None.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.graph.native import products
from gradtape.graph.native.extra_ops import ADD_ROWS, PLACE, TAKE_ROWS
from gradtape.ops.dispatch import apply
from gradtape.ops.index import ARRAY
from gradtape.ops.indexing import scatter, split_pieces
from gradtape.ops.listeners import current
from gradtape.ops.op import Array, Shape
from gradtape.ops.reductions import reduced_shape
from gradtape.ops.softmax import less_maximum, log_total

_FLOAT32_ROWS = 4096  # that may be added to a table one by one before rounding shows
_FEW_PIECES = 8
_SMALL = 4096  # elements, below which extra passes cost less than a call of NumPy


def _checked_rows(indices: Array, count: int) -> Array:
    indices = indices.reshape(-1).astype(np.int64)
    _require((indices >= -count) & (indices < count))
    return np.where(indices < 0, indices + count, indices)


def _get_rows(x: Array, *arrays: Array, index: Any) -> Array:
    if index != (ARRAY,):
        return None
    rows = apply(TAKE_ROWS, (x.reshape(len(x), -1), _checked_rows(arrays[0], len(x))), {})
    return rows.reshape(arrays[0].shape + x.shape[1:])


def _scatter(*inputs: Array, indices: Any, shape: Shape) -> Array:
    pieces = list(split_pieces(inputs, indices))
    if not shape or inputs[0].dtype.kind != "f":
        return None
    if indices == ((ARRAY,),) and (
        inputs[1].size <= _FLOAT32_ROWS or inputs[0].dtype == np.float64
    ):
        values, rows = inputs[0].reshape(inputs[1].size, -1), _checked_rows(inputs[1], shape[0])
        return apply(ADD_ROWS, (values, rows), {"shape": (shape[0], values.shape[1])}).reshape(
            shape
        )

    has_rows = (ARRAY,) in indices
    if has_rows and 1 < len(pieces) <= _FEW_PIECES and math.prod(shape) <= _SMALL:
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
    return functools.reduce(operator.add, placed, 0.0)


def _block(template: Any, shape: Shape) -> Any:
    """The range that an index selects along each axis, or None unless it selects a solid block."""
    index = [entry for entry in template if entry is not None]
    if ... in index:
        gap = index.index(...)
        index[gap : gap + 1] = [slice(None)] * (len(shape) - len(index) + 1)
    index += [slice(None)] * (len(shape) - len(index))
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
