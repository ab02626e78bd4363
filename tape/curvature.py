"""Second derivatives through a norm at the origin, and through tied eigenvalues.

`norm(x)**2` is smooth at 0 though the norm is not, and `sum(eigvalsh(a)**2)` is smooth at a tie
though each eigenvalue is not. There the chain rule meets upstream / norm, or the difference of two
upstreams over that of their eigenvalues, as 0 / 0. By L'Hôpital's rule the limit is how fast the
upstream changes with the value. No rule can see that, so it is measured here, by a sweep of a
sweep, and handed to the rule as the attr `curvature`. Programs that meet no such point, or whose
gradient nobody differentiates, sweep only once.
"""

from collections.abc import Callable, Sequence
from typing import Any

from gradtape.discarded import backward
from gradtape.gradients.degenerate import NUDGES, is_differentiated
from gradtape.ops.listeners import current, using
from gradtape.ops.matrices import holds_everywhere
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor, zeros
from gradtape.plan import Plan
from gradtape.sweep import as_tensors


def with_curvatures(plan: Plan, seeds: Sequence[Tensor], new_tape: Callable[[], Any]) -> Plan:
    """The plan, with a curvature in each record that needs one for a second derivative."""
    stack = current()
    # A seed that is differentiated may depend on the values in ways that the plan does not show.
    if not stack.listeners or any(map(is_differentiated, seeds)):
        return plan
    places, values, nudges = [], [], []
    for place, op in enumerate(plan.operations):
        if op.op_name in NUDGES and is_differentiated(wrap(op.outputs[0], op.output_ids[0])):
            with using(stack.undifferentiated()):
                value, nudge = NUDGES[op.op_name](as_tensors(op))
                if not holds_everywhere(nudge == 0):
                    places.append(place)
                    values.append(value)
                    nudges.append(as_tensor(nudge))
    if not places:
        return plan

    operations = list(plan.operations)
    rest = plan._replace(operations=operations[places[0] + 1 :], sources=[[x.id] for x in values])
    try:
        with using(stack.undifferentiated()):
            changes = _hessian_times(nudges, rest, seeds, values, new_tape())
    except LookupError:  # a rule with no second derivative, which may never be asked for one
        return plan
    for place, value, change in zip(places, values, changes, strict=True):
        curvature = zeros(value.shape, value.dtype) if change is None else change
        op = operations[place]
        operations[place] = op._replace(attrs={**op.attrs, "curvature": curvature})
    return plan._replace(operations=operations)


def _hessian_times(
    nudges: list[Tensor], plan: Plan, seeds: Sequence[Tensor], values: list[Tensor], tape: Any
) -> list[Tensor | None]:
    """How the upstreams of the values, which are the plan's sources, change along the nudges."""
    saved = values + [
        wrap(output, tensor_id)
        for op in plan.operations
        for output, tensor_id in zip(op.outputs, op.output_ids, strict=True)
    ]
    tape.open()
    try:
        for tensor in saved:
            tape.watch(tensor)
        found = zip(backward(plan, seeds), nudges, strict=True)
    finally:
        tape.close()
    pairs = [(upstream, nudge) for upstream, nudge in found if upstream is not None]
    sweep = tape.plan([upstream for upstream, _ in pairs], saved)
    both = plan._replace(operations=plan.operations + sweep.operations, targets=sweep.targets)
    return backward(both, [nudge for _, nudge in pairs])
