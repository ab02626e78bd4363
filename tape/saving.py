"""Which values a record keeps: those that its rule will read, as they were when the op ran."""

import functools
import weakref
from collections.abc import Container, Iterable
from typing import Any, TypeAlias

import numpy as np

from gradtape.gradients.registry import OUTPUTS, Rule
from gradtape.ops import buffers
from gradtape.ops.op import Array
from gradtape.ops.operation import unsaved
from gradtape.ops.tensor import NO_ID, PYTHON_NUMBERS

# Choosing what to keep takes longer than a small op. So a record with SMALL inputs is kept whole,
# as is one with MODEST inputs until the tape's results have come to SPARE. All are in bytes.
SMALL, MODEST, SPARE = 512, 32 * 1024, 2**20

# A tape's copies of outside arrays, by where the original lies. Only records keep them alive.
Copies: TypeAlias = dict[tuple[Any, ...], weakref.ref[Any]]


@functools.lru_cache(4096)
def positions_read(rule: Rule, wanted: tuple[bool, ...]) -> frozenset[int]:
    """The input positions, and perhaps OUTPUTS, that a rule reads to give these gradients."""
    saves, inputs = rule.saves, range(len(wanted))
    if isinstance(saves, tuple):
        return frozenset(saves)
    if not isinstance(saves, str):
        return frozenset(position for i in inputs if wanted[i] for position in saves[i])
    if saves == "indices":  # integers are never wanted
        return frozenset(i for i in inputs if not wanted[i])
    if saves == "others":
        several = wanted.count(True) > 1
        return frozenset(i for i in inputs if not wanted[i] or several)
    named = {"all": [*inputs, OUTPUTS], "inputs": inputs, "outputs": [OUTPUTS], "none": []}
    return frozenset(named[saves])


def values_to_keep(
    rule: Rule | None,
    tracked: Container[int],
    input_ids: tuple[int, ...],
    inputs: Iterable[Array],
    outputs: Iterable[Array],
    copies: Copies,
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """An op's inputs and outputs, less those that its rule will not read."""
    read: Container[int] = ()
    if rule is None:
        read = range(OUTPUTS, len(input_ids))
    elif rule.saves != "none":
        read = positions_read(rule, tuple(map(tracked.__contains__, input_ids)))
    kept = []
    for position, value in enumerate(inputs):
        if type(value) in PYTHON_NUMBERS:
            kept.append(value)
        elif position in read:
            is_ours = input_ids[position] != NO_ID or not isinstance(value, np.ndarray)
            kept.append(value if is_ours else private_copy(value, copies))
        else:
            is_number = input_ids[position] == NO_ID and not isinstance(value, np.ndarray)
            kept.append(value if is_number else unsaved(value.shape, value.dtype))
    if OUTPUTS in read:
        return tuple(kept), tuple(outputs)
    return tuple(kept), tuple([unsaved(value.shape, value.dtype) for value in outputs])


def private_copy(array: Array, copies: Copies) -> Array:
    """A copy of the caller's array, shared among records while the array stays the same."""
    if array.nbytes < SMALL:
        return array.copy()
    place = array.ctypes.data, array.shape, array.strides, array.dtype
    copy = copies[place]() if place in copies else None
    if copy is None or not buffers.same_contents(array, copy):
        copy = buffers.copy_of(array)
        copies[place] = weakref.ref(copy)
    return copy
