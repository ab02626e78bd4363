"""Activations, normalisation, dropout and attention, as functions with no state."""

import math
import operator
from typing import Any

import numpy as np

from gradtape import random, special
from gradtape.ops.checks import in_range
from gradtape.ops.elementwise import multiply, where
from gradtape.ops.matmul import product
from gradtape.ops.networks import (
    approximate_gelu,
    log_sigmoid_op,
    one_hot_op,
    scale_and_shift,
    standardize,
)
from gradtape.ops.op import Array
from gradtape.ops.reductions import as_axes
from gradtape.ops.softmax import real_floats, sigmoid, softmax
from gradtape.ops.values import as_tensor, cast, numeric_dtype, operand


def gelu(x: Array, approximate: bool = True) -> Array:
    """`x` times the normal distribution function: as GPT-2 approximates it, or exact by SciPy."""
    if approximate not in (True, False):
        raise ValueError(f"gelu got approximate={approximate!r}. Give True or False.")
    x = real_floats(x, "gelu")
    if approximate:
        return approximate_gelu(x)
    result = x * special.ndtr(x)  # SciPy has no float16
    return result if result.dtype == x.dtype else cast(result, x.dtype)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`, also known as swish."""
    x = real_floats(x, "silu")
    return multiply(x, sigmoid(x))


def leaky_relu(x: Array, slope: Array = 0.01) -> Array:
    """`x` where it is positive, and `slope * x` elsewhere."""
    x = real_floats(x, "leaky_relu")
    return where(x > 0, x, multiply(x, slope))


def log_sigmoid(x: Array) -> Array:
    """`log(sigmoid(x))`, accurate in both tails."""
    return log_sigmoid_op(real_floats(x, "log_sigmoid"))


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, accurate in both tails."""
    return -log_sigmoid_op(-real_floats(x, "softplus"))


def layer_norm(
    x: Array, scale: Array = None, bias: Array = None, eps: float = 1e-5, axis: Any = -1
) -> Array:
    """Bring the last axis, or the given axes, to mean 0 and variance 1; then scale and shift."""
    x = real_floats(x, "layer_norm")
    if not eps >= 0:
        raise ValueError(f"layer_norm got eps={eps}. It must be 0 or more.")
    if x.dtype == np.float16:  # the squares would overflow
        y = cast(layer_norm(cast(x, np.float32), eps=eps, axis=axis), x.dtype)
    else:
        y, _ = standardize(x, axis=as_axes(axis, x.ndim), eps=float(eps))
    if scale is None:
        return y if bias is None else y + bias
    return y * scale if bias is None else scale_and_shift(y, scale, bias)


def checked_rate(rate: float, call: str) -> float:
    """A rate of dropout, which must be a probability."""
    if not 0 <= rate <= 1:
        raise ValueError(f"{call} got the rate {rate}. Give a probability, from 0 to 1.")
    return float(rate)


def dropout(x: Array, rate: float, training: bool = True) -> Array:
    """Zero each element with probability `rate`, and scale the others to keep the mean."""
    x, keep = real_floats(x, "dropout"), 1 - checked_rate(rate, "dropout")
    if not training or keep == 1:
        return as_tensor(x)
    return where(random.bernoulli(keep, x.shape), multiply(x, 1 / keep if keep else 0), 0)


def checked_indices(indices: Array, count: int, call: str) -> Array:
    """Integers that are known to lie in `range(count)`, so that none counts from the end."""
    indices = operand(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"{call} got {indices.dtype} values. Give integers, with .astype(int).")
    complaint = f"{call} got the index {{}}. Its indices run from 0 to {count - 1}."
    return in_range(indices, low=0, high=count - 1, complaint=complaint)


def one_hot(labels: Array, classes: int, dtype: Any = np.float32) -> Array:
    """Add a last axis that is 1 at each label and 0 elsewhere. A label out of range raises."""
    classes, dtype = operator.index(classes), numeric_dtype(dtype, "one_hot")
    return one_hot_op(checked_indices(labels, classes, "one_hot"), classes=classes, dtype=dtype)


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    causal: bool = False,
    *,
    bias: Array = None,
    scale: float | None = None,
    dropout_rate: float = 0.0,
) -> Array:
    """`softmax(scale * q @ k.mT + bias) @ v`, for inputs of shape (..., length, size).

    `mask` broadcasts to (..., queries, keys), and is true where a query may look. With `causal`,
    the queries stand for the last positions of the keys, and none looks ahead. A query that may
    look nowhere gets zeros. `scale` defaults to `1 / sqrt(size)`.
    """
    q, k, v = [real_floats(x, "attention") for x in (q, k, v)]
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"attention got the shapes {q.shape}, {k.shape} and {v.shape}. Give (..., queries, "
            "size), (..., keys, size) and (..., keys, any size)."
        )
    scores = product(multiply(q, 1 / math.sqrt(q.shape[-1]) if scale is None else scale), k.mT)
    if bias is not None:
        scores = scores + cast(_fitting(bias, scores, "bias"), scores.dtype)
    if mask is not None:
        mask = _fitting(mask, scores, "mask")
        if mask.dtype.kind not in "biu":
            raise TypeError(
                f"attention got a {mask.dtype} mask. Give booleans that are true where a query may "
                "look, or pass numbers to add to the scores as bias=."
            )
        scores = where(mask, scores, -np.inf)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = softmax(scores)
    return product(dropout(weights, dropout_rate) if dropout_rate else weights, v)


def _fitting(x: Array, scores: Array, name: str) -> Array:
    x = operand(x)
    lengths = zip(x.shape[::-1], scores.shape[::-1], strict=False)
    if x.ndim > scores.ndim or any(length not in (1, wanted) for length, wanted in lengths):
        raise ValueError(
            f"attention got a {name} of shape {x.shape} for scores of shape {scores.shape}. It "
            "must broadcast to (..., queries, keys)."
        )
    return x
