"""Functions and layers for neural networks."""

from gradtape.nn.functions import (
    attention,
    dropout,
    gelu,
    layer_norm,
    leaky_relu,
    log_sigmoid,
    one_hot,
    silu,
    softplus,
)
from gradtape.nn.images import avg_pool2d, conv1d, conv2d, conv2d_transpose, max_pool2d
from gradtape.nn.initializers import glorot_uniform, he_normal, orthogonal, small_normal
from gradtape.nn.layers import (
    BatchNorm,
    Conv2D,
    Conv2DTranspose,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    LayerNorm,
    MultiHeadAttention,
    Sequential,
)
from gradtape.nn.losses import binary_cross_entropy, cross_entropy, huber, mean_squared_error
from gradtape.nn.module import Module
from gradtape.nn.recurrent import GRU, LSTM
from gradtape.ops.softmax import log_softmax, relu, sigmoid, softmax

__all__ = [
    "GRU",
    "LSTM",
    "BatchNorm",
    "Conv2D",
    "Conv2DTranspose",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "LayerNorm",
    "Module",
    "MultiHeadAttention",
    "Sequential",
    "attention",
    "avg_pool2d",
    "binary_cross_entropy",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "cross_entropy",
    "dropout",
    "gelu",
    "glorot_uniform",
    "he_normal",
    "huber",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "max_pool2d",
    "mean_squared_error",
    "one_hot",
    "orthogonal",
    "relu",
    "sigmoid",
    "silu",
    "small_normal",
    "softmax",
    "softplus",
]
