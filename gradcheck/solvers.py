"""Functions that stop at a tolerance, such as iterative solvers.

Differences measure the slope of what was computed, which is as inexact as its value. The rule for
the exact solution is no less right for that. But it gets no allowance without evidence of a solver:
a call of one of SciPy's, or the tiny jumps that a stopping rule leaves in the function.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import numpy as np

from gradtape.gradcheck.line import Floats, Line

MOST_THAT_PASSES = 1e-4  # relative to the slopes; a wider allowance could hide a wrong rule
_PACKAGES = ("scipy.integrate.", "scipy.optimize.", "scipy.sparse.linalg.")
_TOLERANCE = re.compile(r"[a-z]{0,2}tol|epsabs|epsrel")


class Solver(NamedTuple):
    """A call of one of SciPy's solvers, by its loosest tolerance."""

    tolerance: float
    keyword: str
    name: str

    @property
    def slack(self) -> float:
        """The relative error to expect in a slope. Errors add up over a solver's steps."""
        return min(30 * self.tolerance, 0.03)

    def __str__(self) -> str:
        return f"{self.name} stops at {self.keyword}={self.tolerance:.3g}"


def loosest_solver(run: Callable[[], object]) -> Solver | None:
    """Run something, and return the loosest of the solvers that it calls."""
    if not any(package[:-1] in sys.modules for package in _PACKAGES):
        return None
    calls: dict[FrameType, Solver] = {}

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if not _is_in_a_solver(frame):
            return
        call = frame
        while call.f_back and _is_in_a_solver(call.f_back):
            call = call.f_back
        # The first tolerances in a call are the user's. Later ones steer single steps.
        if call not in calls:
            stated = [
                Solver(value, keyword, call.f_code.co_name)
                for keyword, value in frame.f_locals.items()
                if _TOLERANCE.fullmatch(keyword) and isinstance(value, float)
            ]
            if stated:
                calls[call] = max(stated)

    previous = sys.gettrace()
    try:
        sys.settrace(on_call)
        run()
    finally:
        sys.settrace(previous)
    return max(calls.values(), default=None)


def _is_in_a_solver(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGES)


def error_from_jumps(line: Line) -> Floats:
    """Estimate by how much each slope may be off, from the function's values alone.

    A solver is smooth between the points where it takes one step more, and has tiny jumps there.
    They show in a Chebyshev series as a tail that does not decay.
    """
    angles = (np.arange(64) + 0.5) * np.pi / 64
    transform = np.cos(np.outer(np.arange(24, 64), angles))
    error = np.zeros(line.centre.size)
    for width in (0.5, 0.15, 0.04):
        rises = line.sample(width * np.cos(angles))
        series = np.abs(transform @ rises)
        middle, tail = series[:8].max(axis=0), series[-16:].max(axis=0)
        tiny_jumps = (tail > middle / 20) & (tail < MOST_THAT_PASSES * np.abs(rises).max())
        error = np.maximum(error, np.where(tiny_jumps, 100 * tail / width, 0.0))
    return error
