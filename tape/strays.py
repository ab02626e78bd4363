"""Work that a tape missed, and that would leave part of a gradient out.

A *stray* is a result that another thread or task computed from the tape's tensors. A gradient is
*half seen* if the tape recorded an inner tape's backward pass, but not all of its forward pass.
"""

import enum
from collections.abc import Collection, Iterable

from gradtape.ops.operation import ForwardOperation
from gradtape.plan import Plan, downstream


class Claim(enum.IntEnum):
    """How surely a tensor that turns up in another thread is part of a tape's computation.

    A stray inherits the strongest claim on the inputs that it was computed from.
    """

    NONE = 0
    SHARED = 1  # a variable: any thread may evaluate the model while another trains it
    WATCHED = 2  # a watched tensor: a thread with tapes of its own may be using it too
    COMPUTED = 3  # the result of a recorded op


def refuse_strays(
    strays: Collection[int], producers: dict[int, ForwardOperation], target_ids: Iterable[int]
) -> None:
    """Raise if a target depends on a stray, since part of its gradient would be missing."""
    _, reached = downstream(producers, strays)
    if not reached.isdisjoint(target_ids):
        raise RuntimeError(
            "gradient got a target that was partly computed in another thread or task, which "
            "this tape does not record. Run that work with contextvars.copy_context().run, "
            "give it a tape of its own, or wrap its result in gt.stop_gradient."
        )


def missed_an_op(tracked: dict[int, int], inner: Plan) -> bool:
    """Whether an op on the way to an inner tape's targets read a tracked id, unrecorded."""
    leads_to_target, ids = set(inner.targets), tracked.keys()
    for op in reversed(inner.operations):
        if not leads_to_target.isdisjoint(op.output_ids):
            if ids.isdisjoint(op.output_ids) and not ids.isdisjoint(op.input_ids):
                return True
            leads_to_target.update(op.input_ids)
    return False


def refuse_half_seen(
    gradients: Collection[int], producers: dict[int, ForwardOperation], target_ids: Iterable[int]
) -> None:
    """Raise if a target depends on a half-seen gradient, whose derivative would lack terms."""
    _, reached = downstream(producers, gradients)
    if not reached.isdisjoint(target_ids):
        raise RuntimeError(
            "gradient got a target that depends on an inner tape's gradient, but this tape missed "
            "part of the inner forward pass. Enter it and call watch before that pass starts, or "
            "wrap the inner gradient in gt.stop_gradient."
        )
