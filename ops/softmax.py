"""Ops in log space, and the two activations that nearly every network has."""

from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_batched, along_axis
from gradtape.ops.blocks import pooled
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import formula_op, where
from gradtape.ops.op import Array, Shape, accepts_all, same_shape
from gradtape.ops.reductions import as_axes, extreme_kernel, reduced_shape, sum_kernel
from gradtape.ops.shapes import broadcast_to
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import cast, operand, stop_gradient, weak_operand

_NEAR_ZERO = 0.1  # below which a logarithm has lost a digit to the rounding of its argument


def as_float(x: Array) -> Array:
    """An argument as floats or complex numbers, converting integers to float64."""
    x = operand(x)
    return x if x.dtype.kind in "fc" else cast(x, np.float64)


def sigmoid_kernel(x: Array) -> Array:
    """The formula of `sigmoid`, for use in other kernels."""
    with np.errstate(over="ignore"):  # 1 / inf is the right answer, and neither tail loses digits
        return 1 / (1 + np.exp(-x))


def _sigmoid_slope(x: Array) -> Array:
    with np.errstate(all="ignore"):
        falling = np.exp(-x)  # as in the sigmoid, so that compiled code computes it once
        return 1 / (falling + 1 / falling + 2)


# Equal to s * (1 - s), which has no correct digits once the sigmoid s rounds to 1.
sigmoid_slope = formula_op("SigmoidSlope", _sigmoid_slope, arity=1)
_maximum = pooled(np.maximum)
_relu = primitive(
    "Relu",
    lambda x: np.maximum(x, 0),
    kind="elementwise",
    arity=1,
    large_kernel=lambda x: _maximum(x, 0),
)
_sigmoid_op = formula_op("Sigmoid", sigmoid_kernel, arity=1)


def relu(x: Array) -> Array:
    """`max(x, 0)`, with slope 0 at 0."""
    x = operand(x)
    return _relu(real_floats(x, "relu") if x.dtype.kind == "c" else x)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, accurate in both tails."""
    return _sigmoid_op(real_floats(x, "sigmoid"))


# The kernels below also run on tensors, when the compiler traces them to fuse their steps. These
# four helpers then leave out the shortcuts that NumPy needs, for speed and to save memory.


def _sum(x: Array, axis: Shape) -> Array:
    return x.sum(axis, keepdims=True) if isinstance(x, Tensor) else sum_kernel(x, axis, True)


def _max(x: Array, axis: Shape) -> Array:
    if isinstance(x, Tensor):
        return x.max(axis, keepdims=True)
    return extreme_kernel(np.maximum, x, axis, True) if x.size else sum_kernel(x, axis, True)


def _dot_along(x: Array, y: Array, axis: Shape) -> Array:
    is_short_row = axis == (x.ndim - 1,) and x.shape[-1] <= 4096
    if is_short_row and x.dtype.char != "e" and not isinstance(x, Tensor):
        return np.vecdot(x, y)[..., None]
    return _sum(x * y, axis)


def _into(scratch: Array, ufunc: np.ufunc, x: Array, *others: Array) -> Array:
    """A ufunc's result, of the shape of `x`: written over `scratch`, or else in a reused buffer."""
    if isinstance(x, Tensor):
        return ufunc(x, *others)
    if scratch is None:
        if x.nbytes < buffers.LARGE:
            return np.asarray(ufunc(x, *others))
        scratch = buffers.empty(x.shape, np.result_type(x, *others))
    return ufunc(x, *others, out=scratch)


def less_maximum(x: Array, axis: Shape) -> tuple[Array, Array]:
    """`x` less its maximum, so that exp cannot overflow; and that maximum."""
    top = _max(x, axis)
    if not isinstance(x, Tensor) and not np.isinf(top).any():
        return _into(None, np.subtract, x, top), top
    # Terms of +inf share all the weight of their row, and a row of -inf stays as it is.
    with np.errstate(invalid="ignore"):
        return np.where(x == np.inf, 0, x - np.where(top == -np.inf, 0, top)), top


def _total(weights: Array, axis: Shape) -> Array:
    if weights.dtype.char == "e":  # a vocabulary can have more words than float16 can count
        return weights.sum(axis, np.float64, keepdims=True)
    return _sum(weights, axis)


def log_total(shifted: Array, axis: Shape, scratch: Array = None, top: Array = 0) -> Array:
    """`top` plus the logarithm of the sum of the exponentials, with the axes kept.

    A row's largest weight is 1. Where it dwarfs the others, the total has rounded them away.
    """
    weights = _into(scratch, np.exp, shifted)
    total = _total(weights, axis)
    with np.errstate(divide="ignore"):  # a fully masked row has the total 0
        if isinstance(total, Tensor):
            result = np.log1p(_less_one(total, weights, axis)) + top
        else:
            result = np.log(total) + top
            if (abs(result) < _NEAR_ZERO).any():  # or else the loss is too small to show
                result = np.log1p(_less_one(total, weights, axis)) + top
    return result if result.dtype == shifted.dtype else result.astype(shifted.dtype)


def _less_one(total: Array, weights: Array, axis: Shape) -> Array:
    if isinstance(weights, Tensor):
        weights = np.where(weights == 1, 0, weights)
    else:
        np.copyto(weights, 0, where=weights == 1)
    return np.where(abs(total - 1) < 0.5, _total(weights, axis), total - 1)


def _logsumexp(x: Array, axis: Shape, keepdims: bool) -> Array:
    shifted, top = less_maximum(x, axis)
    return log_total(shifted, axis, shifted, top).reshape(reduced_shape(x.shape, axis, keepdims))


def _softmax(x: Array, axis: Shape) -> Array:
    shifted, _ = less_maximum(x, axis)
    weights = _into(shifted, np.exp, shifted)
    weights *= 1 / np.maximum(_total(weights, axis), 1)  # below 1 only if fully masked
    return weights


def _log_softmax(x: Array, axis: Shape) -> Array:
    shifted, _ = less_maximum(x, axis)
    shifted -= np.maximum(log_total(shifted, axis), 0)
    return shifted


# Where one weight is nearly 1, the gradient of its logit is a difference of nearly equal numbers.
# But the gradients of a row sum to zero, so a second pass can take out what rounding left over.


def _softmax_gradient(grad: Array, weights: Array, axis: Shape) -> Array:
    result = _into(None, np.subtract, grad, _dot_along(grad, weights, axis))
    result -= _dot_along(result, weights, axis)
    result *= weights
    return result


def _log_softmax_gradient(grad: Array, log_weights: Array, axis: Shape) -> Array:
    weights = _into(None, np.exp, log_weights)
    shares = _into(None, np.multiply, weights, _sum(grad, axis))
    result = _into(shares, np.subtract, grad, shares)
    if isinstance(weights, Tensor) or not weights.max(initial=0) < 0.9:
        weights *= _sum(result, axis)
        result -= weights
    return result


def _check_labels(logits: Array, labels: Array) -> None:
    classes = logits.shape[-1]
    if labels.size and not 0 <= labels.min() <= labels.max() < classes:
        bad = labels[(labels < 0) | (labels >= classes)].flat[0]
        raise ValueError(
            f"cross_entropy got the label {bad} for {classes} classes. Labels run from 0 to "
            f"{classes - 1}."
        )


def _cross_entropy(logits: Array, labels: Array) -> Array:
    _check_labels(logits, labels)
    axis, classes = (logits.ndim - 1,), logits.shape[-1]
    shifted, _ = less_maximum(logits, axis)
    chosen = shifted.reshape(-1, classes)[np.arange(labels.size), labels.reshape(-1)]
    return log_total(shifted, axis, shifted)[..., 0] - chosen.reshape(labels.shape)


def _batch_cross_entropy(call: Any, inputs: Any, is_batched: Any) -> Array:
    return call(*all_batched(inputs, is_batched))


_logsumexp_op = primitive("LogSumExp", _logsumexp, kind="reduction", arity=1)
softmax_op = primitive(
    "Softmax", _softmax, check=accepts_all, arity=1, batch=along_axis, shape=same_shape
)
_log_softmax_op = primitive(
    "LogSoftmax", _log_softmax, check=accepts_all, arity=1, batch=along_axis, shape=same_shape
)
through_softmax = primitive(
    "SoftmaxGradient", _softmax_gradient, batch=along_axis, shape=same_shape
)
through_log_softmax = primitive(
    "LogSoftmaxGradient", _log_softmax_gradient, batch=along_axis, shape=same_shape
)
_cross_entropy_op = primitive(
    "CrossEntropy",
    _cross_entropy,
    check=_check_labels,
    batch=_batch_cross_entropy,
    shape=lambda _, labels: labels,
)


def real_floats(x: Array, call: str) -> Array:
    """An argument as floats, for a function that is not defined on complex numbers."""
    x = as_float(x)
    if x.dtype.kind == "c":
        raise TypeError(f"{call} got {x.dtype} values. It is defined for real numbers.")
    return x


def logsumexp(
    a: Array, axis: Any = None, b: Array = None, keepdims: bool = False, return_sign: bool = False
) -> Array:
    """`log(sum(b * exp(a)))` without overflow. A row that is all -inf has gradient zero.

    With `return_sign`, gives the logarithm of the sum's magnitude, and the sum's sign.
    """
    a = as_float(a)
    if b is None and a.dtype.kind == "f" and not return_sign:
        a = a if a.ndim else a.reshape(1)
        return _logsumexp_op(a, axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))

    b = weak_operand(1 if b is None else b)
    a = broadcast_to(a, np.broadcast_shapes(a.shape, np.shape(b), (1,)))
    top = stop_gradient(np.max(where(b != 0, a.real, -np.inf), axis, None, True, -np.inf))
    shift = where(np.isfinite(top), top, 0)
    # A term of weight 0 counts for nothing, however large, but its weight still has a slope.
    limit = np.log(np.finfo(a.dtype).max) - 1
    exponents = where((b == 0) & ~(a.real - shift < limit), limit, a - shift)
    terms = b * np.exp(exponents)
    lead = np.sum(where(exponents == 0, terms, 0), axis, keepdims=True)
    rest = np.sum(where(exponents == 0, 0, terms), axis, keepdims=True)
    total = where(np.all(a.real == -np.inf, axis, keepdims=True), 0, lead + rest)
    with np.errstate(divide="ignore"):
        logarithm = np.log(np.abs(total) if return_sign else total)
    if total.dtype.kind == "f":  # a total near 1 has rounded away its small terms
        sign = np.sign(total) if return_sign else 1
        excess = (sign * lead - 1) + sign * rest
        is_near = abs(excess) < 0.5
        logarithm = where(is_near, np.log1p(where(is_near, excess, 0)), logarithm)
    logarithm = logarithm + shift
    if not keepdims:
        logarithm, total = np.squeeze(logarithm, axis), np.squeeze(total, axis)
    return (logarithm, np.sign(total)) if return_sign else logarithm


def softmax(x: Array, axis: Any = -1) -> Array:
    """Weights that sum to 1 along an axis. A row that is all -inf gets zeros."""
    x = real_floats(x, "softmax")
    return softmax_op(x, axis=as_axes(axis, x.ndim))


def log_softmax(x: Array, axis: Any = -1) -> Array:
    """The logarithm of `softmax`, accurate where the weights are tiny."""
    x = real_floats(x, "log_softmax")
    return _log_softmax_op(x, axis=as_axes(axis, x.ndim))


def label_losses(logits: Array, labels: Array) -> Array:
    """`-log_softmax(logits)[label]` for each integer label, with classes on the last axis."""
    logits, labels = real_floats(logits, "cross_entropy"), operand(labels)
    if labels.dtype.kind not in "iu" or logits.ndim == 0 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy got {labels.dtype} labels of shape {labels.shape} for logits of shape "
            f"{logits.shape}. Give one integer for each row of logits, or one probability for "
            "each logit."
        )
    return _cross_entropy_op(logits, labels)
