"""What a workload may ask of an engine, with defaults in plain NumPy vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE, BETA1, BETA2, EPSILON = 1e-4, 0.9, 0.999, 1e-8
NORM_EPSILON = 1e-5

Step = Callable[[], Sequence[Any]]


class Problem(NamedTuple):
    """A scalar `loss(parameters, *data)`, and the NumPy arrays to call it with."""

    loss: Callable[..., Any]
    parameters: list[np.ndarray]
    data: list[np.ndarray]


class Engine(ABC):
    """A library's own idioms behind common names.

    Besides the methods here, an adapter has `xp` (NumPy's vocabulary), `relu`, `sigmoid`,
    `softmax` (last axis), `gelu` (tanh form), `logsumexp(x, axis)`, `cross_entropy(logits, labels)`
    and `conv(x, kernel, bias)` (channels last, HWIO, same size).

    A step has finished its work when it returns. Data is converted once, before timing, and is an
    argument of whatever gets compiled, so that no compiler can fold it away.
    """

    xp: Any
    softmax: Callable[[Any], Any]

    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled

    @abstractmethod
    def gradient_step(self, problem: Problem) -> Step:
        """Return a call that gives the gradient of the loss for each parameter."""

    @abstractmethod
    def training_step(self, problem: Problem) -> Step:
        """Return a call that takes one step of Adam and gives the parameters."""

    @abstractmethod
    def derivative(self, function):
        """Return the derivative of a function that maps each row on its own, by reverse mode."""

    def to_numpy(self, value) -> np.ndarray:
        """Return one of a step's results, laid out as the problem's parameter was."""
        return np.asarray(value)

    def repeat(self, body, state, count):
        """Apply `state = body(*state)` `count` times."""
        for _ in range(count):
            state = body(*state)
        return state

    def fold(self, body, state, sequence):
        """Apply `state = body(*state, item)` to each item along the first axis."""
        for item in sequence:
            state = body(*state, item)
        return state

    def split(self, x, parts):
        """Cut the last axis into equal parts."""
        size = x.shape[-1] // parts
        return [x[..., part * size : (part + 1) * size] for part in range(parts)]

    def dense(self, x, weights, bias):
        """Apply an affine map to the last axis."""
        return x @ weights + bias

    def embed(self, table, indices):
        """Look up rows."""
        return table[indices]

    def max_pool(self, x):
        """Keep the largest of each 2×2 block of channels-last images."""
        batch, height, width, channels = x.shape
        if height % 2 or width % 2:
            x = x[:, : height // 2 * 2, : width // 2 * 2]
        blocks = self.xp.reshape(x, (batch, height // 2, 2, width // 2, 2, channels))
        return self.xp.max(blocks, axis=(2, 4))

    def layer_norm(self, x, scale, bias):
        """Normalise the last axis."""
        centred = x - self.xp.mean(x, axis=-1, keepdims=True)
        variance = self.xp.mean(centred * centred, axis=-1, keepdims=True)
        return centred * (1 / self.xp.sqrt(variance + NORM_EPSILON)) * scale + bias

    def causal_attention(self, q, k, v):
        """Attend over arrays of shape (batch, length, heads, size)."""
        heads_first = [self.xp.swapaxes(x, 1, 2) for x in (q, k, v)]
        return self.xp.swapaxes(self.attend(*heads_first), 1, 2)

    def attend(self, q, k, v):
        """Attend causally over arrays of shape (batch, heads, length, size)."""
        length, size = q.shape[-2:]
        future = np.triu(np.full((length, length), -1e9, np.float32), 1)
        return self.softmax((q * size**-0.5) @ self.xp.swapaxes(k, 2, 3) + future) @ v


def adam(xp, count, parameters, gradients, moments):
    """Return the parameters and their pairs of moments after step `count` of Adam.

    For the libraries that have no optimiser with a single step of their own.
    """
    rate, correction = LEARNING_RATE / (1 - BETA1**count), 1 / (1 - BETA2**count)
    moments = [
        (BETA1 * mean + (1 - BETA1) * gradient, BETA2 * square + (1 - BETA2) * gradient * gradient)
        for gradient, (mean, square) in zip(gradients, moments, strict=True)
    ]
    parameters = [
        parameter - rate * mean / (xp.sqrt(correction * square) + EPSILON)
        for parameter, (mean, square) in zip(parameters, moments, strict=True)
    ]
    return parameters, moments
