"""The code of matrix products that are too small for BLAS, and of convolutions.

Both are contractions: `result[batch, m, n]` is the sum over `k` of `a[batch, m, k] *
b[batch, k, n]`, where batch, m and k may each stand for several axes with any strides. A tile of
the result stays in registers while k runs.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from gradtape.graph.native.fusion import Launch
from gradtape.graph.native.ir import Code, DType
from gradtape.graph.native.layout import View, ceil_div, merged_axes
from gradtape.graph.native.machine import REGISTERS, VECTOR_BYTES

PANEL_BYTES = VECTOR_BYTES * REGISTERS // 8  # the width of a tile
_BLOCK_BYTES = 48 * 1024  # of `a`, read again for each panel of `b`
_CACHE_BYTES = 32 * 1024
_TASK_WORK = 400_000  # multiplications that a thread takes at a time


class Level(NamedTuple):
    """One loop, with the bytes by which it moves in `a`, in `b` and in the result."""

    length: int
    a: int
    b: int
    result: int


class ContractionKernel(NamedTuple):
    """A task is one panel of columns, for one block of rows, at one turn of the outer levels."""

    dtype: DType
    outer: tuple[Level, ...]
    rows: Level
    summed: tuple[Level, ...]
    columns: int
    panel_stride: int  # in `b`, if it is laid out panel by panel; else 0

    @property
    def width(self) -> int:
        return min(self.columns, PANEL_BYTES // self.dtype.itemsize)

    @property
    def lanes(self) -> int:
        return min(self.columns, VECTOR_BYTES // self.dtype.itemsize)

    @property
    def height(self) -> int:
        """The rows of a tile: as many as the registers hold, evened out over the tiles."""
        most = min(12, REGISTERS * 3 // 4 // ceil_div(self.width, self.lanes))
        if self.rows.length <= most:
            return self.rows.length
        heights = range(most, most * 2 // 3 - 1, -1)
        return min(heights, key=lambda n: ceil_div(self.rows.length, n) * (n + 0.5))

    @property
    def depth(self) -> int:
        return math.prod([level.length for level in self.summed])

    @property
    def block(self) -> int:
        """The rows of one task."""
        tiles = min(_BLOCK_BYTES // (self.depth * self.dtype.itemsize * self.height), 16)
        return self.height * max(tiles, 4)

    @property
    def counts(self) -> list[int]:
        """The ranges of the numbers that make up a task's number, the fastest last."""
        outer = [level.length for level in self.outer]
        return [*outer, ceil_div(self.rows.length, self.block), ceil_div(self.columns, self.width)]

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        pointers, itemsize = [code.operand(i) for i in range(3)], self.dtype.itemsize
        with code.loop("%first", "%end") as task:
            digits = []
            for count in reversed(self.counts):
                digits.append(code.emit(f"urem i64 {task}, {count}"))
                task = code.emit(f"udiv i64 {task}, {count}")
            panel, block, *outer = digits
            for level, index in zip(reversed(self.outer), outer, strict=True):
                pointers = _moved(code, pointers, index, level)
            # A last tile that would stick out moves back, and computes some elements again.
            column = code.least(
                code.emit(f"mul i64 {panel}, {self.width}"), self.columns - self.width
            )
            along_row = Level(0, a=0, b=0 if self.panel_stride else itemsize, result=itemsize)
            pointers = _moved(code, pointers, column, along_row)
            pointers[1] = code.advance(pointers[1], panel, self.panel_stride)
            start = code.emit(f"mul i64 {block}, {self.block}")
            stop = code.least(code.emit(f"add i64 {start}, {self.block}"), self.rows.length)
            with code.loop(start, stop, self.height) as row:
                row = code.least(str(row), self.rows.length - self.height)
                self._tile(code, _moved(code, pointers, row, self.rows))

    def _tile(self, code: Code, pointers: list[str]) -> None:
        dtype, lanes, itemsize = self.dtype, self.lanes, self.dtype.itemsize
        wide = 1 << (lanes - 1).bit_length()
        starts = [min(start, self.width - lanes) for start in range(0, self.width, lanes)]
        cells = [(row, start) for row in range(self.height) for start in starts]
        totals = [code.constant(0, dtype, wide) for _ in cells]
        with ExitStack() as loops:
            a, b, _ = pointers
            for level in self.summed:
                index = loops.enter_context(code.loop(0, level.length, 1, totals))
                a, b = code.advance(a, index, level.a), code.advance(b, index, level.b)
            right = {
                start: code.load(code.advance(b, start, itemsize), dtype, itemsize, wide, lanes)
                for start in starts
            }
            for i, (row, start) in enumerate(cells):
                if start == 0:
                    left = code.load(code.advance(a, row, self.rows.a), dtype, 0, wide, 1)
                totals[i] = left.times_plus(right[start], totals[i])
        for (row, start), total in zip(cells, totals, strict=True):
            place = code.advance(pointers[2], row * self.rows.result + start * itemsize)
            code.store(total, place, itemsize, lanes)


def _moved(code: Code, pointers: list[str], index: Any, level: Level) -> list[str]:
    return [
        code.advance(pointer, index, stride)
        for pointer, stride in zip(pointers, level[1:], strict=True)
    ]


def _levels(shape: tuple[int, ...], *strides: tuple[int, ...] | None) -> list[Level]:
    given = [each or (0,) * len(shape) for each in strides]
    return [
        Level(length, *[each[axis] for each in given]) for length, axis in merged_axes(shape, given)
    ]


Copy = Callable[[View], View]


def _streaming_right(b: View, rows: int, copy: Copy) -> tuple[View, int]:
    """A right operand that a tile reads in order, and the distance between its panels if apart."""
    *depth, columns = b.shape
    width, in_order = PANEL_BYTES // b.dtype.itemsize, b.strides[-1] == b.dtype.itemsize
    spread = math.prod(depth) * b.strides[-2] > _CACHE_BYTES and rows >= 32
    if columns % width or columns == width or (in_order and not spread):
        return (b if in_order or columns == 1 else copy(b)), 0
    panels = copy(b.in_panels(len(depth), width))
    return panels._replace(shape=b.shape, strides=panels.strides[1:]), panels.strides[0]


def _streaming_left(a: View, result: View, copy: Copy) -> tuple[View, View]:
    """A transposed left operand in panels of rows, and the result split in the same way."""
    *batch, rows, depth = a.shape
    height = next((n for n in (24, 32, 16) if rows % n == 0), 0)
    if not height or a.strides[-1] * depth <= _CACHE_BYTES or result.shape[-1] < 64:
        return a, result
    rank = len(batch)
    panels = copy(a.in_panels(rank, height)).transposed(
        (*range(1, rank + 1), 0, rank + 2, rank + 1)
    )
    return panels, result.reshaped((*batch, rows // height, height, result.shape[-1]))  # type: ignore[return-value]


def contraction(a: View, b: View, result: View, copy: Copy, batch: int, summed: int) -> Launch:
    """The launch for a contraction. Operands whose rows lie far apart are copied first.

    Such rows fall on the same few sets of the cache, and each fills only part of a line.
    """
    b, panel_stride = _streaming_right(b, math.prod(result.shape[batch:-1]), copy)
    if summed == 1 and len(a.shape) == batch + 2 and a.strides[-2] == a.dtype.itemsize:
        a, result = _streaming_left(a, result, copy)
    split = len(a.shape) - summed
    outer = _levels(a.shape[:batch], a.strides[:batch], b.strides[:batch], result.strides[:batch])
    rows = _levels(a.shape[batch:split], a.strides[batch:split], None, result.strides[batch:-1])
    inner = _levels(a.shape[split:], a.strides[split:], b.strides[batch:-1], None)
    last = rows.pop() if rows else Level(1, 0, 0, 0)
    kernel = ContractionKernel(
        a.dtype, (*outer, *rows), last, tuple(inner), result.shape[-1], panel_stride
    )
    tasks = math.prod(kernel.counts)
    work = math.prod(result.shape) * kernel.depth
    grain = tasks if work < 3 * _TASK_WORK // 2 else max(1, tasks * _TASK_WORK // work // 2)
    return Launch(kernel, [a, b, result], tasks, grain)
