"""The rule for the matrix product."""

import math

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import conj, multiply
from gradtape.ops.matmul import product
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


@builtin_rule("MatMul", saves="others", discards=False)
def matmul_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    a, b = op.inputs
    return (
        _by_left(grad, conj(b), a.ndim) if op.needs[0] else None,
        _by_right(grad, conj(a), b) if op.needs[1] else None,
    )


def _by_left(grad: Array, b: Array, a_rank: int) -> Array:
    if b.ndim == 1:
        return multiply(grad[..., None], b)
    if a_rank == 1 and b.ndim > 2:
        return product(b, grad[..., None])[..., 0]
    return product(grad, b.mT)


def _by_right(grad: Array, a: Array, b: Array) -> Array:
    if a.ndim == 1:
        return multiply(a, grad) if b.ndim == 1 else multiply(a[:, None], grad[..., None, :])
    if a.ndim > 2 and b.ndim <= 2:
        # One product over all the rows sums over the batch as it goes.
        rows = math.prod(a.shape[:-1])
        a, grad = a.reshape(rows, a.shape[-1]), grad.reshape(rows, *grad.shape[a.ndim - 1 :])
    if type(b) is np.ndarray and b.ndim == 2 and b.flags.f_contiguous and not b.flags.c_contiguous:
        # For `x @ w.T`, this gives w's gradient in w's own layout, where adding it is quick.
        return product(grad.T, a).T
    return product(a.mT, grad)
