"""Elementwise kernels for large arrays: block by block, into a reused buffer, on all cores.

The blocks depend on shapes and layouts alone, so no result depends on which thread computes it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.op import Array, Shape
from gradtape.ops.threads import for_each

BLOCK = 32 * 1024  # elements; the temporaries of one block stay in the cache
_SHARES = 32  # a single ufunc has no temporaries, and needs only enough blocks to share out
_FEWEST = 8  # blocks that are worth sharing out
_ONE_COPY = 2**20  # bytes in a block that is only copied
# These keep up with memory, so a block of the usual size would be over before a helper is awake.
_QUICK = {np.add, np.subtract, np.multiply, np.divide, np.negative, np.square, np.maximum}

Block: TypeAlias = Callable[[Array], Array]  # picks one part of any of an op's operands


def blocks_for(arrays: Sequence[Array], shape: Shape, size: int) -> list[Block]:
    """Blocks of about so many elements, for operands that broadcast to a shape."""
    total = math.prod(shape)
    if total <= size:
        return [lambda x: x]
    if all(x.shape == shape and x.flags.c_contiguous for x in arrays if _rank(x)):
        return [partial(_run, slice(start, start + size)) for start in range(0, total, size)]
    axis = next((i for i, n in enumerate(shape) if n >= _FEWEST), shape.index(max(shape)))
    step, inner = max(1, size * shape[axis] // total), [slice(None)] * (len(shape) - axis - 1)
    return [partial(_slab, (slice(i, i + step), *inner)) for i in range(0, shape[axis], step)]


def _rank(x: Array) -> int:
    return getattr(x, "ndim", 0)


def _run(elements: slice, x: Array) -> Array:
    return x.reshape(-1)[elements] if _rank(x) else x


def _slab(last_axes: tuple[slice, ...], x: Array) -> Array:
    is_stretched = _rank(x) < len(last_axes) or x.shape[-len(last_axes)] == 1
    return x if is_stretched else x[..., *last_axes]


def ufunc_dtypes(inputs: Iterable[Any], outputs: int = 1) -> tuple[Any, ...]:
    """The argument of `ufunc.resolve_dtypes`, where int, float and complex are weakly typed."""
    dtypes = [np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x)) for x in inputs]
    return (*dtypes, *[None] * outputs)


@lru_cache(1024, typed=True)
def _plan(ufunc: np.ufunc, shapes: tuple[Shape, ...], *dtypes: Any) -> tuple[Shape, Any, int]:
    """The shape and dtype of a ufunc's result, and the size of its blocks: 0 for only one."""
    shape, dtype = np.broadcast_shapes(*shapes), ufunc.resolve_dtypes(dtypes)[-1]
    total = math.prod(shape)
    least = 32 * BLOCK // max(4, dtype.itemsize) if ufunc in _QUICK else BLOCK // 2
    if total < 4 * least or dtype == np.bool_:
        return shape, dtype, 0
    return shape, dtype, max(least, min(math.ceil(total / _SHARES), 4 * BLOCK))


def pooled(ufunc: np.ufunc) -> Callable[..., Any]:
    """The large kernel of a ufunc. `out` is in C order, or is one of the inputs."""

    def kernel(*inputs: Array, out: Array = None) -> Array:
        shapes = tuple([getattr(x, "shape", ()) for x in inputs])
        shape, dtype, size = _plan(ufunc, shapes, *ufunc_dtypes(inputs))
        result = buffers.empty(shape, dtype) if out is None else out
        if not size:
            return ufunc(*inputs, out=result)
        blocks = blocks_for(inputs, shape, size)
        for_each(lambda block: ufunc(*map(block, inputs), out=block(result)), blocks)
        return result

    return kernel


def filled(result: Array, values: Array) -> Array:
    """`result`, after `result[...] = values`."""
    if result.nbytes < _FEWEST * _ONE_COPY:
        result[...] = values
    else:
        blocks = blocks_for([result, values], result.shape, _ONE_COPY // result.itemsize)
        for_each(lambda block: np.copyto(block(result), block(values), "unsafe"), blocks)
    return result


def zeroed(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """New zeros to write to: if they are many, in a reused buffer."""
    if math.prod(shape) * dtype.itemsize < buffers.LARGE:
        return np.zeros(shape, dtype)
    result = buffers.empty(shape, dtype)
    filled(result.reshape(-1).view(np.uint8), 0)  # bytes are set fastest
    return result


def blockwise(formula: Callable[..., Any]) -> Callable[..., Any]:
    """The large kernel of an elementwise formula of several steps."""

    def kernel(*inputs: Array, **attrs: Any) -> Array:
        shape, result = np.broadcast(*inputs).shape, None

        def fill(block: Block) -> None:
            nonlocal result
            values = formula(*map(block, inputs), **attrs)
            if result is None:  # the first block runs alone, and shows the dtype
                result = buffers.empty(shape, values.dtype)
            block(result)[...] = values

        size = BLOCK // 2 if any(map(np.iscomplexobj, inputs)) else BLOCK
        for_each(fill, blocks_for(inputs, shape, size))
        return result

    return kernel
