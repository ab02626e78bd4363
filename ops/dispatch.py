"""The one path that every op takes: run the kernel, and tell whoever is listening."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops.buffers import LARGE
from gradtape.ops.listeners import OPEN, Stack, current
from gradtape.ops.op import Array, Attrs, Op, define
from gradtape.ops.tensor import NO_ID, PYTHON_NUMBERS, Tensor, as_numeric, next_id, unwrap, wrap

SMALL = 512  # bytes; an array this small is cheaper to keep than to describe
_SCALARS = frozenset({bool, int, float, np.float32, np.float64, np.int64})


def primitive(
    name: str, kernel: Callable[..., Any], *, arity: int | None = None, **traits: Any
) -> Callable[..., Any]:
    """Define a built-in op, and return `call(*inputs, **attrs)`. `traits` are fields of `Op`.

    An `arity` of 1 or 2 selects a fast path. It promises one result, which is a float or
    complex number whenever an input is, unless the op is marked as not differentiable.
    """
    op = define(Op(name, kernel, **traits))
    if arity == 1:
        return _unary(op)
    if arity == 2:
        return _binary(op)
    return lambda *inputs, **attrs: apply(op, inputs, attrs)


def apply(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Any:
    """Run an op on tensors, arrays or numbers. Returns a tensor, or a tuple of several."""
    stack = current()
    operands = []
    has_tensor = has_array = False
    for x in inputs:
        if isinstance(x, Tensor):
            x, has_tensor = x._read(), True
        elif isinstance(x, list | tuple):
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

    outputs = hand_to(stack, op, operands, attrs)
    if len(OPEN) != stack.quick and not all(each in stack.own for each in tuple(OPEN)):
        # Variables as they came, and lists as the tensors that they became.
        heard = [x if isinstance(x, Tensor) else y for x, y in zip(inputs, operands, strict=True)]
        stack.tell_strangers(op.name, heard, outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def hand_to(stack: Stack, op: Op, inputs: Sequence[Array], attrs: Attrs) -> tuple[Tensor, ...]:
    """Pass an op from the innermost listener outwards. Beyond the last one, the kernel runs."""
    if stack.listeners:
        return stack.listeners[-1].handle(op, inputs, attrs, stack.outer)  # type: ignore[no-any-return]

    results = run_kernel(op, [unwrap(x) for x in inputs], attrs)
    outputs = []
    for result in results if isinstance(results, tuple) else (results,):
        result = np.asarray(result)
        for x in inputs:
            # The caller may write to its own array later, and tensors never change.
            if type(x) is np.ndarray and np.may_share_memory(x, result):
                result = result.copy()
        outputs.append(wrap(result))
    return tuple(outputs)


def run_kernel(op: Op, values: Sequence[Any], attrs: Attrs) -> Any:
    """Run whichever of an op's kernels suits the size of the values."""
    if op.large_kernel:
        for value in values:
            if type(value) is np.ndarray and value.nbytes >= LARGE:
                return op.large_kernel(*values, **attrs)
    return op.kernel(*values, **attrs)


def from_sequence(items: Sequence[Any], call: str) -> Array:
    """A nested list as one array, or as one tensor if there are tensors in it."""
    if not holds_tensor(items):
        return as_numeric(items, call)
    return np.stack([from_sequence(x, call) if isinstance(x, list | tuple) else x for x in items])


def holds_tensor(x: Any) -> bool:
    """Whether this is a tensor, or a nested list with a tensor in it."""
    if not isinstance(x, list | tuple):
        return isinstance(x, Tensor)
    return not _SCALARS.issuperset(map(type, x)) and any(map(holds_tensor, x))


# The fast paths do what `apply` does, for tensors and numbers when only tapes are listening.
# They spell out `wrap`, because on small arrays one more call costs as much as the kernel.

_new = object.__new__


def _unary(op: Op) -> Callable[..., Any]:
    kernel, large_kernel = op.kernel, op.large_kernel or op.kernel

    def call(x: Any, /, **attrs: Any) -> Any:
        stack = current()
        if stack.quick != len(OPEN):
            return apply(op, (x,), attrs)
        if type(x) is not Tensor:
            if not isinstance(x, Tensor):
                return apply(op, (x,), attrs)
            x = x._read()
        a = x._value
        nbytes = a.nbytes
        run = kernel if nbytes < LARGE else large_kernel
        out = _new(Tensor)
        out._tapes = ()
        out._value = run(a, **attrs) if attrs else run(a)
        out.id = next_id()
        for tape in stack.listeners:
            tape.record(op, (x.id,), (a,), out, attrs, nbytes < SMALL)
        return out

    return call


def _binary(op: Op) -> Callable[..., Any]:
    kernel, large_kernel = op.kernel, op.large_kernel or op.kernel

    def call(x: Any, y: Any, /) -> Any:
        stack = current()
        if stack.quick != len(OPEN):
            return apply(op, (x, y), {})
        if type(x) is Tensor:
            a, x_id = x._value, x.id
            nbytes = a.nbytes
        elif type(x) in _SCALARS and isinstance(y, Tensor):
            a, x_id, nbytes = x, NO_ID, 0
        else:
            return call(x._read(), y) if _is_variable(x) else apply(op, (x, y), {})
        if type(y) is Tensor:
            b, y_id = y._value, y.id
            nbytes += b.nbytes
        elif type(y) in _SCALARS:
            b, y_id = y, NO_ID
        else:
            return call(x, y._read()) if _is_variable(y) else apply(op, (x, y), {})
        out = _new(Tensor)
        out._tapes = ()
        out._value = kernel(a, b) if nbytes < LARGE else large_kernel(a, b)
        out.id = next_id()
        for tape in stack.listeners:
            tape.record(op, (x_id, y_id), (a, b), out, None, nbytes < SMALL)
        return out

    return call


def _is_variable(x: Any) -> bool:
    return isinstance(x, Tensor) and type(x)._read is not Tensor._read
