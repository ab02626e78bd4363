"""How noisy a function's values are, measured from the values alone.

Rounding makes every computed function a staircase. Usually its stairs are one unit in the last
place, but cancellation or float32 arithmetic inside can make them far wider. Steps that stay on
one stair then measure a slope that is precise, repeatable and meaningless, so the stairs have to
be found before any slope is believed.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from gradtape.gradcheck.line import Floats, Ladder, Line, Mask

# Uneven, because evenly spaced points can fall in step with the rounding and hide it.
_OFFSETS = np.array([1.0, 2.13, 2.94, 4.21, 5.07, 5.88, 7.19, 8.02, 9.26, 10.11])
_FLOAT32_STAIR = 5e-7  # relative to x
_FLOAT64_STAIR = 1e-13  # beside terms of size 1
_WIDEST_STAIR = 1e-4


def _third_differences() -> Floats:
    """Return rows that cancel any parabola and keep the size of independent noise."""
    rows = np.eye(_OFFSETS.size)
    for order in (1, 2, 3):
        rows = np.diff(rows, axis=0) / (_OFFSETS[order:] - _OFFSETS[:-order])[:, None]
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


_THIRD_DIFFERENCES = _third_differences()


def noise_levels(line: Line, ladder: Ladder) -> list[Floats]:
    """Return each output's noise, then a higher level if the evidence allows two readings.

    Stairs too narrow to be meant count as noise. Somewhat wider ones may be rounding or may be
    meant, as in `np.round(x, 5)`: the first level takes them literally and the second does not.
    """
    steps = ladder.steps[:, 0]
    literal = np.nan_to_num(np.fmax(*_roughness(line, 8 * steps[0])), posinf=0.0)
    literal += _absorbed(ladder)
    breaks = np.zeros(ladder.right.shape)
    for outputs in ladder.moving():
        part = ladder.of(outputs)
        literal[outputs] += _hidden_precision(part, line.centre[outputs]) * part.size
        breaks[:, outputs] = _abrupt_bends(part, literal[outputs])

    @cache
    def roughness_beyond(rung: int) -> tuple[Floats, Floats]:
        return _roughness(line, 12 * steps[rung])

    lenient = literal.copy()
    still = (ladder.right == 0) | (ladder.left == 0)
    for rung in np.flatnonzero(breaks.any(axis=1) & (steps <= _WIDEST_STAIR)):
        right, left = roughness_beyond(rung)
        # A kink or a lone jump is smooth beyond the break. Stairs go on, on both sides.
        stairs = (breaks[rung] > 0) & (np.fmin(right, left) > breaks[rung] / 100)
        stairs &= np.fmax(right, left) < 300 * breaks[rung]
        height = np.where(stairs, np.fmax(right, left), 0.0)
        if stairs.any():  # at a wider spacing, stairs are much as rough and a curve far rougher
            wider = np.fmin(*roughness_beyond(rung + 2))
            height = np.where(wider < 100 * height, np.maximum(height, wider), 0.0)
        flat = still[rung - 2] & ((breaks[rung - 1] > 0) | still[rung - 1])
        narrow = steps[rung] <= _FLOAT32_STAIR * np.where(flat, 1, line.reach) + _FLOAT64_STAIR
        narrow &= steps[rung] * line.unit < 1e-3  # `floor` means its stairs, however large x is
        literal = np.maximum(literal, np.where(narrow, height, 0.0))
        lenient = np.maximum(lenient, height)
    return [literal, lenient] if np.any(lenient > literal) else [literal]


def _roughness(line: Line, spacing: float) -> tuple[Floats, Floats]:
    """Measure the scatter about a smooth curve, to the right of x and to the left."""
    sides = []
    for sign in (1, -1):
        scatter = np.abs(_THIRD_DIFFERENCES @ line.sample(sign * spacing * _OFFSETS))
        rough = scatter.any(axis=0)
        median = np.zeros(line.centre.size)  # one kink spoils too few windows to move a median
        median[rough] = np.sort(scatter[:, rough], axis=0)[len(scatter) // 2]
        sides.append(3 * median)
    return sides[0], sides[1]


def _abrupt_bends(ladder: Ladder, noise: Floats) -> Floats:
    """Return how far each rise leaves the line through the last one, where that is sudden."""
    breaks = np.zeros(ladder.right.shape)
    for rises in (ladder.right, ladder.left):
        bends = np.abs(np.diff(rises / ladder.steps, axis=0)) * ladder.steps[1:]
        before = np.maximum.accumulate(bends, axis=0)[:-1]
        rounding = ladder.rounding(rises, noise)[1:-1]
        # A parabola's bend grows 14-fold from rung to rung, and other smooth ones not much faster.
        limit = np.where(before <= 30 * rounding, 20, 300) * before
        limit[1:] = np.maximum(limit[1:], 14 * limit[:-1] * (before > 30 * rounding)[:-1])
        sudden = bends[1:] > limit + np.where(rises[1:-1] == 0, 0.0, 6 * rounding)
        sudden &= np.isfinite(bends[1:])
        breaks[2:] = np.maximum(breaks[2:], np.where(sudden, bends[1:], 0.0))
    breaks[1:] = np.maximum(breaks[1:], breaks[:-1])  # a second chance: ten points can be unlucky
    return breaks


def _absorbed(ladder: Ladder) -> Floats:
    """Return what may hide in outputs that hardly move, as log(1 + exp(x)) stays 0 near -40.

    That is the rounding of 1, unless another output shows that the function sees finer.
    """
    rises = np.abs(ladder.right) + np.abs(ladder.left)
    stuck = ~rises[ladder.steps[:, 0] < 1e-3].any(axis=0)
    first_rise = rises.min(axis=0, where=rises > 0, initial=np.inf) / ladder.precision
    stuck |= (rises[0] == 0) & (first_rise > 1 / 8) & (first_rise < 16)
    finest = ladder.size.min(where=ladder.size > 0, initial=1.0)
    return np.where(stuck & (finest > ladder.precision / 4), ladder.precision, 0.0)


def _hidden_precision(ladder: Ladder, centre: Floats) -> Floats:
    """Return float32's precision for outputs that were computed in it and widened afterwards."""
    values = np.nan_to_num(centre + ladder.right[len(ladder.steps) // 2 :])
    # Values of a few bits, such as those of `floor`, fit any dtype and prove nothing.
    plain = _fits(values, np.float16) | (values == np.round(values)).all(axis=0)
    return np.where(_fits(values, np.float32) & ~plain, float(np.finfo(np.float32).eps), 0.0)


def _fits(values: Floats, dtype: type[np.floating]) -> Mask:
    return np.asarray((values.astype(dtype) == values).all(axis=0))
