"""Where an op sits exactly on a corner or a jump, so that its slope is a convention."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.explain import text
from gradtape.explain.records import Record
from gradtape.ops.op import Array


def _at_zero(x: Array, *_: Array, **__: Any) -> Array:
    return x == 0


def _whole(x: Array, **_: Any) -> Array:
    return x % 1 == 0


def _whole_but_not_zero(x: Array) -> Array:
    return _whole(x) & (x != 0)


def _halfway(x: Array, decimals: int = 0) -> Array:
    return np.real(x) * 10.0**decimals % 1 == 0.5


def _at_origin(x: Array, y: Array) -> Array:
    return (x == 0) & (y == 0)


def _divides(x: Array, y: Array) -> Array:
    return x % y == 0


def _tied_for(extreme: Callable[..., Array]) -> Callable[..., Array]:
    def tied(x: Array, axis: tuple[int, ...], **_: Any) -> Array:
        wins = x == extreme(x, axis=axis, keepdims=True)
        return wins & (wins.sum(axis=axis, keepdims=True) > 1)

    return tied


_TIE = "a tie, so the gradient is shared evenly"
_CORNER = "the corner at 0, where the slope is taken as 0"
_JUMP = "a jump, which the gradient ignores"
# For each op: which elements are on the kink, given the inputs and attrs, and what is done there.
KINKS: dict[str, tuple[Callable[..., Array], str]] = {
    **dict.fromkeys(["Absolute", "Fabs", "CopySign", "Relu"], (_at_zero, _CORNER)),
    **dict.fromkeys(["Hypot", "Arctan2"], (_at_origin, _CORNER)),
    "Norm": (lambda x, axis, **_: ~x.any(axis=axis), _CORNER),
    **dict.fromkeys(["Maximum", "Minimum", "Fmax", "Fmin"], (np.equal, _TIE)),
    "Max": (_tied_for(np.max), _TIE),
    "Min": (_tied_for(np.min), _TIE),
    "Clip": (
        lambda x, low, high: (x == low) | (x == high),
        "a bound, where the slope is taken as 1",
    ),
    **dict.fromkeys(["Sign", "Heaviside"], (_at_zero, _JUMP)),
    **dict.fromkeys(["Floor", "Ceil"], (_whole, _JUMP)),
    **dict.fromkeys(["Trunc", "Fraction"], (_whole_but_not_zero, _JUMP)),
    **dict.fromkeys(["Rint", "Round"], (_halfway, _JUMP)),
    **dict.fromkeys(["Remainder", "FloorDivide"], (_divides, _JUMP)),
    "Fmod": (lambda x, y: _divides(x, y) & (x != 0), _JUMP),
}


def kink_of(record: Record) -> str | None:
    """A sentence on the elements that are on a kink, or None if none is known to be."""
    arrays = [x.array for x in record.inputs]
    if record.op_name not in KINKS or any(array is None for array in arrays):
        return None
    is_on, convention = KINKS[record.op_name]
    # A Python number was compared in the precision of the arrays beside it.
    arrays = [x.array.item() if x.is_literal else x.array for x in record.inputs]
    with np.errstate(all="ignore"):
        on = np.asarray(is_on(*arrays, **record.attrs))
    if not on.any():
        return None
    if on.ndim == 0:
        return f"exactly on {convention}"
    first = np.argwhere(on)[0].tolist()
    return f"{text.counted(int(on.sum()), 'element')} (first at {first}) exactly on {convention}"
