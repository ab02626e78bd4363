"""The rewrites of matrix products and convolutions, as contractions or as plain loops."""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.native.extra_ops import CONTRACT, WINDOWS
from gradtape.ops.convolution import is_depthwise, output_size
from gradtape.ops.dispatch import apply
from gradtape.ops.indexing import Piece, scatter
from gradtape.ops.op import Array, Shape

_BLAS_WORK = 2**20  # multiplications in a product with a vector, from which it is left to BLAS
_TAPS = 128  # of a depthwise kernel, up to which each gets its own code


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


def _padded(x: Array, padding: Any) -> Array:
    """Images with zeros around them, as a join, so that `x` can be computed in its place there."""
    for axis in (2, 1):
        before, after = (
            np.broadcast_to(x.dtype.type(0), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
            for n in padding[axis - 1]
        )
        parts = [part for part in (before, x, after) if part.size]
        x = np.concatenate(parts, axis) if len(parts) > 1 else x
    return x


def _patches(x: Array, window: Shape, stride: Shape, padding: Any, dilation: Shape) -> Array:
    size = output_size(x.shape[1:3], window, stride, padding, dilation)
    attrs = {"shape": (len(x), *size, *window, x.shape[3]), "stride": stride, "dilation": dilation}
    return apply(WINDOWS, (_padded(x, padding),), attrs)


def _in_groups(x: Array, groups: int) -> Array:
    """The last axis split into groups, which go first."""
    return np.moveaxis(x.reshape(*x.shape[:-1], groups, -1), -2, 0)


def _by_groups(a: Array, b: Array, shape: Shape) -> Array:
    """A contraction over three axes for each group, with their results side by side."""
    return np.moveaxis(_contracted(a, b, batch=1, summed=3), 0, -2).reshape(shape)


def conv2d(x: Array, kernel: Array, groups: int, **geometry: Any) -> Array:
    """Each window contracted with the kernel."""
    window = kernel.shape[:2]
    patches = _patches(x, window, **geometry)
    if groups == 1:
        return _contracted(patches, kernel, batch=0, summed=3)
    if is_depthwise(kernel.shape, groups) and math.prod(window) <= _TAPS:
        terms = [patches[..., i, j, :] * kernel[i, j, 0] for i, j in np.ndindex(window)]
        return functools.reduce(operator.add, terms)
    shape = *patches.shape[:3], kernel.shape[3]
    return _by_groups(_in_groups(patches, groups), _in_groups(kernel, groups), shape)


def conv2d_kernel(x: Array, grad: Array, shape: Shape, groups: int, **geometry: Any) -> Array:
    """The gradient by the kernel: the windows contracted with the upstream."""
    patches = _patches(x, shape[:2], **geometry)
    if groups == 1:
        return _contracted(patches.transpose(3, 4, 5, 0, 1, 2), grad, batch=0, summed=3)
    if is_depthwise(shape, groups) and math.prod(shape[:2]) <= _TAPS:
        taps = [(patches[..., i, j, :] * grad).sum((0, 1, 2)) for i, j in np.ndindex(shape[:2])]
        return np.stack(taps).reshape(shape)
    turned = _in_groups(patches, groups).transpose(0, 4, 5, 6, 1, 2, 3)
    return _by_groups(turned, _in_groups(grad, groups), shape)


def conv2d_input(
    grad: Array,
    kernel: Array,
    shape: Shape,
    stride: Shape,
    padding: Any,
    dilation: Shape,
    groups: int,
) -> Array:
    """The gradient by the images: a convolution with the kernel turned round.

    With a stride, pixels meet different taps by their position, so each phase gets one.
    """
    if max(stride) > 1 and max(dilation) > 1:
        return None
    axes = zip(shape[1:3], kernel.shape, stride, padding, dilation, strict=False)
    phases = [_phases(*axis) for axis in axes]
    if not all(phases):
        return None
    margins = [
        (max(0, *[-x.reads.start for x in each]), max(0, *[x.reads.stop - n for x in each]))
        for each, n in zip(phases, grad.shape[1:3], strict=True)
    ]
    grad, (top, _), (left, _) = _padded(grad, margins), *margins
    swapped = _in_groups(kernel, groups).transpose(1, 2, 4, 0, 3)
    swapped = swapped.reshape(*kernel.shape[:2], -1, shape[3])
    geometry = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": dilation}
    pieces = []
    for row, column in itertools.product(*phases):
        part = grad[
            :,
            top + row.reads.start : top + row.reads.stop,
            left + column.reads.start : left + column.reads.stop,
        ]
        taps = swapped[row.taps, column.taps][::-1, ::-1]
        index = slice(None), row.pixels, column.pixels
        pieces.append(Piece(conv2d(part, taps, groups, **geometry), index, ()))
    return pieces[0].values if stride == (1, 1) else scatter(pieces, shape)


class _Phase(NamedTuple):
    """Along one axis: some pixels, the taps that meet them, and the upstream that they read."""

    pixels: slice
    taps: slice
    reads: range


def _phases(length: int, window: int, stride: int, padding: Shape, gap: int) -> list[_Phase]:
    phases = []
    for first in range(min(stride, length)):
        last_read, tap = divmod(first + padding[0], stride)
        if count := len(range(tap, window, stride)):
            reads = range(
                last_read - gap * (count - 1), last_read + len(range(first, length, stride))
            )
            phases.append(_Phase(slice(first, None, stride), slice(tap, None, stride), reads))
    return phases
