"""From a wrong element to the likely mistake.

Each familiar mistake suggests a repair: flip the sign, conjugate, transpose. A repair that makes
the rule agree with the differences on every element measured is the diagnosis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fractions import Fraction

import numpy as np

from gradtape.gradcheck.compare import FEW_OUTPUTS, ReverseComparer
from gradtape.gradcheck.gauge import Gauge, Measurement
from gradtape.gradcheck.line import Floats, Mask
from gradtape.gradcheck.picture import Picture
from gradtape.gradcheck.problem import Array, Layout
from gradtape.gradcheck.promises import MISSING_SUM, SUM_ADVICE, broadcasts_to
from gradtape.gradcheck.report import Failure
from gradtape.gradcheck.search import FEW_ELEMENTS

Cause = tuple[str, str]  # its name, and advice
_CLOSE = 0.02  # a relative gap that an approximation may explain


class Diagnosis:
    """A closer look at one input whose gradient is wrong."""

    def __init__(self, gauge: Gauge, culprit: Measurement, rng: np.random.Generator) -> None:
        self._compare, self._function, self._culprit = gauge.compare, gauge.function, culprit
        slot = int(culprit.slots[0])
        self._which, _ = self._function.inputs.locate(slot)
        slots = self._function.inputs.slots(self._which)
        self._size = slots.size
        if slots.size > FEW_ELEMENTS:
            slots = np.union1d(rng.choice(slots, 15, replace=False), [slot])
        self._slots = slots[np.isfinite(self._function.point[slots])]
        self._measured = [
            culprit if other == slot else gauge.survey(other) for other in self._slots
        ]
        self._wrong = np.array([not measured.agrees for measured in self._measured])

        # One number for each element: in reverse mode, its gradient for the first upstream.
        reverse = isinstance(gauge.compare, ReverseComparer)
        table = []
        for measured in self._measured:
            sums = measured.comparison
            row = 0 if reverse else np.argmax(sums.excess if not sums.agrees else abs(sums.numeric))
            values = [sums.analytic[row], sums.numeric[row], sums.tolerance[row]]
            table.append(values / measured.direction)
        self._analytic, self._numeric, self._tolerance = np.array(table).T

    def failure(self) -> Failure:
        """Describe the worst entry of the culprit's column of the Jacobian, and the cause."""
        function, culprit = self._function, self._culprit
        slot = int(culprit.slots[0])
        outputs, analytic = self._compare.column(slot, culprit.slope)
        numeric, error, wrong = self._entries(culprit, outputs, analytic)
        element = function.inputs.describe(slot)
        if culprit.misses_a_vertical:
            row = int(np.argmax(culprit.slope.vertical[outputs]))
            numeric[row], error[row], wrong[row] = np.inf, 0.0, True
        if wrong.any():
            badness = np.abs(analytic - numeric) + np.abs(numeric)  # a NaN counts as worst
            row = int(
                np.argmax(np.where(wrong, np.nan_to_num(badness, nan=0) + (numeric != 0), -1))
            )
            problem = f"d {function.outputs.describe(outputs[row])} / d {element} is wrong"
            values = analytic[row], numeric[row], error[row]
        else:
            sums, row = culprit.comparison, int(np.argmax(culprit.comparison.excess))
            problem = f"the gradient of {element} is wrong when several outputs have an upstream"
            values = tuple(
                column[row] / culprit.direction[0]
                for column in (sums.analytic, sums.numeric, sums.tolerance)
            )
        looked_at = "" if self._slots.size == self._size else " sampled"
        problem += (
            f", at {element} = {function.point[slot]:.10g} "
            f"({self._wrong.sum()} of {self._slots.size}{looked_at} elements disagree)"
        )
        cause, advice = next(self._causes(), ("unknown", ""))
        name, index = function.inputs.names[self._which], function.inputs.locate(slot)[1]
        got, expected, margin = map(float, values)
        return Failure(problem, cause, advice, name, index, got, expected, margin)

    def picture(self) -> Picture:
        """Return the elements' gradients, and the two Jacobians if they are small."""
        columns = (self._analytic.tolist(), self._numeric.tolist(), (~self._wrong).tolist())
        return Picture(list(zip(*columns, strict=True)), self._jacobians())

    def _entries(
        self, measured: Measurement, outputs: Array, analytic: Floats
    ) -> tuple[Floats, Floats, Mask]:
        """Return the measured derivatives of some outputs, their errors, and which rule's miss."""
        numeric = measured.slope.value[outputs] / measured.direction
        error = measured.slope.margin[outputs] / measured.direction
        error += measured.excused * np.abs(numeric)
        slack = error + self._compare.claim.allowance * np.abs(numeric).max()
        wrong = ~(np.abs(analytic - numeric) <= slack) & (not measured.agrees)
        return numeric, error, wrong

    def _jacobians(self) -> tuple[Floats, Floats, Mask] | None:
        if self._function.outputs.size > FEW_OUTPUTS or self._slots.size < self._size:
            return None
        columns = []
        for slot, measured in zip(self._slots, self._measured, strict=True):
            outputs, analytic = self._compare.column(slot, measured.slope)
            numeric, _, wrong = self._entries(measured, outputs, analytic)
            columns.append((analytic, numeric, wrong))
        analytics, numerics, wrongs = (np.array(part).T for part in zip(*columns, strict=True))
        return analytics, numerics, wrongs

    def _fits(self, repaired: Floats) -> bool:
        """Tell whether a repaired gradient is right, where the rule's own is not."""
        before, after = np.abs(self._analytic - self._numeric), np.abs(repaired - self._numeric)
        mended = ~(before <= np.maximum(self._tolerance, 2 * after))
        # An inexact function leaves a trace of the gap, even after the right repair.
        right = after <= 2 * self._tolerance + 1e-4 * np.nan_to_num(before, posinf=0)
        return bool(right.all() and mended.any())

    def _causes(self) -> Iterator[Cause]:
        """Yield the mistakes that fit the evidence, the most specific first."""
        analytic, numeric, wrong = self._analytic, self._numeric, self._wrong
        if self._culprit.misses_a_vertical:
            yield "infinite slope", "The slope is infinite here, and the rule should say so."
        if not np.isfinite(analytic[wrong]).all():
            advice = "Masking does not remove a NaN or an infinity: select with `np.where`."
            yield "not finite", advice
        if not analytic.any():
            yield "zero gradient", "The rule returns nothing for this input, or the path is cut."
        if self._fits(-analytic) and not self._only_negative():
            yield "sign", "The gradient has the right size and the opposite sign."
        if isinstance(self._compare, ReverseComparer):
            yield from self._rearrangements(self._compare)
            yield from self._lost_contributions(self._compare)
        if self._only_negative():
            advice = "The rule is right for positive inputs: look for a lost sign or `abs`."
            yield "wrong only for negative inputs", advice
        yield from self._factor()
        x = self._function.point[self._slots]
        if 0 < wrong.sum() < wrong.size:
            yield from _region(x, wrong)
        if np.all(np.abs(analytic - numeric)[wrong] < _CLOSE * np.abs(numeric).max()):
            advice = "Look for an epsilon, a rounded constant, or a solver's loose tolerance."
            yield "approximation", f"The rule is close. {advice}"
        yield "wrong formula", "No single slip explains it: look for a missing or extra term."

    def _only_negative(self) -> bool:
        negative = self._function.point[self._slots] < 0
        right_elsewhere = (~negative & (np.abs(self._numeric) > self._tolerance)).any()
        real = not self._function.inputs.is_complex(self._which)
        return bool(real and right_elsewhere and np.array_equal(self._wrong, negative))

    def _factor(self) -> Iterator[Cause]:
        clearest = np.argmax(np.abs(self._numeric) / (self._tolerance + 1e-300))
        ratio = float(self._analytic[clearest] / self._numeric[clearest])
        if not (np.isfinite(ratio) and ratio and self._fits(self._analytic / ratio)):
            return
        copies = self._copies()
        if copies > 1 and abs(ratio * copies - 1) < 1e-5:
            yield MISSING_SUM, f"The gradient is 1/{copies} of the true one: sum, do not average."
        fraction = Fraction(ratio).limit_denominator(12)
        shown = fraction if abs(fraction / ratio - 1) < 1e-7 else f"{ratio:.7g}"
        if self._wrong.sum() > 1 or abs(ratio - 1) > _CLOSE:  # any one number fits some factor
            yield "constant factor", f"The rule gives {shown} times the true gradient."

    def _copies(self) -> int:
        """Return how many times broadcasting to the output would repeat the input."""
        shape, outputs = self._function.inputs.shapes[self._which], self._function.outputs
        if len(outputs.shapes) == 1 and broadcasts_to(shape, outputs.shapes[0]):
            return int(np.prod(outputs.shapes[0]) // np.prod(shape))
        return 1

    def _rearrangements(self, compare: ReverseComparer) -> Iterator[Cause]:
        """Try the rule with its upstream, its result or both conjugated or transposed."""
        inputs, outputs = self._function.inputs, self._function.outputs
        upstream, gradient = compare.upstreams[0], compare.gradients[0]

        def repairs(change: Callable[[Array], Array]) -> list[bool]:
            """Tell if it helps to change the upstream, the result, and both."""
            other = compare.claim.apply(_changed(outputs, upstream, change))
            tries = other, _changed(inputs, gradient, change), _changed(inputs, other, change)
            return [self._fits(repaired[self._slots]) for repaired in tries]

        if any(repairs(np.conj)):
            yield "missing conjugate", "For a holomorphic f the rule is g * conj(f'(z))."
        if any(repairs(_transposed)):
            yield "transposed", "The gradient or the upstream needs a transpose."
        *reversed_one, untransposed = repairs(np.flip)  # reversing both transposes a convolution
        if any(reversed_one):
            yield "reversed", "The gradient is in reverse order."
        if (jacobians := self._jacobians()) is not None:
            rows = jacobians[0]
            if self._fits(upstream @ rows):
                yield "not linear", "The rule is right for one output at a time, but not for a sum."
            untransposed |= len(rows) == len(rows.T) and self._fits(rows @ upstream)
        if untransposed:
            yield "transposed", "The rule applies the Jacobian, and should apply its transpose."
        for which, name in enumerate(inputs.names):
            shift = inputs.starts[which] - inputs.starts[self._which]
            if inputs.sizes[which] == self._size and self._fits(gradient[self._slots + shift]):
                yield "swapped inputs", f"The gradient returned for {name} belongs here."

    def _lost_contributions(self, compare: ReverseComparer) -> Iterator[Cause]:
        """Look for elements that feed several outputs, and get the gradient of only one."""
        shared = np.zeros(self._slots.size, bool)
        nearest = self._analytic.copy()
        for i, measured in enumerate(self._measured):
            feeds = measured.slope.resolved(0.1)
            shares = (compare.upstreams[0] * measured.slope.value / measured.direction)[feeds]
            shared[i] = shares.size > 1
            if shared[i]:  # put back what the rule would have lost, had it kept its closest share
                nearest[i] += shares.sum() - shares[np.argmin(np.abs(shares - nearest[i]))]
        if not (self._fits(nearest) and shared[self._wrong].all()):
            return
        if self._copies() > 1 and shared.all():
            yield MISSING_SUM, SUM_ADVICE
        if all(np.ptp(m.slope.value[m.slope.moves]) < 1e-6 for m in self._measured if not m.agrees):
            yield "repeated indices", "`d[i] = g` and `d[i] += g` keep one share: use `np.add.at`."
        yield "missing term", "Each element affects several outputs, and the rule counts one."


def _region(x: Floats, wrong: Mask) -> Iterator[Cause]:
    """Describe the inputs for which the rule is wrong, if their values set them apart."""
    advice = "Look for a branch, a mask or an index that treats them differently."
    if wrong.sum() == 1:
        yield "a single element", "Look for an index that is off by one, or a special case."
    for key, name in ((x, "x"), (np.abs(x), "|x|")):
        if key[wrong].min() > key[~wrong].max():
            yield f"wrong only for {name} ≥ {key[wrong].min():.3g}", advice
        if key[wrong].max() < key[~wrong].min():
            yield f"wrong only for {name} ≤ {key[wrong].max():.3g}", advice


def _transposed(array: Array) -> Array:
    return array.swapaxes(-1, -2).reshape(array.shape) if array.ndim > 1 else array


def _changed(layout: Layout, vector: Floats, change: Callable[[Array], Array]) -> Floats:
    return layout.pack([np.asarray(change(array)) for array in layout.unpack(vector)])
