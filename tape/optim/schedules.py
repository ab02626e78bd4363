"""Learning rates that change with the step. Steps count from 0.

A schedule is any function of the step. These use only ops, so they also work in compiled code.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor

Schedule: TypeAlias = Callable[[Array], Array]
LearningRate: TypeAlias = float | Tensor | Schedule


def rate_at(rate: LearningRate, step: Array) -> Array:
    """A schedule's value at a step. A constant rate is returned as it is."""
    return rate(step) if callable(rate) else rate


def _require_steps(call: str, steps: float) -> None:
    if not steps > 0:
        raise ValueError(f"{call} got steps={steps}. Give a positive number of steps.")


def linear_decay(initial: float, steps: int, final: float = 0.0) -> Schedule:
    """Go from `initial` to `final` in a straight line, and stay there."""
    _require_steps("linear_decay", steps)
    return lambda step: final + (initial - final) * np.maximum(1 - step / steps, 0)


def cosine_decay(initial: float, steps: int, final: float = 0.0) -> Schedule:
    """Go from `initial` to `final` along half a period of a cosine, and stay there."""
    _require_steps("cosine_decay", steps)

    def schedule(step: Array) -> Array:
        return final + (initial - final) * (1 + np.cos(np.pi * np.minimum(step / steps, 1))) / 2

    return schedule


def exponential_decay(
    initial: float, steps: int, factor: float, staircase: bool = False
) -> Schedule:
    """Multiply the rate by `factor` every `steps` steps: smoothly, or in jumps."""
    _require_steps("exponential_decay", steps)
    return lambda step: initial * factor ** (np.floor(step / steps) if staircase else step / steps)


def piecewise_constant(boundaries: Sequence[int], rates: Sequence[float]) -> Schedule:
    """Start at `rates[0]`, and move to the next rate on reaching each boundary."""
    if len(rates) != len(boundaries) + 1 or any(a >= b for a, b in pairwise(boundaries)):
        raise ValueError(
            f"piecewise_constant got the boundaries {boundaries} and {len(rates)} rates. Give "
            "rising boundaries, and one rate more than there are boundaries."
        )
    first, changes = rates[0], tuple(zip(boundaries, rates[1:], strict=True))

    def schedule(step: Array) -> Array:
        rate: Array = first
        for boundary, later in changes:
            rate = np.where(step >= boundary, later, rate)
        return rate

    return schedule


def warmup(steps: int, then: LearningRate) -> Schedule:
    """Rise in a straight line to a rate or a schedule, which starts after `steps` steps."""
    if steps == 0:
        return lambda step: rate_at(then, step)
    _require_steps("warmup", steps)
    return lambda step: (
        np.minimum((step + 1) / steps, 1) * rate_at(then, np.maximum(step - steps, 0))
    )
