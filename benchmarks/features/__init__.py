"""The features that `benchmarks.interfaces` times: their data, and the formulas that all share.

Each module here has `calls(data)`, which yields `(feature, way, call)` for every way that its
library has. A call returns an array or a nest of arrays, and starts from a state of its own.
"""

import functools
from pathlib import Path

import numpy as np

from benchmarks.transforms import arrays, loss, network

COMPILED = "compiled"  # the one way that is not eager
RATE, MOMENTUM, HEADS = 0.01, 0.9, 2

# The spellings of each op. `xp` is a module of functions, `a` and `b` are matrices and `i` picks
# rows. A peer that lacks a spelling has its own under the same name.
OPS = {
    "multiply": {
        "operator": lambda xp, a, b, i: a * b,
        "function": lambda xp, a, b, i: xp.multiply(a, b),
    },
    "matmul": {
        "operator": lambda xp, a, b, i: a @ b,
        "function": lambda xp, a, b, i: xp.matmul(a, b),
    },
    "tanh": {"function": lambda xp, a, b, i: xp.tanh(a)},
    "sum": {
        "method": lambda xp, a, b, i: a.sum(axis=0),
        "function": lambda xp, a, b, i: xp.sum(a, axis=0),
    },
    "reshape": {
        "method": lambda xp, a, b, i: a.reshape(-1),
        "function": lambda xp, a, b, i: xp.reshape(a, (-1,)),
    },
    "concatenate": {"function": lambda xp, a, b, i: xp.concatenate([a, b])},
    "slice": {"operator": lambda xp, a, b, i: a[1:, ::2]},
    "gather": {"operator": lambda xp, a, b, i: a[i]},
    "at[].add": {"method": lambda xp, a, b, i: a.at[i].add(b)},
}


class Data:
    """Every input, as float32 NumPy arrays, for matrices of one side."""

    def __init__(self, side: int, folder: Path) -> None:
        self.side, self.folder, self._rng = side, folder, np.random.default_rng(1)
        self.weights, self.directions, self.x = arrays((side,) * 4, side)
        self.y, self.index = self._normal(side, side), self._rng.integers(side, size=side)
        width = 2 * max(side // 8, 2)
        self.thin = [self._normal(side, width), self._normal(width, 4)]
        self.width, sequences = width, self._normal(max(side // 32, 2), max(side // 16, 4), width)
        images = self._normal(2, width // 2 + 4, width // 2 + 4, width // 2)
        # Each layer's input, and its weights in gradtape's order and layout.
        vector, square = [(side,)], [(width, width), (width,)]
        layers = {
            "Dense": (self.x, [(side, side), (side,)]),
            "Conv2D": (images, [(3, 3, width // 2, width // 2), (width // 2,)]),
            "Embedding": (self.index, [(side, side)]),
            "LayerNorm": (self.x, vector * 2),
            "BatchNorm": (self.x, vector * 2),
            "LSTM": (sequences, [(width, 4 * width), (width, 4 * width), (4 * width,)]),
            "MultiHeadAttention": (sequences, square * 4),
        }
        self.layers = {
            name: (x, [self._normal(*shape) / shape[-1] ** 0.5 for shape in shapes])
            for name, (x, shapes) in layers.items()
        }

    def _normal(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, np.float32)


def squares(y):
    """Return a scalar whose gradient depends on every element."""
    return (y * y).sum()


def op_loss(op, xp):
    """Return a scalar function of an op's arguments."""
    return lambda a, b, i: squares(op(xp, a, b, i))


def layer_loss(y):
    """Return a scalar that, unlike a sum of squares, a normalisation does not fix."""
    return squares(y * (y + 1))


def model(xp):
    """Return a network and its loss, each a function of the weights and the input."""
    return functools.partial(network, xp), functools.partial(loss, xp)


def softplus(xp, x):
    """Return the function that is given a rule of its own."""
    return xp.log(1 + xp.exp(x))


def softplus_rule(xp, x, upstream):
    """Return its gradient."""
    return upstream / (1 + xp.exp(-x))


def functional(lib, xp):
    """Return the transforms that gradtape, `torch.func` and JAX all write alike.

    Each takes the weights, a direction for each, and a batch.
    """
    output, f = model(xp)
    return {
        "grad": lambda w, v, x: lib.grad(f)(w, x),
        "vjp": lambda w, v, x: lib.vjp(lambda w: output(w, x), w)[1](x),
        "jvp": lambda w, v, x: lib.jvp(lambda w: output(w, x), (w,), (v,)),
        "vmap": lambda w, v, x: lib.vmap(f, (None, 0))(w, x),
        "hvp": lambda w, v, x: lib.jvp(lambda w: lib.grad(f)(w, x), (w,), (v,))[1],
    }
