"""A quick look at `np.errstate`, which only NumPy's own kernels heed."""

import contextvars
import functools

import numpy as np

# NumPy keeps the setting in a context variable, which is the only one in a context that it set.
_context = contextvars.Context()
_context.run(np.seterr, all="ignore")
(ERRSTATE,) = _context


def errors_are_wanted() -> bool:
    """Whether a floating-point error is to raise, or to reach a handler."""
    return _asks_for_errors(ERRSTATE.get())


@functools.lru_cache(16)
def _asks_for_errors(current_setting: object) -> bool:
    return not {"raise", "call", "log"}.isdisjoint(np.geterr().values())


@functools.lru_cache(16)
def ignoring_all(current_setting: object) -> object:
    """What `np.errstate(all="ignore")` would set."""
    with np.errstate(all="ignore"):
        return ERRSTATE.get()
