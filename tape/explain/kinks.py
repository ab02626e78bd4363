"""Where an op sits exactly on a corner or a jump, so that its slope is a convention."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.explain import text
from gradtape.explain.records import Record
from gradtape.ops.op import Array


def _at_zero(x: Array, **_: Any) -> Array:
    return x == 0


def _whole(x: Array, **_: Any) -> Array:
    return x % 1 == 0


def _divides(x: Array, y: Array) -> Array:
    return x % y == 0


def _tied_for(extreme: Callable[..., Array]) -> Callable[..., Array]:
    def tied(x: Array, axis: tuple[int, ...], **_: Any) -> Array:
        wins = x == extreme(x, axis=axis, keepdims=True)
        return wins & (wins.sum(axis=axis, keepdims=True) > 1)

    return tied


_TIE = "a tie, so the gradient is shared evenly"
_JUMP = "a jump, which the gradient ignores"
# For each op: which elements are on the kink, given the inputs and attrs, and what is done there.
KINKS: dict[str, tuple[Callable[..., Array], str]] = {
    "Absolute": (_at_zero, "the corner at 0, where the slope is taken as 0"),
    "Relu": (_at_zero, "the corner at 0, where the slope is taken as 0"),
    "Maximum": (np.equal, _TIE),
    "Minimum": (np.equal, _TIE),
    "Max": (_tied_for(np.max), _TIE),
    "Min": (_tied_for(np.min), _TIE),
    "Clip": (
        lambda x, low, high: (x == low) | (x == high),
        "a bound, where the slope is taken as 1",
    ),
    "Sign": (_at_zero, _JUMP),
    "Floor": (_whole, _JUMP),
    "Ceil": (_whole, _JUMP),
    "Trunc": (lambda x: _whole(x) & (x != 0), _JUMP),
    "Rint": (lambda x: x % 1 == 0.5, _JUMP),
    "Remainder": (_divides, _JUMP),
    "FloorDivide": (_divides, _JUMP),
}


def kink_of(record: Record) -> str | None:
    """A sentence on the elements that are on a kink, or None if none is known to be."""
    arrays = [x.array for x in record.inputs]
    if record.op_name not in KINKS or any(array is None for array in arrays):
        return None
    is_on, convention = KINKS[record.op_name]
    # A Python number was compared in the precision of the arrays beside it.
    arrays = [x.array.item() if x.is_literal else x.array for x in record.inputs]
    if record.op_name == "Rint" and record.inputs[0].dtype.kind == "c":
        return None
    with np.errstate(all="ignore"):
        on = np.asarray(is_on(*arrays, **record.attrs))
    if not on.any():
        return None
    if on.ndim == 0:
        return f"exactly on {convention}"
    first = np.argwhere(on)[0].tolist()
    return f"{text.counted(int(on.sum()), 'element')} (first at {first}) exactly on {convention}"
