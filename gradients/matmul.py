"""The rule for the matrix product."""

import math

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.einsum import einsum
from gradtape.ops.elementwise import conj, multiply
from gradtape.ops.matmul import product
from gradtape.ops.op import Array, Shape
from gradtape.ops.operation import ForwardOperation

_SMALL = 4096  # elements; too few to be worth the planning of an einsum


@builtin_rule("MatMul", saves="others", discards=False)
def matmul_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    a, b = op.inputs
    return (
        _by_left(grad, conj(b), a) if op.needs[0] else None,
        _by_right(grad, conj(a), b) if op.needs[1] else None,
    )


def _by_left(grad: Array, b: Array, a: Array) -> Array:
    if b.ndim == 1:
        return multiply(grad[..., None], b)
    if a.ndim == 1 and b.ndim > 2:
        return product(b, grad[..., None])[..., 0]
    return _summed_product(grad, b.mT, a.shape) if b.ndim > 2 else product(grad, b.mT)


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
    return _summed_product(a.mT, grad, b.shape) if a.ndim > 2 else product(a.mT, grad)


def _summed_product(x: Array, y: Array, shape: Shape) -> Array:
    """`x @ y`, for an input of this shape. The copies that broadcasting made may be summed already.

    Summing them within the product avoids a stack that can be far larger than any operand.
    """
    if x.shape[:-2] == y.shape[:-2] == shape[:-2]:
        return product(x, y)
    stack = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    size = math.prod(stack) * shape[-2] * shape[-1]
    if size <= max(x.size + y.size, math.prod(shape), _SMALL):
        return product(x, y)
    i, j, k = range(len(stack), len(stack) + 3)
    kept = [i + axis for axis in range(2 - len(shape), 0) if shape[axis - 2] != 1]
    x_stack, y_stack = (range(i + 2 - each.ndim, i) for each in (x, y))
    return einsum(x, [*x_stack, i, j], y, [*y_stack, j, k], [*kept, i, k]).reshape(shape)
