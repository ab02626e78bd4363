"""`gt.function`: trace a whole step once, and replay it while nothing that it read has changed."""

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from gradtape.discarded import OBSERVERS
from gradtape.gradients.registry import registry
from gradtape.graph.first_run import run_eagerly, run_in_place, trace_step
from gradtape.graph.floats import ChangingFloats
from gradtape.graph.lookalike import Reader, reader_like
from gradtape.graph.signature import Call, Signature
from gradtape.graph.stages import UNCLAIMED
from gradtape.graph.step import Step
from gradtape.ops import placement
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.listeners import current
from gradtape.ops.operation import ForwardOperation

_SIGNATURES = 32  # kinds of arguments that are remembered
_STEPS = 6  # graphs for one kind of arguments: for training and evaluation mode, say
_AT_ONCE = 8  # kinds of arguments that are traced when first seen; later ones must come again
_CHANCES = 3  # traces that may change Python state, as an optimiser does when it first runs
_WORTHWHILE = 100  # replays that make up for a trace
_HABIT = 3  # replays, after which a kind of arguments gets a reader of its own
_NOTES = 20


def _never(args: Any, kwargs: Any) -> None:
    return None


class _Versions:
    """What is known about the calls with one signature."""

    def __init__(self, wait: int, now: int) -> None:
        self.steps: list[Step] = []  # the one that ran last comes first
        self.wait = wait  # eager calls to make before the next trace
        self.last_used = now
        self.read: Reader = _never  # a quick way to recognise these calls
        self.floats = ChangingFloats()
        self.replays = 0  # since the last trace
        self.doubts = 0  # traces in a row that gave no graph
        self.wasted = 0  # traces in a row after which there was hardly a replay

    def plan_next_trace(self, gave_graph: bool) -> None:
        """Tracing costs more than running, so where it does not pay, try ever more rarely."""
        self.doubts = 0 if gave_graph else self.doubts + 1
        self.wasted = 0 if self.replays >= _WORTHWHILE else self.wasted + 1
        self.replays = 0
        if self.doubts >= _CHANCES or self.wasted > _STEPS:
            self.wait = 2 ** min(max(2 * self.doubts, self.wasted), 16)


class Function:
    """A function that runs as a compiled graph where it can, and as it is where it cannot.

    `replays`, `traces` and `eager_calls` count how its calls were served.
    """

    # An outer trace looks only at `__dict__`, which has the function itself as `__wrapped__`.
    __slots__ = (
        *("__dict__", "__weakref__", "_f", "_latest", "_lock", "_notes", "_patience"),
        *("_signature", "_usual", "_versions", "eager_calls", "replays", "traces"),
    )

    def __init__(self, f: Callable[..., Any]) -> None:
        if not callable(f):
            raise TypeError(f"gt.function got a {type(f).__name__}. Give it a function.")
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._signature = Signature()
        self._versions: dict[Any, _Versions] = {}
        self._usual: _Versions | None = None  # those of the last call
        self._patience = 0  # eager calls with a new signature before it is traced
        self._lock = threading.Lock()
        self._latest: Step | None = None
        self._notes: list[str] = []
        self.traces = self.replays = self.eager_calls = 0

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy starts with no graphs. A decorated function is pickled by name, as any other."""
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (Function, (self._f,))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stack = current()
        versions = self._usual
        if versions is None or (call := versions.read(args, kwargs)) is None:
            versions, call = None, self._signature.read(args, kwargs)
        if stack.listeners and any(
            each.active or not (each.passive or each.bystander) for each in stack.listeners
        ):
            self._note_once("Ran in place under a tape or transform. Put gt.function outermost.")
            return run_in_place(self._f, call)  # a tape, vmap or outer trace must see each op
        on_device = placement.LEASES and placement.placer.involves(call.leaves)
        if on_device or registry.overridden() or OBSERVERS.get() or errors_are_wanted():
            self._note_once("Ran eagerly for a device, an override, a profile or np.errstate.")
            return run_eagerly(self._f, call)
        if versions is None:
            versions = self._versions.get(call.key) or self._new_signature(call)
            if versions.replays == _HABIT and versions.read is _never:
                versions.read = reader_like(call) or _never
            self._usual = versions
        reason = "the first call with these arguments"
        for step in versions.steps:
            if changed := step.changed():
                reason = changed if step is versions.steps[0] else reason
            elif (result := step.replay(call)) is not NotImplemented:
                if step is not versions.steps[0]:
                    versions.steps = [step, *[each for each in versions.steps if each is not step]]
                self._latest = step
                self.replays = versions.last_used = self.replays + 1
                versions.replays += 1
                return result
            else:
                reason = step.program.failure
        try:
            return self._trace_or_run(call, versions, reason)
        finally:
            UNCLAIMED.set(())  # in case the call raised before it got as far as a replay had

    def _new_signature(self, call: Call) -> _Versions:
        with self._lock:
            if len(self._versions) == _AT_ONCE and not self._patience:
                self._patience = 2
                self._note(
                    "Its arguments keep changing, so a new kind stays eager until it recurs."
                )
            if len(self._versions) >= _SIGNATURES:
                oldest, _ = min(self._versions.items(), key=lambda item: item[1].last_used)
                self._patience += bool(self._versions.pop(oldest).steps)
            return self._versions.setdefault(call.key, _Versions(self._patience, self.replays))

    def _trace_or_run(self, call: Call, versions: _Versions, reason: str) -> Any:
        self._usual = None  # numbers may be about to change their roles
        if self._signature.lift_changing_numbers(call):
            self._note("A number among the arguments keeps changing, so it becomes an input.")
            return self(*call.args, **call.kwargs)
        versions.last_used = self.replays
        if versions.wait > 0:
            versions.wait -= 1
            self.eager_calls += 1
            return run_eagerly(self._f, call)

        if versions.steps:
            versions.floats.note_changes(versions.steps[0].state)
        floats = versions.floats.inputs()
        result, step, doubt, pinned = trace_step(self._f, call, floats)
        self.traces += 1
        if step:
            self._note(f"Traced {call}: {reason}.")
            for read in floats:
                self._note_once(f"{read.label} keeps changing, so it becomes an input.")
            self._latest, versions.steps = step, [step, *versions.steps[: _STEPS - 1]]
        else:
            self._note(f"Ran eagerly for {call}: {doubt}.")
        versions.floats.pin([place for place in pinned if type(place) is not int])
        if positions := [position for position in pinned if type(position) is int]:
            self._signature.pin(positions)
            self._patience = self._patience or 2
        versions.plan_next_trace(gave_graph=bool(step))
        if versions.wait:
            advice = "" if doubt else " Pass what changes as an argument, or keep it in a Variable."
            self._note(f"Staying eager for {versions.wait} calls, since {doubt or reason}.{advice}")
        return result

    def _note(self, text: str) -> None:
        self._notes = [*self._notes[1 - _NOTES :], text]

    def _note_once(self, text: str) -> None:
        if text not in self._notes:
            self._note(text)

    def explain(self) -> str:
        """How the calls so far were served, and why any was traced again or stayed eager."""
        lines = [f"{self.replays} replays, {self.traces} traces, {self.eager_calls} eager calls."]
        if step := self._latest:
            back_end = "machine code" if step.program.is_native else "NumPy"
            lines.append(
                f"The latest graph has {len(step.program.graph.nodes)} ops, and runs as {back_end}."
            )
        return "\n".join([*lines, *self._notes])

    def _latest_step(self) -> Step:
        if self._latest is None:
            raise RuntimeError(f"This function has no graph yet. Call it first.\n{self.explain()}")
        return self._latest

    @property
    def source(self) -> str:
        """The latest graph, as straight-line NumPy."""
        return self._latest_step().program.source

    @property
    def operations(self) -> list[ForwardOperation]:
        """The latest graph, as records like those on a tape."""
        return self._latest_step().program.graph.operations()


def function(f: Callable[..., Any]) -> Function:
    """Compile a whole step: forward pass, tapes, gradients and updates of variables.

    Array arguments arrive in `f` as tensors. The result is always that of running `f`: whatever
    a trace cannot vouch for keeps it eager, and `explain()` says why.
    """
    return Function(f)
