"""Diagonals and triangles of matrices."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradtape.ops.elementwise import select
from gradtape.ops.indexing import Piece, scatter
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.reductions import sum
from gradtape.ops.shapes import ravel, transposed
from gradtape.ops.values import operand


@implements(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonal that two axes span, as a new last axis."""
    a = operand(a)
    pair = normalize_axis_tuple((axis1, axis2), a.ndim)
    if pair != (a.ndim - 2, a.ndim - 1):
        a = transposed(a, axes=(*[i for i in range(a.ndim) if i not in pair], *pair))
    row, column = max(-offset, 0), max(offset, 0)
    steps = np.arange(min(a.shape[-2] - row, a.shape[-1] - column))
    return a[..., row + steps, column + steps]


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
    v = operand(v)
    if v.ndim not in (1, 2):
        raise ValueError(f"diag got the shape {v.shape}. Pass a vector or a matrix.")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Array, k: int = 0) -> Array:
    """The matrix that has the flattened values on a diagonal, and zeros elsewhere."""
    v, k = ravel(v), int(k)
    side = v.size + abs(k)
    start = k if k >= 0 else -k * side
    places = slice(start, start + v.size * (side + 1), side + 1)
    return scatter([Piece(v, (places,), ())], (side * side,)).reshape(side, side)


def _lower(m: Array, k: int) -> Array:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)  # a vector stands for equal rows


def _kept(m: Array, mask: Array) -> Array:
    return select(mask, m, False if m.dtype == bool else 0)


@implements(np.tril)
def tril(m: Array, k: int = 0) -> Array:
    """Each matrix with zeros above its `k`-th diagonal."""
    m = operand(m)
    return _kept(m, _lower(m, k))


@implements(np.triu)
def triu(m: Array, k: int = 0) -> Array:
    """Each matrix with zeros below its `k`-th diagonal."""
    m = operand(m)
    return _kept(m, ~_lower(m, k - 1))
