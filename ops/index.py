"""NumPy's index expressions, split into settings (a template) and arrays (an op's inputs)."""

import enum
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements
from gradtape.ops.shapes import NO_BYTES
from gradtape.ops.values import operand, zeros


class Slot(enum.Enum):
    """Marks where an array of integers goes in a template."""

    ARRAY = "array"

    def __repr__(self) -> str:
        return "<array>"


ARRAY = Slot.ARRAY
_BASIC_BOUNDS = frozenset({int, type(None)})
_BASIC = _BASIC_BOUNDS | {slice, type(...)}
_ARRAYS, _INTEGERS = {np.ndarray, *PLAIN_TENSORS}, {np.dtype(np.int32), np.dtype(np.int64)}
# Integers, slices, None, `...`, True, False and ARRAY. Masks have become integer arrays.
Template: TypeAlias = tuple[Any, ...]


class _WithFlags(tuple[Any, ...]):
    """A template with True or False in it. In an index, those are not equal to 1 and 0."""

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    __hash__ = tuple.__hash__


_nonzero = primitive("NonZero", np.nonzero, differentiable=False)


@implements(np.nonzero)
def nonzero(a: Array) -> tuple[Array, ...]:
    """The indices of the non-zero elements, one array for each axis."""
    indices = _nonzero(a)
    return indices if isinstance(indices, tuple) else (indices,)


def parse(index: Any, shape: Shape) -> tuple[Template, list[Array]]:
    """Split an index into its template and its integer arrays."""
    if type(index) is int or index is ...:
        return (index,), []
    if type(index) in _ARRAYS and index.dtype in _INTEGERS:
        return (ARRAY,), [index]
    entries = list(map(_clean, index if isinstance(index, tuple) else (index,)))
    if _BASIC.issuperset(map(type, entries)):
        return tuple(entries), []
    template: list[Any] = []
    arrays: list[Array] = []
    for position, entry in enumerate(entries):
        if not hasattr(entry, "dtype"):
            template.append(entry)
        elif entry.dtype.kind == "b":
            _check_mask(entries, position, shape)
            template += [ARRAY] * entry.ndim
            arrays += nonzero(entry)
        else:
            template.append(ARRAY)
            arrays.append(entry)
    return (_WithFlags if bool in map(type, template) else tuple)(template), arrays


def _clean(entry: Any) -> Any:
    if type(entry) is slice:
        bounds = entry.start, entry.stop, entry.step
        if _BASIC_BOUNDS.issuperset(map(type, bounds)):
            return entry
        return slice(*[None if bound is None else operator.index(bound) for bound in bounds])
    if type(entry) in _BASIC or type(entry) is bool:
        return entry
    if isinstance(entry, np.integer):
        return int(entry)
    if type(entry) in _ARRAYS and entry.dtype in _INTEGERS:
        return entry
    is_array = hasattr(entry, "__array__") or isinstance(entry, float | list | tuple | range)
    array = operand(entry) if is_array else None
    if array is not None and array.size == 0 and isinstance(entry, list | tuple | range):
        return np.zeros(array.shape, np.intp)  # an empty list has no dtype of its own
    if array is None or array.dtype.kind not in "biu":
        raise IndexError(
            f"An index got {type(entry).__name__ if array is None else array.dtype} values. Use "
            "integers, slices, None, ..., or arrays of integers or booleans."
        )
    return bool(array) if array.dtype == bool and array.ndim == 0 else array


def axes_used(entry: Any) -> int:
    """How many axes an entry of an index selects from, not counting those of an ellipsis."""
    if entry is None or entry is ... or type(entry) is bool:
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == bool else 1  # noqa: E721


def spelt_out(template: Template, ndim: int) -> list[Any]:
    """The entries of a template, with a slice for each axis that it leaves to `...` or omits."""
    gap = template.index(...) if ... in template else len(template)
    rest = [slice(None)] * (ndim - sum(map(axes_used, template)))
    return [*template[:gap], *rest, *template[gap + 1 :]]


def _check_mask(entries: list[Any], position: int, shape: Shape) -> None:
    mask, before = entries[position], entries[:position]
    if any(entry is ... for entry in before):
        start = len(shape) - sum(map(axes_used, entries[position:]))
    else:
        start = sum(map(axes_used, before))
    if start < 0 or mask.shape != shape[start : start + mask.ndim]:
        raise IndexError(
            f"A boolean index of shape {mask.shape} does not match a tensor of shape {shape} from "
            f"axis {start}. Give the mask the shape of the axes that it selects from."
        )


def fill(template: Template, arrays: Sequence[Array]) -> tuple[Any, ...]:
    """The index that a template and its arrays stand for."""
    if not arrays:
        return template
    if len(arrays) == len(template):
        return tuple(arrays)
    remaining = iter(arrays)
    return tuple([next(remaining) if entry is ARRAY else entry for entry in template])


def selected_shape(shape: Shape, *array_shapes: Shape, index: Template) -> Shape:
    """The shape of `x[index]`, found by indexing an array of zero-byte elements."""
    if index == (ARRAY,) and shape and shape[0]:  # NumPy would visit each index
        return array_shapes[0] + shape[1:]
    arrays = [zeros(each, np.intp) for each in array_shapes]
    return tuple(np.empty(shape, NO_BYTES)[fill(index, arrays)].shape)
