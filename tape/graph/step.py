"""`Step`: one traced call, with what it takes to stand in for another."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph.last_update import Update, last_update
from gradtape.graph.reads import Read, Reads
from gradtape.graph.signature import Call
from gradtape.graph.source import Source
from gradtape.graph.stages import program_for
from gradtape.graph.trace import Trace
from gradtape.ops import buffers, nest
from gradtape.ops.listeners import OPEN, current
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, next_id
from gradtape.ops.variable import Variable, holding, locks_of, swap_in

_DEEPEST = 20  # brackets within brackets, of which Python's parser takes only so many


class Step:
    """Replays a graph: gathers its inputs, hands back its results, and updates the variables.

    `replay(call)` gives the call's result, or NotImplemented if the graph does not hold for it.
    It is written for this step alone, and calls its inputs x0, x1, ... and its outputs y0, y1, ...
    """

    def __init__(
        self,
        trace: Trace,
        state: Reads,
        call: Call,
        result: Any,
        floats: Sequence[Read],
        rivals: dict[int, set[int]],
    ) -> None:
        """`rivals` has, by position, the tensors that the graph cannot take there."""
        for read in floats:
            state.let_vary(read)
        for variable in trace.reads:  # tapes look at this, unseen by the witness
            state.add(getattr, variable, "trainable", "a variable's `trainable`")
        self.state, self.changed = state, state.compiled()
        leaves = nest.flatten(result)
        computed = list(filter(_is_computed, leaves))
        results = list(map(trace.value_of, computed))
        update = last_update(trace.updates, trace.graph, trace.writes, results)
        writes = {v: x for v, x in trace.writes.items() if not (update and v in update.writes)}
        trace.graph.outputs = [*results, *writes.values(), *(update.operands if update else ())]
        examples = [*call.values, *[x.value for x in floats], *[x._value for x in trace.reads]]
        self.program = program_for(trace.graph, examples)

        source = Source("call")
        if rivals:
            source.add("if call.is_among({}): return {}({})", rivals, _met_rival, self.program)
        self._write_run(source, trace, call, floats)
        self._write_outputs(source, computed, len(writes), call.gives_arrays(bool(trace.reads)))
        self._write_assignments(source, len(computed), list(writes), update)
        outputs = itertools.count()
        names = [f"y{next(outputs)}" if _is_computed(x) else source.name(x) for x in leaves]
        source.add(
            f"if {{}}: {{}}(call, {{}}, [{', '.join(names)}])",
            OPEN,
            _tell_other_threads,
            trace.reads,
        )
        source.add(f"return {_spelt_out(source, nest.pack(result, itertools.count()), names)}")
        self.replay: Callable[[Call], Any] = source.function()
        if locks := locks_of(trace.writes):  # under which steps in several threads lose no update
            self.replay = functools.partial(holding, locks, self.replay)

    def _write_run(self, source: Source, trace: Trace, call: Call, floats: Sequence[Read]) -> None:
        inputs = [f"x{i}" for i in range(len(call.values))]
        if inputs:
            source.add(f"[{', '.join(inputs)}] = call.values")
        inputs += [f"{source.name(read.again)}()" for read in floats]
        inputs += [f"{source.name(variable)}._snapshot._value" for variable in trace.reads]
        used = ", ".join([inputs[i] for i in self.program.used])
        outputs = range(len(self.program.graph.outputs))
        source.add(f"outputs = {{}}.run([{used}])", self.program)
        source.add("if outputs is None: return NotImplemented")
        source.add(f"[{', '.join([f'y{i}' for i in outputs])}] = outputs")
        # The caller may write to its own arrays later.
        arrays = [isinstance(call.leaves[at], np.ndarray) for at in call.positions]
        if outside := ", ".join(itertools.compress(inputs, arrays)):
            for i in outputs:
                if i not in self.program.unshared:
                    source.add(f"y{i} = {{}}(y{i}, {outside})", _apart_from)

    def _write_outputs(
        self, source: Source, computed: list[Any], writes: int, gives_arrays: bool
    ) -> None:
        """Turn each output into what the function gave in its place."""
        outputs = self.program.graph.outputs
        for i, leaf in itertools.zip_longest(range(len(computed) + writes), computed):
            if type(leaf) is Number:
                source.add(f"y{i} = {{}}(y{i}).item()", np.asarray)
            elif type(leaf) is np.ndarray:
                source.add(f"y{i} = {{}}(y{i})", np.array)
            elif leaf is None or not gives_arrays:  # `wrap`, in half the time that a call takes
                source.add(
                    f"t = {{}}({{}}); t._value = y{i}; t.id = {{}}(); t._tapes = (); y{i} = t",
                    object.__new__,
                    Tensor,
                    next_id,
                )
            elif i not in self.program.unshared:
                source.add(f"y{i} = {{}}(y{i})", as_array)
            elif outputs[i].nbytes < buffers.LARGE:  # a small array is to serve again
                source.add(f"y{i} = y{i}.copy()" if outputs[i].shape else f"y{i} = y{i}[()]")

    def _write_assignments(
        self, source: Source, start: int, variables: list[Variable], update: Update | None
    ) -> None:
        names = [f"y{i}" for i in range(start, len(self.program.graph.outputs))]
        snapshots, operands = ", ".join(names[: len(variables)]), ", ".join(names[len(variables) :])
        if update:
            job = f"{source.name(functools.partial)}({{}}, {{}}, [{snapshots}])"
            source.add(f"{{}}([{operands}], {job})", update.run, _assign_all, variables)
        elif variables:
            source.add(f"{{}}({{}}, [{snapshots}])", _assign_all, variables)


def _spelt_out(source: Source, form: Any, names: list[str], depth: int = 0) -> str:
    """An expression that builds a nest, given its form: that nest, with positions in `names`."""
    kind = type(form)
    if kind is int:
        return str(names[form])
    if kind not in (dict, list, tuple) or depth == _DEEPEST:
        leaves = ", ".join([names[i] for i in nest.flatten(form)])
        return f"{source.name(nest.pack)}({source.name(form)}, [{leaves}])"
    children = form.values() if kind is dict else form
    parts = [f"{_spelt_out(source, x, names, depth + 1)}, " for x in children]
    if kind is dict:
        items = [f"{source.name(key)}: {part}" for key, part in zip(form, parts, strict=True)]
        return f"{{{''.join(items)}}}"
    return f"[{''.join(parts)}]" if kind is list else f"({''.join(parts)})"


def _met_rival(program: Any) -> Any:
    program.failure = "an argument is a tensor that it closes over"
    return NotImplemented


def _apart_from(output: Any, *arrays: Any) -> Any:
    for array in arrays:
        if np.may_share_memory(output, array):
            return output.copy()
    return output


def _tell_other_threads(call: Call, reads: list[Variable], leaves: list[Any]) -> None:
    if outputs := [x for x in leaves if type(x) is Tensor]:
        current().tell_strangers("gt.function", [*call.leaves, *reads], outputs)


def _assign_all(variables: list[Variable], snapshots: list[Tensor]) -> None:
    for listener in current().listeners:
        for variable, snapshot in zip(variables, snapshots, strict=True):
            listener.on_assign(variable, snapshot)
    swap_in(variables, snapshots)


def _is_computed(leaf: Any) -> bool:
    return type(leaf) in (Tensor, Number, np.ndarray)


def as_array(value: Any) -> Any:
    """A copy as NumPy would return it: an array, or a scalar if it has no axes."""
    array = np.array(value)
    return array if array.ndim else array[()]
