"""Measuring the slope along one line, and holding the rule against it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradtape.gradcheck.compare import Comparer, Comparison
from gradtape.gradcheck.differences import Slope, careful_slopes, quick_slope
from gradtape.gradcheck.line import Floats, Indices
from gradtape.gradcheck.problem import signed
from gradtape.gradcheck.solvers import MOST_THAT_PASSES, Solver, error_from_jumps

STAIRS = "where the function's fine stairs were taken for rounding"
SOLVER = "where the rule agrees to within the tolerance at which a solver stops"


@dataclass(frozen=True)
class Measurement:
    """The slope along one line, and how the rule compared with it.

    `excused` is the relative error that was put down to a solver, if the two disagreed without.
    `note` says on what other grounds they were found to agree.
    """

    slots: Indices
    direction: Floats
    slope: Slope
    comparison: Comparison
    excused: float = 0.0
    note: str = ""

    @property
    def misses_a_vertical(self) -> bool:
        """Whether the rule gave finite numbers for one element whose slope is infinite."""
        finite = np.isfinite(self.comparison.analytic).all()
        return bool(self.slots.size == 1 and self.slope.vertical.any() and finite)

    @property
    def agrees(self) -> bool:
        """Whether the rule is consistent with the differences."""
        return self.comparison.agrees and not self.misses_a_vertical


class Gauge:
    """Takes the measurements of one input. `slots` are its finite elements."""

    def __init__(self, compare: Comparer, which: int, rng: np.random.Generator) -> None:
        self.compare, self.function, self._rng = compare, compare.function, rng
        slots = self.function.inputs.slots(which)
        self.slots = slots[np.isfinite(self.function.point[slots])]

    @property
    def solver(self) -> Solver | None:
        """The loosest of SciPy's solvers that the function or its rule calls."""
        return max(filter(None, [self.function.solver, self.compare.claim.solver]), default=None)

    def quick(self, slots: Indices) -> Measurement:
        """Move some elements together, by a few steps of a middling size."""
        direction = self._direction(slots)
        return self._compared(slots, direction, quick_slope(self.function.line(slots, direction)))

    def careful(self, slots: Indices) -> Measurement:
        """Move them by steps of every size, and hear the rule's appeals if it disagrees."""
        direction = self._direction(slots)
        line = self.function.line(slots, direction)
        slope, *lenient = careful_slopes(line)
        literal = self._compared(slots, direction, slope)
        if literal.agrees:
            return literal

        # Two appeals, each of which needs evidence from the function itself.
        if lenient and (appeal := self._compared(slots, direction, lenient[0])).agrees:
            return replace(appeal, note=STAIRS)
        most = MOST_THAT_PASSES * np.abs(slope.value).max()
        if self._compared(slots, direction, slope.blurred(most)).agrees:
            blurred = slope.blurred(np.minimum(error_from_jumps(line), most))
            if (appeal := self._compared(slots, direction, blurred)).agrees:
                return replace(appeal, note=SOLVER)
        return literal

    def survey(self, slot: int) -> Measurement:
        """Measure one element well enough to describe a fault that is proved already."""
        quick = self.quick(np.array([slot]))
        clear = quick.slope.resolved(1e-7).any() and np.isfinite(quick.slope.error).all()
        return quick if clear else self.careful(quick.slots)

    def _direction(self, slots: Indices) -> Floats:
        scale = self.function.scale(slots)
        return scale if slots.size == 1 else scale * signed(self._rng, slots.size, 0.5, 1.0)

    def _compared(self, slots: Indices, direction: Floats, slope: Slope) -> Measurement:
        measured = Measurement(slots, direction, slope, self.compare(slots, direction, slope))
        if measured.agrees or not self.solver:
            return measured
        # A solver's error is relative to its whole result, so a small slope gets no less of it.
        typical = max(_root_mean_square(slope.value), self._typical_slope * math.sqrt(slots.size))
        blurred = slope.blurred(self.solver.slack * (np.abs(slope.value) + typical))
        comparison = self.compare(slots, direction, blurred)
        return replace(measured, comparison=comparison, excused=self.solver.slack)

    @cached_property
    def _typical_slope(self) -> float:
        """How fast an element of this input moves an output, on average."""
        slope = quick_slope(self.function.line(self.slots, self._direction(self.slots)))
        return _root_mean_square(slope.value) / math.sqrt(self.slots.size)


def _root_mean_square(values: Floats) -> float:
    return float(np.hypot.reduce(values, initial=0.0)) / math.sqrt(values.size)
