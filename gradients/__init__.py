"""The registry and the gradient rules, in files that mirror `ops`. Importing one registers them."""

from gradtape.gradients import (
    convolution,
    cumulative,
    elementwise,
    indexing,
    matmul,
    networks,
    norms,
    reductions,
    shapes,
    softmax,
    statistics,
)

__all__ = [
    "convolution",
    "cumulative",
    "elementwise",
    "indexing",
    "matmul",
    "networks",
    "norms",
    "reductions",
    "shapes",
    "softmax",
    "statistics",
]
