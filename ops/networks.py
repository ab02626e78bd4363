"""The ops that networks spend their time in, fused to save passes over memory."""

import functools
import math
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples, along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import formula_op
from gradtape.ops.op import Array, Shape, accepts_all
from gradtape.ops.reductions import reduced_shape, sum_kernel

# The approximate GELU is x * sigmoid(LINEAR * x + CUBIC * x**3). That equals the usual formula
# with tanh, which has no correct digits far below zero.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
_ONE_DOT = range(64, 2**13)  # row lengths that pay for a call of BLAS, and do not let it drift


def _gelu_denominator(x: Array) -> Array:
    with np.errstate(over="ignore"):
        exponent = x * x
        exponent *= -GELU_CUBIC
        exponent -= GELU_LINEAR
        exponent *= x
        denominator = np.exp(exponent)
    denominator += 1
    return denominator


def _gelu_slope(x: Array) -> Array:
    gate = 1 / _gelu_denominator(x)
    bend = 1 - gate
    bend *= gate
    bend *= x  # zero in both tails, so the products below cannot overflow
    slope = bend * x
    slope *= x
    slope *= 3 * GELU_CUBIC
    bend *= GELU_LINEAR
    slope += bend
    slope += gate
    return slope


approximate_gelu = formula_op("Gelu", lambda x: x / _gelu_denominator(x), arity=1)
gelu_slope = formula_op("GeluSlope", _gelu_slope, arity=1)
log_sigmoid_op = formula_op(
    "LogSigmoid", lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))), arity=1
)


def _binary_cross_entropy(logits: Array, labels: Array) -> Array:
    size, says_yes = np.abs(logits), (logits > 0).astype(logits.dtype)
    against = (labels - says_yes) * (1 - 2 * says_yes)  # the weight of the other outcome
    # An outcome that is ruled out and never occurs costs nothing.
    return np.log1p(np.exp(-size)) + against * np.where(against == 0, 0, size)


def _huber(errors: Array, delta: float) -> Array:
    size = np.abs(errors)
    inner = np.minimum(size, delta)
    return inner * (size - inner / 2)


binary_losses = formula_op("BinaryCrossEntropy", _binary_cross_entropy, arity=2)
huber_losses = formula_op("Huber", _huber, arity=1)


def _standardize(x: Array, axis: Shape, eps: float) -> tuple[Array, Array]:
    count = math.prod([x.shape[i] for i in axis])
    centred = x - x.sum(axis, keepdims=True) / count
    scale = 1 / np.sqrt((centred * centred).sum(axis, keepdims=True) / count + eps)
    return centred * scale, scale


def _large_standardize(x: Array, axis: Shape, eps: float) -> tuple[Array, Array]:
    count = math.prod([x.shape[i] for i in axis])
    centred = np.subtract(x, sum_kernel(x, axis, True) / count, out=buffers.empty(x.shape, x.dtype))
    if axis == (x.ndim - 1,) and count in _ONE_DOT:
        squares = np.vecdot(centred, centred)[..., None]
    else:
        squares = sum_kernel(np.square(centred, out=buffers.empty(x.shape, x.dtype)), axis, True)
    scale = 1 / np.sqrt(squares / count + eps)
    centred *= scale
    return centred, scale


# Gives (x - mean) * scale, and that scale, which is 1 / sqrt(variance + eps).
standardize = primitive(
    "Standardize",
    _standardize,
    large_kernel=_large_standardize,
    check=accepts_all,
    batch=along_axis,
    shape=lambda shape, axis, eps: [shape, reduced_shape(shape, axis)],
)


def _large_scale_and_shift(x: Array, scale: Array, shift: Array) -> Array:
    result = buffers.empty(np.broadcast(x, scale, shift).shape, np.result_type(x, scale, shift))
    return np.add(np.multiply(x, scale, out=result), shift, out=result)


scale_and_shift = primitive(
    "ScaleAndShift",
    lambda x, scale, shift: x * scale + shift,
    kind="elementwise",
    large_kernel=_large_scale_and_shift,
)


def _method_sum(x: Array, axis: Shape, keepdims: bool) -> Array:
    return x.sum(axis, keepdims=keepdims)


def _running_moments(
    x: Array, mean: Array, variance: Array, axis: Shape, decay: float, total: Any = _method_sum
) -> tuple[Array, Array]:
    x, count = x.astype(mean.dtype, copy=False), math.prod([x.shape[i] for i in axis])
    centre = total(x, axis, keepdims=False) / count
    squares = x - centre
    squares *= squares
    spread = total(squares, axis, keepdims=False) / (count - 1)
    return decay * mean + (1 - decay) * centre, decay * variance + (1 - decay) * spread


# Moves a running mean and variance towards those of a batch, whose leading axes are `axis`.
running_moments = primitive(
    "RunningMoments",
    _running_moments,
    large_kernel=functools.partial(_running_moments, total=sum_kernel),
    differentiable=False,
    check=accepts_all,
    shape=lambda x, mean, variance, **_: [mean, variance],
)


one_hot_op = primitive(
    "OneHot",
    lambda labels, classes, dtype: (labels[..., None] == np.arange(classes)).astype(dtype),
    arity=1,
    differentiable=False,
    check=accepts_all,
    batch=all_examples,
    shape=lambda labels, classes, dtype: (*labels, classes),
)


def _sum_of_squares(x: Array, axis: Shape, keepdims: bool) -> Array:
    wide = x.astype(np.float64)
    if type(wide) is np.ndarray and len(axis) == x.ndim and not keepdims:
        return wide.ravel().dot(wide.ravel())
    return (wide * wide).sum(axis, keepdims=keepdims)


def _large_sum_of_squares(x: Array, axis: Shape, keepdims: bool) -> Array:
    if len(axis) == x.ndim and x.dtype.char in "fd":
        flat, run = x.ravel("K"), 2**16
        runs = [flat[start : start + run] for start in range(0, x.size, run)]
        with np.errstate(over="ignore", under="ignore"):
            total = np.sum([each.dot(each) for each in runs], dtype=np.float64)
        if 1e-20 < total < np.inf:  # otherwise the squares were beyond the range of float32
            return total.reshape(reduced_shape(x.shape, axis, keepdims))
    return _sum_of_squares(x, axis, keepdims)


# Of real numbers, and always in float64, since exploding gradients overflow when squared.
sum_of_squares = primitive(
    "SumOfSquares", _sum_of_squares, kind="reduction", arity=1, large_kernel=_large_sum_of_squares
)
