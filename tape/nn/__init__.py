"""Functions and layers for neural networks."""

from gradtape.nn.functions import (
    attention,
    gelu,
    layer_norm,
    leaky_relu,
    log_sigmoid,
    one_hot,
    silu,
    softplus,
)
from gradtape.nn.images import avg_pool2d, conv1d, conv2d, conv2d_transpose, max_pool2d
from gradtape.nn.losses import binary_cross_entropy, cross_entropy, huber, mean_squared_error
from gradtape.ops.softmax import log_softmax, relu, sigmoid, softmax

__all__ = [
    "attention",
    "avg_pool2d",
    "binary_cross_entropy",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "cross_entropy",
    "gelu",
    "huber",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "max_pool2d",
    "mean_squared_error",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
