"""`gt.function`: trace a whole step once, and replay it while nothing that it read has changed."""

import functools
import threading
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from gradtape.discarded import OBSERVERS
from gradtape.gradients.registry import registry
from gradtape.graph.first_run import run_eagerly, trace_step
from gradtape.graph.signature import Call, Signature
from gradtape.graph.stages import UNCLAIMED
from gradtape.graph.step import Step
from gradtape.ops import placement
from gradtape.ops.listeners import current
from gradtape.ops.operation import ForwardOperation

_SIGNATURES = 32  # kinds of arguments that are remembered
_STEPS = 6  # graphs for one kind of arguments: for training and evaluation mode, say
_CHANCES = 3  # traces that may change Python state, as an optimiser does when it first runs
_NOTES = 20


class _Versions:
    """What is known about the calls with one signature."""

    def __init__(self) -> None:
        self.steps: list[Step] = []  # the one that ran last comes first
        self.doubts = 0
        self.idle_traces = 0  # traces in a row, with no replay between them
        self.eager_calls = 0  # to make before the next trace


class Function:
    """A function that runs as a compiled graph where it can, and as it is where it cannot."""

    def __init__(self, f: Callable[..., Any]) -> None:
        if not callable(f):
            raise TypeError(f"gt.function got a {type(f).__name__}. Give it a function.")
        functools.update_wrapper(self, f, updated=())
        self._f = f
        self._signature = Signature()
        self._versions: OrderedDict[Any, _Versions] = OrderedDict()
        self._lock = threading.Lock()
        self._latest: Step | None = None
        self._notes: list[str] = []
        self.traces = self.replays = self.eager_calls = 0

    def _traced_function(self) -> Callable[..., Any]:
        """What an outer trace should look at, in place of this object's caches."""
        return self._f

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stack = current()
        call = self._signature.read(args, kwargs)
        if stack.listeners and any(
            each.active or not (each.passive or each.bystander) for each in stack.listeners
        ):
            # A tape, vmap or outer trace must see each op, so the function runs in its place.
            with call.tensors() as (args, kwargs, _):
                return self._f(*args, **kwargs)
        on_device = placement.LEASES and placement.placer.involves(call.leaves)
        if on_device or registry.overridden() or OBSERVERS.get():
            return run_eagerly(self._f, call)
        versions = self._versions.get(call.key) or self._new_signature(call)
        reason = "the first call with these arguments"
        for step in versions.steps:
            if changed := step.witness.changed():
                reason = changed
            elif (result := step.replay(call)) is not NotImplemented:
                if step is not versions.steps[0]:
                    versions.steps = [
                        step,
                        *[other for other in versions.steps if other is not step],
                    ]
                self._latest, versions.idle_traces = step, 0
                self.replays += 1
                return result
            else:
                reason = step.program.failure
        try:
            return self._trace_or_run(call, versions, reason)
        finally:
            UNCLAIMED.set(())  # in case the call raised before it got as far as a replay had

    def _new_signature(self, call: Call) -> _Versions:
        with self._lock:
            if len(self._versions) >= _SIGNATURES:
                self._versions.popitem(last=False)
            return self._versions.setdefault(call.key, _Versions())

    def _trace_or_run(self, call: Call, versions: _Versions, reason: str) -> Any:
        if versions.eager_calls > 0:
            versions.eager_calls -= 1
            self.eager_calls += 1
            return run_eagerly(self._f, call)
        if self._signature.lift_changed_floats(call):
            self._note("A float argument changed, so it is an input of the graph from now on.")
            return self(*call.args, **call.kwargs)

        result, step, doubt = trace_step(self._f, call)
        self.traces += 1
        versions.idle_traces += 1
        if step:
            self._note(f"Traced {call}: {reason}.")
            versions.doubts = 0
            self._latest, versions.steps = step, [step, *versions.steps[: _STEPS - 1]]
        else:
            versions.doubts += 1
            self._note(f"Ran eagerly for {call}: {doubt}.")
        if versions.doubts >= _CHANCES or versions.idle_traces > _STEPS:
            # Tracing costs more than running, so try again ever more rarely.
            versions.eager_calls = 4 ** min(versions.idle_traces, 10)
            self._note(f"Staying eager, since {doubt or reason}.")
        return result

    def _note(self, text: str) -> None:
        self._notes = [*self._notes[1 - _NOTES :], text]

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
