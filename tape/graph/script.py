"""Scripts: the sequences of calls that the tapes of one `with` statement have made.

They share their beginnings, so they form a tree. A step says what was called, and on which
operands. Whoever makes the same calls gets results of the same shapes and dtypes.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradtape.ops.deferred import Place
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import OPEN, STACK, Listener, Stack, current
from gradtape.ops.op import Array, Op, accepts_all
from gradtape.ops.tensor import Tensor
from gradtape.plan import seeds_for
from gradtape.tape import Tape

# [action, settings, *operands]. An action is an op with its attrs, or one of the names below.
# An operand is the Place of an earlier result, or the position of an earlier input. Anything else
# describes a new input.
Call: TypeAlias = list[Any]
LISTEN = "listen"  # settings: the numbers of the tapes that record from here on
WATCH = "watch"  # settings: the number of the tape
ERRSTATE = "errstate"  # settings: those of np.seterr
GRADIENT = "gradient"  # settings: a Request. The operands are targets, sources and any seeds
END = "end"

_BRANCHES, _STEPS = 32, 100_000  # how many are remembered: after one step, and in one tree
_PATIENCE = 12  # misses, before a site rests
_FIRST_REST = 50  # tapes


class Request(NamedTuple):
    """What was asked of `tape.gradient`, apart from the tensors."""

    tape: int
    targets: int
    sources: int
    watched: list[int]  # the position of each input that the tape watches


class Step:
    """One call in a script, and the calls that have come next."""

    __slots__ = ("after", "call", "checks", "places")

    def __init__(self, call: Call, places: Sequence[Place | None] = ()) -> None:
        self.call, self.places = call, tuple(places)
        self.after: tuple[Any, ...] = ()
        # Whether some indices or labels would make the op raise.
        self.checks = len(call) > 3 and getattr(call[0], "check", None) not in (None, accepts_all)

    def followed_by(self, call: Call) -> Any:
        """The step for this call, if it has come next before."""
        for step in self.after:
            if step.call == call:
                return step
        return None


class Site:
    """The scripts of one `with` statement, and whether following them has paid of late."""

    def __init__(self) -> None:
        self.start = Step([])
        self._steps = self._misses = self._resting = 0
        self._next_rest = _FIRST_REST

    def add(self, step: Step, before: Step) -> Any:
        """Remember that a step came after another, and return it; or None if there is no room."""
        if self._steps >= _STEPS:
            return None
        before.after = step, *before.after[: _BRANCHES - 1]
        self._steps += 1
        return step

    def is_worth_a_try(self) -> bool:
        """Whether to follow the tape that begins now. It counts as a miss until `note_hit`."""
        if self._misses >= _PATIENCE:
            self._misses, self._resting = _PATIENCE - 3, self._next_rest
            self._next_rest *= 4
            if self._steps >= _STEPS:
                self.start, self._steps = Step([]), 0
        if self._resting:
            self._resting -= 1
            return False
        self._misses += 1
        return True

    def note_waste(self) -> None:
        """Ops were put off, and then had to run one by one after all."""
        self._misses += 2

    def note_hit(self) -> None:
        """A tape followed a script to its end."""
        self._misses, self._next_rest = 0, _FIRST_REST


def may_wait(op: Op, inputs: Sequence[Array], outputs: Sequence[Tensor]) -> bool:
    """Whether an op can be put off: no values make it raise, or change the form of its results."""
    if op.check or op.foreign:
        return not op.foreign
    if op.kind == "linear":  # integers may be indices
        return not any(getattr(x, "dtype", np.dtype(float)).kind in "iu" for x in inputs)
    if op.kind == "elementwise" and outputs[0].dtype.kind in "iu":
        return False  # a Python int may not fit, or an exponent be negative
    return op.kind != "other" and not op.stateful


def new_inputs(steps: Sequence[Step]) -> Iterator[Any]:
    """How the steps describe each of their inputs, in order."""
    return (x for step in steps for x in step.call[2:] if type(x) not in (Place, int))


def perform(
    steps: Sequence[Step],
    inputs: Sequence[Any],
    tapes: Sequence[Tape],
    wanted: Collection[Place],
    outermost: tuple[Listener, ...] = (),
) -> dict[Place, Tensor]:
    """Make the calls for real, so that the tapes record them. Run this in a context of its own."""
    results: dict[Place, Any] = {}
    last_reader = {x: step for step in steps for x in step.call[2:] if type(x) is Place}
    unread = iter(inputs)
    tapes = list(map(_Recording, tapes))
    for step in steps:
        action, settings, *parts = step.call
        operands = [
            results[x] if type(x) is Place else inputs[x] if type(x) is int else next(unread)
            for x in parts
        ]
        outputs = _make_call(action, settings, operands, tapes, outermost)
        for place, output in zip(step.places, outputs, strict=True):
            if place and (place in last_reader or place in wanted):
                results[place] = output
        for x in parts:  # let each result die when it would have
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


def _make_call(
    action: Op | str,
    settings: Any,
    operands: list[Any],
    tapes: Sequence[Tape],
    outermost: tuple[Listener, ...],
) -> Sequence[Tensor | None]:
    if isinstance(action, Op):
        return hand_to(current(), action, operands, settings)
    if action == GRADIENT:
        tape: Tape = tapes[settings.tape]
        split = settings.targets + settings.sources
        targets, sources = operands[: settings.targets], operands[settings.targets : split]
        seeds = seeds_for(targets, operands[split:])
        return tape.backward(tape.plan(targets, sources), seeds)
    if action == LISTEN:
        STACK.set(Stack((*outermost, *[tapes[number] for number in settings]), tuple(OPEN)))
    elif action == WATCH:
        tapes[settings].watch(*operands)
    else:
        np.seterr(**settings)
    return ()
