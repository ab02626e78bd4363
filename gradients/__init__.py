"""The registry and the gradient rules, in files that mirror `ops`. Importing one registers them."""

from gradtape.gradients import (
    convolution,
    cumulative,
    decompositions,
    determinants,
    elementwise,
    fourier,
    indexing,
    least_squares,
    matmul,
    matrix_functions,
    networks,
    norms,
    polynomials,
    pooling,
    reductions,
    segments,
    shapes,
    signals,
    slopes,
    softmax,
    solvers,
    statistics,
    ufuncs,
    windows,
)
from gradtape.ops.overrides import RULES_FOR_LIBRARY

__all__ = [
    "convolution",
    "cumulative",
    "decompositions",
    "determinants",
    "elementwise",
    "fourier",
    "indexing",
    "least_squares",
    "matmul",
    "matrix_functions",
    "networks",
    "norms",
    "polynomials",
    "pooling",
    "reductions",
    "segments",
    "shapes",
    "signals",
    "slopes",
    "softmax",
    "solvers",
    "statistics",
    "ufuncs",
    "windows",
]

# SciPy's ufuncs work on tensors too, yet SciPy is imported only by those who use it.
RULES_FOR_LIBRARY["scipy.special"] = "gradtape.gradients.special"
