"""Tracing a NaN or infinity in a result back to the op where it began.

Many are harmless: `where` drops the log of a negative number, and `exp` turns -inf into 0. So the
search starts from the result, and follows only the elements that reach it. The engine's probe for
discarded elements tells which those are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradtape.discarded import probe
from gradtape.explain import text
from gradtape.explain.records import Listing, Record, Value
from gradtape.explain.steps import Contribution, Step, Steps, unrecorded
from gradtape.gradients.registry import GradientRegistry
from gradtape.ops.op import OPS, Array
from gradtape.ops.tensor import is_trainable
from gradtape.plan import Plan

_SHOWN = 3  # elements that a message lists


class Fault(NamedTuple):
    """Where the first NaN or infinity that reaches a result was made."""

    record: Record | None  # None if it was there before any op ran
    message: str


def is_finite(array: Array) -> bool:
    """Whether all elements are finite, as far as is known: a value may not have been kept."""
    return not isinstance(array, np.ndarray | np.generic) or bool(np.isfinite(array).all())


def forward_fault(listing: Listing, plan: Plan) -> Fault | None:
    """The origin of a target that is not finite."""
    targets = [listing.values[each] for each in plan.targets if each in listing.values]
    target = next((x for x in targets if not is_finite(x.array)), None)
    if target is None:
        return None
    producers = {x.id: record for record in listing.records for x in record.outputs}
    value, bad, record = target, _worst(target.array), None
    while value.id in producers:
        record = producers[value.id]
        if any(x.array is None for x in record.inputs + record.outputs):
            return Fault(None, f"{target.name} is not finite. Record with debug=True to see why.")
        culprit = _bad_input(record, value, bad, plan.registry)
        if culprit is None:
            heading = f"{record.op_name} made {_kind(value.array, bad)} in the forward pass"
            break
        position, bad = culprit
        value = listing.stopped_value(record.stored.input_ids[position]) or record.inputs[position]
    else:
        heading = f"{value.name} held {_kind(value.array, bad)} before the tape read it"

    lines = [f"{heading}, and it reached the target {target.name}.", *_where(record)]
    operands = record.inputs if record and value in record.outputs else ()
    return Fault(
        record, "\n".join(lines + _elements(record, value.name, value.array, bad, operands))
    )


def _bad_input(
    record: Record, output: Value, bad: Array, registry: GradientRegistry
) -> tuple[int, Array] | None:
    """The position of an input, and its bad elements that flow into these of the output."""
    suspects = tuple(is_trainable(x.dtype) and not is_finite(x.array) for x in record.inputs)
    ids = tuple(range(-len(suspects), 0))  # constants have no ids of their own
    op = record.stored._replace(
        inputs=tuple(x.array for x in record.inputs),
        outputs=tuple(x.array for x in record.outputs),
        input_ids=ids,
        needs=suspects,
    )
    plan = Plan([op], [output.id], [[each] for each in ids], registry)
    try:
        flows = _reaching(plan, bad.astype(output.dtype))
    except LookupError:  # with no rule to ask, any element may matter
        flows = [True] * len(ids)
    found = [
        (position, mask)
        for position, array in enumerate(op.inputs)
        if suspects[position] and (mask := _worst(array, among=flows[position])).any()
    ]
    # A NaN always spreads, whereas an infinity beside it may be an innocent mask.
    return max(found, key=lambda each: np.isnan(op.inputs[each[0]][each[1]]).any(), default=None)


def _reaching(plan: Plan, seed: Array) -> list[Array]:
    """For each source, the elements that the target's nonzero elements depend on."""
    with unrecorded():
        found = probe(plan, [seed], thorough=True)
        return [
            not found.whole.isdisjoint(ids) or (marks is not None and marks != 0)
            for ids, marks in zip(plan.sources, found.results(), strict=True)
        ]


def backward_fault(steps: Steps) -> Fault | None:
    """The origin of a gradient that is not finite."""
    gradients = [None if x is None else x._value for x in steps.results]
    if all(map(is_finite, gradients)):
        return None
    for target, seed in zip(steps.plan.targets, steps.seeds, strict=True):
        if source := _spoilt_source(steps, gradients, target, seed):
            said = f"output_gradients held {_kind(seed, _worst(seed))}"
            return Fault(None, f"{said}, and it reached ∇{source}.")
    suspects = _suspects(steps)
    for step in steps.all:
        for each in step.contributions:
            if each.input.id not in suspects:
                continue
            if source := _spoilt_source(steps, gradients, each.input.id, each.total):
                return Fault(step.operation, _blame(step, each, source))
    return Fault(None, "A variable's gradient overflowed in the sum over the values it has held.")


def _suspects(steps: Steps) -> set[int]:
    """The values from which an unbroken chain of bad gradients leads to a source.

    Only these are probed, since a probe costs a whole sweep.
    """
    suspects = {each for ids in steps.plan.sources for each in ids}
    for step in reversed(steps.all):
        if any(x.input.id in suspects and not is_finite(x.value) for x in step.contributions):
            suspects.update(output.id for output in step.operation.outputs)
    return suspects


def _spoilt_source(steps: Steps, gradients: list[Array], at: int, gradient: Array) -> str | None:
    """The name of a source whose gradient is spoilt by the bad elements of this one."""
    if is_finite(gradient):
        return None
    bad = (~np.isfinite(gradient)).astype(gradient.dtype)
    flows = _reaching(steps.plan._replace(targets=[at]), bad)
    for ids, result, flow in zip(steps.plan.sources, gradients, flows, strict=True):
        if result is not None and np.any(flow & ~np.isfinite(result)):
            return next(steps.listing.values[i].name for i in ids if i in steps.listing.values)
    return None


def _blame(step: Step, contribution: Contribution, source: str) -> str:
    record, name = step.operation, f"∇{contribution.input.name}"
    array = contribution.value if contribution.raw is None else contribution.raw
    if is_finite(array):
        array = contribution.total
        heading = f"Adding up {name} overflowed at {record.op_name}"
    else:
        heading = f"The gradient rule of {record.op_name} made {_kind(array, _worst(array))}"
    operands = [
        Value(f"∇{x.name}", x.shape, x.dtype, upstream, x.id)
        for x, upstream in zip(record.outputs, step.upstreams, strict=True)
    ]
    lines = [f"{heading} in the backward pass, and it reached ∇{source}.", *_where(record)]
    lines.append(f"  {name} += {contribution.formula}")
    operands += dict.fromkeys([*record.inputs, *step.saved])
    return "\n".join(lines + _elements(record, name, array, _worst(array), operands))


def _worst(array: Array, among: Array = True) -> Array:
    """The NaNs among some elements, or else the infinities."""
    nans = np.isnan(array) & among
    return np.asarray(nans if nans.any() else np.isinf(array) & among)


def _kind(array: Array, bad: Array) -> str:
    return "NaN" if np.isnan(np.asarray(array)[bad]).any() else "an infinity"


def _where(record: Record | None) -> list[str]:
    if record is None:
        return []
    lines = [f"  #{record.number} {record.equation}"]
    if line := record.line:
        lines = [f'  File "{line.path}", line {line.number}', f"    {line.text}", *lines]
    return lines


def _elements(
    record: Record | None, name: str, array: Array, bad: Array, operands: Sequence[Value]
) -> list[str]:
    """The first few bad elements, each with the numbers that it was computed from."""
    operands = [x for x in dict.fromkeys(operands) if x.array is not None and not x.is_literal]
    aligned = (
        record is not None
        and record.op_name in OPS
        and OPS[record.op_name].kind == "elementwise"
        and array.shape == record.outputs[0].shape
    )
    lines = []
    places = np.argwhere(bad)
    for place in map(tuple, places[:_SHOWN].tolist()):
        line = f"  {name}{list(place) if place else ''} = {text.number(array[place])}"
        if aligned and operands:
            numbers = [text.number(np.broadcast_to(x.array, array.shape)[place]) for x in operands]
            line += ", from " + ", ".join(map("{0.name} = {1}".format, operands, numbers))
        lines.append(line)
    if len(places) > _SHOWN:
        lines.append(f"  and {len(places) - _SHOWN} more of its {array.size} elements")
    if operands and not aligned:
        lines.append(f"  from {', '.join(map(repr, operands))}")
    return lines
