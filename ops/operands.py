"""Taking in arguments with no op that would change nothing. On small arrays each op counts."""

from typing import Any

from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import cast, operand


def op_input(x: Any) -> Array:
    """Like `operand`, for an argument that goes into just one op, which reads a variable itself."""
    return x if isinstance(x, Tensor) and not x.weak else operand(x)


def in_dtype(x: Array, dtype: Any) -> Array:
    """An operand or result as it is, unless `dtype` names another dtype than its own."""
    return x if dtype is None or x.dtype == dtype else cast(x, dtype)
