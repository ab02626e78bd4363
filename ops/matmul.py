"""The matrix product."""

import math
from collections.abc import Sequence

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import Call, broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements

_RUN = 1024  # tiny matrices, which stay in the cache together
_TERMS = 4096  # that BLAS may add one by one in single precision, before rounding shows


def product_shape(a: Shape, b: Shape) -> Shape:
    """The shape of `a @ b`."""
    if not a or not b or a[-1] != b[-min(len(b), 2)]:
        raise ValueError(
            f"matmul got the shapes {a} and {b}. The last axis of the first must be as long as "
            "the second-last (or only) axis of the second."
        )
    if len(b) <= 2:
        return a[:-1] + b[1:]
    return np.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + b[-1:]


def _for_blas(x: Array) -> Array:
    """BLAS needs one of the last two axes contiguous; without it NumPy is many times slower."""
    strides = x.strides[-2:]
    return x if x.itemsize in strides and min(strides) > 0 else np.ascontiguousarray(x)


def _are_many_and_tiny(a: Array, b: Array) -> bool:
    """Whether calling BLAS for each pair of real matrices would cost more than their product."""
    if not (a.ndim == b.ndim == 3 and len(a) == len(b) >= _RUN / 8):
        return False
    return bool(a[0].size * b.shape[-1] <= 18 and a.dtype.kind == b.dtype.kind == "f")


def _are_all_pairs(a: Array, b: Array, out: Array) -> bool:
    """Whether each of many small matrices meets each of many others, as in `a[:, None] @ b`."""
    if out.ndim < 4 or min(a.ndim, b.ndim) < 3 or out.size < _RUN:
        return False
    counts = math.prod(a.shape[:-2]), math.prod(b.shape[:-2])
    is_small = 0 < math.prod(a.shape[-2:]) * b.shape[-1] <= 512
    return is_small and min(counts) > 1 and math.prod(counts) == math.prod(out.shape[:-2])


def _pair_up(a: Array, b: Array, out: Array) -> None:
    rank = out.ndim - 2
    a, b = (x.reshape((1,) * (out.ndim - x.ndim) + x.shape) for x in (a, b))
    blocks = np.tensordot(a, b, (-1, -2))  # a's stack and rows, then b's stack and columns
    interleaved = [i + side * (rank + 1) for i in range(rank + 1) for side in (0, 1)]
    blocks = blocks.transpose(interleaved)
    out.reshape(blocks.shape)[...] = blocks


def _would_drift(a: Array, b: Array, out: Array) -> bool:
    """Whether this is a few very long sums in single precision, which BLAS does not block."""
    if out.dtype.char not in "fF" or a.shape[-1] < 8 * _TERMS:
        return False
    return bool(1 in (a.ndim, b.ndim) or min(a.shape[-2], b.shape[-1]) <= 8)


def _in_blocks(a: Array, b: Array, out: Array) -> None:
    a, b = _for_blas(a[None] if a.ndim == 1 else a), _for_blas(b[:, None] if b.ndim == 1 else b)
    count = a.shape[-1] // _TERMS
    end = count * _TERMS
    rows = a[..., :end].reshape(*a.shape[:-1], count, _TERMS).swapaxes(-2, -3)
    columns = b[..., :end, :].reshape(*b.shape[:-2], count, _TERMS, b.shape[-1])
    total = (rows @ columns).sum(-3, np.result_type(out, np.float64))
    out[...] = (total + a[..., end:] @ b[..., end:, :]).reshape(out.shape)


def matmul_into(a: Array, b: Array, out: Array) -> Array:
    """`np.matmul(a, b, out=out)` for a contiguous `out`, by the fastest route."""
    if _would_drift(a, b, out):
        _in_blocks(a, b, out)
    elif a.ndim > 2 and b.ndim <= 2:  # one big product beats many small ones
        rows = math.prod(a.shape[:-1])
        flat = a.reshape(rows, a.shape[-1])
        np.matmul(_for_blas(flat), _for_blas(b), out=out.reshape(rows, *b.shape[1:]))
    elif _are_all_pairs(a, b, out):
        _pair_up(a, b, out)
    elif _are_many_and_tiny(a, b):
        for start in range(0, len(a), _RUN):  # the innermost loop runs along the stack
            run = slice(start, start + _RUN)
            np.einsum("nij,njk->nik", a[run], b[run], out=out[run], order="F")
    elif a.ndim > 2 and 1 in b.shape[-2:] and max(*a.shape[-2:], b.shape[-1]) <= 10:
        np.einsum("...ij,...jk->...ik", a, b, out=out)  # less overhead for each tiny matrix
    elif a.ndim > 1 and b.ndim > 1 and a.shape[-1] == 1:  # an outer product
        np.multiply(a, b, out=out)
    else:
        np.matmul(_for_blas(a), _for_blas(b), out=out)
    return out


def large_matmul(a: Array, b: Array) -> Array:
    """`a @ b` for arrays, in a reused buffer."""
    shape = product_shape(np.shape(a), np.shape(b))
    return matmul_into(a, b, buffers.empty(shape, np.result_type(a, b)))


def _matmul(a: Array, b: Array) -> Array:
    try:
        if 0 < a.ndim <= 2 and 0 < b.ndim <= 2:
            # `dot` has half the overhead, but takes a lone 0 times NaN or infinity to be 0.
            return a.dot(b) if a.size > 1 and b.size > 1 else a @ b
        if a.size + b.size <= _RUN // 2 and (b.ndim == 2 or a.shape[:-2] == b.shape[:-2]):
            return a @ b  # in less time than choosing a route takes
    except (AttributeError, ValueError):
        pass  # the general route explains what is wrong
    return large_matmul(a, b)


def _batch_matmul(call: Call, inputs: Sequence[Array], is_batched: Sequence[bool]) -> Array:
    (a, b), (a_batched, b_batched) = inputs, is_batched
    a_shape, b_shape = a.shape[a_batched:], b.shape[b_batched:]
    shape = (len(a if a_batched else b), *product_shape(a_shape, b_shape))
    if not b_batched and len(b_shape) <= 2:
        return call(a, b)
    if not a_batched and len(a_shape) <= 2 and len(b_shape) == 1:
        return call(b, a.T)
    a = a[..., None, :] if len(a_shape) == 1 else a
    b = b[..., None] if len(b_shape) == 1 else b
    return broadcasting(2, 2)(call, (a, b), is_batched).reshape(shape)


product = primitive(
    "MatMul",
    _matmul,
    kind="multilinear",
    arity=2,
    large_kernel=large_matmul,
    batch=_batch_matmul,
    shape=product_shape,
)


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product, broadcast over leading axes."""
    return product(x1, x2)
