"""The registry and the gradient rules, in files that mirror `ops`. Importing one registers them."""

from gradtape.gradients import (
    convolution,
    elementwise,
    indexing,
    matmul,
    networks,
    norms,
    reductions,
    shapes,
    softmax,
)

__all__ = [
    "convolution",
    "elementwise",
    "indexing",
    "matmul",
    "networks",
    "norms",
    "reductions",
    "shapes",
    "softmax",
]
