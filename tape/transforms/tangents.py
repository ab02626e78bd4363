"""Forward mode for one op, with no second copy of the calculus.

An op's kind says how its tangent follows from its kernel or from its gradient rule.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from gradtape.curvature import nudge_for
from gradtape.foreign_rules import run_foreign_rule
from gradtape.gradients.degenerate import LENGTHS
from gradtape.gradients.registry import Rule, registry
from gradtape.ops import nest
from gradtape.ops.dispatch import apply, run_kernel
from gradtape.ops.elementwise import select
from gradtape.ops.listeners import current
from gradtape.ops.op import OPS, Array, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import summed
from gradtape.ops.shapes import broadcast
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable, unwrap, wrap
from gradtape.ops.values import cast, operand, zeros
from gradtape.plan import Plan
from gradtape.saving import positions_read
from gradtape.sweep import as_tensors
from gradtape.transforms.transposing import OpaqueRule, by_transposing_twice, run_rule


def sweep_forward(plan: Plan, tangents: dict[int, Array]) -> list[Array]:
    """The tangents of a plan's targets, from those of its sources, which are given by id."""
    last_reader = {input_id: op for op in plan.operations for input_id in op.input_ids}
    on_arrays = current().plain
    for op in plan.operations:
        given, quick = list(map(tangents.get, op.input_ids)), None
        if False in op.needs:  # a source counts only for the ops that ran after it was watched
            given = [x if needed else None for x, needed in zip(given, op.needs, strict=True)]
        if all(map(operator.is_, given, repeat(None))):
            continue
        if on_arrays and len(op.outputs) == 1:
            definition, rule = OPS[op.op_name], registry.lookup(op.op_name)
            quick = quick_tangent(definition, rule, op.inputs + op.outputs, given, op.attrs)
        found = push_forward(op, given) if quick is None else [quick]
        tangents.update(zip(op.output_ids, found, strict=True))
        for input_id in op.input_ids:
            if last_reader[input_id] is op and input_id not in plan.targets:
                tangents.pop(input_id, None)
    return list(map(tangents.get, plan.targets))


def push_forward(op: ForwardOperation, tangents: Sequence[Array]) -> list[Array]:
    """The tangent of each output from those of the inputs. None stands for zero.

    The record holds plain values. As in the sweep, rules get tensors only if someone listens.
    """
    rule = registry.lookup(op.op_name)
    if rule.backward is None:
        return [None] * len(op.outputs)
    op = op._replace(needs=tuple([tangent is not None for tangent in tangents]))
    if op.op_name in LENGTHS and nudge_for(op):  # what follows is yet to come: see `curvature`
        unknown = np.full(op.outputs[0].shape, np.nan, op.outputs[0].dtype)
        op = op._replace(attrs={**op.attrs, "curvature": unknown})
    record = op if current().plain else as_tensors(op)
    definition = OPS.get(op.op_name)

    results = None
    if rule.jvp or op.attrs.get("tangent_rule"):
        results = _explicit(record, rule, list(map(_or_zeros, tangents, record.inputs)))
    elif definition and definition.foreign == rule.foreign:  # an override need not suit the kind
        results = _by_kind(definition, record, rule, tangents)
    if results is None:
        results = by_transposing_twice(op, rule, tangents)
    return list(
        map(fitted, results if isinstance(results, tuple | list) else [results], op.outputs)
    )


def quick_tangent(
    op: Op, rule: Rule | None, values: Sequence[Array], tangents: Sequence[Array], attrs: Any
) -> Array:
    """A built-in op's tangent on plain arrays, or None if its kind has no quick way to that.

    `values` are the inputs followed by the one output.
    """
    short_cut, output = _short_cut_for(op, rule), values[-1]
    tangent = short_cut and short_cut(values, tangents, attrs)
    if tangent is None or (tangent.shape == output.shape and tangent.dtype is output.dtype):
        return tangent
    return fitted(tangent, output)


@functools.lru_cache(1024)
def _short_cut_for(op: Op, rule: Any) -> Callable[..., Array] | None:
    if rule is None or rule.foreign or rule.jvp or rule.backward is None:
        return None
    if hasattr(rule.backward, "formulas"):
        return functools.partial(_by_table, _row(rule))
    if _kind_of(op) == "linear":
        return lambda _, tangents, attrs: None if tangents[1:] else run_kernel(op, tangents, attrs)
    if op.kind == "multilinear":
        return functools.partial(_product_rule, functools.partial(run_kernel, op))
    return None


def _kind_of(op: Op) -> str:
    return "linear" if op.name == "Sum" else op.kind


def _by_kind(definition: Op, op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    kind = _kind_of(definition)
    if kind == "linear":
        return _linear(definition, op, rule, tangents)
    if len(op.outputs) > 1:
        return None
    if kind == "multilinear":
        return _product_rule(functools.partial(apply, definition), op.inputs, tangents, op.attrs)
    if hasattr(rule.backward, "formulas") and not rule.foreign:
        return _by_table(_row(rule), op.inputs + op.outputs, tangents, op.attrs)
    if any(_dtype(x).kind == "c" for x in op.inputs + op.outputs):
        return None  # it may not be holomorphic
    if kind == "elementwise":
        return _elementwise(op, rule, tangents)
    if kind == "reduction" and not rule.foreign:
        return _reduction(op, rule, *tangents)
    return None


def _dtype(x: Array) -> np.dtype[np.generic]:
    return x.dtype if hasattr(x, "dtype") else np.dtype(type(x))


def _or_zeros(tangent: Array, x: Array) -> Array:
    if tangent is not None:
        return tangent
    return zeros(x.shape, x.dtype) if hasattr(x, "dtype") else type(x)(0)


def fitted(tangent: Array, output: Array) -> Array:
    """A tangent in the shape and dtype of its value, or None if that can have none."""
    if tangent is None or not is_trainable(output.dtype):
        return None
    tangent = operand(tangent)
    if tangent.dtype != output.dtype:
        tangent = cast(tangent, output.dtype)
    return tangent if tangent.shape == output.shape else broadcast(tangent, shape=output.shape)


def _linear(definition: Op, op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """A linear op is its own derivative. Integer inputs that its rule reads are indices."""
    read = positions_read(rule, op.needs)
    indices = [i in read and not is_trainable(_dtype(x)) for i, x in enumerate(op.inputs)]

    def run(tangents: Sequence[Array]) -> Sequence[Array]:
        parts = zip(op.inputs, tangents, indices, strict=True)
        inputs = [x if is_index else _or_zeros(tangent, x) for x, tangent, is_index in parts]
        results = apply(definition, inputs, op.attrs)
        return results if isinstance(results, tuple) else (results,)

    if not (rule.foreign and any(indices)):
        return run(tangents)
    # A user's op may have been handed an integer as data, which must not reach the tangent.
    pairs = zip(run(tangents), run([None] * len(tangents)), strict=True)
    return [x - offset if is_trainable(x.dtype) else None for x, offset in pairs]


def _product_rule(
    product: Callable[..., Array], values: Sequence[Array], tangents: Sequence[Array], attrs: Any
) -> Array:
    """The tangent of a multilinear op: the op with one input swapped for its tangent, summed."""
    total = None
    for i, tangent in enumerate(tangents):
        if tangent is not None:
            inputs = list(values[: len(tangents)])
            inputs[i] = tangent
            total = product(inputs, attrs) if total is None else total + product(inputs, attrs)
    return total


def _by_table(row: Any, values: Sequence[Array], tangents: Sequence[Array], attrs: Any) -> Array:
    """The tangent from a row of the table of derivatives, given the inputs and then the output.

    Each formula scales what it is handed by a slope, which serves in both directions.
    """
    dtype, total = values[-1].dtype, None
    for (formula, positions), tangent in zip(row, tangents, strict=False):  # some may be optional
        if tangent is None:
            continue
        if formula is None:
            return None  # the gradient rule explains
        if tangent.dtype is not dtype and tangent.dtype != dtype:
            tangent = cast(tangent, dtype)
        if attrs and formula.__code__.co_kwonlyargcount:
            formula = functools.partial(formula, **attrs)
        term = formula(tangent, *map(values.__getitem__, positions))
        total = term if total is None else total + term
    return total


@functools.lru_cache(1024)
def _row(rule: Any) -> list[tuple[Any, Any]]:
    """For each input: its formula, and the positions of what that reads."""
    return [(formula, rule.saves[i]) for i, formula in enumerate(rule.backward.formulas)]


def _elementwise(op: ForwardOperation, rule: Rule, tangents: Sequence[Array]) -> Array:
    """The Jacobian is diagonal, and so its own transpose: the gradient rule serves as it is."""
    (output,) = op.outputs
    if rule.foreign:
        try:  # this way notices a rule that is not linear in its upstream
            return by_transposing_twice(_on_arrays(op), rule, tangents)
        except OpaqueRule:
            pass
    terms = []
    for i, tangent in enumerate(tangents):
        if tangent is not None:
            only_this = op._replace(needs=tuple([j == i for j in range(len(tangents))]))
            terms.append(run_rule(only_this, rule, [fitted(tangent, output)])[i])
    if any(term is None or term.shape != output.shape for term in terms):
        return None  # the rule summed over a broadcast axis by itself
    return sum(terms[1:], terms[0])


def _reduction(op: ForwardOperation, rule: Rule, tangent: Array) -> Array:
    """Each element reaches one result, so an upstream of ones gives every slope."""
    (output,) = op.outputs
    (slopes,) = run_rule(op, rule, [np.ones(output.shape, output.dtype)])
    terms = select(slopes != 0, slopes * tangent, 0) if rule.discards else slopes * tangent
    return summed(terms, axis=op.attrs["axis"], keepdims=op.attrs["keepdims"])


def _on_arrays(op: ForwardOperation) -> ForwardOperation:
    return op._replace(inputs=tuple(map(unwrap, op.inputs)), outputs=tuple(map(unwrap, op.outputs)))


def _explicit(op: ForwardOperation, rule: Rule, tangents: list[Array]) -> Array:
    """Run a forward rule that somebody wrote. A user's gets the guards of a gradient rule."""

    def jvp(op: ForwardOperation, *tangents: Array) -> Array:
        return rule.jvp(op, *tangents) if rule.jvp else run_attached(op, "tangent_rule", tangents)

    if not rule.foreign:
        results = jvp(op, *tangents)
        return nest.map_leaves(unwrap, results) if current().plain else results
    # A forward rule has the form of a gradient rule for the op with its two sides exchanged.
    arrays = [x for x in op.inputs if hasattr(x, "dtype")]
    numbers = [None if hasattr(x, "dtype") else x for x in op.inputs]
    bare = op._replace(inputs=(), outputs=())

    def backward(mirror: ForwardOperation, *tangents: Array) -> Array:
        each = iter(mirror.outputs)
        inputs = tuple([next(each) if number is None else number for number in numbers])
        return jvp(bare._replace(inputs=inputs, outputs=mirror.inputs), *tangents)

    name = f"forward mode for {op.attrs.get('function_name', op.op_name)}"
    needs = tuple([is_trainable(output.dtype) for output in op.outputs])
    attrs = {**op.attrs, "function_name": name}
    ids = op.output_ids, (NO_ID,) * len(arrays)
    mirror = ForwardOperation(name, op.outputs, tuple(arrays), attrs, *ids, needs)
    return run_foreign_rule(mirror, replace(rule, backward=backward), tangents, not current().plain)


def run_attached(op: ForwardOperation, name: str, values: Sequence[Array]) -> list[Array]:
    """Run a rule that came with one call of a function. Such rules always get tensors."""
    if not current().plain and op.attrs.get("opaque"):
        raise TypeError("The rule uses values made in plain NumPy, so it runs as an opaque op.")
    tensors = [x if isinstance(x, Tensor) else wrap(np.asarray(x)) for x in values]
    return list(op.attrs[name](tensors))
