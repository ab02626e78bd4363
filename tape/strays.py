"""Work that a tape missed, and that would leave part of a gradient out.

A *stray* is a result that another thread or task computed from the tape's tensors. A gradient is
*half seen* if the tape recorded an inner tape's backward pass, but not all of its forward pass.
"""

import enum
import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from gradtape.ops.deferred import boundary_id
from gradtape.ops.escapes import escape_error
from gradtape.ops.listeners import Listener, current
from gradtape.ops.op import OPS, Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable
from gradtape.ops.variable import Variable
from gradtape.plan import Plan, downstream
from gradtape.workers import when_awaited

if TYPE_CHECKING:
    from gradtape.tape import Tape


class Claim(enum.IntEnum):
    """How surely a tensor that turns up in another thread is part of a tape's computation.

    A stray inherits the strongest claim on the inputs that it was computed from.
    """

    NONE = 0
    SHARED = 1  # a variable: any thread may evaluate the model while another trains it
    WATCHED = 2  # a watched tensor: a thread with tapes of its own may be using it too
    COMPUTED = 3  # the result of a recorded op
    CONVERTED = 4  # no tensor, but the moment at which a worker turned a stray into plain numbers


def note_strays(
    tape: "Tape", name: str, inputs: Sequence[Array], outputs: Sequence[Tensor], alone: bool
) -> None:
    """Mark what another thread computed from a tape's tensors, or refuse their escape there."""
    if name in OPS and not OPS[name].differentiable:
        return
    claim = max([_claim(tape, x) for x in inputs if isinstance(x, Tensor)], default=Claim.NONE)
    least = Claim.SHARED if not outputs and isinstance(inputs[0], Variable) else Claim.WATCHED
    if not outputs and claim >= (least if alone else Claim.COMPUTED):
        raise escape_error(name, "a tape in another thread or task")
    if not outputs and inputs[0].id in tape._strays:
        when_awaited(tape, partial(_note_conversion, boundary_id()))
    # Using a shared value elsewhere is fine, until the result comes back to a target.
    if claim >= (Claim.SHARED if alone else Claim.COMPUTED):
        for output in outputs:
            if is_trainable(output.dtype) and not tape.tracks(output):
                tape._strays[output.id] = claim
                tape._add_leaf(output.id)


def _note_conversion(moment: int, tape: "Tape") -> None:
    tape._strays[moment] = Claim.CONVERTED


def _claim(tape: "Tape", tensor: Tensor) -> Claim:
    if isinstance(tensor, Variable):
        return Claim.SHARED if tape._would_watch(tensor) else Claim.NONE
    if not tape.tracks(tensor):
        return Claim.NONE
    if (producer := tape.producers.get(tensor.id)) and producer.inputs:
        return Claim.COMPUTED
    if tensor.id in tape._strays:
        return tape._strays[tensor.id]
    is_snapshot = any(tensor.id in ids for ids in list(tape.variables.values()))
    return Claim.SHARED if is_snapshot else Claim.WATCHED


def refuse_strays(
    strays: dict[int, Claim], producers: dict[int, ForwardOperation], target_ids: Collection[int]
) -> None:
    """Raise if a target depends on a stray, since part of its gradient would be missing."""
    _, reached = downstream(producers, strays)
    if not reached.isdisjoint(target_ids):
        raise RuntimeError(
            "gradient got a target that was partly computed in another thread or task, which "
            "this tape does not record. Run that work with contextvars.copy_context().run, "
            "give it a tape of its own, or wrap its result in gt.stop_gradient."
        )
    moments = [moment for moment, claim in strays.copy().items() if claim is Claim.CONVERTED]
    if moments and not _may_hold_numbers(min(moments), producers).isdisjoint(target_ids):
        raise RuntimeError(
            "gradient got a target that may hold a worker's numbers. The `with` block waited for "
            "another thread, which computed with its variables and then called float(), math.* or "
            "np.asarray on the result. Run that work with contextvars.copy_context().run and keep "
            "it in tensors, or if it needs no gradient use t.item() or t.numpy() there."
        )


def _may_hold_numbers(moment: int, producers: dict[int, ForwardOperation]) -> set[int]:
    """The ids that depend on plain floats or new constants that an op read after some moment."""

    def is_suspect(x: Array, tensor_id: int) -> bool:
        is_floats = type(x) in (float, complex) or (hasattr(x, "dtype") and is_trainable(x.dtype))
        return is_floats and (tensor_id == NO_ID or (tensor_id > moment and tensor_id not in ops))

    ops = producers.copy()
    starts = {
        output_id
        for output_id, op in ops.items()
        if output_id > moment and any(map(is_suspect, op.inputs, op.input_ids))
    }
    return downstream(ops, starts)[1]


def note_half_seen(inner: "Tape", plan: Plan, gradients: Sequence[Tensor | None]) -> None:
    """Warn off each listener that missed an op on the way to an inner tape's targets."""
    found, comparable = [x for x in gradients if x is not None], math.inf
    for outer in reversed(current().active()):
        if outer.differentiates and outer is not inner and _missed(outer, plan, comparable):
            for gradient in found:
                outer.distrust(gradient)
        comparable = min(comparable, outer.hides_from)
        found = list(map(outer.passed_on, found))


def _missed(outer: Listener, plan: Plan, comparable: float) -> bool:
    leads_to_target = set(plan.targets)
    for op in reversed(plan.operations):
        if not leads_to_target.isdisjoint(op.output_ids):
            if op.output_ids[0] < comparable and outer.missed(op):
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
