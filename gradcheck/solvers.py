"""Functions that stop at a tolerance, such as iterative solvers.

Differences measure the slope of what was computed, which is as inexact as its value. The rule for
the exact solution is no less right for that. But it gets no allowance without evidence of a solver:
a call of one of SciPy's, or the tiny jumps that a stopping rule leaves in the function.
Where that small allowance is not enough, SciPy's solvers are made to run on for the check.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypeVar

import numpy as np

from gradtape.gradcheck.line import Floats, Line

MOST_THAT_PASSES = 1e-4  # relative to the slopes; a wider allowance could hide a wrong rule
_PACKAGES = ("scipy.integrate.", "scipy.optimize.", "scipy.sparse.linalg.")
_TOLERANCE = re.compile(r"[a-z]{0,2}tol|epsabs|epsrel")
_TIGHT = 1e-8
_TIGHT_LINEAR = 1e-13  # its error is its residual times a condition number

Result = TypeVar("Result")


class Solver(NamedTuple):
    """A call of one of SciPy's solvers, by its loosest tolerance."""

    tolerance: float
    keyword: str
    name: str

    @property
    def slack(self) -> float:
        """The relative error to expect in a slope. Errors add up over a solver's steps."""
        return min(30 * self.tolerance, MOST_THAT_PASSES)

    def __str__(self) -> str:
        return f"{self.name} stops at {self.keyword}={self.tolerance:.3g}"


def loosest_solver(run: Callable[[], object]) -> Solver | None:
    """Run something, and return the loosest of the solvers that it calls."""
    if not any(package[:-1] in sys.modules for package in _PACKAGES):
        return None
    found: list[Solver] = []

    def note(name: str, _: FrameType, tolerances: dict[str, float]) -> None:
        found.extend(Solver(value, keyword, name) for keyword, value in tolerances.items())

    _with_each_solver(note, run)
    return max(found, default=None)


def tightened(run: Callable[[], Result]) -> Result:
    """Run something with tight tolerances for SciPy's solvers, whatever they are called with."""

    def tighten(_: str, frame: FrameType, tolerances: dict[str, float]) -> None:
        arguments = frame.f_locals  # which a trace function may change, as a debugger does
        is_linear = frame.f_globals["__name__"].startswith("scipy.sparse.")
        for keyword, value in tolerances.items():
            tight = _TIGHT_LINEAR if is_linear else _TIGHT
            arguments[keyword] = min(value, max(tight * value / max(tolerances.values()), 1e-13))
        for keyword in ("iter_lim", "maxiter") if is_linear and "b" in arguments else ():
            if arguments.get(keyword, 0) is None:  # the default may be too few steps for that
                arguments[keyword] = 50 * np.size(arguments["b"])

    return _with_each_solver(tighten, run)


def _with_each_solver(
    action: Callable[[str, FrameType, dict[str, float]], None], run: Callable[[], Result]
) -> Result:
    """Run something, and act on each solver that starts: its name, a frame, and its tolerances."""
    handled: deque[FrameType] = deque(maxlen=32)

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if not _is_in_a_solver(frame):
            return
        call = frame
        while call.f_back and _is_in_a_solver(call.f_back):
            call = call.f_back
        # The first tolerances in a call are the user's. Later ones steer single steps.
        if call not in handled:
            stated = {
                keyword: value
                for keyword, value in frame.f_locals.items()
                if _TOLERANCE.fullmatch(keyword) and isinstance(value, float) and value > 0
            }
            if stated:
                handled.append(call)
                action(call.f_code.co_name, frame, stated)

    # One frame sets the hook and restores it, so a coverage tool hears a return for each call.
    previous = sys.gettrace()
    try:
        sys.settrace(on_call)
        return run()
    finally:
        sys.settrace(previous)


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
