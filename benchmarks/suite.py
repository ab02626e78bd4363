"""Measure cases on engines: warm up, check the result against the reference, then time."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.engines import ENGINES
from benchmarks.engines.base import Engine, Problem
from benchmarks.processes import Host, MeasurementFailed
from benchmarks.workloads import Case, cnn, mlp

# One engine on one case, as it stands in the JSON file: `case`, `dimensions`, `engine`, and either
# the figures of `measure_case` or a failure's `status` and `detail`.
Record = dict[str, Any]


def run(
    cases: list[Case], names: list[str], earlier: list[Record], seconds: float, limit: float
) -> Iterator[Record]:
    """Yield a record for each case and engine.

    The engines take turns on each case, so that a machine whose speed drifts affects all alike.
    """
    with contextlib.ExitStack() as stack:
        modules = {ENGINES[name].module for name in names}
        hosts = {module: stack.enter_context(Host(module, __name__)) for module in modules}
        for host in hosts.values():
            host.wait()
        for case in cases:
            done = [record for record in earlier if is_of(record, case)]
            for name in names:
                record = {"case": case.label, "dimensions": case.dimensions, "engine": name}
                reference = _reference(done, name)
                try:
                    host = hosts[ENGINES[name].module]
                    record |= host.run(measure_case, name, case, reference, seconds, limit=limit)
                except MeasurementFailed as failure:
                    record |= {"status": failure.status, "detail": failure.detail}
                done.append(record)
                yield record


def is_of(record: Record, case: Case) -> bool:
    """Return whether a record measures this very case, dimensions included."""
    return (record["case"], record["dimensions"]) == (case.label, case.dimensions)


def _reference(records: list[Record], name: str) -> Record | None:
    """Return the first result from a peer that is another library, if there is one."""
    for record in records:
        other = ENGINES[record["engine"]]
        if "time" in record and other.is_peer and other.library != ENGINES[name].library:
            return record
    return None


def measure_case(name: str, case: Case, reference: Record | None, seconds: float) -> Record:
    """Return one engine's figures for one case. Call it in a process of its own."""
    engine = ENGINES[name].load()
    _start_up(engine)
    problem = case.build(engine)
    step = engine.training_step(problem) if case.train else engine.gradient_step(problem)
    gc.freeze()  # or each collection walks the libraries' own objects, which favours small ones
    baseline = measure.memory_in_use()

    warm_up = measure.time_calls(step, measure.WARM_UP_CALLS)
    # Checking a warm call checks the code that is timed, not the path that led up to it.
    fingerprint = _fingerprint(engine, problem, step(), case.train)
    if reference:
        error = measure.disagreement(fingerprint, reference["fingerprint"])
        if error > _tolerance(case, problem):
            detail = f"differs from {reference['engine']} by a relative {error:.1e}"
            raise MeasurementFailed("disagrees", detail)

    others = measure.cpu_time_of_others()
    time = measure.median_time(step, seconds, warm_up=1)
    return {
        "time": time,
        "disturbed": measure.cpu_time_of_others() - others > 0.05 + max(seconds, 6 * time) / 4,
        "first_call": warm_up[0],
        "warm_up_cost": max(0, sum(warm_up) - len(warm_up) * time),
        "memory": measure.peak_growth(step, baseline),
        "fingerprint": fingerprint,
        "checked_against": reference and reference["engine"],
        "error": reference and error,
    }


def _tolerance(case: Case, problem: Problem) -> float:
    """Return the relative error that rounding alone can cause, as seen between the peers."""
    if case.workload in (mlp, cnn):
        # Rounding can flip one ReLU or pooling choice, and steps of Adam magnify that.
        return 5e-2 if case.train else 1e-2
    if case.train:
        return 2e-3
    return 1e-9 if problem.parameters[0].dtype == np.float64 else 1e-4


def _start_up(engine: Engine) -> None:
    """Pay what a process pays once (threads, loading a compiler), so that no case is charged."""

    def loss(parameters, x):
        return engine.xp.sum(engine.xp.tanh(x @ parameters[0]))

    identity = np.eye(4, dtype=np.float32)
    step = engine.gradient_step(Problem(loss, [identity], [identity]))
    measure.time_calls(step, measure.WARM_UP_CALLS)


def _fingerprint(engine: Engine, problem: Problem, results: Any, train: bool) -> list[list[float]]:
    arrays = map(engine.to_numpy, results)
    if train:  # compare how far they moved: the parameters themselves hardly change
        arrays = map(np.subtract, arrays, problem.parameters)
    return measure.fingerprint(arrays)
