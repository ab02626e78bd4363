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

import numpy as np

from gradtape.discarded import backward
from gradtape.gradients.degenerate import NUDGES, is_differentiated
from gradtape.ops.elementwise import select
from gradtape.ops.listeners import current, using
from gradtape.ops.matrices import holds_everywhere
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor, or_zeros, zeros
from gradtape.plan import Plan
from gradtape.sweep import as_tensors


def nudge_for(op: ForwardOperation) -> tuple[Tensor, Tensor] | None:
    """The value to nudge and its nudge, if a second derivative of this op needs a curvature."""
    if op.op_name not in NUDGES or not is_differentiated(wrap(op.outputs[0], op.output_ids[0])):
        return None
    with using(current().undifferentiated()):
        value, nudge = NUDGES[op.op_name](as_tensors(op))
        return None if holds_everywhere(nudge == 0) else (value, as_tensor(nudge))


def with_curvatures(plan: Plan, seeds: Sequence[Tensor], new_tape: Callable[[], Any]) -> Plan:
    """The plan, with a curvature in each record that needs one for a second derivative."""
    stack = current()
    if not stack.listeners:
        return plan
    found = {i: pair for i, op in enumerate(plan.operations) if (pair := nudge_for(op))}
    if not found:
        return plan
    values, nudges = map(list, zip(*found.values(), strict=True))

    def after_first(plan: Plan) -> Plan:
        operations = plan.operations[min(found) + 1 :]
        return plan._replace(operations=operations, sources=[[x.id] for x in values])

    # Only a third derivative needs to know what a curvature depends on.
    levels = sum([each.differentiates for each in stack.active()])
    curved, known = plan, [wrap(zeros(x.shape, x.dtype)) for x in values]
    try:
        # In a norm of norms each curvature depends on the next, so measure until they settle.
        for _ in found:
            with using(stack if levels > 1 else stack.undifferentiated()):
                changes = _hessian_times(nudges, after_first(curved), seeds, values, new_tape())
            curved = _with_attrs(plan, dict(zip(found, changes, strict=True)))
            with using(stack.undifferentiated()):
                pairs = zip(changes, known, strict=True)
                if all(holds_everywhere((a == b) | (a != a)) for a, b in pairs):
                    break
            known = changes
    except LookupError:  # a rule with no second derivative, which may never be asked for one
        return plan
    if any(map(is_differentiated, seeds)):
        hidden = _hidden_by_seeds(after_first(plan), seeds)
        changes = [select(mask, np.nan, x) for mask, x in zip(hidden, changes, strict=True)]
        return _with_attrs(plan, dict(zip(found, changes, strict=True)))
    return curved


def _with_attrs(plan: Plan, curvatures: dict[int, Tensor]) -> Plan:
    operations = list(plan.operations)
    for place, curvature in curvatures.items():
        op = operations[place]
        operations[place] = op._replace(attrs={**op.attrs, "curvature": curvature})
    return plan._replace(operations=operations)


def _hidden_by_seeds(plan: Plan, seeds: Sequence[Tensor]) -> list[Any]:
    """Where an upstream vanishes only because of the seeds, which may hold the rest of a square."""
    others = [
        wrap(np.sqrt(np.arange(x.size) % 97 + i + 2).reshape(x.shape).astype(x.dtype))
        for i, x in enumerate(seeds)
    ]
    with using(current().undifferentiated()):
        pairs: Any = zip(backward(plan, seeds), backward(plan, others), strict=True)
        return [False if given is None else (given == 0) & (other != 0) for given, other in pairs]


def _hessian_times(
    nudges: list[Tensor], plan: Plan, seeds: Sequence[Tensor], values: list[Tensor], tape: Any
) -> list[Tensor]:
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
    changes = zip(values, backward(both, [nudge for _, nudge in pairs]), strict=True)
    return [or_zeros(change, value.shape, value) for value, change in changes]
