"""A large model's update, which a compiled step does last, and in place.

A graph's new values for its variables are outputs, so that a failed replay changes nothing. For
weights and slots that means a second copy of each. But an optimiser's update cannot fail. If
nothing in the step reads its results, the graph need only give the gradients.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gradtape.graph.graph import Graph, Value
from gradtape.ops.listeners import current
from gradtape.ops.variable import Variable


class Update(NamedTuple):
    """An assignment in a trace that can also be done where the variables lie."""

    # run(operands, also) does it, together with the job `also` or not at all.
    run: Callable[[Sequence[Any], Callable[[], None]], None]
    operands: list[Value]
    writes: dict[Variable, Value]
    end: int  # how many nodes the graph had after it


def tracing_alone() -> Any:
    """The trace that listens here, if nobody else has to hear of an update."""
    heard = [each for each in current().active() if each.differentiates or not each.passive]
    return heard[0] if len(heard) == 1 and hasattr(heard[0], "updates") else None


def last_update(
    updates: list[Update], graph: Graph, writes: dict[Variable, Value], results: Collection[Value]
) -> Update | None:
    """The largest of the updates whose results are final, and that nothing else needs."""

    def can_wait(update: Update) -> bool:
        read = {x for node in graph.nodes[update.end :] for x in node.inputs}
        read.update(results, graph.guards, [x for v, x in writes.items() if v not in update.writes])
        is_final = all(writes[variable] is x for variable, x in update.writes.items())
        return is_final and read.isdisjoint(update.writes.values())

    def nbytes(update: Update) -> int:
        return sum([x.nbytes for x in update.writes.values()])

    return max(filter(can_wait, updates), key=nbytes, default=None)
