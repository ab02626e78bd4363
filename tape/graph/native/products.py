"""The rewrites of matrix products and convolutions, as contractions or as plain loops."""

import math
from typing import Any

import numpy as np

from gradtape.graph.native.extra_ops import CONTRACT, WINDOWS
from gradtape.ops.convolution import output_size
from gradtape.ops.dispatch import apply
from gradtape.ops.op import Array, Shape

_BLAS_WORK = 2**20  # multiplications in a product with a vector, from which it is left to BLAS


def _contracted(a: Array, b: Array, batch: int, summed: int) -> Array:
    dtype = np.result_type(a.dtype, b.dtype)
    if dtype.kind != "f":
        return None
    return apply(CONTRACT, (a.astype(dtype), b.astype(dtype)), {"batch": batch, "summed": summed})


def matmul(a: Array, b: Array) -> Array:
    """A product of floats."""
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        return None
    depth, columns = a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    rows = math.prod(a.shape[:-1] if b.ndim <= 2 else a.shape[-2:-1])
    if min(rows, columns) == 1 and rows * depth * columns >= _BLAS_WORK:
        return None
    if b.ndim == 1:
        return np.sum(a * b, -1)
    if a.ndim == 1:
        return np.sum(a[:, None] * b, -2)
    if depth == 1:
        return a * b
    if columns == 1:
        return np.sum(a * b.mT, -1, keepdims=True)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else ()
    if batch:
        a, b = (np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return _contracted(a, b, len(batch), 1)


def _patches(x: Array, window: Shape, stride: Shape, padding: Any, dilation: Shape) -> Array:
    count, height, width, channels = x.shape
    size = output_size((height, width), window, stride, padding, dilation)
    for axis in (2, 1):  # as a join, so that `x` can be computed straight into its place
        before, after = (
            np.broadcast_to(x.dtype.type(0), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for n in padding[axis - 1]
        )
        parts = [part for part in (before, x, after) if part.size]
        x = np.concatenate(parts, axis) if len(parts) > 1 else x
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
    patches = _patches(x, shape[:2], **geometry).transpose(3, 4, 5, 0, 1, 2)
    return _contracted(patches, grad, batch=0, summed=3)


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
