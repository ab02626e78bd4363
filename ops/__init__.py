"""Tensors, variables, and the ops on them. Importing a module defines its ops."""

from gradtape.ops import methods, reductions, softmax

__all__ = ["methods", "reductions", "softmax"]
