"""Deciding which lines to measure, until one input's gradient is vouched for or proved wrong.

A few elements are taken one at a time. Many are moved together in a random direction, which
vouches for all those whose share of the slope is large enough to see; the rest go round again.
A group that disagrees is halved. Only a single element, measured with care, is ever found guilty.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from gradtape.gradcheck.compare import Comparer, Comparison
from gradtape.gradcheck.differences import Slope, careful_slopes, quick_slope
from gradtape.gradcheck.line import Floats, Indices
from gradtape.gradcheck.noise import SOLVER_TOLERANCE, solver_error
from gradtape.gradcheck.problem import signed

FEW_ELEMENTS = 32
_SAMPLE = 12  # elements that stand for a crowd on the same kink
_PATIENCE = 300  # careful measurements for one input, after which only suspects are followed
_BLURRED = 1e-2  # slopes known no better than this are no evidence that a rule is right

KINK = "on a kink, where any value between the one-sided slopes passes"
STEEP = "where the slope is infinite"
FAINT = "where the slope is too faint for differences to see"
COARSE = "where nearby kinks allowed only a coarse check"
STAIRS = "where the function's fine stairs were taken for rounding"
SOLVER = "where the rule agrees to within the tolerance at which the function stops"
UNBOUNDED = "not finite, and so not checked"
JUMP = "the function is discontinuous"
UNDEFINED = "the function has no finite value or slope"
NOISY = "the function's noise drowns its slope"
SCATTERED = "groups of elements disagree, but no single element does"


@dataclass(frozen=True)
class Measurement:
    """The slope along one line, and how the rule compared with it."""

    slots: Indices
    direction: Floats
    slope: Slope
    comparison: Comparison

    @property
    def misses_a_vertical(self) -> bool:
        """Whether the rule gave finite numbers for one element whose slope is infinite."""
        finite = np.isfinite(self.comparison.analytic).all()
        return bool(self.slots.size == 1 and self.slope.vertical.any() and finite)

    @property
    def agrees(self) -> bool:
        """Whether the rule is consistent with the differences."""
        return self.comparison.agrees and not self.misses_a_vertical


@dataclass
class Findings:
    """What the search learnt. Notes and doubts map a remark to the slots that it concerns."""

    culprit: Measurement | None = None
    notes: dict[str, list[int]] = field(default_factory=dict)
    doubts: dict[str, list[int]] = field(default_factory=dict)
    pairs: list[tuple[float, float]] = field(default_factory=list)  # (analytic, numeric)


class Search:
    """The examination of one input."""

    def __init__(self, compare: Comparer, rng: np.random.Generator) -> None:
        self._compare, self._function, self._rng = compare, compare.function, rng
        self._found = Findings()
        self._effort = 0
        self._saw_clearly = False

    def run(self, slots: Indices) -> Findings:
        """Examine the elements in `slots`, stopping at the first that is wrong."""
        found = self._found
        finite = np.isfinite(self._function.point[slots])
        _remark(found.notes, UNBOUNDED, slots[~finite])
        slots = slots[finite]
        pending = deque([slots] if slots.size > FEW_ELEMENTS else slots[:, None])
        while pending and found.culprit is None:
            group = pending.popleft()
            if self._effort > _PATIENCE:
                _remark(found.notes, COARSE, group)
            else:
                pending.extend(self._examine(group))
        if self._saw_clearly and NOISY in found.doubts:
            found.notes.setdefault(FAINT, []).extend(found.doubts.pop(NOISY))
        return found

    def survey(self, slot: int) -> Measurement:
        """Measure one element well enough to describe a fault that is proved already."""
        quick = self._quick(np.array([slot]))
        clear = quick.slope.resolved(1e-7).any() and np.isfinite(quick.slope.error).all()
        return quick if clear else self._careful(quick.slots)

    def _examine(self, group: Indices) -> list[Indices]:
        """Settle what can be settled about a group, and return the parts that remain."""
        quick = self._quick(group)
        if group.size == 1:
            self._conclude(quick if quick.agrees and quick.slope.sharp else self._careful(group))
            return []
        if not quick.agrees and self._convict(quick, careful=False):
            return []
        if quick.agrees:
            group = self._unvouched(quick)
        return [part for band in self._bands(group) for part in self._examine_carefully(band)]

    def _examine_carefully(self, group: Indices) -> list[Indices]:
        if self._found.culprit is not None or group.size == 1:
            return [group]
        measured = self._careful(group)
        if not measured.agrees:
            if self._convict(measured, careful=True):
                return []
            if self._effort > _PATIENCE:
                _remark(self._found.doubts, SCATTERED, group)
            return self._split(group)
        rest = self._unvouched(measured)
        if rest.size < 0.9 * group.size:
            return [rest] if rest.size else []
        if _is_hampered(measured):
            return self._split(rest)
        # Only noise stands in the way. Single elements are the clearest view that is left.
        self._conclude(measured)
        if not measured.slope.moves.any():
            return []
        chosen = rest if rest.size <= FEW_ELEMENTS else self._rng.choice(rest, _SAMPLE, False)
        return list(chosen[:, None])

    def _convict(self, suspect: Measurement, careful: bool) -> bool:
        """Bisect a group that disagrees; tell whether that led to a wrong element."""
        measure = self._careful if careful else self._quick
        slots = suspect.slots
        while slots.size > 1:
            for half in np.array_split(slots, 2):
                if not measure(half).agrees:
                    slots = half
                    break
            else:
                return False
        verdict = self._careful(slots)
        if not verdict.agrees:
            self._found.culprit = verdict
        return not verdict.agrees

    def _direction(self, slots: Indices) -> Floats:
        scale = self._function.scale(slots)
        return scale if slots.size == 1 else scale * signed(self._rng, slots.size, 0.5, 1.0)

    def _quick(self, slots: Indices) -> Measurement:
        direction = self._direction(slots)
        return self._compared(slots, direction, quick_slope(self._function.line(slots, direction)))

    def _compared(self, slots: Indices, direction: Floats, slope: Slope) -> Measurement:
        return Measurement(slots, direction, slope, self._compare(slots, direction, slope))

    def _careful(self, slots: Indices) -> Measurement:
        self._effort += 1
        direction = self._direction(slots)
        line = self._function.line(slots, direction)
        slope, *lenient = careful_slopes(line)
        literal = self._compared(slots, direction, slope)
        if literal.agrees:
            return literal

        # Two appeals, each of which needs evidence from the function itself.
        if lenient and (appeal := self._compared(slots, direction, lenient[0])).agrees:
            _remark(self._found.notes, STAIRS, slots)
            return appeal
        most = SOLVER_TOLERANCE * np.abs(slope.value).max()
        if self._compared(slots, direction, replace(slope, error=slope.error + most)).agrees:
            error = slope.error + np.minimum(solver_error(line), most)
            if (appeal := self._compared(slots, direction, replace(slope, error=error))).agrees:
                _remark(self._found.notes, SOLVER, slots)
                return appeal
        return literal

    def _unvouched(self, measured: Measurement) -> Indices:
        vouched = measured.comparison.vouched
        if vouched.any():
            self._saw_clearly = True
            self._keep_pairs(measured)
        return measured.slots[~vouched]

    def _bands(self, slots: Indices) -> list[Indices]:
        """Sort elements by order of magnitude, since one ladder of steps serves only so many."""
        sizes = np.minimum(np.abs(self._function.point[slots]), 1.0)
        bands = np.floor(np.log10(sizes) / -3)
        return [slots[bands == band] for band in np.unique(bands)]

    def _split(self, slots: Indices) -> list[Indices]:
        """Divide a group so as to part the elements on a kink from those that are not."""
        if slots.size <= FEW_ELEMENTS:
            return list(slots[:, None])
        point = self._function.point[slots]
        values, counts = np.unique(point, return_counts=True)
        if values.size == 1:
            return list(self._representatives(slots)[:, None])
        if counts.max() > FEW_ELEMENTS:
            tied = point == values[counts.argmax()]
            return [slots[tied], slots[~tied]]
        return np.array_split(slots[np.argsort(point)], 2)

    def _representatives(self, slots: Indices) -> Indices:
        """Choose from many equal elements: some by chance, and the rule's extreme answers."""
        if slots.size <= _PATIENCE / 2:
            return slots
        chosen = self._rng.choice(slots, _SAMPLE, replace=False)
        claim = self._compare.claim
        if claim.mode == "reverse":
            answers = claim.apply(self._function.finite * 1.0)[slots]
            chosen = np.union1d(chosen, slots[[answers.argmin(), answers.argmax()]])
        _remark(self._found.notes, COARSE, np.setdiff1d(slots, chosen))
        return chosen

    def _conclude(self, measured: Measurement) -> None:
        """Record the last word on some elements."""
        found, slots, slope = self._found, measured.slots, measured.slope
        if not measured.agrees:
            found.culprit = measured
            return
        self._keep_pairs(measured)
        analytic = measured.comparison.analytic
        unknown = np.isinf(slope.error) & ~slope.steep
        if slope.jumps.any():
            _remark(found.doubts, JUMP, slots)
        elif unknown.any() or not (slope.steep.any() or np.isfinite(analytic).all()):
            _remark(found.doubts, UNDEFINED, slots)
        elif slope.steep.any():
            _remark(found.notes, STEEP, slots)
        elif slope.resolved(_BLURRED).any():
            self._saw_clearly = True
            if slope.spread.any():
                _remark(found.notes, KINK, slots)
        elif slope.moves.any() or analytic.any():
            # Zero to within rounding is an answer. Zero to within a large error is none.
            unit = 1.0 if analytic.any() else np.abs(measured.direction).max()
            if slope.error.max() > _BLURRED / 10 * unit:
                _remark(found.doubts, NOISY, slots)
            elif analytic.any():
                _remark(found.notes, FAINT, slots)

    def _keep_pairs(self, measured: Measurement) -> None:
        comparison = measured.comparison
        if np.isfinite(comparison.tolerance[0]):
            unit = np.abs(measured.direction).max()
            self._found.pairs.append((comparison.analytic[0] / unit, comparison.numeric[0] / unit))


def _is_hampered(measured: Measurement) -> bool:
    """Tell whether a few awkward elements may be spoiling the view of a whole group."""
    slope = measured.slope
    blurred = slope.margin > np.maximum(1e4 * slope.floor, 1e-6 * np.abs(slope.value))
    return bool(
        (blurred & slope.moves).any() or not np.isfinite(measured.comparison.analytic).all()
    )


def _remark(remarks: dict[str, list[int]], remark: str, slots: Indices) -> None:
    if slots.size:
        remarks.setdefault(remark, []).extend(slots.tolist())
