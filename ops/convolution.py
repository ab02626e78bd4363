"""Convolution and its two transposes. Each one's gradients are the other two.

Images are (batch, height, width, channels) and kernels (height, width, channels in a group,
output channels). All three ops have the attrs `stride` and `dilation` (pairs), `padding`
(((top, bottom), (left, right))) and `groups`. The transposes also have their result's `shape`.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradtape.ops import buffers
from gradtape.ops.batching import Call, all_batched
from gradtape.ops.blocks import zeroed
from gradtape.ops.dispatch import primitive
from gradtape.ops.matmul import large_matmul
from gradtape.ops.op import Array, Shape
from gradtape.ops.reductions import sum_kernel

Padding: TypeAlias = tuple[tuple[int, int], ...]

_CHUNK = 2**21  # bytes of patches made at a time, so that BLAS finds them in the cache


def output_size(
    size: Shape, window: Shape, stride: Shape, padding: Padding, dilation: Shape
) -> Shape:
    """How many times a window fits along each axis of an image."""
    axes = zip(size, window, stride, padding, dilation, strict=True)
    return tuple([(n + sum(pad) - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in axes])


def _convolved_shape(x: Shape, kernel: Shape, groups: int, **geometry: Any) -> Shape:
    return (x[0], *output_size(x[1:3], kernel[:2], **geometry), kernel[3])


def _canvas(
    count: int, shape: Shape, padding: Padding, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """Zeros for some padded images, and a view of the part inside the padding."""
    (top, bottom), (left, right) = padding
    _, height, width, channels = shape
    canvas = zeroed((count, top + height + bottom, left + width + right, channels), dtype)
    return canvas, canvas[:, top : top + height, left : left + width]


def window_strides(strides: Shape, stride: Shape, dilation: Shape) -> Shape:
    """The strides of the axes (image, row, column, row in window, column in window, channel)."""
    image, row, column, channel = strides
    steps = (row * stride[0], column * stride[1], row * dilation[0], column * dilation[1])
    return (image, *steps, channel)


def _windows(images: Array, size: Shape, window: Shape, stride: Shape, dilation: Shape) -> Array:
    shape = (len(images), *size, *window, images.shape[3])
    return as_strided(images, shape, window_strides(images.strides, stride, dilation))


def _images_per_chunk(count: int, nbytes: int) -> int:
    return min(count, max(1, _CHUNK // nbytes))


def _in_runs(windows: Array, patches: Array) -> tuple[Array, Array]:
    """Both with each window's rows as single items, which NumPy copies faster than short loops."""
    length = math.prod(windows.shape[-2:])
    if not windows[(0,) * 5].flags.c_contiguous:
        return windows, patches
    run = np.dtype((np.void, length * windows.itemsize))
    shape = (*windows.shape[:5], length)
    return windows.reshape(shape, copy=False).view(run), patches.reshape(shape).view(run)


def _patches(
    x: Array,
    window: Shape,
    dtype: np.dtype[Any],
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Iterator[tuple[slice, Array]]:
    """For a few images at a time, one matrix for each group, with a window in each row."""
    size = output_size(x.shape[1:3], window, stride, padding, dilation)
    channels = x.shape[3] // groups
    count = _images_per_chunk(len(x), math.prod((*size, *window, x.shape[3], dtype.itemsize)))
    canvas, inside = _canvas(count, x.shape, padding, dtype)
    windows = _windows(canvas, size, window, stride, dilation)
    windows = windows.reshape(*windows.shape[:5], groups, channels).transpose(5, 0, 1, 2, 3, 4, 6)
    patches = buffers.empty(windows.shape, dtype)
    source, target = _in_runs(windows, patches)
    for start in range(0, len(x), count):
        images = slice(start, start + count)
        n = len(x[images])
        inside[:n] = x[images]
        target[:, :n] = source[:, :n]
        yield images, patches[:, :n].reshape(groups, -1, math.prod(window) * channels)


def is_depthwise(kernel: Shape, groups: int) -> bool:
    """Whether each channel is filtered by itself, which leaves no matrices for BLAS to multiply."""
    return groups > 1 and kernel[2:] == (1, groups)


def _all_windows(
    x: Array, window: Shape, stride: Shape, padding: Padding, dilation: Shape, groups: int
) -> Array:
    canvas, inside = _canvas(len(x), x.shape, padding, x.dtype)
    inside[...] = x
    size = output_size(x.shape[1:3], window, stride, padding, dilation)
    return _windows(canvas, size, window, stride, dilation)


def _by_group(x: Array, groups: int) -> Array:
    """One matrix for each group of the last axis, with all the other axes as its rows."""
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _conv2d(x: Array, kernel: Array, **attrs: Any) -> Array:
    dtype, groups = np.result_type(x, kernel), attrs["groups"]
    shape = _convolved_shape(x.shape, kernel.shape, **attrs)
    if not (x.size and kernel.size):
        return np.zeros(shape, dtype)
    result = buffers.empty(shape, dtype)
    if is_depthwise(kernel.shape, groups):
        windows = _all_windows(x, kernel.shape[:2], **attrs)
        return np.einsum("nhwijc,ijc->nhwc", windows, kernel[:, :, 0], out=result)
    weights = _by_group(np.ascontiguousarray(kernel, dtype), groups)
    for images, patches in _patches(x, kernel.shape[:2], dtype, **attrs):
        np.matmul(patches, weights, out=_by_group(result[images], groups))
    return result


def _conv2d_kernel(x: Array, grad: Array, shape: Shape, **attrs: Any) -> Array:
    dtype, groups = np.result_type(x, grad), attrs["groups"]
    if not (x.size and grad.size):
        return np.zeros(shape, dtype)
    if dtype == np.float16:  # in which a long total stops growing
        return _conv2d_kernel(x.astype(np.float32), grad, shape, **attrs).astype(dtype)
    if is_depthwise(shape, groups):
        by_row = np.einsum("nhwijc,nhwc->nhijc", _all_windows(x, shape[:2], **attrs), grad)
        return sum_kernel(by_row, (0, 1), False).reshape(shape)
    result = np.zeros(shape, dtype)
    total = _by_group(result, groups)
    for images, patches in _patches(x, shape[:2], dtype, **attrs):
        part = _by_group(np.ascontiguousarray(grad[images], dtype), groups)
        tall = patches.shape[2] >= part.shape[2]  # BLAS prefers a tall result to a wide one
        total += large_matmul(patches.mT, part) if tall else large_matmul(part.mT, patches).mT
    return result


def _conv2d_input(
    grad: Array,
    kernel: Array,
    shape: Shape,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    groups: int,
) -> Array:
    dtype, window = np.result_type(grad, kernel), kernel.shape[:2]
    if not (grad.size and math.prod(shape)):
        return np.zeros(shape, dtype)
    result = buffers.empty(shape, dtype)
    taps = np.ascontiguousarray(kernel, dtype).reshape(*kernel.shape[:3], groups, -1)
    taps = taps.transpose(0, 1, 3, 4, 2)
    count = _images_per_chunk(len(grad), max(grad[0].nbytes, result[0].nbytes))
    canvas, inside = _canvas(count, shape, padding, dtype)
    windows = _windows(canvas, grad.shape[1:3], window, stride, dilation)
    shares = buffers.empty((count, *grad.shape[1:3], shape[3]), dtype)
    for start in range(0, len(grad), count):
        part = np.ascontiguousarray(grad[start : start + count], dtype)
        n = len(part)
        # Each position in the window sends the gradient back to the pixels that it read.
        for i, j in np.ndindex(window):
            if is_depthwise(kernel.shape, groups):
                np.multiply(part, kernel[i, j, 0], out=shares[:n])
            else:
                np.matmul(_by_group(part, groups), taps[i, j], out=_by_group(shares[:n], groups))
            windows[:n, :, :, i, j] += shares[:n]
        result[start : start + n] = inside[:n]
        canvas.fill(0)
    return result


def _as_groups(call: Call, inputs: Sequence[Array], is_batched: Any, **attrs: Any) -> Array:
    """Batch by laying the examples side by side along the channels, each in groups of its own."""
    inputs = all_batched(inputs, is_batched)
    size = len(inputs[0])
    merged = [np.moveaxis(x, 0, 3).reshape(*x.shape[1:4], size * x.shape[4]) for x in inputs]
    if "shape" in attrs:
        attrs["shape"] = (*attrs["shape"][:3], size * attrs["shape"][3])
    result = call(*merged, **attrs | {"groups": size * attrs["groups"]})
    return np.moveaxis(result.reshape(*result.shape[:3], size, result.shape[3] // size), 3, 0)


def _as_images(call: Call, inputs: Sequence[Array], is_batched: Any, **attrs: Any) -> Array:
    """Batch by joining the examples' images, if they share one kernel."""
    images, kernel = inputs
    if is_batched[1]:
        return _as_groups(call, inputs, is_batched, **attrs)
    count = math.prod(images.shape[:2])
    if "shape" in attrs:
        attrs["shape"] = (count, *attrs["shape"][1:])
    result = call(images.reshape(count, *images.shape[2:]), kernel, **attrs)
    return result.reshape(*images.shape[:2], *result.shape[1:])


def _given_shape(*_: Shape, shape: Shape, **attrs: Any) -> Shape:
    return shape


convolve = primitive(
    "Conv2D", _conv2d, kind="multilinear", batch=_as_images, shape=_convolved_shape
)
convolve_to_input = primitive(
    "Conv2DInput", _conv2d_input, kind="multilinear", batch=_as_images, shape=_given_shape
)
convolve_to_kernel = primitive(
    "Conv2DKernel", _conv2d_kernel, kind="multilinear", batch=_as_groups, shape=_given_shape
)
