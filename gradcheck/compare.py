"""Comparing a claimed derivative with the slopes measured along one line."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gradtape.gradcheck.differences import Slope
from gradtape.gradcheck.line import Floats, Indices, Mask
from gradtape.gradcheck.problem import Claim, Function, signed

FEW_OUTPUTS = 64  # up to here, the rule is asked for every row of the Jacobian
_SMALLEST_FAULT = 5e-4  # an element is vouched for once a relative error this large would show


@dataclass(frozen=True)
class Comparison:
    """Weighted sums of the outputs' slopes, by the rule and by differences.

    `outputs` holds the output that each sum stands for, or -1 for a mixture. `vouched` tells,
    for each element that moved, whether an error in it alone would have been seen. `singular`
    says that the function is not finite or not smooth here, so that no rule need be finite.
    """

    analytic: Floats
    numeric: Floats
    tolerance: Floats
    outputs: Indices
    vouched: Mask
    singular: bool

    @cached_property
    def excess(self) -> Floats:
        """Each gap as a multiple of its tolerance: above 1, the two disagree."""
        gap = np.abs(self.analytic - self.numeric)
        excess = np.where(gap == 0, 0.0, gap / self.tolerance)
        return np.where(np.isfinite(gap), excess, 0.0 if self.singular else np.inf)

    @property
    def agrees(self) -> bool:
        """Whether every sum is within its tolerance."""
        return bool(np.all(self.excess <= 1))


class ReverseComparer:
    """Tests u · (J v) = (Jᵀ u) · v, where the differences give J v and the rule gives Jᵀ u."""

    def __init__(self, function: Function, claim: Claim, rng: np.random.Generator) -> None:
        self.function, self.claim, self._rng = function, claim, rng
        draws = [signed(rng, function.outputs.size, 0.5, 3.0) * function.finite for _ in range(2)]
        self.upstreams = np.array([claim.representable(draw) for draw in draws])
        self.gradients = np.array([claim.apply(upstream) for upstream in self.upstreams])

    @cached_property
    def _jacobian(self) -> Floats:
        return np.array([self.claim.apply(row) for row in np.diag(self.function.finite * 1.0)])

    def __call__(self, slots: Indices, direction: Floats, slope: Slope) -> Comparison:
        """Compare the rule with `slope`, which was measured with `slots` moving in `direction`."""
        size = slope.value.size
        if slots.size == 1 and size <= FEW_OUTPUTS:
            extra, extra_gradients, outputs = np.eye(size), self._jacobian, np.arange(size)
        else:
            extra = self._levelled_upstream(slope)[None]
            if slots.size == 1:  # signs that follow the slopes show a common factor best
                matched = np.abs(extra[0]) * np.sign(slope.value) * slope.resolved(0.1)
                extra = np.vstack([extra, matched])
            extra_gradients = np.array([self.claim.apply(upstream) for upstream in extra])
            outputs = np.full(len(extra), -1)
        upstreams = np.vstack([self.upstreams, extra])
        gradients = np.vstack([self.gradients, extra_gradients])

        terms = gradients.take(slots, axis=1) * direction
        numeric, tolerance = self._project(upstreams, slope)
        tolerance += self.claim.allowance * _likely_sum(_finite_sizes(terms))
        unclear = np.abs(numeric) <= tolerance
        if unclear.any():
            # A true zero may come out of the rule as the difference of two larger entries.
            neighbours = gradients[:, self.function.inputs.span(int(slots[0]))]
            larger = _finite_sizes(neighbours).max(axis=1) * np.abs(direction).max()
            if slots.size == 1:
                larger[-outputs.size :] += np.abs(slope.value).max() * (outputs >= 0)
            tolerance += unclear * 16 * self.claim.precision * larger
        analytic = terms.sum(axis=1)
        vouched = (_SMALLEST_FAULT * np.abs(terms[-1]) > tolerance[-1]) & np.isfinite(analytic[-1])
        outputs = np.concatenate([np.full(len(self.upstreams), -1), outputs])
        singular = _is_singular(self.function, slope)
        if slots.size == 1:
            # Before blaming the rule, see whether its own rounding is as large as the gap.
            for row in np.flatnonzero(np.abs(analytic - numeric) > tolerance):
                rounding = self.claim.rounding(upstreams[row], gradients[row])[slots[0]]
                tolerance[row] += rounding * direction[0]
                if not abs(analytic[row] - numeric[row]) <= tolerance[row]:
                    break
        return Comparison(analytic, numeric, tolerance, outputs, vouched, singular)

    def column(self, slot: int, slope: Slope) -> tuple[Indices, Floats]:
        """Return some outputs that matter to `slot`, and the rule's derivatives of them."""
        size = slope.value.size
        if size <= FEW_OUTPUTS:
            return np.arange(size), self._jacobian[:, slot]
        # Follow the larger share of the disagreement down to one output.
        upstream, suspects = self._levelled_upstream(slope), np.arange(size)
        step = self.function.scale(np.array([slot]))[0]
        while suspects.size > 1:
            halves = np.array_split(suspects, 2)
            parts = np.zeros((2, size))
            for part, half in zip(parts, halves, strict=True):
                part[half] = upstream[half]
            numeric, tolerance = self._project(parts, slope)
            gaps = np.abs([self.claim.apply(part)[slot] * step for part in parts] - numeric)
            suspects = halves[int(np.argmax(gaps - tolerance))]
        outputs = np.union1d(suspects, np.flatnonzero(slope.resolved(0.1))[:8])
        rows = (1.0 * (np.arange(size) == output) for output in outputs)
        return outputs, np.array([self.claim.apply(row)[slot] for row in rows])

    def _project(self, upstreams: Floats, slope: Slope) -> tuple[Floats, Floats]:
        """Return each upstream's product with the measured slopes, and the tolerance for it."""
        weights = np.abs(upstreams)
        error = slope.error + self.claim.allowance * np.abs(slope.value)
        errors = np.where(weights == 0, 0.0, weights * error)
        matched = (upstreams * slope.value).min(axis=1) >= 0  # then the errors may add up too
        tolerance = np.where(matched, errors.sum(axis=1), _likely_sum(errors))
        return upstreams @ slope.value, tolerance + weights @ slope.spread

    def _levelled_upstream(self, slope: Slope) -> Floats:
        """Weight each output by how well it is known, so that large ones cannot drown small."""
        margin = slope.margin + self.claim.allowance * np.abs(slope.value)
        usable = margin[slope.moves & (margin > 0) & np.isfinite(margin)]
        typical = np.exp(np.log(usable).mean()) if usable.size else 1.0
        limit = self.claim.precision**-2 if self.claim.precision < 1e-4 else 16.0
        weights = np.minimum(typical / margin, np.where(slope.moves, limit, 1.0))
        weights *= (weights > 1 / limit) & self.function.finite
        return self.claim.representable(weights * signed(self._rng, margin.size, 0.5, 1.0))


class ForwardComparer:
    """Tests the rule's J v against the measured one, output by output."""

    def __init__(self, function: Function, claim: Claim) -> None:
        self.function, self.claim = function, claim

    def __call__(self, slots: Indices, direction: Floats, slope: Slope) -> Comparison:
        """Compare the rule with `slope`, which was measured with `slots` moving in `direction`."""
        analytic, sizes = self._push(slots, direction), np.abs(slope.value)
        tolerance = slope.margin + self.claim.allowance * (sizes + slope.spread)
        tolerance += (sizes <= tolerance) * 16 * self.claim.precision * sizes.max()
        if slots.size == 1 and np.any(np.abs(analytic - slope.value) > tolerance):
            tangent = 1.0 * (np.arange(self.function.inputs.size) == slots[0])
            tolerance += self.claim.rounding(tangent, analytic / direction) * direction
        # One element's share of an output is unknown here, so every output has to be sharp.
        sharp = slope.resolved(_SMALLEST_FAULT / slots.size) & (slope.spread == 0)
        vouched = np.full(slots.size, slope.moves.any() and sharp[slope.moves].all())
        singular = _is_singular(self.function, slope)
        return Comparison(
            analytic, slope.value, tolerance, np.arange(sizes.size), vouched, singular
        )

    def column(self, slot: int, slope: Slope) -> tuple[Indices, Floats]:
        """Return every output, and the rule's derivatives of them with respect to `slot`."""
        return np.arange(slope.value.size), self._push(np.array([slot]), np.ones(1))

    def _push(self, slots: Indices, direction: Floats) -> Floats:
        # Scaled to about 1, so that a narrow dtype can hold it.
        tangent, unit = np.zeros(self.function.inputs.size), np.abs(direction).max()
        tangent[slots] = direction / unit
        return np.where(self.function.finite, self.claim.apply(tangent) * unit, 0.0)


Comparer = ReverseComparer | ForwardComparer


def _is_singular(function: Function, slope: Slope) -> bool:
    return not (function.finite.all() and np.isfinite(slope.error).all())


def _finite_sizes(values: Floats) -> Floats:
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def _likely_sum(sizes: Floats) -> Floats:
    """Bound the sum of each row, given that its terms have these sizes and random signs."""
    total = sizes.sum(axis=1)
    if sizes.shape[1] <= 16:
        return np.asarray(total)
    unit = np.where((total > 0) & np.isfinite(total), total, 1.0)  # or the squares could overflow
    root_sum_square = unit * np.sqrt(np.square(sizes / unit[:, None]).sum(axis=1))
    return np.asarray(np.minimum(total, 4 * root_sum_square))
