"""Determinants, and their derivatives of every order, which exist at singular matrices too."""

import functools
from typing import NamedTuple

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples
from gradtape.ops.dispatch import primitive
from gradtape.ops.matrices import matrices, matrix_op, on_diagonal
from gradtape.ops.op import Array, Shape, same_shape
from gradtape.ops.overrides import implements
from gradtape.ops.product_slopes import products_of_others

_EXPANDABLE = 6  # rows; beyond this, expansion by minors has too many terms
_MANY = 8192  # matrices, which are expanded together while their minors are still in the cache


class SlogdetResult(NamedTuple):
    """A determinant as `sign * exp(logabsdet)`."""

    sign: Array
    logabsdet: Array


_det = matrix_op("Det", np.linalg.det, arity=1, shape=lambda a: a[:-2])
_slogdet = matrix_op("SlogDet", np.linalg.slogdet, shape=lambda a: [a[:-2], a[:-2]])


@implements(np.linalg.det)
def det(a: Array) -> Array:
    """The determinant of each matrix. Its gradient is the matrix of cofactors, singular or not."""
    return _det(matrices(a, "det"))


@implements(np.linalg.slogdet)
def slogdet(a: Array) -> SlogdetResult:
    """The sign and the logarithm of the magnitude of each determinant."""
    return SlogdetResult(*_slogdet(matrices(a, "slogdet")))


def _cofactors_by_minors(a: Array) -> Array:
    """No division, so zeros come out exact for matrices of small whole numbers."""
    entries = np.ascontiguousarray(np.moveaxis(a, (-2, -1), (0, 1)))

    def without(lines: Shape, position: int) -> Shape:
        return lines[:position] + lines[position + 1 :]

    @functools.cache
    def minor(rows: Shape, columns: Shape) -> Array:
        if len(rows) < 2:
            return entries[rows[0], columns[0]] if rows else 1
        terms = [
            entries[rows[0], column] * minor(rows[1:], without(columns, position))
            for position, column in enumerate(columns)
        ]
        return functools.reduce(lambda rest, term: term - rest, reversed(terms))

    result, lines = np.empty_like(entries), tuple(range(len(entries)))
    for i, j in np.ndindex(result.shape[:2]):
        result[i, j] = (-1) ** (i + j) * minor(without(lines, i), without(lines, j))
    minor.cache_clear()  # it refers to itself, so its arrays would wait for the collector
    return np.moveaxis(result, (0, 1), (-2, -1))


def _by_svd(a: Array, direction: Array = None) -> Array:
    """The cofactors, or their change along a direction, worked out where `a` is diagonal."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0))
    u_bar, vh_bar, diagonal = u.conj(), vh.conj(), on_diagonal(a)
    if direction is None:
        inner = np.where(diagonal, products_of_others(s)[..., None], 0)
    else:
        change = u_bar.mT @ direction @ vh_bar.mT
        # At (i, j), the product of all singular values but those two.
        others = np.where(diagonal, 0, products_of_others(np.where(diagonal, 1, s[..., None, :])))
        inner = np.where(
            diagonal, others @ change.diagonal(0, -2, -1)[..., None], -others * change.mT
        )
    orientation = np.linalg.det(u @ vh)[..., None, None]
    return np.where(finite, orientation, np.nan) * (u_bar @ inner @ vh_bar)


def _cofactors(a: Array, determinants: Array) -> Array:
    n = a.shape[-1]
    if n <= 3 and a.size <= _MANY * n * n:
        return _cofactors_by_minors(a)
    stack, determinants = a.reshape(-1, n, n), determinants.reshape(-1, 1, 1)
    if n > 3 and (n >= _EXPANDABLE or len(stack) < _MANY / 16):
        return _cofactors_by_inverse(stack, determinants).reshape(a.shape)
    result = buffers.empty(stack.shape, a.dtype)
    for start in range(0, len(stack), _MANY):
        result[start : start + _MANY] = _cofactors_by_minors(stack[start : start + _MANY])
    if n > 3:  # long expansions can cancel, which shows as cofactors far smaller than their terms
        doubtful = ~(_squares(result) > 1e-5 * _squares(stack) ** (n - 1))
        result[doubtful] = _cofactors_by_inverse(stack[doubtful], determinants[doubtful])
    return result.reshape(a.shape)


def _cofactors_by_inverse(stack: Array, determinants: Array) -> Array:
    n, limits = stack.shape[-1], np.finfo(stack.dtype)
    regular = np.abs(determinants) >= limits.tiny
    invertible = stack if regular.all() else np.where(regular, stack, on_diagonal(stack))
    inverses = np.linalg.inv(invertible)
    result = determinants * inverses.mT
    sound = regular[:, 0, 0] & np.isfinite(result.sum((1, 2)))
    if n <= _EXPANDABLE:
        # A matrix that is singular but for rounding would get noise for its zero cofactors.
        sound &= np.sqrt(_squares(stack) * _squares(inverses)) < 0.01 / limits.eps
    if not sound.all():
        result[~sound] = (_cofactors_by_minors if n <= _EXPANDABLE else _by_svd)(stack[~sound])
    return result


def _squares(stack: Array) -> Array:
    return np.einsum("kij,kij->k", stack, stack.conj()).real


def _det_gradient(a: Array, *directions: Array) -> Array:
    """The cofactors of `a`, differentiated once along each direction."""
    n = a.shape[-1]
    if not directions:  # the smallest matrices need no determinants, only their shape
        return _cofactors(a, np.linalg.det(a) if n > 3 else np.empty(a.shape[:-2]))
    if len(directions) == 1 and n > 4:
        return _by_svd(a, *directions)
    # A determinant is linear in each row, so the last direction replaces one row at a time.
    *others, last = directions
    total = np.zeros(a.shape, np.result_type(a, *directions))
    for row in np.eye(n, dtype=bool)[:, :, None]:
        rest = [np.where(row, 0, other) for other in others]
        total += np.where(row, 0, _det_gradient(np.where(row, last, a), *rest))
    return total


def _with_short_cut(a: Array, determinants: Array) -> Array:
    try:
        return _cofactors(a, determinants)
    except np.linalg.LinAlgError:  # the search for discarded elements changes saved values
        return _det_gradient(a)


cofactors = primitive("Cofactors", _det_gradient, batch=all_examples, shape=same_shape)
# The same, from the matrices and their determinants, which are only a short cut.
cofactors_given = primitive(
    "CofactorsGivenDet", _with_short_cut, batch=all_examples, shape=same_shape
)
