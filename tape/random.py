"""Random numbers that `recompute_grad`, `vmap` and `gt.function` handle correctly.

Names and keywords are those of NumPy's `Generator`. Gradients flow to the parameters of `normal`
and `uniform`.
"""

from typing import Any

import numpy as np

from gradtape.ops import random as draws
from gradtape.ops.indexing import take_index
from gradtape.ops.op import Array, Shape
from gradtape.ops.random import get_state, seed, set_state
from gradtape.ops.shapes import as_shape
from gradtape.ops.values import cast, operand, weak_operand

__all__ = [
    "bernoulli",
    "categorical",
    "get_state",
    "integers",
    "normal",
    "permutation",
    "random",
    "seed",
    "set_state",
    "standard_normal",
    "uniform",
]


def _shape(size: Any, *parameters: Array) -> Shape:
    """The shape of a draw: `size`, or else that of its parameters together."""
    shape: Shape = np.broadcast_shapes(*map(np.shape, parameters))
    if size is not None and np.broadcast_shapes(shape, as_shape(size)) != as_shape(size):
        raise ValueError(f"A draw got size={size} for parameters of shape {shape}. Enlarge it.")
    return shape if size is None else as_shape(size)


def _floats(draw: Any, size: Any, dtype: Any, *parameters: Array) -> Array:
    """Standard draws, in the shape and dtype that suit the parameters."""
    shape = _shape(size, *parameters)
    given = [x.dtype for x in parameters if hasattr(x, "dtype")]
    dtype = np.result_type(*given, 1.0) if dtype is None else np.dtype(dtype)
    if dtype.kind != "f":
        raise TypeError(f"A draw got the dtype {dtype}. Use a float, or gt.random.integers.")
    native = np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return _in(draw(draws.new_key(batch=()), size=shape, dtype=native), dtype)


def _in(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else cast(x, dtype)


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
    return _in(loc + scale * noise, noise.dtype)


def uniform(low: Array = 0.0, high: Array = 1.0, size: Any = None, dtype: Any = None) -> Array:
    """Draws spread evenly from `low` up to `high`, by default in the dtype of the parameters."""
    low, high = weak_operand(low), weak_operand(high)
    noise = _floats(draws.standard_uniform, size, dtype, low, high)
    return _in(low + (high - low) * noise, noise.dtype)


def integers(
    low: Array,
    high: Array = None,
    size: Any = None,
    dtype: Any = np.int64,
    endpoint: bool = False,
) -> Array:
    """Integers from `low` up to `high`, or from 0 up to `low`."""
    bounds = list(map(weak_operand, (0, low) if high is None else (low, high)))
    shape, key = _shape(size, *bounds), draws.new_key(batch=())
    return draws.integers(key, *bounds, size=shape, dtype=np.dtype(dtype), endpoint=bool(endpoint))


def bernoulli(p: Array = 0.5, size: Any = None) -> Array:
    """Booleans that are true with probability `p`."""
    p = weak_operand(p)
    return _floats(draws.standard_uniform, size, np.float64, p) < p


def categorical(logits: Array, size: Any = None, axis: int = -1) -> Array:
    """Indices along an axis, drawn with the probabilities `softmax(logits)`."""
    logits = np.moveaxis(operand(logits), axis, -1)
    shape = logits.shape if size is None else (*as_shape(size), logits.shape[-1])
    noise = _floats(draws.standard_uniform, shape, np.float64, logits)
    # Adding Gumbel noise makes each index the largest with just the right probability.
    return np.argmax(logits - np.log(-np.log(noise)), axis=-1)


def permutation(x: Array, axis: int = 0) -> Array:
    """The integers below `x` in a random order, or an array shuffled along an axis."""
    if isinstance(x, int | np.integer):
        return draws.permutation(draws.new_key(batch=()), size=(int(x),))
    x = operand(x)
    order = permutation(x.shape[axis])
    return take_index(x, (*[slice(None)] * (axis % x.ndim), order))
