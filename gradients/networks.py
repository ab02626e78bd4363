"""Rules for the fused ops of networks."""

import math

import numpy as np

from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative
from gradtape.ops.elementwise import multiply, sech_squared
from gradtape.ops.networks import GELU_CUBIC, GELU_LINEAR, gelu_slope
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import summed
from gradtape.ops.softmax import sigmoid


def _gelu_curvature(grad: Array, x: Array) -> Array:
    x = np.clip(x, -30, 30)  # the result is zero beyond, where the powers might overflow
    half = (GELU_LINEAR + GELU_CUBIC * x * x) * x / 2
    rise = GELU_LINEAR + 3 * GELU_CUBIC * x * x
    bracket = 2 * rise + x * (6 * GELU_CUBIC * x - np.tanh(half) * rise * rise)
    return grad * sech_squared(half) / 4 * bracket


def _binary_cross_entropy_slope(grad: Array, x: Array, y: Array) -> Array:
    # sigmoid(x) - y, measured from whichever of 0 and 1 is nearer, so that nothing cancels.
    nearer = (x > 0).astype(x.dtype)
    sign = 1 - 2 * nearer
    return grad * (nearer - y + sign * sigmoid(sign * x))


derivative("Gelu", lambda grad, x: multiply(grad, gelu_slope(x)))
derivative("GeluSlope", _gelu_curvature)
derivative("LogSigmoid", lambda grad, x: grad * sigmoid(-x))
derivative("BinaryCrossEntropy", _binary_cross_entropy_slope, lambda grad, x: grad * -x)
derivative(
    "ScaleAndShift",
    lambda grad, y: multiply(grad, y),
    lambda grad, x: multiply(grad, x),
    lambda grad: grad,
)
derivative("Huber", lambda grad, x, *, delta: grad * np.clip(x, -delta, delta))


@builtin_rule("Standardize", saves="outputs", discards=False, fill_zeros=False)
def standardize_gradient(op: ForwardOperation, grad: Array, by_scale: Array) -> tuple[Array]:
    (y, scale), axis = op.outputs, op.attrs["axis"]
    count = math.prod([y.shape[i] for i in axis])
    if grad is None:
        return (y * (by_scale * scale * scale / -count),)
    # Shifting or stretching x leaves y alone, so those two parts of the upstream are taken out.
    shift = summed(grad, axis=axis, keepdims=True)
    stretch = summed(multiply(grad, y), axis=axis, keepdims=True)
    if by_scale is not None:
        stretch = stretch + by_scale * scale
    gradient = multiply(y, stretch / -count)
    gradient += grad
    gradient -= shift / count
    gradient *= scale
    return (gradient,)


@builtin_rule("SumOfSquares", saves="inputs", discards=False)
def sum_of_squares_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (multiply(2 * with_axes(op, grad), op.inputs[0]),)
