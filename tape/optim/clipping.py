"""Limiting the size of a whole set of gradients."""

from typing import Any

import numpy as np

from gradtape.ops import nest
from gradtape.ops.elementwise import multiply, sqrt
from gradtape.ops.networks import sum_of_squares
from gradtape.ops.op import Array
from gradtape.ops.softmax import as_float
from gradtape.ops.values import cast


def global_norm(gradients: Any) -> Array:
    """The Euclidean norm of all the values in a nest, in float64. None counts as zero."""
    totals = []
    for leaf in nest.flatten(gradients):
        if leaf is not None:
            x = as_float(leaf)
            for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
                totals.append(sum_of_squares(part, axis=tuple(range(x.ndim)), keepdims=False))
    return sqrt(np.stack(totals).sum() if totals else 0.0)


def clipping_factor(gradients: Any, max_norm: Array, call: str) -> tuple[Array, Array]:
    """What brings the norm of a nest down to `max_norm`, or else 1; and that norm."""
    if isinstance(max_norm, int | float | np.number) and not max_norm > 0:
        raise ValueError(f"{call} got max_norm={max_norm}. It must be positive.")
    norm = global_norm(gradients)
    return 1 / np.maximum(norm / max_norm, 1), norm


def clip_by_global_norm(gradients: Any, max_norm: Array) -> tuple[Any, Array]:
    """Scale a nest of gradients together, so that their norm is at most `max_norm`.

    Returns the new nest, with each None in its place, and the norm before clipping.
    """
    factor, norm = clipping_factor(gradients, max_norm, "clip_by_global_norm")
    return scaled_by(factor, gradients), norm


def scaled_by(factor: Array, gradients: Any) -> Any:
    """A nest of gradients times one number, each in its own dtype."""
    factors: dict[Any, Array] = {}  # by the gradients' dtype; it may be too small for float16

    def scaled(leaf: Array) -> Array:
        x = as_float(leaf)
        if (dtype := x.dtype) not in factors:
            factors[dtype] = cast(factor, np.promote_types(dtype, np.float32))
        product = multiply(x, factors[dtype])
        return cast(product, dtype) if dtype.char == "e" else product

    return nest.map_leaves(lambda leaf: leaf if leaf is None else scaled(leaf), gradients)
