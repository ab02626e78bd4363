"""The pseudo-inverse, and least squares by way of it."""

from typing import Any

import numpy as np

from gradtape.ops.batching import broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj
from gradtape.ops.matmul import product
from gradtape.ops.matrices import adjoint, from_lower_triangle, holds_everywhere, matrices
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements
from gradtape.ops.softmax import as_float
from gradtape.ops.values import cast, operand

_NOT_GIVEN: Any = object()


def kept_values(s: Array, rcond: Array) -> Array:
    """Which singular values count, being above `rcond` times the largest."""
    return s > rcond[..., None] * s[..., :1]


def _tall_pinv(a: Array, rcond: Array, truncates: bool) -> tuple[Array, Array]:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (
        vh.mT.conj() / np.where(kept_values(s, rcond), s, np.inf)[..., None, :]
    ) @ u.mT.conj(), s


def _pinv_shapes(a: Shape, rcond: Shape, truncates: bool) -> list[Shape]:
    return [(*a[:-2], a[-1], a[-2]), (*a[:-2], a[-1])]


def _batch_pinv(call: Any, inputs: Any, is_batched: Any, truncates: bool) -> Any:
    a, rcond = inputs
    if not is_batched[0]:
        a = np.broadcast_to(a, (len(rcond), *a.shape))
    return broadcasting(2, 0)(call, (a, rcond), (True, is_batched[1]), truncates=truncates)


_pinv = primitive("PseudoInverse", _tall_pinv, batch=_batch_pinv, shape=_pinv_shapes)


def _pinv_and_values(a: Array, rcond: Array) -> tuple[Array, Array]:
    # A cutoff at the level of rounding only finds the rank, which needs a cheaper gradient rule.
    noise = 10 * max(a.shape[-2:]) * np.finfo(a.dtype).eps
    truncates = not (isinstance(rcond, float | np.floating) and rcond <= noise)
    wide = a.shape[-2] < a.shape[-1]
    inverse, s = _pinv(adjoint(a) if wide else a, operand(rcond), truncates=truncates)
    return adjoint(inverse) if wide else inverse, s


@implements(np.linalg.pinv)
def pinv(
    a: Array, rcond: Array = None, hermitian: bool = False, *, rtol: Array = _NOT_GIVEN
) -> Array:
    """The pseudo-inverse. Singular values up to `rcond` times the largest are taken as zero."""
    a = matrices(a, "pinv", square=bool(hermitian))
    if rtol is not _NOT_GIVEN:
        if rcond is not None:
            raise ValueError("pinv got both rcond= and rtol=, which mean the same. Give one.")
        rcond = max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol
    a = from_lower_triangle(a) if hermitian else a
    return _pinv_and_values(a, 1e-15 if rcond is None else rcond)[0]


@implements(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """The shortest `x` that minimises `|a @ x - b|`, the squared residuals, rank and spectrum."""
    a, b = as_float(a), as_float(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(
            f"lstsq got the shapes {a.shape} and {b.shape}. Pass one matrix, and a vector or "
            "matrix with as many rows."
        )
    dtype, eps = np.result_type(a.dtype, b.dtype), np.finfo(np.float64).eps
    a, b = (cast(x, np.result_type(x.dtype, np.float64)) for x in (a, b))  # as NumPy does
    rcond = eps * max(a.shape) if rcond is None else eps / 2 if rcond < 0 else float(rcond)
    inverse, s = _pinv_and_values(a, rcond)
    x = product(inverse, b)
    x = x + product(inverse, b - product(a, x))  # wins back what an explicit inverse loses
    rank = np.sum(kept_values(s, np.array(rcond)), dtype=np.int32)

    residuals: Array = np.zeros(0)
    if len(a) > len(x) and holds_everywhere(rank == len(x)):
        errors = b - product(a, x)
        residuals = np.sum((conj(errors) * errors).real, 0).reshape(-1)
    real = np.finfo(dtype).dtype
    return cast(x, dtype), cast(residuals, real), rank, cast(s, real)
