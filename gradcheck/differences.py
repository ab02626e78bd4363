"""Slopes from finite differences, each with an estimate of its own error.

No single step suits every function, so differences are taken on a ladder of steps, extrapolated
to zero, and each output picks its own rung. Fine steps overrule coarse ones: a coarse estimate is
more precise, but it may have stepped over a kink, a pole or a whole oscillation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gradtape.gradcheck.line import Floats, Ladder, Line, Mask
from gradtape.gradcheck.noise import noise_levels

_RATIO = 3.7  # between rungs; not a whole number, which a periodic function could match
_RUNGS = _RATIO ** np.arange(-23.0, 1.0) * 0.53
_QUICK_STEPS = _RUNGS[-8:-4]
_SAFETY = 6


@dataclass(frozen=True)
class Slope:
    """The slope of every output along a line: `value`, give or take `error`.

    On a kink the one-sided slopes are `value` ± `spread`. Where a side is vertical, `steep` is
    set, and where the function jumps, `jumps`; the error is infinite for both. `floor` is the
    error that noise alone would cause at the longest step.
    """

    value: Floats
    error: Floats
    spread: Floats
    floor: Floats
    moves: Mask
    steep: Mask
    jumps: Mask
    vertical: Mask  # steep on every side there is, and the same way: no finite slope will do

    @classmethod
    def flat(cls, ladder: Ladder, noise: Floats) -> Slope:
        """Return the slope of outputs that never change, which rounding might still hide."""
        floor = _SAFETY * (ladder.precision * ladder.size + noise) / ladder.steps[-3]
        masks = (np.zeros(floor.size, bool) for _ in range(4))
        return cls(np.zeros_like(floor), floor.copy(), np.zeros_like(floor), floor, *masks)

    @property
    def margin(self) -> Floats:
        """How far from `value` a right answer may lie."""
        return self.error + self.spread

    @property
    def sharp(self) -> bool:
        """Whether there is a slope, and more steps would add nothing to it."""
        return bool(self.moves.any() and self.resolved(1e-7)[self.moves].all())

    def blurred(self, more: Floats | float) -> Slope:
        """Return the same slopes with a wider error."""
        return replace(self, error=self.error + more)

    def resolved(self, fraction: float) -> Mask:
        """Tell which slopes are known to within a fraction of themselves."""
        return self.error < fraction * (np.abs(self.value) + self.spread)


def quick_slope(line: Line) -> Slope:
    """Estimate the slope from eight evaluations. Only a smooth, well-scaled function is sharp."""
    ladder = Ladder.along(line, _QUICK_STEPS)
    slope = Slope.flat(ladder, np.zeros(1))
    for outputs in ladder.moving():
        part = ladder.of(outputs)
        central = (part.right + part.left) / 2
        fine, coarse = _extrapolate(central / part.steps, part.steps**2)
        # The two sides' quotients must close in on each other, or there is a kink between them.
        gap = _extrapolate((part.right - part.left) / part.steps, part.steps)[0]
        rounding = part.rounding(central, np.zeros(1))[0] / part.steps[0]
        error = _SAFETY * (np.abs(fine - coarse) + rounding) + np.abs(gap)
        known = np.isfinite(error)
        slope.value[outputs] = np.where(known, fine, 0.0)
        slope.error[outputs] = np.where(known, error, np.inf)
        slope.moves[outputs] = True
    return slope


def careful_slopes(line: Line) -> list[Slope]:
    """Estimate the slope from steps of every size: once for each reading of the noise."""
    near = _RUNGS * line.reach  # a small x may set the function's scale, or may not
    if near[-1] > _RUNGS[0]:
        below = int(np.log(1 / line.reach) / np.log(_RATIO))
        steps = np.concatenate([_RUNGS[0] * _RATIO ** np.arange(-below, 0.0), _RUNGS])
    else:
        steps = np.concatenate([near, _RUNGS])
    ladder = Ladder.along(line, steps[steps > 0])
    slopes = []
    for noise in noise_levels(line, ladder):
        slope = Slope.flat(ladder, noise)
        for outputs in ladder.moving():
            for name, values in _read(ladder.of(outputs), noise[outputs]).items():
                getattr(slope, name)[outputs] = values
            slope.moves[outputs] = True
        slopes.append(slope)
    return slopes


def _read(ladder: Ladder, noise: Floats) -> dict[str, Floats | Mask]:
    """Combine the central estimate and the two one-sided ones into the fields of a `Slope`."""
    central, central_error = _best(ladder, (ladder.right + ladder.left) / 2, noise, power=2)
    right, right_error = _best(ladder, ladder.right, noise, power=1)
    left, left_error = _best(ladder, ladder.left, noise, power=1)

    half_gap = np.abs(right - left) / 2
    kink = 2 * half_gap > right_error + left_error
    value = np.where(kink, (right + left) / 2, central)
    # A kink too slight to prove still shifts the central estimate, by half the gap.
    error = np.where(kink, np.maximum(right_error, left_error), central_error + half_gap)
    for side, side_error, other in ((right, right_error, left), (left, left_error, right)):
        edge = np.isnan(other)  # of the domain
        value, error = np.where(edge, side, value), np.where(edge, side_error, error)

    right_way, right_jumps = _runaway(ladder, ladder.right, noise)
    left_way, left_jumps = _runaway(ladder, ladder.left, noise)
    jumps = right_jumps | left_jumps
    steep = ((right_way != 0) | (left_way != 0)) & ~jumps
    known = np.isfinite(value + error) & ~steep & ~jumps
    return {
        "value": np.where(known, value, 0.0),
        "error": np.where(known, error, np.inf),
        "spread": np.where(known & kink, half_gap, 0.0),
        "steep": steep,
        "jumps": jumps,
        "vertical": steep & ((right_way == left_way) | np.isnan(right) | np.isnan(left)),
    }


def _extrapolate(quotients: Floats, nodes: Floats) -> Floats:
    """Fit a parabola in `nodes` through each three rungs, and read it at zero (Richardson)."""
    for span in (1, 2):
        weight = nodes[:-span] / (nodes[span:] - nodes[:-span])
        quotients = quotients[:-1] + (quotients[:-1] - quotients[1:]) * weight
    return quotients


def _best(ladder: Ladder, rises: Floats, noise: Floats, power: int) -> tuple[Floats, Floats]:
    """Climb from the finest rung while the estimates hold together; return the best on the way."""
    # Relative steps, since the squares of tiny ones would underflow.
    nodes = (ladder.steps / np.sqrt(ladder.steps[0])) ** power
    estimates = _extrapolate(rises / ladder.steps, nodes)
    rounding = (ladder.rounding(rises, noise) / ladder.steps)[1:-2] * (3 - power)
    errors = _SAFETY * (np.abs(np.diff(estimates, axis=0)) + rounding)
    estimates = estimates[1:]

    lowest = np.maximum.accumulate(estimates - errors, axis=0)
    highest = np.minimum.accumulate(estimates + errors, axis=0)
    # Once the error has soared, the steps have outgrown the function; later calm is chance.
    sound = (lowest <= highest) & (errors <= 30 * np.minimum.accumulate(errors, axis=0))
    errors = np.where(np.logical_and.accumulate(sound, axis=0), errors, np.inf)
    best = errors.argmin(axis=0), np.arange(errors.shape[1])
    return np.where(np.isfinite(errors[best]), estimates[best], np.nan), errors[best]


def _runaway(ladder: Ladder, rises: Floats, noise: Floats) -> tuple[Floats, Mask]:
    """Return the sign of the infinity that one side's quotients run to (or 0), and if it jumps."""
    growth = -np.diff(rises[:4] / ladder.steps[:4], axis=0)
    rounding = ladder.rounding(rises, noise)[:3] / ladder.steps[:3]
    way = np.sign(growth[0])
    growing = (growth * way > 2 * _SAFETY * rounding).all(axis=0)
    runs = growing & (growth[:-1] * way > 0.95 * growth[1:] * way).all(axis=0)
    return np.where(runs, way, 0.0), runs & (np.abs(rises[0]) > 0.9 * np.abs(rises[2]))
