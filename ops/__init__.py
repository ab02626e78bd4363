"""Tensors, variables, and the ops on them. Importing a module defines its ops."""

from gradtape.ops import (
    creation,
    methods,
    positions,
    predicates,
    reductions,
    softmax,
)

__all__ = [
    "creation",
    "methods",
    "positions",
    "predicates",
    "reductions",
    "softmax",
]
