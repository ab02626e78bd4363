"""What the linear algebra ops share: checks, triangles, and their way of batching."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops.batching import broadcasting, whole_batch
from gradtape.ops.diagonals import mask_of
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj, select
from gradtape.ops.op import Array, same_shape
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements
from gradtape.ops.softmax import as_float
from gradtape.ops.values import operand


def float_input(x: Array) -> Array:
    """Like `as_float`, for an argument that goes into just one op."""
    x = op_input(x)
    return x if x.dtype.kind in "fc" else as_float(x)


def matrices(a: Array, call: str, square: bool = True) -> Array:
    """An argument of one op as a matrix, or a stack of them, of floats or complex numbers."""
    a = float_input(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(
            f"{call} got the shape {a.shape}. Pass a {'square ' * square}matrix or a stack of them."
        )
    return a


def matrix_op(name: str, kernel: Callable[..., Any], **traits: Any) -> Callable[..., Any]:
    """Define an op on each matrix of one stack. Unless told, it keeps the shape."""
    return primitive(name, kernel, **{"batch": broadcasting(2), "shape": same_shape, **traits})


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Array, /) -> Array:
    """Each matrix transposed."""
    return op_input(x).mT


@implements(np.linalg.diagonal)
def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix."""
    return np.diagonal(op_input(x), offset, -2, -1)


@implements(np.linalg.trace)
def trace(x: Array, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum along a diagonal of each matrix."""
    return np.trace(op_input(x), offset, -2, -1, dtype)


def adjoint(a: Array) -> Array:
    """The conjugate transpose of each matrix."""
    return conj(a).mT


def on_diagonal(a: Array) -> Array:
    """The mask of the diagonal of square matrices like these."""
    return mask_of(np.eye, a.shape[-1], a.shape[-1])


def in_triangle(a: Array, lower: bool = True, strictly: bool = False) -> Array:
    """The mask of one triangle of square matrices like these, by default with the diagonal."""
    mask = mask_of(np.tri, a.shape[-1], a.shape[-1], -strictly)
    return mask if lower else mask.T


def from_lower_triangle(a: Array) -> Array:
    """The Hermitian matrices that these lower triangles stand for."""
    a = operand(a)
    full = select(in_triangle(a), a, adjoint(a))
    return select(on_diagonal(a), a.real, full) if a.dtype.kind == "c" else full


_everywhere = primitive(
    "HoldsEverywhere", np.all, differentiable=False, shape=lambda _: (), batch=whole_batch
)


def holds_everywhere(condition: Array) -> bool:
    """One answer for a whole batch, for where NumPy's dtype or shape depends on the values."""
    return bool(_everywhere(condition))
