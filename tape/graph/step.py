"""`Step`: one traced call, with what it takes to stand in for another."""

import functools
from collections.abc import Callable
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from gradtape.graph.signature import Call
from gradtape.graph.stages import program_for
from gradtape.graph.trace import Trace
from gradtape.graph.witness import Witness
from gradtape.ops import nest
from gradtape.ops.listeners import OPEN, current
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.variable import Variable, holding, locks_of, swap_in

_trainable = attrgetter("trainable")


class Step:
    """Replays a graph: gathers its inputs, hands back its results, and updates the variables."""

    def __init__(
        self,
        trace: Trace,
        witness: Witness,
        call: Call,
        result: Any,
        examples: list[Any],
        rivals: dict[int, set[int]],
    ) -> None:
        self.witness = witness
        self._rivals = rivals  # by position, the tensors that the graph cannot take there
        leaves = nest.flatten(result)
        self._slots = [i for i, x in enumerate(leaves) if _is_computed(x)]
        self._makers = [
            _maker(leaves[i], call.gives_arrays(bool(trace.reads))) for i in self._slots
        ]
        self._leaves = [None if _is_computed(x) else x for x in leaves]
        skeleton = nest.pack(result, self._leaves)
        self._pack: Callable[[list[Any]], Any] = functools.partial(nest.pack, skeleton)
        if nest.is_flat(result):
            self._pack = type(result)
        elif len(leaves) == 1 and leaves[0] is result:
            self._pack = itemgetter(0)
        self._reads, self._writes = trace.reads, list(trace.writes)
        self._trainable = list(map(_trainable, self._reads))
        self._locks = locks_of(self._writes)
        self._outside = [
            i for i, at in enumerate(call.positions) if isinstance(call.leaves[at], np.ndarray)
        ]
        trace.graph.outputs = [
            *[trace.value_of(leaves[i]) for i in self._slots],
            *trace.writes.values(),
        ]
        self.program = program_for(trace.graph, examples)
        self._all_used = len(self.program.used) == len(examples)

    def replay(self, call: Call) -> Any:
        """The call's result, or NotImplemented if the graph does not hold for it."""
        if list(map(_trainable, self._reads)) != self._trainable:
            self.program.failure = "a variable's `trainable` changed"
            return NotImplemented
        if self._rivals and call.is_among(self._rivals):
            self.program.failure = "an argument is a tensor that it closes over"
            return NotImplemented
        # Under the locks, steps in several threads lose no update.
        outputs = holding(self._locks, self._run, call) if self._locks else self._run(call)
        if outputs is None:
            return NotImplemented

        leaves = self._leaves.copy()
        for slot, make, output in zip(self._slots, self._makers, outputs, strict=False):
            leaves[slot] = make(output)
        if OPEN:
            self._tell_other_threads(call, leaves)
        return self._pack(leaves)

    def _run(self, call: Call) -> list[Any] | None:
        inputs = call.values + [variable._snapshot._value for variable in self._reads]
        outputs = self.program.run(
            inputs if self._all_used else [inputs[i] for i in self.program.used]
        )
        if outputs is None:
            return None
        for i in self._outside:  # the caller may write to its own arrays later
            outputs = [x.copy() if np.may_share_memory(x, inputs[i]) else x for x in outputs]
        if self._writes:
            _assign_all(self._writes, list(map(wrap, outputs[len(self._slots) :])))
        return outputs

    def _tell_other_threads(self, call: Call, leaves: list[Any]) -> None:
        if outputs := [x for x in leaves if type(x) is Tensor]:
            current().tell_strangers("gt.function", [*call.leaves, *self._reads], outputs)


def _assign_all(variables: list[Variable], snapshots: list[Tensor]) -> None:
    for listener in current().listeners:
        for variable, snapshot in zip(variables, snapshots, strict=True):
            listener.on_assign(variable, snapshot)
    swap_in(variables, snapshots)


def _is_computed(leaf: Any) -> bool:
    return type(leaf) in (Tensor, Number, np.ndarray)


def as_array(value: Any) -> Any:
    """A copy as NumPy would return it: an array, or a scalar if it has no axes."""
    return np.array(value)[()] if np.ndim(value) == 0 else np.array(value)


def _maker(leaf: Any, gives_arrays: bool) -> Callable[[Any], Any]:
    """How to turn an output of the graph into what the function returned in its place."""
    if type(leaf) is Number:
        return lambda value: np.asarray(value).item()
    return np.array if type(leaf) is np.ndarray else as_array if gives_arrays else wrap
