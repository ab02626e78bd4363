"""Tensors, variables, and the ops on them. Importing a module defines its ops."""

from gradtape.ops import (
    creation,
    methods,
    norms,
    positions,
    predicates,
    products,
    reductions,
    softmax,
    updates,
)

__all__ = [
    "creation",
    "methods",
    "norms",
    "positions",
    "predicates",
    "products",
    "reductions",
    "softmax",
    "updates",
]
