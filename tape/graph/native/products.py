"""The rewrites of matrix products and convolutions, as contractions or as plain loops."""

import math
from typing import Any

import numpy as np

from gradtape.graph.native.extra_ops import CONTRACT, PLACE, WINDOWS
from gradtape.ops.convolution import output_size
from gradtape.ops.dispatch import apply
from gradtape.ops.op import Array, Shape

_BLAS_WORK = 2**28  # multiplications in one product, from which it is left to BLAS
_DEPTH = 1024  # terms of one sum in a tile; longer ones fall out of the cache, and drift


def _contracted(a: Array, b: Array, batch: int, summed: int) -> Array:
    dtype = np.result_type(a.dtype, b.dtype)
    if dtype.kind != "f":
        return None
    return apply(CONTRACT, (a.astype(dtype), b.astype(dtype)), {"batch": batch, "summed": summed})


def _largest_divisor(number: int, limit: int) -> int:
    return max((n for n in range(1, min(number, limit) + 1) if number % n == 0), default=1)


def matmul(a: Array, b: Array) -> Array:
    """A product of floats, unless it is large enough for BLAS to do better."""
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        return None
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    rows = math.prod(a.shape[:-1] if b.ndim <= 2 else a.shape[-2:-1])
    work = rows * depth * columns
    if work >= _BLAS_WORK or (min(rows, columns) == 1 and work >= 2**20):
        return None
    if b.ndim == 1:
        return np.sum(a * b, -1)
    if a.ndim == 1:
        return np.sum(a[:, None] * b, -2)
    if depth == 1:
        return a * b
    if columns == 1:
        return np.sum(a * b.mT, -1, keepdims=True)
    if depth > _DEPTH and a.ndim == b.ndim == 2:
        # A long sum goes in parts, which also gives the threads something to share.
        part = _largest_divisor(depth, _DEPTH // 4)
        if part < 32 or rows * columns > 2**16:
            return None
        a = a.reshape(rows, -1, part).transpose(1, 0, 2)
        return _contracted(a, b.reshape(-1, part, columns), 1, 1).sum(0)
    if depth > _DEPTH:
        return None
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
    if batch:
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return _contracted(a, b, len(batch), 1)


def _patches(x: Array, window: Shape, stride: Shape, padding: Any, dilation: Shape) -> Array:
    (top, bottom), (left, right) = padding
    count, height, width, channels = x.shape
    size = output_size((height, width), window, stride, padding, dilation)
    if top or bottom or left or right:
        shape = count, top + height + bottom, left + width + right, channels
        x = apply(PLACE, (x,), {"shape": shape, "corner": (0, top, left, 0)}) + 0.0
    shape6 = (count, *size, *window, channels)
    return apply(WINDOWS, (x,), {"shape": shape6, "stride": stride, "dilation": dilation})


def conv2d(x: Array, kernel: Array, groups: int, **geometry: Any) -> Array:
    """Each window contracted with the kernel."""
    if groups > 1:
        return None
    return _contracted(_patches(x, kernel.shape[:2], **geometry), kernel, batch=0, summed=3)


def conv2d_kernel(x: Array, grad: Array, shape: Shape, groups: int, **geometry: Any) -> Array:
    """The gradient by the kernel: the windows contracted with the upstream."""
    if groups > 1:
        return None
    count, height, width = grad.shape[:3]
    # A few images at a time, so that they stay in the cache while the tiles go over them.
    together = _largest_divisor(count, _DEPTH // 2 // max(height * width, 1))
    # A large image goes in bands of rows, since one long float32 sum drifts.
    band = _largest_divisor(height, 4 * _DEPTH // max(width, 1))
    if count // together * height // band * math.prod(shape) > 4 * (x.size + grad.size):
        return None  # the partial sums would outweigh the images
    patches = _patches(x, shape[:2], **geometry)
    parts = count // together, together, height // band, band, width
    patches = patches.reshape(*parts, *shape[:3]).transpose(0, 2, 5, 6, 7, 1, 3, 4)
    return _contracted(patches, grad.reshape(*parts, -1).swapaxes(1, 2), 2, 3).sum((0, 1))


def conv2d_input(
    grad: Array,
    kernel: Array,
    shape: Shape,
    stride: Shape,
    padding: Any,
    dilation: Shape,
    groups: int,
) -> Array:
    """With stride 1, this is a convolution with the kernel turned round."""
    reach = [gap * (n - 1) for gap, n in zip(dilation, kernel.shape, strict=False)]
    rest = [(n - before, n - after) for n, (before, after) in zip(reach, padding, strict=True)]
    if stride != (1, 1) or min(map(min, rest)) < 0:
        return None
    turned = kernel[::-1, ::-1].transpose(0, 1, 3, 2)
    return conv2d(grad, turned, groups, stride=stride, padding=rest, dilation=dilation)
