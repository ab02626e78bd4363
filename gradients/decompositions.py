"""Rules for the decompositions.

Vectors that share a value can rotate into each other freely, and have no derivative. These rules
leave such rotations out, by dividing by inf. `no_derivative_where` supplies the NaN wherever
that would be wrong: it is an op of its own, so that the sweep can clear it for discarded vectors.
The rules do not claim `discards=False`, so that a discarded matrix of a stack is masked before a
higher derivative meets that NaN.
"""

from collections.abc import Callable

import numpy as np

from gradtape.gradients.degenerate import eigh_term, has_curvature, is_differentiated, svd_term
from gradtape.gradients.registry import builtin_rule
from gradtape.ops.decompositions import left_leads
from gradtape.ops.elementwise import conj, multiply, select
from gradtape.ops.matmul import product
from gradtape.ops.matrices import adjoint, from_lower_triangle, in_triangle, on_diagonal
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.solvers import solved, substituted
from gradtape.ops.ties import gaps, loose_vectors, negligible, no_derivative_where, tied
from gradtape.ops.values import stop_gradient, zeros


@builtin_rule("NoDerivative", saves="inputs", discards=False)
def no_derivative_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, None]:
    x, marked = op.inputs
    if (order := op.attrs["order"]) > 1:
        change = x - stop_gradient(x)
        zero = no_derivative_where(change, marked, order - 1) - change
        return grad * (1 + select(marked, zero, 0)), None
    return multiply(grad, select(marked, np.nan, np.ones((), grad.dtype))), None


def _into_triangle(grad: Array, lower: bool = True) -> Array:
    """The gradient by a Hermitian matrix, as one by the triangle from which it was read."""
    share = np.where(on_diagonal(grad), 0.5, 1).astype(grad.dtype)
    return select(in_triangle(grad, lower), multiply(grad + adjoint(grad), share), 0)


def _right_divided(x: Array, triangle: Array, lower: bool) -> Array:
    """`x @ inv(triangle)`."""
    return substituted(triangle.mT, x.mT, lower=not lower, strict=False).mT


@builtin_rule("Cholesky", saves="outputs")
def cholesky_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (factor,) = op.outputs
    inner = product(adjoint(factor), select(in_triangle(grad), grad, 0))
    inner = _right_divided(from_lower_triangle(inner), factor, lower=True)
    return (_into_triangle(substituted(adjoint(factor), inner, lower=False, strict=False) * 0.5),)


def _without_spare_columns(basis: Array, grad: Array, count: int) -> tuple[Array, Array]:
    """The first columns of a basis, and their upstream: the rest move to stay orthogonal."""
    if basis.shape[-1] == count:
        return basis, grad
    kept, spare = basis[..., :count], basis[..., count:]
    if grad is None:
        return kept, None
    return kept, grad[..., :count] - product(spare, product(adjoint(grad[..., count:]), kept))


@builtin_rule("QR", saves="outputs")
def qr_gradient(op: ForwardOperation, by_q: Array, by_r: Array) -> tuple[Array]:
    q, r = op.outputs
    if (count := r.shape[-1]) < r.shape[-2]:
        q, by_q = _without_spare_columns(q, by_q, count)
        r, by_r = r[..., :count, :], by_r[..., :count, :]
    by_r = select(in_triangle(r, False), by_r, 0)
    inner = from_lower_triangle(product(r, adjoint(by_r)) - product(adjoint(by_q), q))
    return (substituted(conj(r), (by_q + product(q, inner)).mT, lower=False, strict=False).mT,)


def _over(x: Array, divisors: Array, values: Array) -> Array:
    """`x / divisors`, or 0 where the divisor is only the rounding error of the values."""
    return x / select(negligible(divisors, values), np.inf, divisors)


def _column_dots(a: Array, b: Array) -> Array:
    return np.sum(conj(a) * b, -2, keepdims=True)


def _with_fixed_phase(grad: Array, vectors: Array, twist: Array, anchors: Array) -> Array:
    """Account for LAPACK turning each complex vector so that its anchor entry stays real.

    `twist` is the slope by that phase. It is only rounding error for a loss that ignores phases,
    so an anchor near zero, which would magnify it, is left out.
    """
    usable = anchors & (np.abs(vectors.real) > np.finfo(vectors.dtype).eps ** 0.5)
    return grad - 1j * (twist / select(usable, vectors.real, np.inf))


def _is_row(vectors: Array, row: int) -> Array:
    return np.arange(vectors.shape[-2])[:, None] == row


def _weights(by_values: Array, values: Array, loose: Callable[[], Array]) -> Array:
    """The upstream of the values, as a row, for a loss that uses no vectors.

    At a tie, the second derivative has a term (upstream_i - upstream_j) / (value_i - value_j). It
    is rightly left out for a constant upstream, as of a sum. Otherwise it is 0 / 0, and NaN
    unless the rule is given a curvature.
    """
    row = by_values[..., None, :]
    return no_derivative_where(row, loose()) if is_differentiated(values) else row


def _guarded(vectors: Array, values: Array, loose: Callable[[], Array]) -> Array:
    """Saved vectors for use in a rule: as undefined for a higher derivative as for the first."""
    return no_derivative_where(vectors, loose()) if is_differentiated(values) else vectors


def _with_diagonal(inner: Array, by_values: Array) -> Array:
    if by_values is None:
        return inner
    return inner + select(on_diagonal(inner), by_values[..., None], 0)


@builtin_rule("Eigh", fill_zeros=False)
def eigh_gradient(op: ForwardOperation, by_values: Array, by_vectors: Array) -> tuple[Array]:
    (values, vectors), lower = op.outputs, op.attrs["UPLO"] == "L"
    if by_vectors is None and has_curvature(op):
        regular = product(vectors * by_values[..., None, :], adjoint(vectors))
        return (_into_triangle(regular + eigh_term(op), lower),)
    if by_vectors is None:
        left = multiply(vectors, _weights(by_values, values, lambda: tied(values)))
    else:
        vectors = _guarded(vectors, values, lambda: tied(values))
        if vectors.dtype.kind == "c":
            anchors = _is_row(vectors, 0 if lower else values.shape[-1] - 1)
            twist = _column_dots(vectors, by_vectors).imag
            by_vectors = _with_fixed_phase(by_vectors, vectors, twist, anchors)
        inner = _over(product(adjoint(vectors), by_vectors), gaps(values), values)
        left = product(vectors, _with_diagonal(inner, by_values))
    return (_into_triangle(product(left, adjoint(vectors)), lower),)


@builtin_rule("Eig", saves="outputs", fill_zeros=False)
def eig_gradient(op: ForwardOperation, by_values: Array, by_vectors: Array) -> tuple[Array]:
    values, vectors = op.outputs
    if by_vectors is None:
        right = _weights(by_values, values, lambda: tied(values)).mT * adjoint(vectors)
    else:
        vectors = _guarded(vectors, values, lambda: tied(values))
        # Each vector keeps the length 1, and its largest entry stays real.
        along = _column_dots(vectors, by_vectors)
        sizes = select(vectors.imag == 0, np.abs(vectors.real), 0)
        anchors = sizes == np.max(sizes, -2, keepdims=True, initial=0)
        anchors = anchors & (np.cumsum(anchors, -2) == 1)
        by_vectors = _with_fixed_phase(
            by_vectors - vectors * along.real, vectors, along.imag, anchors
        )
        inner = _over(product(adjoint(vectors), by_vectors), conj(gaps(values)), values)
        right = product(_with_diagonal(inner, by_values), adjoint(vectors))
    return (solved(adjoint(vectors), right, strict=False),)


def by_singular_values(a: Array, u: Array, s: Array, v: Array, by_s: Array) -> Array:
    """The gradient of a loss that uses only the singular values of `a = (u * s) @ v.H`."""
    return product(u, _weights(by_s, s, lambda: loose_vectors(a, s)).mT * adjoint(v))


@builtin_rule("SVD", fill_zeros=False)
def svd_gradient(op: ForwardOperation, by_u: Array, by_s: Array, by_vh: Array) -> tuple[Array]:
    (a,), (u, s, vh) = op.inputs, op.outputs
    u, by_u = _without_spare_columns(u, by_u, s.shape[-1])
    v, by_v = _without_spare_columns(
        adjoint(vh), by_vh if by_vh is None else adjoint(by_vh), s.shape[-1]
    )
    if by_u is None and by_v is None:
        if has_curvature(op):
            regular = product(u * by_s[..., None, :], adjoint(v))
            return (regular + svd_term(a, u, s, v, op.attrs["curvature"]),)
        return (by_singular_values(a, u, s, v, by_s),)
    by_u, by_v = (zeros(x.shape, x.dtype) if by is None else by for x, by in ((u, by_u), (v, by_v)))
    if left_leads(a, op.attrs["hermitian"]):
        return (adjoint(_by_tall_svd(a, v, s, u, by_v, by_s, by_u)),)
    return (_by_tall_svd(a, u, s, v, by_u, by_s, by_v),)


def _by_tall_svd(
    a: Array, u: Array, s: Array, v: Array, by_u: Array, by_s: Array, by_v: Array
) -> Array:
    """The rule for a square `v` whose first row is real."""
    u = _guarded(u, s, lambda: loose_vectors(a, s))
    v = _guarded(v, s, lambda: tied(s))
    if v.dtype.kind == "c":
        twist = (_column_dots(u, by_u) + _column_dots(v, by_v)).imag
        by_v = _with_fixed_phase(by_v, v, twist, _is_row(v, 0))
    in_u, in_v, row = product(adjoint(u), by_u), product(adjoint(v), by_v), s[..., None, :]
    together, apart = in_u + in_v, in_u - in_v  # the pulls to turn u and v alike, and oppositely
    inner = _over(together - adjoint(together), gaps(s), s)
    inner = _with_diagonal(0.5 * (inner + _over(apart - adjoint(apart), row + row.mT, s)), by_s)
    if u.shape[-2] == u.shape[-1]:
        return product(u, product(inner, adjoint(v)))
    # The columns of u can also leave their own span.
    return product(product(u, inner - _over(in_u, row, s)) + _over(by_u, row, s), adjoint(v))
