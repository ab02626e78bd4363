"""Finding the op at fault in a composite function, by checking each op on its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradtape.devices.device import HOST, device_of
from gradtape.explain.names import line_of, users_frame
from gradtape.gradcheck.derivatives import recorded
from gradtape.gradcheck.report import Failure, Report
from gradtape.gradcheck.subject import Call, Subject
from gradtape.gradients.registry import registry
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Stack, current
from gradtape.ops.op import Attrs, Op
from gradtape.ops.operation import ForwardOperation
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

    def subject(self, needs: Sequence[bool]) -> Subject | None:
        """Return this op as a function of the inputs in `needs`, if it can be run again."""
        if "lease" in self.attrs or any(device_of(wrap(x)) is not HOST for x in self.inputs):
            return None  # it ran on a device
        if self.op.name in ("CustomGradient", "Recompute"):  # these only hand on a result
            if not hasattr(self.attrs["rule"], "call"):
                return None
            f, args, kwargs = self.attrs["rule"].call
            return Call("check_gradient", partial(f, **kwargs), args).subject()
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
    line = line_of(users_frame())
    return f"{line.path}:{line.number}" + (f": {line.text}" if line.text else "")


def blame(subject: Subject, failure: Failure, check: Callable[[Subject], Report]) -> Failure:
    """Add to a failure the op whose own `check` fails, or else what cut the gradient's path."""
    tape, tensors = _StepTape(), [wrap(array) for array in subject.arrays]
    outputs = recorded(subject, tensors, tape)
    sources = [x for x, name in zip(tensors, subject.names, strict=True) if name == failure.input]
    cuts = sorted({how for hows in tape.cuts.values() for how in hows} & _DELIBERATE_CUTS)

    tries: Counter[tuple[str, str]] = Counter()
    untried: dict[str, Failure] = {}
    for record in _suspects(tape, outputs, sources or tensors):
        step = tape.steps.get(record.output_ids[0])
        if step is None or tries[step.name, step.location] >= _TRIES_PER_LINE:
            continue
        tries[step.name, step.location] += 1
        blamed = replace(failure, op=step.name, location=step.location)
        if len(tape.steps) == 1 and not cuts:
            return blamed
        if (alone := step.subject(record.needs)) is None:
            untried.setdefault(step.name, blamed)
        elif own := check(alone).failures:
            # Seen through the other ops, the mistake may have been past recognising.
            return replace(blamed, cause=own[0].cause, advice=own[0].advice)
    if untried:
        return untried.popitem()[1] if len(untried) == 1 else failure
    if cuts:
        advice = f"Each op's rule is right, but no gradient flows through {' or '.join(cuts)}."
        return replace(failure, cause="cut path", advice=advice)
    return failure


def _suspects(tape: Tape, targets: list[Tensor], sources: list[Tensor]) -> list[ForwardOperation]:
    """Return the records between the sources and the targets, those with a user's rule first."""
    wanted, records = {target.id for target in targets}, []
    for record in reversed(tape.plan(targets, sources).operations):
        if not wanted.isdisjoint(record.output_ids):
            wanted.update(record.input_ids)
            records.append(record)
    rules = registry.table()
    return sorted(
        records[::-1], key=lambda op: op.op_name in rules and not rules[op.op_name].foreign
    )
