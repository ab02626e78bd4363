"""The verdict on a function and a claimed derivative, both given as plain callables."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gradtape.gradcheck.compare import Comparer, ForwardComparer, ReverseComparer
from gradtape.gradcheck.diagnosis import Diagnosis
from gradtape.gradcheck.gauge import SOLVER, Gauge
from gradtape.gradcheck.picture import Picture
from gradtape.gradcheck.problem import Array, ArrayMap, Claim, Function, signed, widened
from gradtape.gradcheck.promises import BrokenPromise, guarded, require_linear, require_unchanged
from gradtape.gradcheck.report import Report
from gradtape.gradcheck.search import KINK, Search
from gradtape.gradcheck.solvers import Solver, tightened

# Takes the inputs; returns the map from upstreams to gradients, or from tangents to tangents.
Linearize = Callable[[Sequence[Array]], ArrayMap]


class Judge:
    """Judges one mode of one function."""

    def __init__(
        self,
        forward: ArrayMap,
        linearize: Linearize,
        names: Sequence[str],
        mode: str = "reverse",
        seed: int = 0,
        output_names: Sequence[str] | None = None,
    ) -> None:
        self._forward, self._linearize, self._mode = forward, linearize, mode
        self._names, self._output_names = names, output_names
        self._tried: tuple[Function | Claim, ...] = ()
        # A stream of its own, or inputs drawn from the same seed would equal the directions.
        self._rng = np.random.default_rng([seed, 0x6772_6164])

    def __call__(self, arrays: Sequence[Array], name: str) -> Report:
        """Return the report on the derivative at `arrays`."""
        report = self._attempt(arrays)
        # A loose solver may spoil a pass too: its noise can hide a small error.
        is_clear = report and all(note.endswith((SOLVER, KINK)) for note in report.notes)
        if not is_clear and (solver := self._solver()):
            report = self._with_tight_solvers(arrays, solver, report)
        report.name = name
        report.failures = [replace(failure, mode=self._mode) for failure in report.failures]
        return report

    def _attempt(self, arrays: Sequence[Array]) -> Report:
        try:
            with np.errstate(all="ignore"):  # steps leave the domain on purpose
                return self._judge(arrays)
        except BrokenPromise as broken:
            return Report("", [broken.failure])

    def _solver(self) -> Solver | None:
        with contextlib.suppress(BrokenPromise), np.errstate(all="ignore"):
            return max(filter(None, [each.solver for each in self._tried]), default=None)
        return None

    def _with_tight_solvers(self, arrays: Sequence[Array], solver: Solver, loose: Report) -> Report:
        """Judge again, to tell a solver that stops early from a rule that is off."""
        try:
            with warnings.catch_warnings(action="ignore"):
                report = tightened(lambda: self._attempt(arrays))
        except Exception:  # the function insists that its solver converges, say
            loose.notes.append(f"{solver}. If the gap is small, tighten that and check again")
            return loose
        report.notes.append(f"{solver}, so it was tightened for this check")
        return report

    def _judge(self, arrays: Sequence[Array]) -> Report:
        function, claim = self._set_up(arrays)
        if not (function.inputs.size and function.outputs.size):
            claim.apply(np.ones(claim.source.size))
            return Report("", notes=["there are no elements, so only shapes were checked"])
        if _is_random(function, tries=3):
            return _random_report()
        require_linear(function, claim, self._rng)
        wide_arrays = [widened(array) for array in arrays]
        if all(wide.dtype == array.dtype for wide, array in zip(wide_arrays, arrays, strict=True)):
            return self._search(function, claim)

        # Differences in float64 are far sharper, and nearly every rule is the same in both.
        try:
            wide_function, wide_claim = self._set_up(wide_arrays)
            report = self._search(wide_function, wide_claim)
        except (BrokenPromise, TypeError, ValueError):  # it works in its own dtype only
            return self._search(function, claim)
        if report.verdict == "fail":
            rounding_only = all(
                abs(failure.analytic - failure.numeric) < claim.allowance * abs(failure.numeric)
                for failure in report.failures
                if failure.analytic is not None and failure.numeric is not None
            )
            return self._search(function, claim) if rounding_only else report
        seed = claim.representable(signed(self._rng, claim.source.size, 0.5, 3.0))
        narrow, wide = claim.apply(seed), wide_claim.apply(seed)
        if np.allclose(narrow, wide, rtol=8 * claim.allowance, atol=0, equal_nan=True):
            return report
        own_dtype = self._search(function, claim)
        if own_dtype.verdict != "fail":
            return report
        # If these differences fault the float64 rule too, which is right, they are to blame.
        control = self._search(function, replace(wide_claim, precision=claim.precision))
        return report if control.verdict == "fail" else own_dtype

    def _set_up(self, arrays: Sequence[Array]) -> tuple[Function, Claim]:
        copies = [array.copy() for array in arrays]
        results = self._forward(copies)
        require_unchanged(arrays, copies, "the function overwrites its argument")
        function = Function(self._forward, arrays, self._names, self._output_names)
        linear_map = self._linearize(copies)

        def watching_the_inputs(seeds: Sequence[Array]) -> Sequence[Array]:
            answer = linear_map(seeds)
            require_unchanged(arrays, copies, "the rule overwrites an input")
            return answer

        like, names = arrays, self._names
        if self._mode == "forward":
            like, names = results, function.outputs.names
        claim = Claim.about(function, self._mode, guarded(watching_the_inputs, like, names))
        self._tried = function, claim
        return function, claim

    def _search(self, function: Function, claim: Claim) -> Report:
        compare: Comparer = ForwardComparer(function, claim)
        if self._mode == "reverse":
            compare = ReverseComparer(function, claim, self._rng)
        report, inputs = Report(""), function.inputs
        for which in range(len(inputs.names)):
            gauge = Gauge(compare, which, self._rng)
            found = Search(gauge, self._rng).run(inputs.slots(which))
            if found.culprit is not None:
                diagnosis = Diagnosis(gauge, found.culprit, self._rng)
                if not report.failures:
                    report.picture = diagnosis.picture()
                report.failures.append(diagnosis.failure())
                continue
            if not report.failures:
                report.picture = Picture(report.picture.points + [(*p, True) for p in found.pairs])
            for remark, slots in found.notes.items():
                report.notes.append(f"{_elements(function, slots)}: {remark}")
            for remark, slots in found.doubts.items():
                report.doubts.append(f"{remark} at {_elements(function, slots)}")
        if report.verdict != "pass" and _is_random(function, tries=24):
            return _random_report()
        if not function.finite.all():
            output = function.outputs.describe(int(np.argmin(function.finite)))
            # A NaN from finite inputs means that the point is outside the function's domain.
            outside = function.has_nan and np.isfinite(function.point).all()
            remarks = report.doubts if outside or not function.finite.any() else report.notes
            remarks.append(f"{output} is not finite, so it has no slope to check")
        return report


def _is_random(function: Function, tries: int) -> bool:
    """Tell whether the values vary from call to call by more than differences can average out."""
    slack = np.maximum(1e-7, 16 * function.precision) * np.abs(function.value).max()
    repeats = (function(function.point) for _ in range(tries))
    return any(not np.all(np.abs(value - function.value) <= slack) for value in repeats)


def _random_report() -> Report:
    doubt = (
        "the function is random or noisy: it returns different values for the same arguments. "
        "Seed its generator inside it, or pass the random draws in as an argument"
    )
    return Report("", doubts=[doubt])


def _elements(function: Function, slots: list[int]) -> str:
    more = len(set(slots)) - 1
    return function.inputs.describe(min(slots)) + (f" and {more} more" if more else "")
