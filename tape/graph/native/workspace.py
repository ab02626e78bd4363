"""`Workspace`: the memory of one run, and NumPy's way into it."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Container
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradtape.graph.graph import Mismatch, expect
from gradtape.graph.native.layout import View
from gradtape.ops.buffers import aligned_bytes
from gradtape.ops.values import compact

Taker = Callable[[tuple[Any, ...]], Any]
(_ONLY_IN_LIST,) = map(sys.getrefcount, [object()])
_this_thread = threading.local()


def shared_arena(nbytes: int) -> Any:
    """This thread's latest arena, if it is still in use and large enough; else a new one."""
    arena = getattr(_this_thread, "arena", lambda: None)()
    if arena is None or arena.nbytes < nbytes:
        arena = aligned_bytes(nbytes)
        _this_thread.arena = weakref.ref(arena)
    return arena


class Workspace:
    """An arena, and the table of addresses through which kernels find their operands."""

    def __init__(
        self, arena: Any, forms: Any, arrays: int, rows: tuple[Any, ...], outputs: list[Any]
    ) -> None:
        self._arena = arena
        self._slots = np.zeros(1 + arrays, np.int64)
        self._slots[0] = self._arena.ctypes.data
        self.slots = self._slots.ctypes.data
        self._plan = np.array([forms.ctypes.data, self.slots, arrays, *rows], np.int64)
        self.plan = self._plan.ctypes.data
        self._in_arena: dict[int, Any] = {}
        self.takers: list[tuple[int, Taker]] = []  # for the results that fill no slot, by position
        self.last_user = [0]  # the `slots` of whichever workspace ran in this arena last
        self._outputs = outputs
        self._newer, self._older = ([np.empty(*form) for form in outputs] for _ in range(2))
        self._when_unused = _ONLY_IN_LIST * len(outputs)

    def outputs(self) -> list[Any]:
        """An array for each small output: that of two runs ago, if nothing refers to it any more.

        That is ten times quicker than making one. The last run's are often this one's inputs.
        """
        arrays = self._older
        if sum(map(sys.getrefcount, arrays)) != self._when_unused:
            for i, references in enumerate(map(sys.getrefcount, arrays)):
                if references != _ONLY_IN_LIST:  # a tensor, a view or an export has it
                    arrays[i] = np.empty(*self._outputs[i])
        self._older, self._newer = self._newer, arrays
        return arrays

    def taker(self, view: View, as_number: bool) -> Taker:
        """A function that gives a result, given the arrays that are in the slots."""
        if view.buffer.slot:
            return functools.partial(_taken, view, as_number)
        array = self.array(view, ())
        if as_number:
            return lambda _: array.item()
        if (stored := compact(array)).size < array.size:
            # As `np.broadcast_to` of a copy, in a tenth of the time.
            form = array.shape, array.dtype
            strides = np.broadcast_to(stored.copy(), array.shape).strides
            return lambda _: np.ndarray(*form, stored.tobytes(), 0, strides)
        return lambda _: array.copy()

    def array(self, view: View, arrays: tuple[Any, ...]) -> Any:
        """A view as an ndarray, given the arrays that are in the slots."""
        if not view.buffer.slot:
            if id(view) not in self._in_arena:
                self._in_arena[id(view)] = _within(self._arena, view, view.buffer.offset)
            return self._in_arena[id(view)]
        return _in_slot(view, arrays)


def _taken(view: View, as_number: bool, arrays: tuple[Any, ...]) -> Any:
    return _in_slot(view, arrays).item() if as_number else _in_slot(view, arrays)


def _in_slot(view: View, arrays: tuple[Any, ...]) -> Any:
    whole = np.asarray(arrays[view.buffer.slot - 1])
    same_layout = view.shape == whole.shape and view.strides == whole.strides and not view.offset
    if same_layout and view.dtype == whole.dtype:
        return whole
    if whole.flags.c_contiguous:
        return _within(whole, view, 0)
    before, nbytes = _extent(whole)
    rising = whole[tuple([slice(None, None, -1 if stride < 0 else 1) for stride in whole.strides])]
    return _within(as_strided(rising, (nbytes // whole.itemsize,), (whole.itemsize,)), view, before)


def _extent(array: Any) -> tuple[int, int]:
    """How many bytes of an array or a view lie before its first element, and how many it spans."""
    ends = [max(n - 1, 0) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    return -sum([end for end in ends if end < 0]), sum(map(abs, ends)) + array.dtype.itemsize


def forms_table(views: list[View], floats: Container[int]) -> Any:
    """What `bind` expects in each slot: dtype, rank, type of scalar, and each length and stride.

    The slots in `floats` get Python's floats rather than NumPy's.
    """
    numbers = []
    for view in views:
        scalar = float if view.buffer.slot in floats else view.dtype.type
        numbers += [id(view.dtype), len(view.shape), 0 if view.shape else id(scalar)]
        numbers += [n for axis in zip(view.shape, view.strides, strict=True) for n in axis]
    return np.array(numbers, np.int64)


def _within(memory: Any, view: View, offset: int) -> Any:
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    return np.ndarray(view.shape, view.dtype, memory, offset + view.offset, view.strides)


def array_like(array: Any, view: View) -> Any:
    """An array with the layout of a view: the array itself if it has that, or else a copy."""
    array = expect(array, view.shape, view.dtype)
    steps = zip(view.shape, array.strides, view.strides, strict=True)
    if array.dtype is view.dtype and all(n == 1 or has == wants for n, has, wants in steps):
        return array
    if _overlaps(view):
        raise Mismatch("an input is no longer a broadcast or a sliding window")
    before, nbytes = _extent(view)
    copy = np.ndarray(view.shape, view.dtype, np.empty(nbytes, np.uint8), before, view.strides)
    copy[...] = array
    return copy


def _overlaps(view: View) -> bool:
    """Whether two elements may share memory, so that not every array can have this layout."""
    extent = view.dtype.itemsize
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1 and stride < extent:
            return 0 not in view.shape
        extent += stride * (length - 1)
    return False
