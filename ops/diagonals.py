"""Diagonals and triangles of matrices."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops.batching import along_axis
from gradtape.ops.blocks import zeroed
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.reductions import sum
from gradtape.ops.shapes import NO_BYTES, ravel

_SMALL = 64 * 64  # elements


def _embedded_shape(v: Shape, offset: int, axis: Shape, sides: Shape) -> Shape:
    shape = list(v[:-1])
    for position, length in sorted(zip(axis, sides, strict=True)):
        shape.insert(position, length)
    return tuple(shape)


def _embed(v: Array, offset: int, axis: Shape, sides: Shape) -> Array:
    result = zeroed(_embedded_shape(v.shape, offset, axis, sides), v.dtype)
    places = result.diagonal(offset, *axis)
    places.flags.writeable = True
    places[...] = v
    return result


# Each of these is the other's transpose. `sides` are the lengths of the two axes in `axis`.
extracted = primitive(
    "Diagonal",
    lambda a, offset, axis: a.diagonal(offset, *axis),
    kind="linear",
    arity=1,
    batch=along_axis,
    shape=lambda a, offset, axis: np.empty(a, NO_BYTES).diagonal(offset, *axis).shape,
)
embedded = primitive(
    "EmbedDiagonal", _embed, kind="linear", arity=1, batch=along_axis, shape=_embedded_shape
)


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonal that two axes span, as a new last axis."""
    a = op_input(a)
    pair = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    if pair[0] == pair[1]:
        raise ValueError(f"diagonal got axis {pair[0]} twice. Give two different axes.")
    return extracted(a, offset=operator.index(offset), axis=pair)


@implements(np.trace)
def trace(
    a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Array:
    """The sum along a diagonal."""
    refuse(out=out)
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    """A matrix's diagonal, or the matrix that has a vector on its diagonal."""
    v = op_input(v)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag got the shape {v.shape}. Pass a vector or a matrix.")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    """The matrix that has the flattened values on a diagonal, and zeros elsewhere."""
    v, k = op_input(v), int(k)
    side = v.size + abs(k)
    return embedded(v if v.ndim == 1 else ravel(v), offset=k, axis=(0, 1), sides=(side, side))


@functools.lru_cache(128)
def _small_mask(make: Any, *settings: int) -> Array:
    mask = make(*settings, bool)
    mask.flags.writeable = False
    return mask


def mask_of(make: Any, rows: int, columns: int, k: int = 0) -> Array:
    """`np.tri` or `np.eye` as booleans. Small ones are kept, as making one costs several ops."""
    if rows * columns <= _SMALL:
        return _small_mask(make, rows, columns, k)
    return make(rows, columns, k, bool)


def _lower(m: Array, k: int) -> Array:
    return mask_of(np.tri, m.shape[-2:][0], m.shape[-1], int(k))  # a vector stands for equal rows


def _kept(m: Array, mask: Array) -> Array:
    return select(mask, m, False if m.dtype == bool else 0)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    """Each matrix with zeros above its `k`-th diagonal."""
    m = op_input(m)
    return _kept(m, _lower(m, k))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    """Each matrix with zeros below its `k`-th diagonal."""
    m = op_input(m)
    return _kept(m, ~_lower(m, k - 1))
