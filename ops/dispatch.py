"""The one path that every op takes: run the kernel, and tell whoever is listening."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops import fast_paths, placement
from gradtape.ops.buffers import LARGE
from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.listeners import OPEN, Listener, Stack, current
from gradtape.ops.op import Array, Attrs, Op, define
from gradtape.ops.placement import LEASES
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, as_numeric, wrap

# Machine code for the ops that a training loop repeats. Each gives None for a form that it lacks.
HOT_KERNELS: dict[Op, Callable[[Sequence[Any], Attrs], Any]] = {}
_SEQUENCES = (list, tuple)


def primitive(
    name: str, kernel: Callable[..., Any], *, arity: int | None = None, **traits: Any
) -> Callable[..., Any]:
    """Define a built-in op, and return `call(*inputs, **attrs)`. `traits` are fields of `Op`.

    An `arity` of 1 or 2 selects a fast path. It promises one result, which is a float or
    complex number whenever an input is, unless the op is marked as not differentiable.
    """
    op = define(Op(name, kernel, **traits))
    if arity == 1:
        return fast_paths.unary(op, apply, run_kernel)
    if arity == 2:
        return fast_paths.binary(op, apply, run_kernel)
    return lambda *inputs, **attrs: apply(op, inputs, attrs)


def apply(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
    """Run an op on tensors, arrays or numbers. Returns a tensor, or a tuple of several."""
    stack = current()
    operands = []
    has_tensor = has_array = False
    for x in inputs:
        if type(x) in PLAIN_TENSORS:
            has_tensor = True
        elif isinstance(x, Tensor):
            x, has_tensor = x._read(), True
        elif isinstance(x, _SEQUENCES):
            x = from_sequence(x, op.name)
            has_array, has_tensor = True, has_tensor or isinstance(x, Tensor)
        elif type(x) not in PYTHON_NUMBERS:
            x, has_array = as_numeric(x, op.name), True
        operands.append(x)
    if not has_tensor:
        if not has_array:
            operands = [np.asarray(x) for x in operands]
        if stack.plain:
            return run_kernel(op, operands, attrs)
    elif (deferral := stack.deferral) and stack.quick == len(OPEN):
        deferred = deferral.defer(op, operands, attrs)
        if deferred is not None:
            return deferred

    outputs = (placement.placer.dispatch if LEASES else hand_to)(stack, op, operands, attrs)
    if len(OPEN) != stack.quick and not all(each in stack.own for each in tuple(OPEN)):
        # Variables as they came, and lists as the tensors that they became.
        heard = [x if isinstance(x, Tensor) else y for x, y in zip(inputs, operands, strict=True)]
        stack.tell_strangers(op.name, heard, outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def hand_to(stack: Stack, op: Op, inputs: Sequence[Array], attrs: Attrs) -> tuple[Tensor, ...]:
    """Pass an op from the innermost listener outwards. Beyond the last one, the kernel runs."""
    if stack.listeners:
        return stack.listeners[-1].handle(op, inputs, attrs, stack.outer)  # type: ignore[no-any-return]

    values, outside = [], []
    for x in inputs:
        if isinstance(x, Tensor):
            x = x._value
        elif type(x) is np.ndarray:
            outside.append(x)
        values.append(x)
    results = run_kernel(op, values, attrs)
    if type(results) is np.ndarray and not outside:
        return (wrap(results),)
    outputs = []
    for result in results if isinstance(results, tuple) else (results,):
        result = np.asarray(result)
        for x in outside:  # the caller may write to its own array later, and tensors never change
            if (result is x or result.base is not None) and np.may_share_memory(x, result):
                result = result.copy()
        outputs.append(wrap(result))
    return tuple(outputs)


class Relay(Listener):
    """A listener that lets every op through, for those who care about variables or exits."""

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        return hand_to(outer, op, inputs, attrs)

    def record(self, *_: object) -> None:
        """The fast paths call this if the listener is passive."""


def run_kernel(op: Op, values: Sequence[Any], attrs: Attrs) -> Any:
    """Run whichever of an op's kernels suits the size of the values."""
    if op in HOT_KERNELS and (result := HOT_KERNELS[op](values, attrs)) is not None:
        return result
    if op.large_kernel:
        for value in values:
            if type(value) is np.ndarray and value.nbytes >= LARGE:
                return op.large_kernel(*values, **attrs)
    return op.kernel(*values, **attrs) if attrs else op.kernel(*values)


def from_sequence(items: Sequence[Any], call: str) -> Array:
    """A nested list as one array, or as one tensor if there are tensors in it."""
    if not holds_tensor(items):
        return as_numeric(items, call)
    return np.stack([from_sequence(x, call) if isinstance(x, list | tuple) else x for x in items])


def holds_tensor(x: Any) -> bool:
    """Whether this is a tensor, or a nested list with a tensor in it."""
    if not isinstance(x, list | tuple):
        return isinstance(x, Tensor)
    return not fast_paths.SCALARS.issuperset(map(type, x)) and any(map(holds_tensor, x))
