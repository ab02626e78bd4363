"""Tracing one backward pass, with every value that the tape saved as an input."""

from collections.abc import Collection

from gradtape.discarded import backward
from gradtape.graph.outline import BackwardPass
from gradtape.graph.program import Program
from gradtape.graph.trace import Trace
from gradtape.ops.listeners import current, using
from gradtape.ops.operation import ForwardOperation, Unsaved
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, next_id, wrap


def trace_backward(
    job: BackwardPass, lifted: Collection[int]
) -> tuple[list[Tensor | None], tuple[Program, list[int]] | None]:
    """The gradients, and a program for them with the position of each input in `job.values`.

    `lifted` are the positions of the Python numbers that may change.
    """
    tape, producers, values, targets, sources, seeds, given, work = job
    trace, positions, declared = Trace(), [], set()
    trace.keeps_rules_opaque = True
    places = iter(range(len(values)))

    def declare(tensor_id: int, tracked: bool) -> int:
        place = next(places)
        value = values[place]
        if type(value) is Unsaved or (type(value) in PYTHON_NUMBERS and place not in lifted):
            return tensor_id
        # What is the same untracked value twice today may be two values tomorrow.
        tensor_id = tensor_id if tracked else next_id()
        if tensor_id not in declared:
            declared.add(tensor_id)
            positions.append(place)
            trace.add_input(tensor_id, value)
        return tensor_id

    records = list(producers.values())
    input_ids = {
        op.output_ids: tuple([declare(i, i in producers) for i in op.input_ids]) for op in records
    }
    for op in records:
        for output_id in op.output_ids:
            declare(output_id, tracked=True)
    if given:
        seeds = [wrap(seed._value, declare(seed.id, tracked=False)) for seed in seeds]
    plan = tape.plan(targets, sources)
    operations = [
        ForwardOperation(*op[:4], input_ids[op.output_ids], *op[5:]) for op in plan.operations
    ]

    with using(current().plus(trace)):
        gradients = (work or backward)(plan._replace(operations=operations), seeds)
    if trace.doubt or trace.reads or trace.writes:
        return gradients, None
    trace.graph.outputs = [trace.value_of(each) for each in gradients if each is not None]
    program = Program(trace.graph, [values[place] for place in positions])
    del program.graph  # nobody will ask for its source, and a long tape's graph is large
    return gradients, (program, [positions[i] for i in program.used])
