"""Terms for the gradient at a zero norm or a tie, which are zero but have the right derivative.

Each needs the attr `curvature`: the change in the upstream of the values along their nudge.
"""

from collections.abc import Callable

import numpy as np

from gradtape.ops.elementwise import select
from gradtape.ops.listeners import current
from gradtape.ops.matmul import product
from gradtape.ops.matrices import adjoint, from_lower_triangle, on_diagonal
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.ties import gaps, loose_vectors, negligible, no_derivative_where, tied
from gradtape.ops.values import stop_gradient


def is_differentiated(x: Array) -> bool:
    """Whether a higher derivative is being taken through a value of the backward pass."""
    return any(each.differentiates and each.tracks(x) for each in current().active())


def has_curvature(op: ForwardOperation) -> bool:
    """Whether a rule should add its term from here."""
    return "curvature" in op.attrs and is_differentiated(op.outputs[0])


def _steps(values: Array) -> Array:
    """A nudge that separates tied values and moves them off zero."""
    return np.arange(1, values.shape[-1] + 1, dtype=values.dtype)


def _norm_nudge(op: ForwardOperation) -> tuple[Array, Array]:
    (length,) = op.outputs
    return length, ((length == 0) & (op.attrs.get("order", 2) == 2)).astype(length.dtype)


def _eigh_nudge(op: ForwardOperation) -> tuple[Array, Array]:
    values = op.outputs[0]
    return values, select(tied(values)[..., 0, :], _steps(values), 0)


def _svd_nudge(op: ForwardOperation) -> tuple[Array, Array]:
    s = op.outputs[1]
    return s, select(loose_vectors(op.inputs[0], s)[..., 0, :], _steps(s), 0)


LENGTHS = ("Absolute", "Fabs", "Hypot", "Norm")
# For each op: the output to nudge, and the nudge, which is zero wherever the op is smooth.
NUDGES: dict[str, Callable[[ForwardOperation], tuple[Array, Array]]] = {
    **dict.fromkeys(LENGTHS, _norm_nudge),
    "Eigh": _eigh_nudge,
    "SVD": _svd_nudge,
}


def origin_term(x: Array, length: Array, grad: Array, curvature: Array) -> Array:
    """Near the origin, the gradient of f(length of x) is f''(0) * x, up to terms in x**3.

    A curvature of NaN is unknown, and so then is the second derivative.
    """
    applies, unknown = (length == 0) & np.isfinite(curvature), (length == 0) & np.isnan(curvature)
    known = select(applies, curvature, 0) * select(applies, no_derivative_where(x, applies, 3), 0)
    return known + select(unknown, grad, 0) * select(unknown, no_derivative_where(x, unknown), 0)


def _limit(change: Array, slope: Array, applies: Array) -> Array:
    """`change * slope` where it applies, with NaN for its second derivative, which is unknown."""
    unknown = applies & ~np.isfinite(slope)
    change = no_derivative_where(no_derivative_where(change, unknown), applies, order=2)
    return select(applies, change * select(unknown, 1, slope), 0)


def _between_tied(change: Array, values: Array, curvature: Array) -> Array:
    pairs = negligible(gaps(values), values) & ~on_diagonal(change)
    return _limit(change, gaps(curvature) / select(pairs, gaps(_steps(values)), 1), pairs)


def eigh_term(op: ForwardOperation) -> Array:
    """The rotation of tied eigenvectors into each other."""
    (a,), (values, vectors) = op.inputs, map(stop_gradient, op.outputs)
    a = from_lower_triangle(a if op.attrs["UPLO"] == "L" else adjoint(a))
    change = product(adjoint(vectors), product(a - stop_gradient(a), vectors))
    inner = _between_tied(change, values, op.attrs["curvature"])
    return product(vectors, product(inner, adjoint(vectors)))


def svd_term(a: Array, u: Array, s: Array, v: Array, curvature: Array) -> Array:
    """The rotation of tied singular vectors, and the free turning of those of a zero value."""
    if a.shape[-2] < a.shape[-1]:
        return adjoint(svd_term(adjoint(a), v, s, u, curvature))
    u, s, v = map(stop_gradient, (u, s, v))
    moved = product(a - stop_gradient(a), v)
    change = product(adjoint(u), moved)
    vanishes, slope = negligible(s[..., None, :], s), (curvature / _steps(s))[..., None, :]
    inner = _between_tied(change + adjoint(change), s, curvature)
    inner = inner + _limit(change - adjoint(change), slope, vanishes & vanishes.mT)
    outside = _limit(moved - product(u, change), slope, vanishes)
    return product(product(u, 0.5 * inner) + outside, adjoint(v))
