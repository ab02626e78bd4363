"""The registry and the gradient rules, in files that mirror `ops`. Importing one registers them."""

from gradtape.gradients import (
    elementwise,
    indexing,
    matmul,
    norms,
    reductions,
    shapes,
    softmax,
)

__all__ = [
    "elementwise",
    "indexing",
    "matmul",
    "norms",
    "reductions",
    "shapes",
    "softmax",
]
