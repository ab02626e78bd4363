"""Making tensors from other values, and cutting them off from their gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers, placement
from gradtape.ops.blocks import filled
from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.dispatch import from_sequence, holds_tensor, primitive
from gradtape.ops.escapes import escape_error
from gradtape.ops.listeners import current
from gradtape.ops.op import Array, Shape
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, as_numeric, wrap

_ZERO = bytes(32)  # as long as the widest number


def unchanged(x: Array) -> Array:
    """The kernel of the ops that only matter to listeners."""
    return x


identity = primitive("Identity", unchanged, kind="elementwise", arity=1)
_stop_gradient = primitive(
    "StopGradient", unchanged, kind="elementwise", arity=1, differentiable=False
)


def _converted(x: Array, dtype: np.dtype[Any]) -> Array:
    return x.astype(dtype, copy=False)


def _large_converted(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype == dtype or not x.flags.c_contiguous:  # `astype` keeps any layout
        return _converted(x, dtype)
    return filled(buffers.empty(x.shape, dtype), x)


_cast = primitive("Cast", _converted, kind="elementwise", large_kernel=_large_converted)


def stop_gradient(x: Array) -> Tensor:
    """The same value, through which no gradient flows."""
    return _stop_gradient(x)  # type: ignore[no-any-return]


def cast(x: Array, dtype: Any) -> Array:
    """The value in another dtype. Floats keep their gradient; integers have none."""
    x, dtype = operand(x), numeric_dtype(dtype, "astype")
    if x.dtype.kind == "c" and dtype.kind in "iuf":
        x = x.real
    return _cast(x, dtype=dtype)


def numeric_dtype(dtype: Any, call: str) -> np.dtype[Any]:
    """An argument as a dtype that tensors can have."""
    found: np.dtype[Any] = np.dtype(dtype)
    if found.kind not in "biufc":
        raise TypeError(f"{call} got the dtype {found}, but tensors hold numbers. Use .numpy().")
    return found


def operand(x: Any) -> Array:
    """An argument as something with a shape and a dtype: a tensor or an ndarray, with no copy."""
    if isinstance(x, Tensor):
        return x if type(x) in PLAIN_TENSORS else identity(x)  # a variable is read once
    if isinstance(x, (list, tuple)):
        return from_sequence(x, "A gradtape function")
    return as_numeric(x, "A gradtape function")


def weak_operand(x: Any) -> Array:
    """Like `operand`, but Python numbers stay as they are, so they do not widen a dtype."""
    return x if type(x) in PYTHON_NUMBERS or getattr(x, "weak", False) else operand(x)


def is_python_integers(value: Any, as_operand: Array) -> bool:
    """Whether this is an int or a list of them, which take any dtype that can hold them."""
    is_plain = isinstance(value, int | list | tuple) and type(as_operand) is np.ndarray
    return is_plain and as_operand.dtype.kind in "iu"


def common_dtype(values: Sequence[Array]) -> np.dtype[Any]:
    """The dtype that arithmetic on these operands and Python numbers would give."""
    return np.result_type(*[getattr(x, "dtype", x) for x in values])


def array(values: Any, dtype: Any = None, *, ndmin: int = 0) -> Tensor:
    """Like `np.array`, but gradients flow to any tensors among the values."""
    if holds_tensor(values):
        result = identity(values) if dtype is None else cast(values, dtype)
    else:
        numbers = as_numeric(values, "gt.array")
        # Converting from the list lets NumPy refuse numbers that the dtype cannot hold.
        source = values if dtype is not None and not isinstance(values, np.ndarray) else numbers
        result = wrap(as_numeric(np.array(source, dtype), "gt.array"))
        if placement.LEASES:
            result = placement.placer.in_scope(result)
    if result.ndim < ndmin:
        result = result.reshape((1,) * (ndmin - result.ndim) + result.shape)
    return result  # type: ignore[no-any-return]


def constant(values: Any, dtype: Any = None) -> Tensor:
    """An immutable copy of the values. Tapes keep it for the backward pass with no more copies."""
    tensor = array(values, dtype)
    if any(each.differentiates and each.tracks(tensor) for each in current().active()):
        raise escape_error("gt.constant", "a tape or accumulator")
    return tensor


def as_tensor(x: Any) -> Tensor:
    """A tensor as it is, a variable's value, or a copy of anything else."""
    return x if type(x) in PLAIN_TENSORS else array(x)


def zeros(shape: Shape, dtype: Any) -> np.ndarray[Any, Any]:
    """Read-only zeros that take no memory."""
    return np.ndarray(shape, dtype, _ZERO, 0, (0,) * len(shape))


def compact(array: Any) -> Any:
    """An array without the repeats that broadcasting added: each such axis has length 1."""
    if type(array) is not np.ndarray or 0 not in array.strides:
        return array
    return array[tuple([slice(None) if stride else slice(1) for stride in array.strides])]


def or_zeros(derivative: Tensor | None, shape: Shape, source: Tensor) -> Tensor:
    """A derivative by a source, with zeros where there is no path."""
    return wrap(zeros(shape, source.dtype)) if derivative is None else derivative


def matching(value: Any, like: Array, name: str, role: str) -> Tensor:
    """A seed or tangent as a tensor of the shape and dtype of the value that it belongs to."""
    if type(value) is Tensor and (x := value._value).shape == like.shape and x.dtype is like.dtype:
        return value
    tensor = as_tensor(value)
    if tensor.shape != like.shape:
        raise ValueError(
            f"{name} has shape {tensor.shape} where its {role} has shape {like.shape}. The shapes "
            "must be equal."
        )
    if tensor.dtype.kind == "c" and like.dtype.kind != "c":
        raise TypeError(f"{name} is complex where its {role} is real. Pass a real value.")
    return tensor if tensor.dtype == like.dtype else cast(tensor, like.dtype)
