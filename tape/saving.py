"""Which values a record keeps: those that its rule will read, as they were when the op ran."""

import weakref
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import numpy as np

from gradtape.gradients.registry import OUTPUTS, Rule, positions_read
from gradtape.ops import buffers
from gradtape.ops.op import Array
from gradtape.ops.operation import unsaved
from gradtape.ops.tensor import NO_ID, PYTHON_NUMBERS

SMALL = 512  # bytes; an array this small is cheaper to keep than to describe
SPARE = 2**20  # bytes of results that a tape keeps whole before it starts to choose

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
        if type(value) in PYTHON_NUMBERS:
            kept.append(value)
        elif position in read:
            is_ours = input_ids[position] != NO_ID or not isinstance(value, np.ndarray)
            kept.append(value if is_ours else _private_copy(value, copies))
        else:
            is_number = input_ids[position] == NO_ID and not isinstance(value, np.ndarray)
            kept.append(value if is_number else unsaved(value.shape, value.dtype))
    if OUTPUTS in read:
        return tuple(kept), tuple(outputs)
    return tuple(kept), tuple([unsaved(value.shape, value.dtype) for value in outputs])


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
