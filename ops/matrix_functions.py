"""Powers, exponentials and condition numbers of matrices."""

import math
import operator
from typing import Any

import numpy as np

from gradtape.ops.decompositions import svdvals
from gradtape.ops.elementwise import select
from gradtape.ops.matmul import product
from gradtape.ops.matrices import matrices, matrix_op, on_diagonal
from gradtape.ops.norms import matrix_norm
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements
from gradtape.ops.solvers import inv, solved
from gradtape.ops.values import operand


@implements(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    """The product of `n` copies of each matrix, or of its inverse if `n` is negative."""
    a, n = operand(a), operator.index(n)
    matrices(a, "matrix_power")
    if n == 0:
        return select(False, a, on_diagonal(a))  # still connected to `a`, with the gradient 0
    result = a = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = product(result, result)
        if bit == "1":
            result = product(result, a)
    return result


@implements(np.linalg.cond)
def cond(x: Array, p: Any = None) -> Array:
    """The norm of each matrix times that of its inverse, which is inf for a singular one."""
    x = matrices(operand(x), "cond", square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise np.linalg.LinAlgError(f"cond got the shape {x.shape}. Empty matrices have none.")
    with np.errstate(all="ignore"):
        if p in (None, 2, -2):
            # LAPACK refuses a NaN. Zeros in its matrix's place give the ratio NaN all the same.
            s = svdvals(select(np.isnan(x).any((-2, -1), keepdims=True), 0, x))
            ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        else:
            inverse = solved(x, on_diagonal(x).astype(x.dtype), strict=False)
            ratio = matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p)
    return select(np.isnan(ratio) & (np.sum(np.isnan(x), (-2, -1)) == 0), np.inf, ratio)


# The Padé approximant of degree 13 to exp, which is exact in float64 up to the norm _REACH.
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_REACH = 4.25


def one_norms(a: Array) -> Array:
    """The largest column sum of each matrix, shaped to broadcast against the stack."""
    return np.max(np.sum(np.abs(a), -2, keepdims=True), -1, keepdims=True, initial=0)


def _expm(a: Array) -> Array:
    """Scaling and squaring: exp(a) is exp(a / 2**k), squared k times."""
    dtype, a = a.dtype, a.astype(np.result_type(a, np.float64))
    finite = np.isfinite(one_norms(a))
    a = np.where(finite, a, 0)
    a2 = a @ a
    a4 = a2 @ a2
    a6 = a4 @ a2
    # Powers can be far smaller than the norm suggests, and needless squarings lose digits.
    size = np.maximum(one_norms(a4) ** (1 / 4), one_norms(a6) ** (1 / 6))
    squarings = np.maximum(np.frexp(size / _REACH)[1], 0)
    for power, degree in ((a, 1), (a2, 2), (a4, 4), (a6, 6)):
        power *= 0.5 ** (degree * squarings)

    def even_series(c: list[float]) -> Array:
        high = a6 @ (c[6] * a6 + c[5] * a4 + c[4] * a2)
        return high + c[3] * a6 + c[2] * a4 + c[1] * a2 + c[0] * on_diagonal(a)

    even, odd = even_series(_PADE[::2]), a @ even_series(_PADE[1::2])
    result = np.linalg.solve(even - odd, even + odd)
    for done in range(squarings.max(initial=0)):
        pending = squarings[..., 0, 0] > done
        unfinished = result[pending]
        result[pending] = unfinished @ unfinished
    return np.where(finite, result, np.nan).astype(dtype, copy=False)


exponential = matrix_op("Expm", _expm, arity=1)


def expm(A: Array) -> Array:
    """The exponential of each matrix, as in SciPy."""
    return exponential(matrices(A, "expm"))
