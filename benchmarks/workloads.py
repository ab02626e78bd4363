"""The workloads, each written once for all engines.

A workload takes an engine, a random generator and its sizes, and returns a `Problem`. Its loss
uses operators, `engine.xp` for NumPy's vocabulary, and the engine's methods for whatever a library
has a better idiom for. Simulation and statistics are in float64, and networks in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from benchmarks.engines.base import Engine, Problem


def integrator(engine: Engine, rng: np.random.Generator, steps: int) -> Problem:
    """Three damped pendulums, stepped through time: nothing but the overhead of small ops."""
    xp, dt = engine.xp, 0.01

    def loss(parameters):
        angle, speed, stiffness, damping = parameters

        def advance(angle, speed):
            speed = speed - dt * (stiffness * xp.sin(angle) + damping * speed)
            return angle + dt * speed, speed

        angle, speed = engine.repeat(advance, (angle, speed), steps)
        return xp.sum(angle * angle + speed * speed)

    return Problem(loss, list(rng.uniform(0.2, 1.0, (4, 3))), [])


def mlp(engine: Engine, rng: np.random.Generator, batch: int, inputs: int, width: int) -> Problem:
    """A classifier with two hidden ReLU layers."""

    def loss(parameters, x, labels):
        return engine.cross_entropy(_perceptron(engine, engine.relu, parameters, x), labels)

    data = [_normal(rng, batch, inputs), rng.integers(10, size=batch)]
    return Problem(loss, _layers(rng, inputs, width, width, 10), data)


def rnn(engine: Engine, rng: np.random.Generator, steps: int, batch: int, width: int) -> Problem:
    """An LSTM cell written by hand, which takes a slice of its projected input at each step."""
    xp = engine.xp

    def loss(parameters, x, zeros, target):
        input_weights, bias, hidden_weights = parameters

        def cell(hidden, memory, drive):
            keep, write, read, candidate = engine.split(drive + hidden @ hidden_weights, 4)
            memory = engine.sigmoid(keep) * memory + engine.sigmoid(write) * xp.tanh(candidate)
            return engine.sigmoid(read) * xp.tanh(memory), memory

        hidden, _ = engine.fold(cell, (zeros, zeros), engine.dense(x, input_weights, bias))
        return xp.mean((hidden - target) ** 2)

    parameters = [*_layers(rng, width, 4 * width), _weights(rng, width, 4 * width)]
    zeros = np.zeros((batch, width), np.float32)
    data = [_normal(rng, steps, batch, width), zeros, _normal(rng, batch, width)]
    return Problem(loss, parameters, data)


def pinn(engine: Engine, rng: np.random.Generator, points: int, width: int) -> Problem:
    """A physics-informed network for u'' = f: the gradient of a second derivative."""
    xp = engine.xp

    def loss(parameters, x, forcing, ends):
        def u(x):
            return _perceptron(engine, xp.tanh, parameters, x)

        residual = engine.derivative(engine.derivative(u))(x) - forcing
        return xp.mean(residual**2) + xp.mean(u(ends) ** 2)

    x = rng.uniform(-1, 1, (points, 1)).astype(np.float32)
    data = [x, np.sin(np.pi * x), np.array([[-1], [1]], np.float32)]
    return Problem(loss, _layers(rng, 1, width, width, 1), data)


def mixture(
    engine: Engine, rng: np.random.Generator, points: int, components: int, dimensions: int
) -> Problem:
    """The likelihood of a mixture of diagonal Gaussians: broadcasts and reductions."""
    xp = engine.xp

    def loss(parameters, x):
        logits, means, log_scales = parameters
        z = (x[:, None, :] - means) * xp.exp(-log_scales)
        log_densities = -0.5 * xp.sum(z * z, axis=2) - xp.sum(log_scales, axis=1)
        log_weights = logits - engine.logsumexp(logits, 0)
        return -xp.mean(engine.logsumexp(log_densities + log_weights, 1))

    shape = (components, dimensions)
    parameters = [rng.normal(size=components), rng.normal(size=shape), rng.normal(0, 0.1, shape)]
    return Problem(loss, parameters, [rng.normal(size=(points, dimensions))])


def stencil(engine: Engine, rng: np.random.Generator, side: int) -> Problem:
    """The area of a surface over a grid: shifted slices of one large array."""
    xp = engine.xp

    def loss(parameters):
        (height,) = parameters
        corner = height[:-1, :-1]
        dx, dy = height[1:, :-1] - corner, height[:-1, 1:] - corner
        return xp.sum(xp.sqrt(1.0 + dx * dx + dy * dy))

    return Problem(loss, [rng.normal(size=(side, side))], [])


def cnn(engine: Engine, rng: np.random.Generator, batch: int, side: int, channels: int) -> Problem:
    """Two rounds of 3×3 convolution, ReLU and pooling over colour images, then a dense layer."""

    def loss(parameters, x, labels):
        for kernel, bias in (parameters[0:2], parameters[2:4]):
            x = engine.max_pool(engine.relu(engine.conv(x, kernel, bias)))
        logits = engine.dense(engine.xp.reshape(x, (batch, -1)), *parameters[4:])
        return engine.cross_entropy(logits, labels)

    parameters = []
    for before, after in pairwise((3, channels, 2 * channels)):
        parameters += [_weights(rng, 3, 3, before, after), 0.1 * _normal(rng, after)]
    parameters += _layers(rng, (side // 4) ** 2 * 2 * channels, 10)
    return Problem(
        loss, parameters, [_normal(rng, batch, side, side, 3), rng.integers(10, size=batch)]
    )


def transformer(
    engine: Engine, rng: np.random.Generator, batch: int, length: int, head: int, vocabulary: int
) -> Problem:
    """A language model of two causal blocks, with four heads of size `head`."""
    xp, heads = engine.xp, 4
    width = heads * head

    def block(x, parameters):
        scale1, bias1, qkv, out, out_bias, scale2, bias2, *feed_forward = parameters
        projected = engine.split(engine.layer_norm(x, scale1, bias1) @ qkv, 3)
        q, k, v = (xp.reshape(part, (batch, length, heads, head)) for part in projected)
        attended = xp.reshape(engine.causal_attention(q, k, v), (batch, length, width))
        x = x + engine.dense(attended, out, out_bias)
        return x + _perceptron(
            engine, engine.gelu, feed_forward, engine.layer_norm(x, scale2, bias2)
        )

    def loss(parameters, tokens, labels):
        table, positions, scale, bias, unembed, *blocks = parameters
        x = engine.embed(table, tokens) + positions
        x = block(block(x, blocks[: len(blocks) // 2]), blocks[len(blocks) // 2 :])
        logits = xp.reshape(engine.layer_norm(x, scale, bias), (-1, width)) @ unembed
        return engine.cross_entropy(logits, labels)

    def norm():
        return [1 + 0.1 * _normal(rng, width), 0.1 * _normal(rng, width)]

    parameters = [_normal(rng, vocabulary, width), _normal(rng, length, width)]
    parameters += [*norm(), _weights(rng, width, vocabulary)]
    for _ in range(2):
        parameters += [*norm(), _weights(rng, width, 3 * width), *_layers(rng, width, width)]
        parameters += [*norm(), *_layers(rng, width, 4 * width, width)]
    tokens, labels = rng.integers(vocabulary, size=(2, batch, length))
    return Problem(loss, parameters, [tokens, labels.ravel()])


def _perceptron(engine, activation, parameters, x):
    for start in range(0, len(parameters) - 2, 2):
        x = activation(engine.dense(x, *parameters[start : start + 2]))
    return engine.dense(x, *parameters[-2:])


def _normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _weights(rng, *shape):
    return _normal(rng, *shape) / float(np.sqrt(np.prod(shape[:-1])))


def _layers(rng, *widths):
    """Return the weights and the bias of each dense layer between `widths`, in one list."""
    pairs = [(_weights(rng, m, n), 0.1 * _normal(rng, n)) for m, n in pairwise(widths)]
    return [array for pair in pairs for array in pair]


@dataclass(frozen=True)
class Case:
    """A workload at one size. With `train`, a step also updates the parameters by Adam."""

    workload: Callable[..., Problem]
    size: str
    dimensions: dict[str, int]
    train: bool = False

    @property
    def name(self) -> str:
        """The name that `--workloads` knows it by."""
        return self.workload.__name__ + ("-adam" if self.train else "")

    @property
    def label(self) -> str:
        """The heading of its row."""
        return f"{self.name}, {self.size}"

    def scaled(self, scale: float) -> "Case":
        """Return the case with each dimension multiplied by `scale`."""
        dimensions = {key: max(1, round(scale * value)) for key, value in self.dimensions.items()}
        return Case(self.workload, self.size, dimensions, self.train)

    def build(self, engine: Engine) -> Problem:
        """Return the problem for an engine. Every engine gets the same numbers."""
        return self.workload(engine, np.random.default_rng(0), **self.dimensions)


SIZES = ("small", "large")
_DIMENSIONS = {  # each as (small, large)
    integrator: {"steps": (100, 500)},
    mlp: {"batch": (32, 256), "inputs": (64, 784), "width": (64, 512)},
    rnn: {"steps": (20, 50), "batch": (8, 32), "width": (32, 128)},
    pinn: {"points": (64, 2048), "width": (32, 64)},
    mixture: {"points": (200, 5000), "components": (4, 10), "dimensions": (2, 8)},
    stencil: {"side": (320, 1000)},
    cnn: {"batch": (16, 32), "side": (16, 32), "channels": (8, 32)},
    transformer: {"batch": (4, 4), "length": (16, 96), "head": (8, 48), "vocabulary": (64, 512)},
}
CASES = [
    Case(workload, size, {key: pair[index] for key, pair in _DIMENSIONS[workload].items()}, train)
    for train, workloads in ((False, _DIMENSIONS), (True, (mlp, cnn, transformer)))
    for workload in workloads
    for index, size in enumerate(SIZES)
]
