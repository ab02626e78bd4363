"""`check_gradient`: one call that tells whether a gradient is right, and if not, what is wrong."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradtape.gradcheck.blame import blame
from gradtape.gradcheck.derivatives import MODES, differentiated, failure_from
from gradtape.gradcheck.judge import Judge
from gradtape.gradcheck.report import GradientCheckError, Report
from gradtape.gradcheck.subject import Call, Subject, isolated


def check_gradient(
    f: Callable[..., Any],
    *args: Any,
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    seed: int = 0,
    raise_on_failure: bool = True,
) -> Report:
    """Check the derivatives of `f(*args)` against finite differences, with no tolerance to tune.

    The arguments may be arrays, tensors, variables or nests of them. Their floats are checked, and
    so are the trainable variables that `f` reads; anything else is passed through. `order=2` also
    checks the gradient's own derivative, and `modes` may hold "reverse" and "forward".

    Returns a report. Unless its verdict is "pass", raises GradientCheckError instead, or with
    `raise_on_failure=False` returns it all the same. Variables and random generators are left as
    they were found.
    """
    __tracebackhide__ = True
    modes = [modes] if isinstance(modes, str) else list(modes)
    if not modes or not set(modes) <= MODES.keys():
        raise ValueError(f"check_gradient got modes={modes}. Choose from {list(MODES)}.")
    for name, value, least in ("order", order, 1), ("seed", seed, 0):
        if not isinstance(value, int | np.integer) or value < least:
            raise ValueError(
                f"check_gradient got {name}={value!r}. Pass a whole number, {least} or more."
            )

    with isolated(f, args):
        try:
            subject = Call("check_gradient", f, args).subject()
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            report = Report(getattr(f, "__name__", "the function"), [failure_from(error)])
        else:
            report = _up_to(subject, order, modes, seed)
            for i, failure in enumerate(report.failures[:4]):  # more would only repeat these
                alone = partial(_up_to, order=failure.order, modes=[failure.mode], seed=seed)
                report.failures[i] = blame(subject, failure, alone)
    if raise_on_failure and report.verdict != "pass":
        raise GradientCheckError(report)
    return report


def _up_to(subject: Subject, order: int, modes: Sequence[str], seed: int) -> Report:
    """Check each order and mode in turn, as far as the first that does not pass."""
    notes: list[str] = []
    first = None
    for level in range(1, order + 1):
        if level > 1:
            subject = differentiated(subject, np.random.default_rng([seed, level]))
        for mode in modes:
            linearize = partial(MODES[mode], subject)
            judge = Judge(
                subject.forward, linearize, subject.names, mode, seed, subject.output_names
            )
            report = judge(subject.arrays, subject.name)
            report.notes = notes = list(dict.fromkeys(notes + report.notes))
            if report.verdict != "pass":
                report.failures = [replace(failure, order=level) for failure in report.failures]
                return report
            first = first or report
    assert first is not None
    return replace(first, notes=notes)
