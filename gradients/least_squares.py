"""The rule for the pseudo-inverse of a matrix with no more columns than rows."""

import numpy as np

from gradtape.gradients.decompositions import by_singular_values
from gradtape.gradients.registry import builtin_rule
from gradtape.ops.decompositions import svd, svd_op
from gradtape.ops.elementwise import select
from gradtape.ops.least_squares import kept_values
from gradtape.ops.matmul import product
from gradtape.ops.matrices import adjoint, holds_everywhere
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.ties import negligible
from gradtape.ops.values import stop_gradient


@builtin_rule("PseudoInverse", fill_zeros=False, discards=False)
def pinv_gradient(op: ForwardOperation, by_inverse: Array, by_s: Array) -> tuple[Array, None]:
    (a, rcond), (inverse, s) = op.inputs, op.outputs
    terms = []
    if by_inverse is not None:
        terms.append(_at_constant_rank(a, inverse, by_inverse))
        if op.attrs["truncates"]:
            kept = kept_values(s, rcond)
            if not holds_everywhere(kept[..., None] | negligible(s[..., None], s)):
                terms.append(_across_cutoff(a, kept, by_inverse))
    if by_s is not None:
        u, s, vh = svd_op(a, full_matrices=False, hermitian=False)
        terms.append(by_singular_values(a, u, s, adjoint(vh), by_s))
    return sum(terms[1:], terms[0]), None


def _at_constant_rank(a: Array, inverse: Array, grad: Array) -> Array:
    """Golub and Pereyra's formula, ordered so that no product is larger than `a`."""
    overlap = product(inverse, adjoint(grad))
    # Each of the two projections is onto what `a` misses, and is zero if it is regular.
    beside_rows = overlap - product(overlap, product(inverse, a))
    beside_columns = adjoint(grad) - product(a, overlap)
    within = product(adjoint(inverse), beside_rows - adjoint(overlap))
    # The square of the inverse may leave the range of floats where the gradient does not.
    sizes = abs(stop_gradient(inverse))
    unit = np.max(sizes, (-2, -1), keepdims=True, initial=np.finfo(a.dtype).tiny)
    return within + product(beside_columns * unit, product(inverse / unit, adjoint(inverse)))


def _across_cutoff(a: Array, kept: Array, grad: Array) -> Array:
    """What that formula leaves out when the singular values that were cut off are not zero."""
    u, s, vh = svd(a, full_matrices=False)
    across = kept[..., None] != kept[..., None, :]
    large = select(across, np.maximum(s[..., None], s[..., None, :]), 1)
    ratio = select(across, np.minimum(s[..., None], s[..., None, :]), 0) / large
    inner = product(product(vh, grad), u) / large / large
    inner = select(across, ratio * (ratio * adjoint(inner) + inner) / (1 - ratio * ratio), 0)
    return product(u, product(inner, vh))
