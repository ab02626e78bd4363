"""`Ending`: the last step of a script, where all its calls become one program."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from gradtape.graph import hot
from gradtape.graph.backlog import Backlog
from gradtape.graph.outline import Structure
from gradtape.graph.program import Program
from gradtape.graph.script import Call, Step
from gradtape.graph.trace import Trace
from gradtape.ops.deferred import Deferred, Place
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, next_id
from gradtape.tape import Tape
from gradtape.why_none import Wiring


class Ending(Step):
    """No tape is left to ask for a gradient. The operands are the results that somebody holds."""

    __slots__ = ("_ids", "_wirings", "structure")

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        # Some sightings went into noticing the loop, and one into learning its script.
        self.structure = Structure(None, hot.REPEATS, hot.SIGHTINGS_TO_DEFER + 1)

    def replay(self, backlog: Backlog, waiting: list[Deferred]) -> Callable[..., Wiring] | None:
        """Give the results their values, if there is a program and it holds for these inputs.

        The tapes then have no records. What is returned tells how one of them would be wired.
        """
        ending, values = backlog.early_run or (None, None)
        if ending is not self:
            values = hot.hot_tapes.replay(self.structure, backlog.operands.inputs)
        if values is None:
            return None
        ids = list(backlog.operands.known)
        for x, value in zip(waiting, values, strict=True):
            ids.append(tensor_id := next_id())
            x.become(backlog.foreseen.get(x._place, value), tensor_id)
        return functools.partial(_wiring, self._wirings, self._ids, ids)

    def compile(
        self,
        backlog: Backlog,
        waiting: list[Deferred],
        tapes: list[Tape],
        perform: Callable[..., list[Wiring]],
    ) -> None:
        """Have `perform(inputs, trace)` make the calls, and keep the program."""
        inputs, ids = list(backlog.operands.inputs), list(backlog.operands.known)
        trace, positions = Trace(), []
        earlier = [(set(tape.producers), copy.deepcopy(tape.cuts)) for tape in tapes]
        new = [x for step in backlog.steps for x in step.operands if type(x) not in (Place, int)]
        for position, description in enumerate(new):
            if description is int or description is float:
                inputs[position] = Number(inputs[position])
            if type(description) not in (str, list):  # a setting, or a variable as a source
                trace.add_input(inputs[position].id, inputs[position]._value)
                positions.append(position)
        wirings = perform(inputs, trace)
        if trace.doubt or trace.reads or trace.writes:
            return
        self._ids = ids + [x.id for x in waiting]
        # What a tape knew beforehand did not come from the script, and may differ next time.
        self._wirings = [each.without(*known) for each, known in zip(wirings, earlier, strict=True)]
        trace.graph.outputs = list(map(trace.value_of, waiting))
        program = Program(trace.graph, [inputs[position]._value for position in positions])
        del program.graph  # nobody will ask for its source, and a long tape's graph is large
        used = [positions[i] for i in program.used]
        hot.hot_tapes.keep(self.structure, program, functools.partial(_values, used))


def _values(positions: list[int], inputs: list[Any]) -> list[Any]:
    return [x._value if isinstance(x, Tensor) else x for x in map(inputs.__getitem__, positions)]


def _wiring(
    traced: list[Wiring], traced_ids: list[int], ids: list[int], number: int, tape: Tape
) -> Wiring:
    wiring = Wiring(tape)
    wiring.add_records_of(traced[number], dict(zip(traced_ids, ids, strict=True)))
    return wiring
