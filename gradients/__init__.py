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
    slopes,
    softmax,
    statistics,
    ufuncs,
)
from gradtape.ops.overrides import RULES_FOR_LIBRARY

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
    "slopes",
    "softmax",
    "statistics",
    "ufuncs",
]

# SciPy's ufuncs work on tensors too, yet SciPy is imported only by those who use it.
RULES_FOR_LIBRARY["scipy.special"] = "gradtape.gradients.special"
