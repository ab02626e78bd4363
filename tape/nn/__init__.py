"""Functions and layers for neural networks."""

from gradtape.ops.softmax import cross_entropy, log_softmax, relu, sigmoid, softmax

__all__ = ["cross_entropy", "log_softmax", "relu", "sigmoid", "softmax"]
