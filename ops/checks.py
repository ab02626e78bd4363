"""Checking values. It takes an op, because under `vmap` or a trace only kernels see values."""

import numpy as np

from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array

_ERRORS = {error.__name__: error for error in (ValueError, TypeError, ZeroDivisionError)}


def _check(x: Array, is_valid: Array, error: str, message: str) -> Array:
    if not np.all(is_valid):
        raise _ERRORS[error](message)
    return x if np.shape(x) == np.shape(is_valid) else np.broadcast_arrays(x, is_valid)[0]


_checked = primitive("Check", _check, kind="elementwise")


def checked(x: Array, is_valid: Array, message: str, error: type[Exception] = ValueError) -> Array:
    """`x` itself, or an error unless all of `is_valid`, which broadcasts with it, is true."""
    return _checked(x, is_valid, error=error.__name__, message=message)
