"""NumPy's many products, each written with `matmul` or `multiply`."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradtape.ops import buffers
from gradtape.ops.batching import broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj, multiply
from gradtape.ops.matmul import product
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.values import operand, zeros


def arranged(x: Array, order: Sequence[int], shape: Shape | None = None) -> Array:
    """`x` transposed and then reshaped, with no op for a step that changes nothing."""
    if list(order) != sorted(order):
        x = x.transpose(order)
    return x if shape is None or shape == x.shape else x.reshape(shape)


def with_last(x: Array, axis: int) -> Array:
    """`x` with an axis moved to the end, with no op if it is there."""
    return x if axis == -1 and x.ndim else np.moveaxis(x, axis, -1)


def _contract(call: str, a: Array, b: Array, a_axes: Shape, b_axes: Shape) -> Array:
    """The sum of products over pairs of axes, as one matrix product."""
    lengths = [a.shape[i] for i in a_axes]
    if lengths != [b.shape[i] for i in b_axes]:
        raise ValueError(
            f"{call} got the shapes {a.shape} and {b.shape}. The axes {a_axes} of the first must "
            f"be as long as the axes {b_axes} of the second."
        )
    a_rest = [i for i in range(a.ndim) if i not in a_axes]
    b_rest = [i for i in range(b.ndim) if i not in b_axes]
    rows, columns = [a.shape[i] for i in a_rest], [b.shape[i] for i in b_rest]
    left = arranged(a, [*a_rest, *a_axes], (math.prod(rows), math.prod(lengths)))
    right = arranged(b, [*b_axes, *b_rest], (math.prod(lengths), math.prod(columns)))
    return arranged(product(left, right), (), (*rows, *columns))


@implements(np.dot)
def dot(a: Array, b: Array, out: None = None) -> Array:
    """The sum of products over the last axis of `a` and the second-last (or only) one of `b`."""
    refuse(out=out)
    a, b = operand(a), operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return multiply(a, b)
    if b.ndim <= 2 and a.shape[-1] == b.shape[0]:
        return product(a, b)
    return _contract("dot", a, b, (a.ndim - 1,), (max(b.ndim - 2, 0),))


# For complex vectors, where conjugating first would cost several more passes than the product.
conjugate_dot = primitive(
    "ConjugateDot",
    np.vecdot,
    kind="multilinear",
    arity=2,
    batch=broadcasting(1, 1),
    shape=lambda a, b: np.broadcast_shapes(a[:-1], b[:-1]),
)


@implements(np.vdot)
def vdot(a: Array, b: Array, /) -> Array:
    """The dot product of the flattened arrays, with the first one conjugated."""
    a, b = np.ravel(op_input(a)), np.ravel(op_input(b))
    return conjugate_dot(a, b) if a.dtype.kind == "c" and a.shape == b.shape else dot(a, b)


@implements(np.inner)
def inner(a: Array, b: Array, /) -> Array:
    """The sum of products over the last axis of each array."""
    a, b = operand(a), operand(b)
    if a.ndim == 0 or b.ndim == 0:
        return multiply(a, b)
    return _contract("inner", a, b, (a.ndim - 1,), (b.ndim - 1,))


@implements(np.outer)
def outer(a: Array, b: Array, out: None = None) -> Array:
    """Each element of `a` times each element of `b`, as a matrix."""
    refuse(out=out)
    a, b = operand(a), operand(b)
    # As a matrix product, its gradients need no temporary of the result's size.
    return product(a.reshape(a.size, 1), b.reshape(1, b.size))


@implements(np.linalg.outer)
def vector_outer(x1: Array, x2: Array, /) -> Array:
    """The outer product of two vectors."""
    x1, x2 = operand(x1), operand(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"linalg.outer got the shapes {x1.shape} and {x2.shape}. Pass vectors.")
    return outer(x1, x2)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or two lists."""
    a, b = operand(a), operand(b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    a_axes, b_axes = map(normalize_axis_tuple, axes, (a.ndim, b.ndim))
    return _contract("tensordot", a, b, a_axes, b_axes)


def matvec(x1: Array, x2: Array, /) -> Array:
    """Matrices times vectors, broadcast over leading axes."""
    matrices, vectors = _matrices_and_vectors("matvec", x1, x2)
    if matrices.ndim == 2:
        return product(vectors, matrices.T)
    return product(matrices, np.expand_dims(vectors, -1)).squeeze(-1)


def vecmat(x1: Array, x2: Array, /) -> Array:
    """Conjugated vectors times matrices, broadcast over leading axes."""
    matrices, vectors = _matrices_and_vectors("vecmat", x2, x1)
    return matvec(matrices.mT, conj(vectors))


def _matrices_and_vectors(call: str, matrices: Array, vectors: Array) -> tuple[Array, Array]:
    matrices, vectors = operand(matrices), operand(vectors)
    if matrices.ndim < 2 or vectors.ndim < 1:
        raise ValueError(
            f"{call} got matrices of shape {matrices.shape} and vectors of shape {vectors.shape}. "
            "Matrices need at least two axes, and vectors one."
        )
    return matrices, vectors


if hasattr(np, "matvec"):  # since NumPy 2.2
    implements(np.matvec)(matvec)
    implements(np.vecmat)(vecmat)


@implements(np.kron)
def kron(a: Array, b: Array) -> Array:
    """The Kronecker product: a block for each element of `a`, which is that element times `b`."""
    a, b = operand(a), operand(b)
    rank = max(a.ndim, b.ndim)
    a_shape, b_shape = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    interleaved = [i + side * rank for i in range(rank) for side in (0, 1)]
    blocks = outer(a, b).reshape(a_shape + b_shape)
    return arranged(blocks, interleaved, tuple(map(operator.mul, a_shape, b_shape)))


_NEXT, _PREVIOUS = np.array([1, 2, 0]), np.array([2, 0, 1])  # for each component


def _cross(a: Array, b: Array) -> Array:
    return a.take(_NEXT, -1) * b.take(_PREVIOUS, -1) - a.take(_PREVIOUS, -1) * b.take(_NEXT, -1)


def _large_cross(a: Array, b: Array) -> Array:
    result = buffers.empty(np.broadcast_shapes(a.shape, b.shape), np.result_type(a, b))
    for i, (j, k) in enumerate(zip(_NEXT, _PREVIOUS, strict=True)):
        component = np.multiply(a[..., j], b[..., k], out=result[..., i])
        component -= a[..., k] * b[..., j]
    return result


crossed = primitive(
    "Cross",
    _cross,
    kind="multilinear",
    arity=2,
    large_kernel=_large_cross,
    batch=broadcasting(1, 1),
    shape=np.broadcast_shapes,
)


@implements(np.cross)
def cross(
    a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """The cross product. A vector of length 2 has no z component; two of them give only z."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = with_last(op_input(a), axisa), with_last(op_input(b), axisb)
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ValueError(
            f"cross got vectors of lengths {a.shape[-1]} and {b.shape[-1]}. Each must be 2 or 3."
        )
    if a.shape[-1] == b.shape[-1] == 2:
        a, b = operand(a), operand(b)
        return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    a, b = (
        x if x.shape[-1] == 3 else np.concatenate([x, zeros((*x.shape[:-1], 1), x.dtype)], -1)
        for x in (a, b)
    )
    return crossed(a, b) if axisc == -1 else np.moveaxis(crossed(a, b), -1, axisc)


@implements(np.linalg.cross)
def cross_in_space(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of length 3."""
    x1, x2 = op_input(x1), op_input(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        raise ValueError(
            f"linalg.cross got the shapes {x1.shape} and {x2.shape}. Axis {axis} must have "
            "length 3 in both."
        )
    return cross(x1, x2, axis=axis)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: None = None) -> Array:
    """A chain of matrix products, in the cheapest order. The first and last may be vectors."""
    refuse(out=out)
    chain = [operand(x) for x in arrays]
    if len(chain) < 2:
        raise ValueError(f"multi_dot got {len(chain)} arrays. It needs at least two.")
    if len(chain) == 2:
        return dot(*chain)
    first, *middle, last = chain
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        raise np.linalg.LinAlgError(
            f"multi_dot got the shapes {[x.shape for x in chain]}. Pass matrices; only the first "
            "and the last may be vectors."
        )
    sides = [math.prod(first.shape[:-1]), *map(len, chain[1:]), math.prod(last.shape[1:])]
    # For each run of factors: the multiplications that it costs, and where it is best split.
    best = {(i, i + 1): (0, i) for i in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for i in range(len(chain) - length + 1):
            k = i + length
            best[i, k] = min(
                (best[i, j][0] + best[j, k][0] + sides[i] * sides[j] * sides[k], j)
                for j in range(i + 1, k)
            )

    def multiplied(i: int, k: int) -> Array:
        split = best[i, k][1]
        return chain[i] if k == i + 1 else product(multiplied(i, split), multiplied(split, k))

    return multiplied(0, len(chain))
