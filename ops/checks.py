"""Checking values. It takes an op, because under `vmap` or a trace only kernels see values."""

import numpy as np

from gradtape.ops.batching import all_examples
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, same_shape

_ERRORS = {error.__name__: error for error in (ValueError, TypeError, ZeroDivisionError)}


def _refuse_invalid(x: Array, is_valid: Array, error: str, message: str) -> None:
    if np.count_nonzero(is_valid) < np.size(is_valid):
        raise _ERRORS[error](message)


def _check(x: Array, is_valid: Array, error: str, message: str) -> Array:
    _refuse_invalid(x, is_valid, error, message)
    return x if np.shape(x) == np.shape(is_valid) else np.broadcast_arrays(x, is_valid)[0]


_checked = primitive("Check", _check, kind="elementwise", check=_refuse_invalid)


def checked(x: Array, is_valid: Array, message: str, error: type[Exception] = ValueError) -> Array:
    """`x` itself, or an error unless all of `is_valid`, which broadcasts with it, is true."""
    return _checked(x, is_valid, error=error.__name__, message=message)


def _in_range(x: Array, low: float, high: float, complaint: str) -> Array:
    # `argmin` starts in a sixth of the time that `min` takes, and finds a NaN just as well.
    if x.size and not low <= x.item(x.argmin()) <= x.item(x.argmax()) <= high:
        raise ValueError(complaint.format(np.extract(~((x >= low) & (x <= high)), x)[0]))
    return x


# Passes its input on, or raises `complaint` with the first stray value in place of its {}.
# Unlike `checked`, it makes no mask.
in_range = primitive(
    "InRange", _in_range, arity=1, batch=all_examples, shape=same_shape, raises=True
)
