"""Second derivatives from one recording: sweep it under a new tape, then sweep both together.

Working from the records alone lets a repeating tape have both sweeps compiled as one program.
"""

from collections.abc import Sequence

from gradtape.curvature import with_curvatures
from gradtape.discarded import backward
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor, next_id, wrap
from gradtape.plan import Plan, downstream, seeds_for
from gradtape.tape import Tape
from gradtape.transforms.tape_jacobian import Block, all_blocks


def hessian_blocks(plan: Plan, targets: Sequence[Array], sources: Sequence[Array]) -> list[Block]:
    """The second derivatives of a plan's one scalar target, for each pair of sources."""
    return all_blocks(_gradient_plan(plan, targets, sources), sources, sources)


def hessian_times(
    plan: Plan, targets: Sequence[Array], sources: Sequence[Array], *directions: Tensor
) -> list[Block]:
    """A Hessian is symmetric, so weighting the gradient by a direction gives their product."""
    plan = _gradient_plan(plan, targets, sources)
    return backward(with_curvatures(plan, directions, Tape), directions)


def _gradient_plan(plan: Plan, targets: Sequence[Array], sources: Sequence[Array]) -> Plan:
    """The plan that leads from the sources to the gradient of the target."""
    tape = Tape()
    for (tensor_id,), source in zip(plan.sources, sources, strict=True):
        tape.watch(wrap(source, tensor_id))
    for op in plan.operations:
        for tensor_id, output in zip(op.output_ids, op.outputs, strict=True):
            tape.watch(wrap(output, tensor_id))
    watched, seeds = set(tape.producers), seeds_for(targets, None)
    tape.open()
    try:
        gradients = backward(with_curvatures(plan, seeds, Tape), seeds)
    finally:
        tape.close()
    operations = plan.operations + downstream(tape.producers, watched)[0]
    tape.clear()
    ids = [next_id() if gradient is None else gradient.id for gradient in gradients]
    return plan._replace(operations=operations, targets=ids)
