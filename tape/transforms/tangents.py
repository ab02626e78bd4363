"""Forward mode for one op, with no second copy of the calculus.

An op's kind says how its tangent follows from its kernel or from its gradient rule.
"""

from collections.abc import Sequence

import numpy as np

from gradtape.foreign_rules import run_foreign_rule
from gradtape.gradients.registry import Rule, positions_read, registry
from gradtape.gradients.table import conj
from gradtape.ops.dispatch import apply
from gradtape.ops.listeners import current
from gradtape.ops.op import OPS, Array, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.shapes import broadcast
from gradtape.ops.tensor import Tensor, is_trainable, unwrap, wrap
from gradtape.ops.values import as_tensor, cast, operand, zeros
from gradtape.plan import Plan
from gradtape.sweep import Sweep, as_tensors, conform
from gradtape.tape import Tape


def push_forward(op: ForwardOperation, tangents: Sequence[Array]) -> list[Array]:
    """The tangent of each output from those of the inputs. None stands for zero.

    The record holds plain values. As in the sweep, rules get tensors only if someone listens.
    """
    rule = registry.lookup(op.op_name)
    if rule.backward is None:
        return [None] * len(op.outputs)
    op = ForwardOperation(*op[:-1], tuple([tangent is not None for tangent in tangents]))
    record = op if current().plain else as_tensors(op)
    definition = OPS.get(op.op_name)
    # A rule that overrides a built-in one need not agree with the kernel.
    kind = definition.kind if definition and definition.foreign == rule.foreign else "other"

    results = None
    if tangent_rule := op.attrs.get("tangent_rule"):  # from custom_gradient
        results = tangent_rule(list(map(as_tensor, map(_or_zeros, tangents, record.inputs))))
        results = list(map(unwrap, results)) if current().plain else results
    elif rule.jvp:
        results = rule.jvp(record, *map(_or_zeros, tangents, record.inputs))
    elif definition and kind == "linear":
        results = _linear(definition, record, rule, tangents)
    elif definition and kind == "multilinear":
        results = _multilinear(definition, record, tangents)
    elif kind == "elementwise" and len(op.outputs) == 1:
        results = _elementwise(record, rule, tangents)
    if results is None:
        results = _by_transposing_twice(op, rule, tangents)

    results = results if isinstance(results, tuple | list) else [results]
    if len(results) != len(op.outputs):
        raise ValueError(
            f"The jvp of {op.op_name} returned {len(results)} values for {len(op.outputs)} outputs."
        )
    return list(map(_fitted, results, op.outputs))


def _or_zeros(tangent: Array, x: Array) -> Array:
    if tangent is not None:
        return tangent
    return zeros(x.shape, x.dtype) if hasattr(x, "dtype") else type(x)(0)


def _fitted(tangent: Array, output: Array) -> Array:
    if tangent is None or not is_trainable(output.dtype):
        return None
    tangent = operand(tangent)
    if tangent.dtype != output.dtype:
        tangent = cast(tangent, output.dtype)
    return tangent if tangent.shape == output.shape else broadcast(tangent, shape=output.shape)


def _linear(definition: Op, op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """A linear op is its own derivative. Integer inputs that its rule reads are indices."""
    read = positions_read(rule, op.needs)
    inputs = [
        x if i in read and not is_trainable(_dtype(x)) else _or_zeros(tangent, x)
        for i, (x, tangent) in enumerate(zip(op.inputs, tangents, strict=True))
    ]
    return apply(definition, inputs, op.attrs)


def _dtype(x: Array) -> np.dtype[np.generic]:
    return x.dtype if hasattr(x, "dtype") else np.dtype(type(x))


def _multilinear(definition: Op, op: ForwardOperation, tangents: Sequence[Array]) -> Array:
    """The product rule."""
    terms = [
        apply(definition, (*op.inputs[:i], tangent, *op.inputs[i + 1 :]), op.attrs)
        for i, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return sum(terms[1:], terms[0]) if len(op.outputs) == 1 else None


def _elementwise(op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """The Jacobian is diagonal, and so its own transpose: the gradient rule serves as it is."""
    (output,) = op.outputs
    is_complex = any(_dtype(x).kind == "c" for x in (output, *op.inputs))
    if is_complex and not hasattr(rule.backward, "formulas"):
        return None  # it may not be holomorphic
    total = None
    for i, tangent in enumerate(tangents):
        if tangent is None:
            continue
        only_this = ForwardOperation(*op[:-1], tuple([j == i for j in range(len(tangents))]))
        upstream = conj(_fitted(tangent, output))
        if rule.foreign:
            term = run_foreign_rule(only_this, rule, [upstream], not current().plain)[i]
        else:
            term = rule.backward(only_this, upstream)[i]  # type: ignore[misc]
        if term is None or term.shape != output.shape:
            return None  # the rule summed over a broadcast axis by itself
        total = conj(term) if total is None else total + conj(term)
    return total


def _by_transposing_twice(op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """Any gradient rule is linear in its upstream, so its own gradient there is the tangent."""
    was_plain = current().plain
    upstreams = [wrap(zeros(output.shape, output.dtype)) for output in op.outputs]
    tape = Tape()
    tape.open()
    try:
        for upstream in upstreams:
            tape.watch(upstream)
        gradients = Sweep(Plan([], [], [], registry)).contributions(as_tensors(op), rule, upstreams)
        pairs = [
            (as_tensor(conform(gradient, x)), tangent if type(tangent) is Tensor else wrap(tangent))
            for gradient, x, tangent in zip(gradients, op.inputs, tangents, strict=True)
            if gradient is not None and tangent is not None
        ]
    finally:
        tape.close()
    if rule.foreign and not op.attrs.get("linear"):
        _check_linear(tape, op)
    found = tape.compute_gradient([g for g, _ in pairs], upstreams, [t for _, t in pairs])
    tape.clear()
    return list(map(unwrap, found)) if was_plain else found


# The elementwise ops and reductions that are linear.
_LINEAR = {
    "Add",
    "Cast",
    "Conjugate",
    "Identity",
    "Imag",
    "Negative",
    "Real",
    "Subtract",
    "Sum",
    "Where",
}


def _check_linear(tape: Tape, op: ForwardOperation) -> None:
    """Refuse a user's rule that clips its upstream, say, or that runs only on plain arrays."""
    faults = [cut for cuts in tape.cuts.values() for cut in cuts]
    for name, *_, input_ids, _, _ in tape.producers.values():
        tracked = [each in tape.producers for each in input_ids]
        scales = (name == "Multiply" and not all(tracked)) or (name, tracked) == (
            "Divide",
            [True, False],
        )
        if name not in OPS and input_ids:
            faults.append("code that needs plain arrays")
        elif (
            name in OPS
            and OPS[name].kind in ("elementwise", "reduction")
            and not (scales or name in _LINEAR)
        ):
            faults.append(name)
    if faults:
        raise LookupError(
            f"Forward mode cannot be derived from the gradient rule of "
            f"{op.attrs.get('function_name', op.op_name)}, which passes its upstream through "
            f"{faults[0]}. Use reverse mode, or give the rule a jvp."
        )
