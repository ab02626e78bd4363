"""Foresight: values for a loop that looks at its loss before it asks for the gradient.

By then the whole program has its inputs. So it runs early, on the guess that the loop will end as
it did before. If the guess holds, `gradient` finds its results waiting; if not, nothing is lost
but time, since the calls are still put off.
"""

from typing import Any

from gradtape.graph import hot
from gradtape.graph.backlog import Backlog
from gradtape.graph.ending import Ending
from gradtape.graph.script import GRADIENT, Step
from gradtape.ops.deferred import Deferred, Place
from gradtape.tape import Tape


def foresee(x: Deferred, step: Step, backlog: Backlog, tapes: list[Tape]) -> Any:
    """The value of one of the results so far, or None if the calls had better be made."""
    place = x._place
    if place not in backlog.held:
        if (endings := _endings_after_gradients(step)) is None:
            return None
        if place not in backlog.foreseen:
            backlog.foreseen = _early_values(place, endings, backlog, tapes) | backlog.foreseen
        backlog.held[place] = x  # so that it is among the program's results
    return backlog.foreseen[place]


def _endings_after_gradients(step: Step) -> list[Ending] | None:
    """The ways in which the script has ended; or None if more than gradients lies ahead."""
    start = step
    while step.after and type(step.after[0]) is not Ending:
        step = step.after[0]
        reads_new_input = tuple in map(type, step.operands)  # a seed, say
        if step.call[0] is not GRADIENT or reads_new_input:
            return None
    return None if step is start else [each for each in step.after if type(each) is Ending]


def _early_values(
    place: Place, endings: list[Ending], backlog: Backlog, tapes: list[Tape]
) -> dict[Place, Any]:
    """Some values, this one among them: from a program if one has it, or else from the ops."""
    for ending in endings:
        if ending.structure.compiled and place in ending.operands:
            if (values := hot.hot_tapes.replay(ending.structure, backlog.operands.inputs)) is None:
                break
            backlog.early_run = ending, values
            return dict(zip(ending.operands, values, strict=True))
    results = backlog.preview(tapes, {x._place for x in backlog.waiting()})
    return {each: result._value for each, result in results.items()}
