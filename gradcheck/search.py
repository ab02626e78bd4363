"""Deciding which lines to measure, until one input's gradient is vouched for or proved wrong.

A few elements are taken one at a time. Many are moved together in a random direction, which
vouches for all those whose share of the slope is large enough to see; the rest go round again.
A group that disagrees is halved. Only a single element, measured with care, is ever found guilty.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from gradtape.gradcheck.gauge import SOLVER, Gauge, Measurement
from gradtape.gradcheck.line import Indices

FEW_ELEMENTS = 32
_SAMPLE = 12  # elements that stand for a crowd on the same kink
_PATIENCE = 300  # careful measurements for one input, after which only suspects are followed
_BLURRED = 1e-2  # slopes known no better than this are no evidence that a rule is right

KINK = "on a kink, where any value between the one-sided slopes passes"
STEEP = "where the slope is infinite"
FAINT = "where the slope is too faint for differences to see"
COARSE = "where nearby kinks allowed only a coarse check"
UNBOUNDED = "not finite, and so not checked"
JUMP = "the function is discontinuous"
UNDEFINED = "the function has no finite value or slope"
NOISY = "the function's noise drowns its slope"

SCATTERED = "groups of elements disagree, but no single element does"


@dataclass
class Findings:
    """What the search learnt. Notes and doubts map a remark to the slots that it concerns."""

    culprit: Measurement | None = None
    notes: dict[str, list[int]] = field(default_factory=dict)
    doubts: dict[str, list[int]] = field(default_factory=dict)
    pairs: list[tuple[float, float]] = field(default_factory=list)  # (analytic, numeric)


class Search:
    """The examination of one input."""

    def __init__(self, gauge: Gauge, rng: np.random.Generator) -> None:
        self._gauge, self._function, self._rng = gauge, gauge.function, rng
        self._found = Findings()
        self._effort = 0
        self._saw_clearly = False

    def run(self, all_slots: Indices) -> Findings:
        """Examine the input's elements, stopping at the first that is wrong."""
        found, slots = self._found, self._gauge.slots
        _remark(found.notes, UNBOUNDED, all_slots[~np.isfinite(self._function.point[all_slots])])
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

    def _examine(self, group: Indices) -> list[Indices]:
        """Settle what can be settled about a group, and return the parts that remain."""
        quick = self._gauge.quick(group)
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
        measure = self._careful if careful else self._gauge.quick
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

    def _careful(self, slots: Indices) -> Measurement:
        self._effort += 1
        measured = self._gauge.careful(slots)
        if measured.note:
            _remark(self._found.notes, measured.note, slots)
        return measured

    def _unvouched(self, measured: Measurement) -> Indices:
        vouched = measured.comparison.vouched
        self._note_excuse(measured)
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
        claim = self._gauge.compare.claim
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
        self._note_excuse(measured)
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

    def _note_excuse(self, measured: Measurement) -> None:
        if measured.excused:
            _remark(self._found.notes, SOLVER, measured.slots)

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
