"""`Workspace`: the memory of one run, and NumPy's way into it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradtape.graph.graph import expect
from gradtape.graph.native.layout import View
from gradtape.ops.buffers import aligned_bytes


class Workspace:
    """An arena, and the table of addresses through which kernels find their operands."""

    def __init__(
        self,
        arena_size: int,
        arrays: int,
        packs: list[tuple[View, Callable[[Any], Any]]],
        results: list[View],
    ) -> None:
        self._arena = aligned_bytes(arena_size)
        self._slots = np.zeros(1 + arrays, np.int64)
        self._slots[0] = self._arena.ctypes.data
        self.slots = self._slots.ctypes.data
        self._in_arena: dict[int, Any] = {}
        self.packs = [(self.array(view, ()), pick) for view, pick in packs]
        self.results = [
            (view, None if view.buffer.slot else self.array(view, ())) for view in results
        ]

    def array(self, view: View, arrays: tuple[Any, ...]) -> Any:
        """A view as an ndarray, given the arrays that are in the slots."""
        if not view.buffer.slot:
            if id(view) not in self._in_arena:
                self._in_arena[id(view)] = _within(self._arena, view, view.buffer.offset)
            return self._in_arena[id(view)]
        whole = arrays[view.buffer.slot - 1]
        if (view.shape, view.strides, view.offset) == (whole.shape, whole.strides, 0):
            return whole
        if whole.flags.c_contiguous:
            return _within(whole, view, 0)
        extent = sum((n - 1) * stride for n, stride in zip(whole.shape, whole.strides, strict=True))
        return _within(
            as_strided(whole, (extent // whole.itemsize + 1,), (whole.itemsize,)), view, 0
        )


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
    extent = sum(max(n - 1, 0) * stride for n, stride in zip(view.shape, view.strides, strict=True))
    copy = np.ndarray(
        view.shape, view.dtype, np.empty(extent + view.dtype.itemsize, np.uint8), 0, view.strides
    )
    copy[...] = array
    return copy
