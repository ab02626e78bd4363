"""Samples of `gt.nn`'s functions, each against its textbook formula."""

import importlib
import math

import numpy
import scipy.special

import gradtape as gt
from gradtape.ops.recurrent import lstm_cell
from samples.record import complex_normal, normal, sample, uniform


def nn_sample(name, reference, *args, **settings):
    function = getattr(gt.nn, name.split("-")[0])
    sample(name, lambda np, *xs: function(*xs, **settings), *args, reference=reference)


def selectors(length, window, stride=1, padding=(0, 0), dilation=1):
    """s[output, tap, pixel] is true where that tap of that output's window lies on that pixel."""
    starts = range(-padding[0], length + padding[1] - dilation * (window - 1), stride)
    places = numpy.add.outer(starts, dilation * numpy.arange(window))
    return places[..., None] == numpy.arange(length)


def convolution(rows, columns, groups=1, transposed=False):
    def reference(np, x, kernel):
        x = x.reshape(*x.shape[:3], groups, -1)
        kernel = kernel.reshape(*kernel.shape[:3], groups, -1)
        formula = "nrsgo,ijcgo,rih,sjw->nhwgc" if transposed else "nhwgc,ijcgo,rih,sjw->nrsgo"
        y = np.einsum(formula, x, kernel, rows.astype(x.dtype), columns.astype(x.dtype))
        return y.reshape(*y.shape[:3], -1)

    return reference


PLAIN = convolution(selectors(4, 2), selectors(5, 3))
nn_sample("conv2d", PLAIN, normal(2, 4, 5, 2), normal(2, 3, 2, 3))
nn_sample("conv2d-complex", PLAIN, complex_normal(1, 4, 5, 2), complex_normal(2, 3, 2, 1))
nn_sample(
    "conv2d-same",
    convolution(selectors(4, 3, 2, (0, 1)), selectors(5, 3, 2, (1, 1))),
    normal(2, 4, 5, 2),
    normal(3, 3, 2, 3),
    stride=2,
    padding="same",
)
nn_sample(
    "conv2d-everything",
    convolution(selectors(5, 2, 1, (2, 0), 2), selectors(6, 2, 3, (1, 1)), groups=2),
    normal(2, 5, 6, 4),
    normal(2, 2, 2, 6),
    stride=(1, 3),
    padding=((2, 0), 1),
    dilation=(2, 1),
    groups=2,
)
nn_sample(
    "conv2d-depthwise",
    convolution(selectors(3, 3, 1, (1, 1)), selectors(4, 3, 1, (1, 1)), groups=3),
    normal(2, 3, 4, 3),
    normal(3, 3, 1, 3),
    padding="same",
    groups=3,
)
nn_sample(
    "conv2d_transpose",
    convolution(selectors(4, 3, 2, (0, 1)), selectors(6, 3, 2, (0, 1)), 2, transposed=True),
    normal(2, 2, 3, 4),
    normal(3, 3, 3, 4),
    stride=2,
    padding="same",
    groups=2,
)
nn_sample(
    "conv1d",
    lambda np, x, kernel: np.einsum(
        "nhc,ico,rih->nro", x, kernel, selectors(6, 3, 1, (4, 0), 2).astype(x.dtype)
    ),
    normal(2, 6, 2),
    normal(3, 2, 3),
    padding="causal",
    dilation=2,
)


def pooling(reduce, rows, columns):
    def reference(np, x):
        spans = [
            [slice(h[0], h[-1] + 1) for h in map(numpy.flatnonzero, each.any(1))]
            for each in (rows, columns)
        ]
        pooled = [[getattr(np, reduce)(x[:, h, w], (1, 2)) for w in spans[1]] for h in spans[0]]
        return np.stack([np.stack(row, 1) for row in pooled], 1)

    return reference


for name, reduce in (("max_pool2d", "max"), ("avg_pool2d", "mean")):
    tiles = pooling(reduce, selectors(5, 2, 2), selectors(4, 2, 2))
    nn_sample(name, tiles, normal(2, 5, 4, 2), size=2)
    overlapping = pooling(reduce, selectors(4, 3, 2, (0, 1)), selectors(3, 2, 1, (0, 1)))
    settings = {"size": (3, 2), "stride": (2, 1), "padding": "same"}
    nn_sample(f"{name}-overlapping", overlapping, normal(2, 4, 3, 2), **settings)


def standardized(np, x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def log_weights(np, x):
    return x - np.log(np.sum(np.exp(x), -1, keepdims=True))


nn_sample(
    "layer_norm",
    lambda np, x, scale, bias: standardized(np, x) * scale + bias,
    normal(2, 3, 4),
    normal(4),
    normal(4),
)
nn_sample(
    "layer_norm-axes", lambda np, x: standardized(np, x, (0, 1)), normal(2, 3, 2), axis=(0, 1)
)
nn_sample(
    "gelu",
    lambda np, x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    uniform(-3, 3, 2, 4),
)


def exact_gelu(np, x):
    special = scipy.special if np is numpy else importlib.import_module("jax.scipy.special")
    return x * (1 + special.erf(x / math.sqrt(2))) / 2


nn_sample("gelu-exact", exact_gelu, uniform(-3, 3, 2, 4), approximate=False)
nn_sample("silu", lambda np, x: x / (1 + np.exp(-x)), normal(2, 3))
nn_sample("softplus", lambda np, x: np.log(1 + np.exp(x)), normal(2, 3))
nn_sample("log_sigmoid", lambda np, x: -np.log(1 + np.exp(-x)), normal(2, 3))
nn_sample("leaky_relu", lambda np, x, a: np.maximum(x, a * x), normal(4, 3), uniform(0.1, 0.3, 3))
sample(
    "one_hot",
    lambda np, x, labels: gt.nn.one_hot(labels, 3, x.dtype) @ x,
    normal(3, 2),
    [2, 0, 2, 1],
    reference=lambda np, x, labels: x[labels],
)


def attended(np, q, k, v, allowed=True):
    return np.exp(log_weights(np, np.where(allowed, q @ k.mT / 2, -np.inf))) @ v


QKV = normal(2, 3, 4), normal(2, 4, 4), normal(2, 4, 2)
nn_sample("attention", attended, *QKV)
nn_sample("attention-mask", attended, *QKV, [[[True, False, True, True]], [[False, True] * 2]])
nn_sample(
    "attention-causal",
    lambda np, *qkv: attended(np, *qkv, np.arange(4) <= np.arange(1, 4)[:, None]),
    *QKV,
    causal=True,
)

nn_sample(
    "cross_entropy-soft",
    lambda np, x, labels: -np.mean(np.sum(labels * log_weights(np, x), -1)),
    normal(4, 3),
    uniform(0.1, 0.6, 4, 3),
)
nn_sample(
    "cross_entropy-smoothed",
    lambda np, x, y: -np.sum((np.eye(3, dtype=x.dtype)[y] * 0.7 + 0.1) * log_weights(np, x), -1),
    normal(2, 2, 3),
    [[2, 0], [1, 2]],
    reduction="none",
    label_smoothing=0.3,
)
nn_sample(
    "binary_cross_entropy",
    lambda np, x, labels: np.mean(np.log(1 + np.exp(x)) - labels * x),
    normal(2, 3),
    uniform(0.1, 0.9, 2, 3),
)
nn_sample("mean_squared_error", lambda np, x, y: np.mean((x - y) ** 2), normal(3), normal(3))
nn_sample(
    "huber",
    lambda np, x, y: np.sum(np.where(abs(x - y) < 2, (x - y) ** 2 / 2, 2 * abs(x - y) - 2)),
    [-4.0, -1.0, 0.5, 3.5],
    uniform(-0.3, 0.3, 4),
    delta=2,
    reduction="sum",
)
sample(
    "clip_by_global_norm",
    lambda np, *xs: gt.optim.clip_by_global_norm(xs, 0.5)[0],
    uniform(1, 2, 2, 3),
    normal(2),
    reference=lambda np, x, y: [z / np.sqrt(np.sum(x * x) + y @ y) / 2 for z in (x, y)],
)


def lstm_cell_reference(np, gates, memory):
    write, keep, candidate, read = np.split(gates, 4, -1)
    memory = memory / (1 + np.exp(-keep)) + np.tanh(candidate) / (1 + np.exp(-write))
    return np.tanh(memory) / (1 + np.exp(-read)), memory


sample(
    "lstm_cell",
    lambda np, *xs: lstm_cell(*xs),
    normal(3, 8),
    normal(3, 2),
    reference=lstm_cell_reference,
)
