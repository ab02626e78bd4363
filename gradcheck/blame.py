"""Finding the op at fault in a composite function, by checking each op on its own."""

from __future__ import annotations

import inspect
import linecache
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradtape.gradcheck.derivatives import recorded
from gradtape.gradcheck.report import Failure, Report
from gradtape.gradcheck.subject import Subject
from gradtape.gradients.registry import registry
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Stack, current
from gradtape.ops.op import Attrs, Op
from gradtape.ops.tensor import Tensor, is_trainable, unwrap, wrap
from gradtape.tape import Tape

_TRIES_PER_LINE = 8  # a loop runs the same op from the same line many times
_DELIBERATE_CUTS = {"StopGradient", "Assign", ".numpy()", ".item()", ".tolist()"}


@dataclass(frozen=True)
class _Step:
    """One op that ran, with what it takes to run it again."""

    op: Op
    inputs: list[Any]
    attrs: Attrs
    location: str

    @property
    def name(self) -> str:
        return str(self.attrs.get("function_name", self.op.name))

    def subject(self, needs: Sequence[bool]) -> Subject:
        moving = [i for i, needed in enumerate(needs) if needed]

        def run(tensors: Sequence[Tensor]) -> list[Tensor]:
            given = dict(zip(moving, tensors, strict=True))
            inputs = [given.get(i, x) for i, x in enumerate(self.inputs)]
            outputs = hand_to(current(), self.op, inputs, self.attrs)
            return [output for output in outputs if is_trainable(output.dtype)]

        arrays = [np.asarray(self.inputs[i]) for i in moving]
        return Subject(self.name, run, arrays, [f"input {i}" for i in moving])


class _StepTape(Tape):
    """A tape that also keeps each op's inputs, and the user's line that ran it."""

    passive = False

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[int, _Step] = {}  # by the id of the op's first output

    def handle(self, op: Op, inputs: Sequence[Any], attrs: Attrs, outer: Stack) -> Any:
        outputs = super().handle(op, inputs, attrs, outer)
        values = [x.copy() if isinstance(x, np.ndarray) else unwrap(x) for x in inputs]
        self.steps[outputs[0].id] = _Step(op, values, attrs, _users_line())
        return outputs


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("gradtape", "numpy"):
        frame = frame.f_back
    if frame is None:
        return ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(file, number).strip()
    return f"{file}:{number}" + (f": {source}" if source else "")


def blame(subject: Subject, failure: Failure, check: Callable[[Subject], Report]) -> Failure:
    """Add to a failure the op whose own `check` fails, or else what cut the gradient's path."""
    tape, tensors = _StepTape(), [wrap(array) for array in subject.arrays]
    outputs = recorded(subject, tensors, tape)
    sources = [x for x, name in zip(tensors, subject.names, strict=True) if name == failure.input]
    records = tape.plan(outputs, sources or tensors).operations
    # Users' rules are the likelier suspects. The sort is stable, so the rest stay in order.
    records.sort(key=lambda op: op.op_name in registry and not registry.lookup(op.op_name).foreign)

    cuts = sorted({how for hows in tape.cuts.values() for how in hows} & _DELIBERATE_CUTS)

    tries: Counter[tuple[str, str]] = Counter()
    for record in records:
        step = tape.steps.get(record.output_ids[0])
        if step is None or tries[step.name, step.location] >= _TRIES_PER_LINE:
            continue
        tries[step.name, step.location] += 1
        blamed = replace(failure, op=step.name, location=step.location)
        if len(tape.steps) == 1 and not cuts:
            return blamed
        for own in check(step.subject(record.needs)).failures[:1]:
            # Seen through the other ops, the mistake may have been past recognising.
            return replace(blamed, cause=own.cause, advice=own.advice)
    if cuts:
        advice = f"Each op's rule is right, but no gradient flows through {' or '.join(cuts)}."
        return replace(failure, cause="cut path", advice=advice)
    return failure
