"""The optimisers' update formulas, each as one op that passes over memory once.

Each takes a variable's value, its gradient, the learning rate and the optimiser's slots for it.
It gives the new value and the new slots.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.blocks import BLOCK, blocks_for
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import OPS, Array, Op, Shape

Kernel = Callable[..., tuple[Array, ...]]


class Formula:
    """An update op with its settings."""

    def __init__(self, op: Op, **settings: Any) -> None:
        self.op, self.settings = op, settings
        self.compute = functools.partial(op.kernel, **settings)


formula = functools.lru_cache(64)(Formula)  # equal settings give the same object


def blocks(inputs: Sequence[Array], outputs: Sequence[Array]) -> list[tuple[Any, Any]]:
    """An update's inputs and outputs, cut into matching blocks. Scalars belong to every block."""
    inputs = [x if x.ndim else x[()] for x in inputs]
    cuts = blocks_for([*inputs, *outputs], inputs[0].shape, BLOCK)
    return [(list(map(block, inputs)), list(map(block, outputs))) for block in cuts]


def _in_blocks(kernel: Kernel) -> Kernel:
    def large_kernel(value: Array, grad: Array, rate: Array, *slots: Array, **attrs: Any) -> Any:
        results = [buffers.empty(x.shape, x.dtype) for x in (value, *slots)]
        for inputs, outputs in blocks([value, grad, rate, *slots], results):
            for output, part in zip(outputs, kernel(*inputs, **attrs), strict=True):
                output[...] = part
        return tuple(results)

    return large_kernel


def _shapes(value: Shape, grad: Shape, rate: Shape, *slots: Shape, **attrs: Any) -> list[Shape]:
    return [value, *slots]


def _update_op(name: str, kernel: Kernel) -> Op:
    primitive(name, kernel, large_kernel=_in_blocks(kernel), differentiable=False, shape=_shapes)
    return OPS[name]


def _average(old: Array, new: Array, keep: float) -> Array:
    """One step of a moving average."""
    average = keep * old
    average += (1 - keep) * new
    return average


def _squared(grad: Array) -> Array:
    return grad * (np.conj(grad) if grad.dtype.kind == "c" else grad)


def _descent(value: Array, grad: Array, rate: Array) -> tuple[Array]:
    step = -rate * grad
    step += value
    return (step,)


def _momentum(
    value: Array, grad: Array, rate: Array, velocity: Array, momentum: float, nesterov: bool
) -> tuple[Array, Array]:
    velocity = momentum * velocity
    velocity += grad
    return value - rate * (grad + momentum * velocity if nesterov else velocity), velocity


def _rmsprop(
    value: Array, grad: Array, rate: Array, square: Array, rho: float, eps: float
) -> tuple[Array, Array]:
    square = _average(square, _squared(grad), rho)
    return value - rate * grad / (np.sqrt(square) + eps), square


def _adam(
    value: Array,
    grad: Array,
    rate: Array,
    mean: Array,
    square: Array,
    count: Array,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
) -> tuple[Array, ...]:
    count = count + 1
    mean, square = _average(mean, grad, beta1), _average(square, _squared(grad), beta2)
    # The averages start from zero. Correcting for that here, on scalars, saves two passes.
    root = np.sqrt(1 - beta2**count)
    spread = np.sqrt(square)
    spread += (eps * root).astype(value.dtype)
    step = mean / spread
    step *= (-rate * root / (1 - beta1**count)).astype(value.dtype)
    step += value * (1 - rate * decay) if decay else value
    return step, mean, square, count


DESCENT = Op("Descent", _descent)  # only ever runs in place; on tensors it is two plain ops
MOMENTUM = _update_op("MomentumUpdate", _momentum)
RMSPROP = _update_op("RMSpropUpdate", _rmsprop)
ADAM = _update_op("AdamUpdate", _adam)
