"""Rules for the ops in log space, and for relu and sigmoid."""

import numpy as np

from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array, Shape
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import summed
from gradtape.ops.softmax import sigmoid_slope, softmax_op, through_log_softmax, through_softmax
from gradtape.ops.tensor import Tensor

derivative("Relu", lambda grad, out: select(out != 0, grad, 0), discards=True)
derivative("Sigmoid", lambda grad, x: grad * sigmoid_slope(x))
derivative("SigmoidSlope", lambda grad, x, out: -grad * out * np.tanh(x * 0.5))


@builtin_rule("LogSumExp", saves="inputs", discards=False)
def logsumexp_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    # Not exp(x - out): for huge x, `out` has rounded away the logarithm of the total.
    return (with_axes(op, grad) * softmax_op(op.inputs[0], axis=op.attrs["axis"]),)


@builtin_rule("Softmax", saves="outputs", discards=False)
def softmax_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    # weights * (grad - sum(grad * weights))
    return (through_softmax(grad, op.outputs[0], axis=op.attrs["axis"]),)


@builtin_rule("LogSoftmax", saves="outputs", discards=False)
def log_softmax_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    # grad - weights * sum(grad)
    return (through_log_softmax(grad, op.outputs[0], axis=op.attrs["axis"]),)


def _centred(x: Array, weights: Array, axis: Shape) -> Array:
    """`x` less its weighted mean. A second pass keeps the digits where one weight is nearly 1."""
    x = x - summed(x * weights, axis=axis, keepdims=True)
    return x - summed(x * weights, axis=axis, keepdims=True)


# In these two the gradient of the weights is off by a constant in each row. Weights that always
# sum to 1 cannot feel it, and leaving it out saves another cancellation.


@builtin_rule("SoftmaxGradient", saves="inputs", discards=False)
def softmax_second_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    (first, weights), axis = op.inputs, op.attrs["axis"]
    by_first = through_softmax(grad, weights, axis=axis) if op.needs[0] else None
    if not op.needs[1]:
        return by_first, None
    return by_first, _centred(grad, weights, axis) * _centred(first, weights, axis)


@builtin_rule("LogSoftmaxGradient", saves="inputs", discards=False)
def log_softmax_second_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    first, weights, axis = op.inputs[0], np.exp(op.inputs[1]), op.attrs["axis"]
    centred = _centred(grad, weights, axis)
    if not op.needs[1]:
        return centred, None
    return centred, -centred * weights * summed(first, axis=axis, keepdims=True)


@builtin_rule("CrossEntropy", saves="inputs", discards=False)
def cross_entropy_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, None]:
    logits, labels = op.inputs
    if not (isinstance(logits, Tensor) or isinstance(grad, Tensor)):
        return _cross_entropy_gradient_in_place(logits, labels, grad), None
    last = (logits.ndim - 1,)
    is_label = labels[..., None] == np.arange(logits.shape[-1])
    others = select(~is_label, softmax_op(logits, axis=last), 0)
    # The label's slope is its weight less 1. Minus the other weights says so without cancelling.
    slopes = select(is_label, -summed(others, axis=last, keepdims=True), others)
    return grad[..., None] * slopes, None


def _cross_entropy_gradient_in_place(logits: Array, labels: Array, grad: Array) -> Array:
    """The same on plain arrays, in one buffer: a language model's logits are its largest value."""
    rows = logits.reshape(-1, logits.shape[-1])
    slopes, at_label = softmax_op(rows, axis=(1,)), (np.arange(len(rows)), labels.reshape(-1))
    slopes[at_label] = 0
    slopes[at_label] = -summed(slopes, axis=(1,), keepdims=False)
    slopes *= grad.reshape(-1, 1)
    return slopes.reshape(logits.shape)
