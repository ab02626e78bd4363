"""`Step`: one traced call, with what it takes to stand in for another."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from gradtape.graph.picking import picker
from gradtape.graph.reads import Read, Reads
from gradtape.graph.signature import Call, same_objects
from gradtape.graph.stages import program_for
from gradtape.graph.trace import Trace
from gradtape.ops import nest
from gradtape.ops.listeners import OPEN, current
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, next_id, wrap
from gradtape.ops.variable import Variable, holding, locks_of, swap_in

_new = object.__new__


class Step:
    """Replays a graph: gathers its inputs, hands back its results, and updates the variables."""

    def __init__(
        self,
        trace: Trace,
        state: Reads,
        call: Call,
        result: Any,
        floats: Sequence[Read],
        rivals: dict[int, set[int]],
    ) -> None:
        self._rivals = rivals  # by position, the tensors that the graph cannot take there
        self._reads, self._writes = trace.reads, list(trace.writes)
        self._locks = locks_of(self._writes)
        self._floats, self.state = floats, state
        for read in floats:
            state.let_vary(read)
        for variable in self._reads:
            state.add(getattr, variable, "trainable", "a variable's `trainable`")
        self.changed = state.compiled()

        leaves = nest.flatten(result)
        self._slots = [i for i, x in enumerate(leaves) if _is_computed(x)]
        trace.graph.outputs = [
            *[trace.value_of(leaves[i]) for i in self._slots],
            *trace.writes.values(),
        ]
        examples = self._inputs(call)
        self.program = program = program_for(trace.graph, examples)
        self._used = None if len(program.used) == len(examples) else picker(program.used)
        self._outside = [
            i for i, at in enumerate(call.positions) if isinstance(call.leaves[at], np.ndarray)
        ]
        self._shared = [i for i in range(len(trace.graph.outputs)) if i not in program.unshared]

        gives_arrays = call.gives_arrays(bool(trace.reads))
        self._makers = [
            _maker(leaves[slot], gives_arrays, i in program.unshared)
            for i, slot in enumerate(self._slots)
        ]
        self._all_tensors = self._makers == [wrap] * len(leaves)
        self._leaves = [None if _is_computed(x) else x for x in leaves]
        skeleton = nest.pack(result, self._leaves)
        self._pack: Callable[[list[Any]], Any] = functools.partial(nest.pack, skeleton)
        if len(leaves) == 1 and leaves[0] is result:
            self._pack = itemgetter(0)
        elif type(result) in (list, tuple) and same_objects(leaves, list(result)):
            self._pack = type(result)

    def replay(self, call: Call) -> Any:
        """The call's result, or NotImplemented if the graph does not hold for it."""
        if self._rivals and call.is_among(self._rivals):
            self.program.failure = "an argument is a tensor that it closes over"
            return NotImplemented
        # Under the locks, steps in several threads lose no update.
        outputs = holding(self._locks, self._run, call) if self._locks else self._run(call)
        if outputs is None:
            return NotImplemented

        if self._all_tensors:
            leaves = _wrap_all(outputs)
        else:
            leaves = self._leaves.copy()
            for slot, make, output in zip(self._slots, self._makers, outputs):  # noqa: B905
                leaves[slot] = make(output)
        if OPEN:
            self._tell_other_threads(call, leaves)
        return self._pack(leaves)

    def _inputs(self, call: Call) -> list[Any]:
        inputs = call.values.copy()
        for read in self._floats:
            inputs.append(read.again())
        for variable in self._reads:
            inputs.append(variable._snapshot._value)
        return inputs

    def _run(self, call: Call) -> list[Any] | None:
        """Assign the variables, and return the other outputs."""
        inputs = self._inputs(call)
        outputs = self.program.run(self._used(inputs) if self._used else inputs)
        if outputs is None:
            return None
        for i in self._outside:  # the caller may write to its own arrays later
            for j in self._shared:
                if np.may_share_memory(outputs[j], inputs[i]):
                    outputs[j] = outputs[j].copy()
        if self._writes:
            _assign_all(self._writes, _wrap_all(outputs[len(self._slots) :]))
            del outputs[len(self._slots) :]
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


def _wrap_all(values: list[Any]) -> list[Any]:
    """`wrap` each value, in half the time that calling it takes."""
    tensors = []
    for value in values:
        tensor = _new(Tensor)
        tensor._value, tensor.id, tensor._tapes = value, next_id(), ()
        tensors.append(tensor)
    return tensors


def as_array(value: Any) -> Any:
    """A copy as NumPy would return it: an array, or a scalar if it has no axes."""
    return _or_scalar(np.array(value))


def _or_scalar(array: Any) -> Any:
    return array if array.ndim else array[()]


def _maker(leaf: Any, gives_arrays: bool, is_unshared: bool) -> Callable[[Any], Any]:
    """How to turn an output of the graph into what the function returned in its place."""
    if type(leaf) is Number:
        return lambda value: np.asarray(value).item()
    if type(leaf) is np.ndarray:
        return np.array
    if gives_arrays:
        return _or_scalar if is_unshared else as_array
    return wrap
