"""Floats that a function reads and that keep changing, such as an optimiser's learning rate.

Like a float among the arguments, such a one is a setting at first and an input later. To find out
what depends on it, the function is traced once with a stand-in in the float's place.
"""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradtape.graph.reads import Read, Reads
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, wrap

_FLOATS = (float, np.float32, np.float64)
_CHANGES = 2  # after which a float is an input
# The places that can hold a stand-in: attributes, globals, closures and the items of dicts.
_SETTERS: dict[Any, Any] = {dict.get: dict.__setitem__, getattr: object.__setattr__}


class _NumPyFloat(Tensor):
    """The stand-in for a NumPy float. Python's tests of its type and its hash are not misled."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __hash__(self) -> int:
        return hash(float(self))  # which a trace hears of

    def _read(self) -> Tensor:
        return wrap(self._value, self.id)


class ChangingFloats:
    """Counts the changes that have made a function's graphs stale."""

    def __init__(self) -> None:
        self._changes: Counter[Hashable] = Counter()
        self._lifted: dict[Hashable, Read] = {}
        self._pinned: set[Hashable] = set()  # the places of those that are needed as they are

    def note_changes(self, reads: Reads) -> None:
        """Before a trace, see which floats have changed since an earlier one."""
        for read in reads.outdated():
            if read.get in _SETTERS and type(read.value) in _FLOATS:
                self._changes[read.place] += 1
                if self._changes[read.place] >= _CHANGES and read.place not in self._pinned:
                    self._lifted[read.place] = read

    def inputs(self) -> list[Read]:
        """The floats that are to be inputs, as they are now."""
        now = [read._replace(value=read.again()) for read in list(self._lifted.values())]
        return [read for read in now if type(read.value) in _FLOATS]

    def pin(self, places: Iterable[Hashable]) -> None:
        """Make these floats settings again, for good."""
        for place in places:
            self._pinned.add(place)
            self._lifted.pop(place, None)


@contextlib.contextmanager
def standing_in(floats: Sequence[Read]) -> Iterator[list[Tensor]]:
    """For a block, put a tensor that a trace can follow in the place of each float."""
    stand_ins = [_stand_in(read.value) for read in floats]
    if any(read.again() is not read.value for read in floats):
        raise LookupError("another thread has changed a float")

    def put_back() -> None:
        for read, stand_in in zip(floats, stand_ins, strict=True):
            if read.again() is stand_in:  # or else someone has set another float since
                _SETTERS[read.get](read.holder, read.key, read.value)

    try:
        try:
            for read, stand_in in zip(floats, stand_ins, strict=True):
                _SETTERS[read.get](read.holder, read.key, stand_in)
            yield stand_ins
        finally:
            put_back()
    finally:  # in case Ctrl-C stopped the first attempt
        put_back()


def _stand_in(value: Any) -> Tensor:
    if type(value) is float:
        return Number(value)
    tensor = _NumPyFloat(value)
    tensor._value = value  # the scalar itself, not an array
    return tensor
