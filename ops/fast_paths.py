"""What `dispatch.apply` does, spelt out for the commonest case: tensors and numbers under tapes.

On small arrays one more Python call costs as much as the kernel, so these make as few as they can.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops.buffers import LARGE
from gradtape.ops.costs import slow_from
from gradtape.ops.deferred import PLAIN_TENSORS, Deferred
from gradtape.ops.listeners import OPEN, current
from gradtape.ops.op import Attrs, Op
from gradtape.ops.tensor import NO_ID, Tensor, next_id

Runs = Callable[[Op, Sequence[Any], Attrs], Any]

SCALARS = frozenset({bool, int, float, np.float32, np.float64, np.int64})
_FLOATS = frozenset({np.dtype(np.float32), np.dtype(np.float64)})
_READY = frozenset({*PLAIN_TENSORS, float})
_TINY = 512  # bytes of a caller's array, up to which it is quicker to copy than to ask who needs it
_new = object.__new__


def _light_up_to(op: Op) -> int:
    """The bytes of an input below which an op's plain kernel is the best, whatever else it has."""
    has_no_other = slow_from(op) == math.inf and not op.large_kernel
    return 2**28 if has_no_other else int(min(4 * slow_from(op), LARGE // 2))


def _is_tiny_array(x: Any) -> bool:
    return type(x) is np.ndarray and x.nbytes < _TINY and x.dtype in _FLOATS


def _read(x: Any) -> Any:
    return x._read() if isinstance(x, Tensor) else x


def unary(op: Op, apply: Runs, run_kernel: Runs) -> Callable[..., Any]:
    """The function that calls an op of one input. It falls back on `apply`."""
    kernel, light = op.kernel, _light_up_to(op)

    def call(x: Any, /, **attrs: Any) -> Any:
        stack = current()
        if stack.quick != len(OPEN):
            return apply(op, (x,), attrs)
        if deferral := stack.deferral:
            if type(x) not in PLAIN_TENSORS:
                return apply(op, (x,), attrs)
            if (out := deferral.defer(op, (x,), attrs)) is not None:
                return out
        if type(x) is not Tensor:
            if type(x) is Deferred or not isinstance(x, Tensor):
                return apply(op, (x,), attrs)
            x = x._read()
        a = x._value
        nbytes = a.nbytes
        if nbytes >= light:
            value = run_kernel(op, (a,), attrs)
        else:
            value = kernel(a, **attrs) if attrs else kernel(a)
        out = _new(Tensor)
        out._tapes = ()
        out._value = value
        out.id = next_id()
        for tape in stack.listeners:
            tape.record(op, (x.id,), (a,), out, attrs, nbytes)
        return out

    return call


def binary(op: Op, apply: Runs, run_kernel: Runs) -> Callable[..., Any]:
    """The function that calls an op of two inputs and no attrs. It falls back on `apply`."""
    kernel, light = op.kernel, 2 * _light_up_to(op)

    def call(x: Any, y: Any, /) -> Any:
        stack = current()
        if stack.quick != len(OPEN):
            return apply(op, (x, y), {})
        if deferral := stack.deferral:
            if type(x) not in _READY:
                x = _read(x)
            if type(y) not in _READY:
                y = _read(y)
            if type(x) not in _READY or type(y) not in _READY:
                return apply(op, (x, y), {})
            if (out := deferral.defer(op, (x, y), {})) is not None:
                return out
        if type(x) is Tensor:
            a, x_id = x._value, x.id
            nbytes = a.nbytes
        elif type(x) in SCALARS and isinstance(y, Tensor):
            a, x_id, nbytes = x, NO_ID, 0
        elif isinstance(x, Tensor) and not x.weak and type(x) is not Deferred:
            return call(x._read(), y)
        elif isinstance(y, Tensor) and _is_tiny_array(x):
            a, x_id, nbytes = x.copy(), NO_ID, x.nbytes
        else:
            return apply(op, (x, y), {})
        if type(y) is Tensor:
            b, y_id = y._value, y.id
            nbytes += b.nbytes
        elif type(y) in SCALARS:
            b, y_id = y, NO_ID
        elif isinstance(y, Tensor) and not y.weak and type(y) is not Deferred:
            y = y._read()
            b, y_id = y._value, y.id
            nbytes += b.nbytes
        elif _is_tiny_array(y):
            b, y_id = y.copy(), NO_ID
            nbytes += b.nbytes
        else:
            return apply(op, (x, y), {})
        value = kernel(a, b) if nbytes < light else run_kernel(op, (a, b), {})
        out = _new(Tensor)
        out._tapes = ()
        out._value = value
        out.id = next_id()
        for tape in stack.listeners:
            tape.record(op, (x_id, y_id), (a, b), out, None, nbytes)
        return out

    return call
