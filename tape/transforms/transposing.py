"""The tangent of any op from its gradient rule alone, where its kind offers no quicker way."""

from collections.abc import Sequence

from gradtape.discarded import MOVING
from gradtape.gradients.registry import Rule, registry
from gradtape.ops.indexing import Piece, scatter
from gradtape.ops.listeners import current
from gradtape.ops.op import OPS, Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.ops.values import as_tensor, zeros
from gradtape.plan import Plan
from gradtape.sweep import Sweep, as_tensors, conform
from gradtape.tape import Tape


def run_rule(op: ForwardOperation, rule: Rule, upstreams: list[Array]) -> Sequence[Array]:
    """What an op's gradient rule gives each input, as in a sweep."""
    return Sweep(Plan([], [], [], registry)).contributions(op, rule, upstreams)


def by_transposing_twice(op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """Any gradient rule is linear in its upstream, so its own gradient there is the tangent."""
    was_plain = current().plain
    upstreams = [wrap(zeros(output.shape, output.dtype)) for output in op.outputs]
    targets, seeds = [], []
    tape = Tape()
    tape.open()
    try:
        for upstream in upstreams:
            tape.watch(upstream)
        gradients = run_rule(as_tensors(op), rule, upstreams)
        for gradient, x, tangent in zip(gradients, op.inputs, tangents, strict=True):
            if gradient is not None and tangent is not None:
                gradient = scatter([gradient], x.shape) if type(gradient) is Piece else gradient
                targets.append(as_tensor(conform(gradient, x)))
                seeds.append(tangent if isinstance(tangent, Tensor) else wrap(tangent))
    finally:
        tape.close()
    try:
        if rule.foreign:
            _check_linear(tape, op)
        found = tape.compute_gradient(targets, upstreams, seeds)
    finally:
        tape.clear()
    return list(map(unwrap, found)) if was_plain else found


class OpaqueRule(LookupError):
    """A rule runs only on plain arrays, so it cannot be transposed."""


def _check_linear(tape: Tape, op: ForwardOperation) -> None:
    """Refuse a user's rule that clips its upstream, say, or that runs only on plain arrays."""
    faults = [cut for cuts in tape.cuts.values() for cut in cuts]
    is_opaque = False
    for step in tape.producers.values():
        name, tracked = step.op_name, [each in tape.producers for each in step.input_ids]
        if name not in OPS:
            is_opaque |= bool(tracked)
        elif name == "Multiply" or OPS[name].kind == "multilinear":
            faults += [name] * (sum(tracked) > 1)
        elif name == "Divide":
            faults += [name] * tracked[1]
        elif OPS[name].kind in ("elementwise", "reduction") and name not in MOVING:
            faults.append(name)
    if is_opaque or faults:
        reason = (
            "runs only on plain arrays" if is_opaque else f"applies {faults[0]} to its upstream"
        )
        raise (OpaqueRule if is_opaque else LookupError)(
            "Forward mode cannot be derived from the gradient rule of "
            f"{op.attrs.get('function_name', op.op_name)}, which {reason}. Use reverse mode, or "
            "give the rule a jvp."
        )
