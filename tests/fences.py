"""Puts every array that machine code touches against a page that cannot be read or written.

A kernel that strays by one byte then kills the process, so use this only in a subprocess.
"""

import ctypes
import mmap
from types import SimpleNamespace

import numpy as np

from gradtape.graph.native import runner
from gradtape.ops import buffers

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _Plot(int):
    """The size of a stretch of memory, which also knows where its fences go."""


def _plot(sizes, at_end):
    """A plot with a fence on both sides of each block, and the offsets of the blocks."""
    fences, offsets = [0], []
    for size in sizes:
        start = fences[-1] + PAGE
        fences.append(start + -(-size // PAGE) * PAGE)
        offsets.append(fences[-1] - size if at_end else start)
    plot = _Plot(fences[-1] + PAGE)
    plot.fences = fences
    return plot, offsets


def _memory(plot):
    memory = np.frombuffer(mmap.mmap(-1, plot), np.uint8)
    memory[:] = 0xFF  # NaN, in case anything is read before it is written
    for fence in plot.fences:
        assert _protect(memory.ctypes.data + fence, PAGE, 0) == 0
    return memory


def install(at_end):
    """From now on, fence the end of each array, or else its start."""

    def plan_arena(steps, lasting, first_output):
        used = [view.buffer for step in steps for view in step.views] + lasting
        buffers = [buffer for buffer in dict.fromkeys(used) if buffer.slot == 0]
        plot, offsets = _plot([buffer.nbytes for buffer in buffers], at_end)
        for buffer, offset in zip(buffers, offsets, strict=True):
            buffer.offset = offset
        return plot

    def fenced(array):
        if type(array) is not np.ndarray or array.size == 0 or array.dtype == object:
            return array
        low, high = np.lib.array_utils.byte_bounds(array)
        plot, (offset,) = _plot([high - low], at_end)
        offset += array.ctypes.data - low
        copy = np.ndarray(array.shape, array.dtype, _memory(plot), offset, array.strides)
        copy[...] = array
        return copy

    def call(self, inputs):
        self._constants = tuple(map(fenced, self._constants))
        return really_call(self, list(map(fenced, inputs)))

    really_call, runner.Runner.__call__ = runner.Runner.__call__, call
    runner.plan_arena, runner.shared_arena = plan_arena, _memory
    runner.buffers = SimpleNamespace(**vars(buffers))
    runner.buffers.aligned_bytes = _memory
    runner.buffers.empty = lambda shape, dtype: fenced(np.empty(shape, dtype))
    runner.buffers.LARGE = 0  # so that every output comes from there
