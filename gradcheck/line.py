"""A function along one line through its arguments: what all the differences are taken from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Line:
    """The map t -> f(x + t v), scaled so that t = 1 moves an element by about max(|x|, 1).

    `evaluate` gives NaN outside the function's domain. `unit` is the length of that step, `reach`
    is |x| in those units, and `precision` the relative rounding that each output's dtype implies.
    """

    evaluate: Callable[[float], Floats]
    centre: Floats
    unit: float
    reach: float
    precision: Floats

    def sample(self, steps: Floats) -> Floats:
        """Return f(x + t v) - f(x), with a row for each t and a column for each output."""
        rises = np.empty((len(steps), self.centre.size))
        for row, step in zip(rises, steps, strict=True):
            np.subtract(self.evaluate(step), self.centre, out=row)
        return rises


@dataclass(frozen=True)
class Ladder:
    """How far the outputs rise on each side of x, at steps that run from fine to coarse."""

    steps: Floats  # a column, so that it broadcasts against the rises
    right: Floats
    left: Floats
    size: Floats
    precision: Floats
    reach: float

    @classmethod
    def along(cls, line: Line, steps: Floats) -> Ladder:
        """Evaluate `line` a step to each side. On both, rise / step tends to the slope."""
        right, left = line.sample(steps), line.sample(-steps)
        np.negative(left, out=left)
        return cls(steps[:, None], right, left, np.abs(line.centre), line.precision, line.reach)

    def of(self, outputs: Indices) -> Ladder:
        """Return the ladder of some outputs only."""
        right, left = self.right.take(outputs, axis=1), self.left.take(outputs, axis=1)
        return Ladder(
            self.steps, right, left, self.size[outputs], self.precision[outputs], self.reach
        )

    def moving(self) -> list[Indices]:
        """Return the outputs that change at all, in batches that fit the processor's cache."""
        outputs = np.flatnonzero(self.right.any(axis=0) | self.left.any(axis=0))
        batch = 16384 // len(self.steps)
        return [outputs[start : start + batch] for start in range(0, outputs.size, batch)]

    def rounding(self, rises: Floats, noise: Floats) -> Floats:
        """Bound the rounding in `rises`: of the output, of x + t v itself, and the rest."""
        per_rise = self.precision + EPSILON * self.reach / self.steps
        return np.abs(rises) * per_rise + (self.precision * self.size + noise)
