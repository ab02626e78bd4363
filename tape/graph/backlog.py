"""`Backlog`: the calls that a hot loop has put off, and how to make them after all."""

import contextvars
import copy
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.graph.operands import Operands
from gradtape.graph.script import GRADIENT, Step
from gradtape.ops.deferred import Deferred, Place
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import OPEN, STACK, Listener, Stack, current
from gradtape.ops.op import Op
from gradtape.ops.tensor import Tensor
from gradtape.tape import Tape


class Backlog:
    """Some steps of a script, what they read, and the tensors that wait for their results."""

    def __init__(self) -> None:
        self._context = contextvars.copy_context()  # that of the calls, whoever asks later
        self._results: dict[Place, Tensor] = {}
        self._attempts = 0
        self.clear()

    def clear(self) -> None:
        """Let go of everything."""
        self.steps: list[Step] = []
        self.operands = Operands()
        self.promised: list[weakref.ref[Deferred]] = []
        # For `foresight.py`: the values that were computed early, which never change again; the
        # tensors that Python has looked at; and the ending whose program ran, with its results.
        self.foreseen: dict[Place, Any] = {}
        self.held: dict[Place, Deferred] = {}
        self.early_run: tuple[Step, list[Any]] | None = None

    def waiting(self) -> list[Deferred]:
        """The results that somebody holds, and that have no value yet."""
        return [x for ref in self.promised if type(x := ref()) is Deferred]

    def perform(self, tapes: list[Tape], inputs: Sequence[Any], *outermost: Listener) -> None:
        """Make the calls one by one, so that the tapes record them and the results get values."""
        waiting = self.waiting()
        if self.steps:
            self._attempts += 1
            job = tapes, inputs or self.operands.inputs, {x._place for x in waiting}, outermost
            self._results, self.steps = self._context.copy().run(self._make_calls, *job), []
        for x in waiting:  # after an interrupt, the next call carries on here
            twin = self._results[x._place]
            self.operands.known.setdefault(twin.id, x._place)
            x.become(self.foreseen.get(x._place, twin._value), twin.id, twin)
        self.promised, self._results = [], {}

    def preview(self, tapes: list[Tape], places: set[Place]) -> dict[Place, Tensor]:
        """Some results, found with copies of the tapes, so that nothing changes."""
        job = list(map(_duplicate, tapes)), self.operands.inputs, places, ()
        return self._results or self._context.copy().run(self._make_calls, *job)

    def _make_calls(
        self,
        tapes: list[Tape],
        inputs: Sequence[Any],
        wanted: set[Place],
        outermost: tuple[Listener, ...],
    ) -> dict[Place, Tensor]:
        results: dict[Place, Any] = {}
        last_reader = {x: step for step in self.steps for x in step.operands if type(x) is Place}
        tapes = [*map(_Recording, tapes), *map(_Paused, reversed(tapes))]  # at n and at ~n
        scene, unread = None, iter(inputs)
        for step in self.steps:
            if step.scene != scene:
                numbers, errstate = scene = step.scene
                STACK.set(Stack((*outermost, *[tapes[n] for n in numbers]), tuple(OPEN)))
                # If a warning stopped the first attempt, it must not lock the values away.
                np.seterr(**errstate if self._attempts <= 1 else {"all": "ignore"})
            operands = [
                results[x] if type(x) is Place else inputs[x] if type(x) is int else next(unread)
                for x in step.operands
            ]
            for place, output in zip(step.places, _call(step, operands, tapes), strict=True):
                if place and (place in last_reader or place in wanted):
                    results[place] = output
            for x in step.operands:  # let each result die when it would have
                if type(x) is Place and last_reader[x] is step and x not in wanted:
                    results.pop(x, None)
        return results


class _Recording(Tape):
    """Another face of a tape. It records, though the tape itself may be closed by now."""

    def __init__(self, tape: Tape) -> None:
        self.__dict__ = tape.__dict__

    @property
    def active(self) -> bool:  # type: ignore[override]
        return True

    @property
    def _as_tuple(self) -> tuple[Tape, ...]:  # type: ignore[override]
        return (self,)


class _Paused(_Recording):
    """The face of a tape inside `stop_recording`, which only notes where its paths are cut."""

    active = property(lambda _: False)


def _duplicate(tape: Tape) -> Tape:
    other = copy.copy(tape)
    vars(other).update({name: x.copy() for name, x in vars(tape).items() if type(x) is dict})
    return other


def _call(step: Step, operands: list[Any], tapes: list[Tape]) -> Sequence[Tensor | None]:
    action, settings = step.call[:2]
    if isinstance(action, Op):
        return hand_to(current(), action, operands, settings)
    if action is not GRADIENT:
        tapes[settings].watch(*operands)
        return ()
    number, targets, sources, _ = settings
    ends = targets + sources
    tape: Tape = tapes[number]
    return tape.compute_gradient(operands[:targets], operands[targets:ends], operands[ends:])
