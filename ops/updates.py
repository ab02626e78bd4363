"""The optimisers' update formulas, each as one op that passes over memory once.

Each takes a variable's value, its gradient, the learning rate and the optimiser's slots for it.
It gives the new value and the new slots.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape

Formula = Callable[..., tuple[Array, ...]]

_BLOCK = 32 * 1024  # elements; the temporaries of one block stay in the cache


def _in_blocks(formula: Formula) -> Formula:
    def kernel(value: Array, grad: Array, rate: Array, *slots: Array, **attrs: Any) -> Any:
        results = [buffers.empty(x.shape, x.dtype) for x in (value, *slots)]
        inputs = [x.reshape(-1) if x.ndim else x[()] for x in (value, grad, rate, *slots)]
        outputs = [x.reshape(-1) for x in results]
        for start in range(0, value.size, _BLOCK):
            block = slice(start, start + _BLOCK)
            parts = formula(*[x[block] if x.ndim else x for x in inputs], **attrs)
            for output, part in zip(outputs, parts, strict=True):
                output[block if part.ndim else 0] = part
        return tuple(results)

    return kernel


def _shapes(value: Shape, grad: Shape, rate: Shape, *slots: Shape, **attrs: Any) -> list[Shape]:
    return [value, *slots]


def _update_op(name: str, formula: Formula) -> Formula:
    return primitive(
        name, formula, large_kernel=_in_blocks(formula), differentiable=False, shape=_shapes
    )


def _average(old: Array, new: Array, keep: float) -> Array:
    """One step of a moving average."""
    average = keep * old
    average += (1 - keep) * new
    return average


def _squared(grad: Array) -> Array:
    return grad * (np.conj(grad) if grad.dtype.kind == "c" else grad)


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


momentum_update = _update_op("MomentumUpdate", _momentum)
rmsprop_update = _update_op("RMSpropUpdate", _rmsprop)
adam_update = _update_op("AdamUpdate", _adam)
