"""Running a rule from outside the library: guard what goes in, and check what comes out."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from gradtape.gradients.registry import OPAQUE_RULE, Rule
from gradtape.ops.dispatch import Relay, apply
from gradtape.ops.listeners import Exit, current, using
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.operation import NO_ATTRS, ForwardOperation, Unsaved, new_record, unsaved
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, wrap
from gradtape.ops.user_ops import own_copy, protected
from gradtape.ops.values import as_tensor, zeros

# The attrs of a hot tape's `custom_gradient` records, in order. Each call brings a new rule in
# them, so the compiled pass knows a rule only by its place here.
CUSTOM_CALLS: ContextVar[Sequence[Attrs]] = ContextVar("custom_calls", default=())


def run_foreign_rule(
    op: ForwardOperation, rule: Rule, upstreams: Sequence[Array], on_tensors: bool
) -> list[Array]:
    """One checked gradient, or None, for each input."""
    if not on_tensors:
        return _on_arrays(op, rule, upstreams)
    stack = current()
    if any(listener.keeps_rules_opaque for listener in stack.listeners):
        return as_opaque_op(op, rule, upstreams, keep_none=True)
    try:
        with using(stack.plus(NoExits())):
            tensors = [None if each is None else as_tensor(each) for each in upstreams]
            return _checked(op, rule.backward(op, *tensors))  # type: ignore[misc]
    except Exception:
        # It calls SciPy, say. If the fault is the rule's own, it shows again below.
        if op.attrs.get("in_vmap"):  # a custom_gradient there has tried plain arrays already
            raise
    return as_opaque_op(op, rule, upstreams)


def _on_arrays(op: ForwardOperation, rule: Rule, upstreams: Sequence[Array]) -> list[Array]:
    guarded = op
    if op.op_name != "CustomGradient":  # whose rule gets tensors, which need no protection
        values = tuple(map(protected, op.inputs)), tuple(map(protected, op.outputs))
        guarded = new_record(ForwardOperation, (op.op_name, *values, *op[3:]))
        upstreams = list(map(protected, upstreams))
    try:
        result = rule.backward(guarded, *upstreams)  # type: ignore[misc]
    except Exception as error:
        error.add_note(f"This happened in the gradient rule of {_name(op)}.")
        if "read-only" in str(error):
            error.add_note("A rule may not write to its arguments: use g = g * x for g *= x.")
        raise
    return [each if each is None else each._value for each in _checked(op, result)]


def as_opaque_op(
    op: ForwardOperation, rule: Rule, upstreams: Sequence[Array], keep_none: bool = False
) -> list[Array]:
    """Run a rule on plain arrays, as one op that listeners see but cannot differentiate.

    A gradient of None becomes zeros. With `keep_none` it stays None, and the op refuses a later
    run in which the rule gives other inputs a gradient.
    """
    places = [i for i, attrs in enumerate(CUSTOM_CALLS.get()) if attrs is op.attrs]
    is_hot_call = keep_none and bool(places)
    values = [*op.inputs, *op.outputs]
    if is_hot_call:  # whose rule holds the values that it needs
        values = [unsaved(x.shape, x.dtype) for x in values]
    values += upstreams
    present = [i for i, x in enumerate(values) if x is not None and type(x) is not Unsaved]
    wanted = [i for i, needed in enumerate(op.needs) if needed]
    inputs_end, outputs_end = len(op.inputs), len(op.inputs) + len(op.outputs)
    # The kernel may outlive this pass, so it must not hold on to the values.
    gaps = [x if type(x) is Unsaved else None for x in values]
    record = op._replace(inputs=(), outputs=(), attrs=NO_ATTRS if is_hot_call else op.attrs)
    given: dict[int, bool] = {}

    def kernel(*arrays: Array) -> tuple[Array, ...]:
        filled: list[Array] = list(gaps)
        for i, array in zip(present, arrays, strict=True):
            filled[i] = array
        inputs, outputs = tuple(filled[:inputs_end]), tuple(filled[inputs_end:outputs_end])
        attrs = CUSTOM_CALLS.get()[places[0]] if is_hot_call else record.attrs
        plain = new_record(ForwardOperation, (record.op_name, inputs, outputs, attrs, *record[4:]))
        with using(current().for_arrays()):
            gradients = _on_arrays(plain, rule, filled[outputs_end:])
        results = []
        for i in wanted:
            found = gradients[i]
            if keep_none and given.setdefault(i, found is not None) != (found is not None):
                raise LookupError(f"The gradient rule of {_name(plain)} gives None only at times.")
            results.append(zeros(filled[i].shape, filled[i].dtype) if found is None else found)
        return tuple(results)

    # A custom_gradient's rule is a closure, with inputs that are hidden from this op.
    name, is_closure = _name(op) + OPAQUE_RULE, "rule" in op.attrs and not is_hot_call
    forms = [unsaved(values[i].shape, values[i].dtype) for i in wanted]
    opaque = Op(name, kernel, shape=lambda *_: forms, foreign=True, stateful=is_closure)
    results = apply(opaque, [values[i] for i in present], {})
    by_input = dict(zip(wanted, results if isinstance(results, tuple) else (results,), strict=True))
    return [by_input.get(i) if given.get(i, True) else None for i in range(inputs_end)]


class NoExits(Relay):
    """Refuses `.item()` and its kin, which inside a rule would zero a higher derivative."""

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if how == "explicit":
            raise TypeError(f"A gradient rule called {call}.")


def _name(op: ForwardOperation) -> str:
    return str(op.attrs.get("function_name", op.op_name))


def _checked(op: ForwardOperation, result: Any) -> list[Array]:
    count = len(op.inputs)
    gradients = list(result) if isinstance(result, (tuple, list)) else [result]
    if "list_lengths" in op.attrs:
        gradients = [x for each in gradients for x in (each if type(each) is list else [each])]
    if len(gradients) != count:
        raise ValueError(
            f"The gradient rule of {_name(op)} returned {len(gradients)} values for {count} "
            "inputs. Return one for each input, with None for any that has no gradient."
        )
    return [
        _checked_one(op, i, gradient) if op.needs[i] and gradient is not None else None
        for i, gradient in enumerate(gradients)
    ]


def _checked_one(op: ForwardOperation, i: int, gradient: Any) -> Tensor:
    like = op.inputs[i]
    if type(gradient) in PYTHON_NUMBERS:
        gradient = np.asarray(gradient, np.result_type(gradient, like.dtype))
    if not isinstance(gradient, Tensor):
        gradient = wrap(own_copy(gradient, f"The gradient rule of {_name(op)}"))
    if gradient._value.shape == like.shape and gradient._value.dtype == like.dtype:
        return gradient  # type: ignore[no-any-return]

    said = f"The gradient rule of {_name(op)} returned"
    broadcasts = op.op_name in OPS and OPS[op.op_name].kind == "elementwise"
    if gradient.shape != like.shape and not (broadcasts and gradient.shape == op.outputs[0].shape):
        raise ValueError(
            f"{said} shape {gradient.shape} for input {i}, which has shape {like.shape}. Return "
            'the shape of the input; if the op broadcasts, register it with kind="elementwise".'
        )
    # A gradient may be as narrow as the narrowest value that it was computed from.
    floats = [x.dtype for x in (like, *op.outputs) if x.dtype.kind in "fc"]
    bits = min(np.finfo(dtype).bits for dtype in floats)
    if gradient.dtype.kind not in "fc" or np.finfo(gradient.dtype).bits < bits:
        raise TypeError(
            f"{said} {gradient.dtype} for input {i}, which is {like.dtype}, so digits were lost. "
            "Compute it in the dtype of the input."
        )
    return gradient  # type: ignore[no-any-return]
