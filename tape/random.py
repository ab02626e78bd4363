"""Random numbers that `recompute_grad`, `vmap` and `gt.function` handle correctly.

Names and keywords are those of NumPy's `Generator`. Gradients flow to the parameters of every
continuous law, since each draw is a function of them and of standard noise.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import random as draws
from gradtape.ops.checks import checked
from gradtape.ops.indexing import take_index
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import in_dtype
from gradtape.ops.random import get_state, seed, set_state
from gradtape.ops.shapes import as_shape
from gradtape.ops.tensor import PYTHON_NUMBERS
from gradtape.ops.values import as_tensor, operand, stop_gradient, weak_operand

__all__ = [
    "bernoulli",
    "categorical",
    "choice",
    "exponential",
    "get_state",
    "gumbel",
    "integers",
    "laplace",
    "logistic",
    "lognormal",
    "multivariate_normal",
    "normal",
    "permutation",
    "random",
    "seed",
    "set_state",
    "standard_normal",
    "uniform",
]

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def _shape(size: Any, *parameters: Array) -> Shape:
    """The shape of a draw: `size`, or else that of its parameters together."""
    shapes = []
    for x in parameters:
        if shape := getattr(x, "shape", ()):
            shapes.append(shape)
    if size is None:
        return np.broadcast_shapes(*shapes) if shapes else ()
    shape = as_shape(size)
    if shapes and np.broadcast_shapes(shape, *shapes) != shape:
        raise ValueError(
            f"A draw got size={size} for parameters of shape {np.broadcast_shapes(*shapes)}. "
            "Enlarge it."
        )
    return shape


def _dtype_of(*parameters: Array) -> np.dtype[Any]:
    dtypes = [x.dtype for x in parameters if hasattr(x, "dtype")]
    return np.result_type(*dtypes, 1.0) if dtypes else _DOUBLE


def _floats(draw: Any, size: Any, dtype: Any, *parameters: Array) -> Array:
    """Standard draws, in the shape and dtype that suit the parameters."""
    shape = _shape(size, *parameters)
    dtype = _dtype_of(*parameters) if dtype is None else np.dtype(dtype)
    if dtype.kind != "f":
        raise TypeError(f"A draw got the dtype {dtype}. Use a float, or gt.random.integers.")
    if dtype is _SINGLE or dtype is _DOUBLE:
        return draw(size=shape, dtype=dtype)
    wide = draw(size=shape, dtype=_SINGLE if dtype.itemsize <= 4 else _DOUBLE)
    if draw is draws.standard_uniform and dtype == np.float16:  # rounding could give 1
        wide = np.floor(wide * 2**11) / 2**11
    return in_dtype(wide, dtype)


def _stretched(noise: Array, loc: Array, scale: Array) -> Array:
    """`loc + scale * noise`, with no pass over the noise for the usual 0 and 1."""
    if not (type(scale) in (int, float) and scale == 1):
        noise = scale * noise
    return noise if type(loc) in (int, float) and loc == 0 else loc + noise


def standard_normal(size: Any = None, dtype: Any = np.float64) -> Array:
    """Draws with mean 0 and standard deviation 1."""
    return _floats(draws.standard_normal, size, dtype)


def random(size: Any = None, dtype: Any = np.float64) -> Array:
    """Draws spread evenly from 0 up to 1."""
    return _floats(draws.standard_uniform, size, dtype)


def normal(loc: Array = 0.0, scale: Array = 1.0, size: Any = None, dtype: Any = None) -> Array:
    """Normal draws, by default in the dtype of the parameters."""
    loc, scale = weak_operand(loc), weak_operand(scale)
    noise = _floats(draws.standard_normal, size, dtype, loc, scale)
    return in_dtype(_stretched(noise, loc, scale), noise.dtype)


def uniform(low: Array = 0.0, high: Array = 1.0, size: Any = None, dtype: Any = None) -> Array:
    """Draws spread evenly from `low` up to `high`, by default in the dtype of the parameters."""
    low, high = weak_operand(low), weak_operand(high)
    noise = _floats(draws.standard_uniform, size, dtype, low, high)
    return in_dtype(_stretched(noise, low, high - low), noise.dtype)


def lognormal(mean: Array = 0.0, sigma: Array = 1.0, size: Any = None) -> Array:
    """Draws whose logarithm is normal."""
    return np.exp(normal(mean, sigma, size))


def multivariate_normal(mean: Array, cov: Array, size: Any = None) -> Array:
    """Normal vectors, along the last axis. The covariance must be positive definite."""
    mean, root = operand(mean), np.linalg.cholesky(as_tensor(cov))
    if mean.ndim != 1 or root.shape != mean.shape * 2:
        raise ValueError(
            f"multivariate_normal got a mean of shape {mean.shape} and a covariance of shape "
            f"{root.shape}. Give a vector and a square matrix of its length; vmap does stacks."
        )
    shape = (*_shape(size), len(mean))
    return mean + _floats(draws.standard_normal, shape, None, mean, root[0]) @ root.T


def _by_quantile(quantile: Callable[[Array], Array], loc: Array, scale: Array, size: Any) -> Array:
    """Draws from the law with this quantile function, stretched and shifted."""
    loc, scale = weak_operand(loc), weak_operand(scale)
    shares = _floats(draws.standard_uniform, size, np.float64, loc, scale)
    noise = quantile(np.maximum(shares, 2.0**-54))  # a share of 0 would give an infinity
    return _stretched(in_dtype(noise, _dtype_of(loc, scale)), loc, scale)


def exponential(scale: Array = 1.0, size: Any = None) -> Array:
    """Exponential draws with the mean `scale`."""
    return _by_quantile(lambda p: -np.log1p(-p), 0.0, scale, size)


def gumbel(loc: Array = 0.0, scale: Array = 1.0, size: Any = None) -> Array:
    """Draws from Gumbel's law of maxima."""
    return _by_quantile(lambda p: -np.log(-np.log(p)), loc, scale, size)


def laplace(loc: Array = 0.0, scale: Array = 1.0, size: Any = None) -> Array:
    """Draws whose distance from `loc` is exponential."""
    return _by_quantile(
        lambda p: np.sign(0.5 - p) * np.log(2 * np.minimum(p, 1 - p)), loc, scale, size
    )


def logistic(loc: Array = 0.0, scale: Array = 1.0, size: Any = None) -> Array:
    """Draws whose distribution function is a sigmoid."""
    return _by_quantile(lambda p: np.log(p) - np.log1p(-p), loc, scale, size)


def integers(
    low: Array,
    high: Array = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: bool = False,
) -> Array:
    """Integers from `low` up to `high`, or from 0 up to `low`."""
    bounds = list(map(weak_operand, (0, low) if high is None else (low, high)))
    shape = _shape(size, *bounds)
    return draws.integers(*bounds, size=shape, dtype=np.dtype(dtype), endpoint=bool(endpoint))


def bernoulli(p: Array = 0.5, size: Any = None) -> Array:
    """Booleans that are true with probability `p`."""
    p = weak_operand(p)
    if type(p) in PYTHON_NUMBERS or getattr(p, "weak", False):
        return draws.bernoulli(p, size=_shape(size))
    return _floats(draws.standard_uniform, size, np.float64, p) < p


def categorical(logits: Array, size: Any = None, axis: int = -1) -> Array:
    """Indices along an axis, drawn with the probabilities `softmax(logits)`."""
    logits = np.moveaxis(operand(logits), axis, -1)
    shape = logits.shape if size is None else (*as_shape(size), logits.shape[-1])
    # Adding Gumbel noise makes each index the largest with just the right probability.
    return np.argmax(logits + gumbel(size=_shape(shape, logits)), axis=-1)


def choice(a: Array, size: Any = None, replace: bool = True, p: Array = None) -> Array:
    """Integers below `a`, or rows of an array, drawn evenly or in proportion to `p`."""
    if not isinstance(a, int | np.integer):
        a = operand(a)
        return take_index(a, choice(len(a), size, replace, p))
    if p is None and replace:
        return integers(a, size=size)
    weights = as_tensor(np.ones(a) if p is None else p)
    if weights.shape != (a,):
        raise ValueError(f"choice got p of shape {weights.shape}. Give {a} probabilities.")
    shape = _shape(size)
    count = 1 if replace else math.prod(shape)
    weights = checked(
        stop_gradient(weights),
        np.all(weights >= 0) & (np.sum(weights > 0) >= count),
        f"choice needs {count} of its {a} probabilities to be positive, and none negative or NaN.",
    )
    if replace:
        edges = np.cumsum(weights, dtype=np.float64)
        return np.searchsorted(edges / edges[-1], random(shape), side="right")
    # Each index waits an exponential time at its own rate, and the first to arrive are drawn.
    return np.argsort(-weights / exponential(size=a))[:count].reshape(shape)


def permutation(x: Array, axis: int = 0) -> Array:
    """The integers below `x` in a random order, or an array shuffled along an axis."""
    if isinstance(x, int | np.integer):
        return draws.permutation(size=(int(x),))
    x = operand(x)
    order = permutation(x.shape[axis])
    return take_index(x, (*[slice(None)] * (axis % x.ndim), order))
