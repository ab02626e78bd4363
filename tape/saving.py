"""Which values a record keeps: those that its rule will read, as they were when the op ran."""

import weakref
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import numpy as np

from gradtape.gradients.registry import OUTPUTS, Rule, positions_read
from gradtape.ops import buffers
from gradtape.ops.dispatch import SMALL
from gradtape.ops.op import Array
from gradtape.ops.operation import unsaved
from gradtape.ops.tensor import NO_ID, PYTHON_NUMBERS

# A tape's copies of outside arrays, by where the original lies. Only records keep them alive.
Copies: TypeAlias = dict[tuple[Any, ...], weakref.ref[Any]]


def values_to_keep(
    rule: Rule | None,
    tracked: Container[int],
    input_ids: tuple[int, ...],
    inputs: Iterable[Array],
    outputs: Iterable[Array],
    copies: Copies,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """An op's inputs and outputs, less those that its rule will not read."""
    wanted = tuple(map(tracked.__contains__, input_ids))
    read = positions_read(rule, wanted) if rule else range(OUTPUTS, len(wanted))
    kept = []
    for position, value in enumerate(inputs):
        if type(value) in PYTHON_NUMBERS or (
            input_ids[position] == NO_ID and not isinstance(value, np.ndarray)
        ):
            kept.append(value)  # a number
        elif position not in read:
            kept.append(unsaved(value.shape, value.dtype))
        else:
            kept.append(value if input_ids[position] else _private_copy(value, copies))
    if OUTPUTS not in read:
        outputs = [unsaved(value.shape, value.dtype) for value in outputs]
    return tuple(kept), tuple(outputs)


def _private_copy(array: Array, copies: Copies) -> Array:
    """A copy of the caller's array, shared among records while the array stays the same."""
    if array.nbytes < SMALL:
        return array.copy()
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    copy = copies[place]() if place in copies else None
    if copy is None or not buffers.same_contents(array, copy):
        copy = buffers.copy_of(array)
        copies[place] = weakref.ref(copy)
    return copy
