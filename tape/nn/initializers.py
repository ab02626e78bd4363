"""First values for weights. An initialiser is any function from a shape to an array."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gradtape import random
from gradtape.ops.op import Array, Shape

Initializer: TypeAlias = Callable[[Shape], Array]


def glorot_uniform(shape: Shape) -> Array:
    """Uniform with variance 2 / (inputs + outputs), which suits tanh and linear layers."""
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * sum(shape[-2:])))
    return random.uniform(-limit, limit, shape)


def he_normal(shape: Shape) -> Array:
    """Normal with variance 2 / inputs, which keeps the scale through ReLU layers."""
    return random.normal(0.0, math.sqrt(2 / math.prod(shape[:-1])), shape)


def small_normal(shape: Shape) -> Array:
    """Normal with standard deviation 0.02, as is usual for embeddings."""
    return random.normal(0.0, 0.02, shape)


def orthogonal(shape: Shape) -> Array:
    """A random matrix with orthonormal rows or columns, which keeps a recurrence stable."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(random.normal(0.0, 1.0, (max(rows, columns), min(rows, columns))).numpy())
    q *= np.sign(np.diagonal(r))  # without this, the signs are biased
    return np.ascontiguousarray(q if rows >= columns else q.T).reshape(shape)
