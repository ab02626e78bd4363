"""Finding the values and vectors of a decomposition that have no derivative, and marking them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops.batching import broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.matrices import in_triangle
from gradtape.ops.op import Array, Shape, accepts_all, same_shape

_ROUNDING = 8  # machine epsilons, within which LAPACK's results cannot be told apart


def _stretched(x: Array, marked: Array, order: int) -> Array:
    shape = np.broadcast(x, marked).shape
    return x if x.shape == shape else np.broadcast_to(x, shape)


_no_derivative = primitive("NoDerivative", _stretched, kind="elementwise")


def no_derivative_where(x: Array, marked: Array, order: int = 1) -> Array:
    """`x`, whose derivative of this order is NaN at marked elements that are not discarded."""
    return _no_derivative(x, marked, order=order)


def gaps(values: Array) -> Array:
    """At (i, j), value `j` less value `i`."""
    return values[..., None, :] - values[..., None]


def _test(name: str, kernel: Callable[..., Any], ranks: Shape, shape: Any) -> Callable[..., Any]:
    """Define an op that gives booleans, from stacks of vectors (rank 1) and matrices (rank 2)."""
    batch = broadcasting(*ranks)
    return primitive(
        name, kernel, differentiable=False, check=accepts_all, batch=batch, shape=shape
    )


def _negligible(x: Array, values: Array) -> Array:
    largest = np.abs(values).max(-1, keepdims=True, initial=0)
    return np.abs(x) <= _ROUNDING * np.finfo(values.dtype).eps * largest[..., None]


# Where matrices `x` are within the rounding error of their eigenvalues or singular values.
negligible = _test(
    "Negligible", _negligible, (2, 1), lambda x, s: np.broadcast_shapes(x, (*s[:-1], 1, 1))
)


def _with_spare_columns(marked: Array, deficient: Array, columns: int, is_complex: bool) -> Array:
    """Marks for a completed basis. A spare column is arbitrary, unless it is the only choice."""
    spare = columns - marked.shape[-1]
    if not spare:
        return marked
    arbitrary = np.full(spare, spare > 1 or is_complex)
    return np.concatenate([marked, arbitrary | deficient.any(-1, keepdims=True)], -1)


def _loose_columns(values: Array, at_zero: bool, columns: int, is_complex: bool) -> Array:
    marked = _negligible(gaps(values), values).sum(-2, keepdims=True) > 1
    if not at_zero and columns == values.shape[-1]:
        return marked
    vanishes = _negligible(values[..., None, :], values)
    marked = marked | vanishes if at_zero else marked
    return _with_spare_columns(marked, vanishes, columns, is_complex)


_loose = _test("LooseColumns", _loose_columns, (1,), lambda s, columns, **_: (*s[:-1], 1, columns))


def tied(values: Array) -> Array:
    """As a row: which values occur twice. Any rotation of their vectors would do as well."""
    return _loose(values, at_zero=False, columns=values.shape[-1], is_complex=False)


def loose_vectors(a: Array, s: Array, leading: bool = False, columns: int | None = None) -> Array:
    """As a row: the singular vectors that `a` does not determine, on the leading side or not."""
    is_complex = a.dtype.kind == "c"
    # a @ v = 0 says nothing of u, unless no other choice is left.
    at_zero = not leading and (is_complex or a.shape[-2] != a.shape[-1])
    return _loose(s, at_zero=at_zero, columns=columns or s.shape[-1], is_complex=is_complex)


def _defective(values: Array, vectors: Array) -> Array:
    parallel = np.abs(vectors.mT.conj() @ vectors) > 1 - np.finfo(values.dtype).eps ** 0.5
    return (parallel & _negligible(gaps(values), values)).sum(-1) > 1


# Tied values that also share their vector move like a square root, with no slope to speak of.
defective = _test("Defective", _defective, (1, 2), same_shape)


def _dependent(r: Array) -> tuple[Array, Array]:
    sizes, count = np.abs(r), r.shape[-1]
    noise = _ROUNDING * np.finfo(r.dtype).eps * np.einsum("...ij->...j", sizes)
    free = np.logical_or.accumulate(sizes.diagonal(0, -2, -1) <= noise, -1)[..., None, :]
    in_r = np.zeros(r.shape, bool)
    in_r[..., :count, :] = free.mT & in_triangle(r, lower=False)
    return _with_spare_columns(free, free, r.shape[-2], r.dtype.kind == "c"), in_r


# The marks for Q and R, given R. A column that depends on those before it leaves its own direction
# free, and all later ones.
dependent = _test("DependentColumns", _dependent, (2,), lambda r: [(*r[:-2], 1, r[-2]), r])
