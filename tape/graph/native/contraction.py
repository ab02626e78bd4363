"""The code of matrix products and of convolutions.

Both are contractions: `result[batch, m, n]` is the sum over `k` of `a[batch, m, k] *
b[batch, k, n]`, where batch, m and k may each stand for several axes with any strides. A tile of
the result stays in registers while k runs. `tiling` chooses the sizes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradtape.graph.native.ir import Code, Vector
from gradtape.graph.native.layout import ceil_div, contiguous
from gradtape.graph.native.panels import Panel, nested
from gradtape.ops.buffers import CACHE_LINE

_FAR = 256  # bytes in one step, from which the processor does not look far enough ahead by itself
_AHEAD = 12  # steps


class Level(NamedTuple):
    """One loop, with the bytes by which it moves in `a`, in `b` and in the result."""

    length: int
    a: int
    b: int
    result: int

    def cut(self, size: int) -> "Level":
        """The loop that takes `size` turns of this one at a time."""
        return Level(ceil_div(self.length, size), *[size * stride for stride in self[1:]])


class ContractionKernel(NamedTuple):
    """A task multiplies a block of the rows of `a` by one panel of `b`.

    A long sum goes in pieces, which keeps the panel in the cache and the rounding small. Runs of
    pieces may be shared out as parts, each with a result of its own.
    """

    batch: tuple[Level, ...]
    rows: tuple[Level, ...]  # a tile is `height` turns of the last
    summed: tuple[Level, ...]  # within one piece
    columns: int
    height: int
    panel: Panel
    low_tiles: int = 0  # the first few have a row less; otherwise the last overlaps the one before
    streams: bool = False  # whether one factor is thin, and the other too large for any cache
    block: int = 1  # tiles
    packs: bool = False  # whether a task packs its panel first
    tile_stride: int = 0  # in `a`, if it comes packed
    panel_stride: int = 0  # in `b`, if it comes packed
    pieces: tuple[Level, ...] = ()  # the last goes on where the first level of `summed` ends
    last_piece: int = 0  # the length of that first level, at the end of the last
    part: int = 1  # pieces
    part_stride: int = 0  # in the result

    @property
    def tiles(self) -> tuple[Level, ...]:
        return (*self.rows[:-1], self.rows[-1].cut(self.height))

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.panel.width)

    @property
    def counts(self) -> list[int]:
        """The ranges of the numbers that make up a task's number, the fastest last."""
        return [
            *[level.length for level in self.batch],
            ceil_div(turns(self.pieces), self.part),
            ceil_div(turns(self.tiles), self.block),
            self.panels,
        ]

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        pointers, panel = [code.operand(i) for i in range(3)], self.panel
        with code.loop("%first", "%end") as task:
            *indices, part, block, number = code.digits(task, self.counts)
            a, b, result = _moved(code, pointers, indices, self.batch)
            column = code.moved_back(number, panel.width, self.columns)
            if panel.is_packed:
                b = code.advance(b, number, self.panel_stride)
            else:
                b = code.advance(b, column, panel.stride)
            result = code.advance(result, column, panel.dtype.itemsize)
            self._task(code, [a, b, code.advance(result, part, self.part_stride)], part, block)

    def _task(self, code: Code, origin: list[str], part: Any, block: Any) -> None:
        first, end = code.share(part, self.part, turns(self.pieces))
        first_tile, end_tile = code.share(block, self.block, turns(self.tiles))
        with code.loop(first, end) as piece:
            indices = code.digits(piece, [level.length for level in self.pieces])
            a, b, result = _moved(code, origin, indices, self.pieces)
            panel, summed = self.panel, self._summed_in(code, indices[-1])
            if self.packs:
                panel, (b, summed) = panel.packed(), self._pack(code, b, summed)
            kept = code.scratch(self.block * self._tile_bytes) if self.part > 1 else ""
            with code.loop(first_tile, end_tile) as tile:
                for height, left, place in self._tile_at(code, [a, b, result], tile):
                    totals = self._multiply(code, [left, b], height, panel, summed)
                    if not kept:
                        self._store(code, totals, place)
                        continue
                    slot = code.emit(f"sub i64 {tile}, {first_tile}")
                    slot = code.advance(kept, slot, self._tile_bytes)
                    _add_up(code, totals, slot, code.emit(f"icmp eq i64 {piece}, {first}"))
                    following = code.emit(f"add i64 {piece}, 1")
                    with code.only_if(code.emit(f"icmp eq i64 {following}, {end}")):
                        self._store(code, totals, place)

    @property
    def _tile_bytes(self) -> int:
        return self.height * self.panel.row_bytes

    def _pack(self, code: Code, b: str, summed: list[Any]) -> tuple[str, list[Any]]:
        """Pack one piece of a panel on the stack. Gives the copy, and the levels that read it."""
        row_bytes, lengths = self.panel.row_bytes, [level.length for level in self.summed]
        copy = code.scratch(math.prod(lengths) * row_bytes)
        levels = list(zip(summed, contiguous(tuple(lengths), row_bytes), strict=True))
        shortest = [self.last_piece, *lengths[1:]][-1]
        self.panel.pack(code, [b, copy], [(n, old, new) for (n, _, old), new in levels], shortest)
        return copy, [(n, a, new) for (n, a, _), new in levels]

    def _summed_in(self, code: Code, piece: Any) -> list[tuple[Any, ...]]:
        """The levels of one piece, with their strides in `a` and `b`."""
        levels: list[tuple[Any, ...]] = [level[:3] for level in self.summed]
        if self.last_piece != (usual := self.summed[0].length):
            is_last = code.emit(f"icmp eq i64 {piece}, {self.pieces[-1].length - 1}")
            length = code.emit(f"select i1 {is_last}, i64 {self.last_piece}, i64 {usual}")
            levels[0] = length, *levels[0][1:]
        return levels

    def _tile_at(
        self, code: Code, pointers: list[str], tile: Any
    ) -> Iterator[tuple[int, str, str]]:
        """A branch for each height that a tile may have, and its start in `a` and in the result."""
        *indices, number = code.digits(tile, [level.length for level in self.tiles])
        a, _, result = _moved(code, pointers, indices, self.rows[:-1])
        rows, height = self.rows[-1], self.height
        if self.low_tiles:
            is_low = code.emit(f"icmp slt i64 {number}, {self.low_tiles}")
            row = code.emit(f"mul i64 {number}, {height}")
            row = code.emit(f"sub i64 {row}, {code.least(number, self.low_tiles)}")
            starts = code.advance(a, row, rows.a), code.advance(result, row, rows.result)
            with code.only_if(is_low):
                yield height - 1, *starts
            with code.only_if(code.emit(f"xor i1 {is_low}, true")):
                yield height, *starts
            return
        first = code.moved_back(number, height, rows.length)
        steps = (number, self.tile_stride) if self.tile_stride else (first, rows.a)
        yield height, code.advance(a, *steps), code.advance(result, first, rows.result)

    def _multiply(
        self, code: Code, pointers: list[str], height: int, panel: Panel, summed: list[Any]
    ) -> list[Vector]:
        """The innermost loop. Gives the vectors of a tile, row by row."""
        dtype, lanes, across = panel.dtype, panel.lanes, len(panel.starts)
        totals = [code.constant(0, dtype, lanes)] * (height * across)
        with nested(code, pointers, summed, totals) as (a, b):
            widths = CACHE_LINE, panel.row_bytes
            for pointer, stride, width in zip((a, b), summed[-1][1:], widths, strict=True):
                if stride >= _FAR and turns(self.summed) > 128:
                    code.prefetch(code.advance(pointer, _AHEAD * stride + 20))
                if stride >= _FAR and self.streams:  # memory needs longer: ask for the next strip
                    for start in range(width, 2 * width, CACHE_LINE):
                        code.prefetch(code.advance(pointer, start + CACHE_LINE // 2))
            right = panel.load(code, b)
            for row in range(height):
                left = code.load(code.advance(a, row, self.rows[-1].a), dtype, 0, lanes, 1)
                for i, vector in enumerate(right, row * across):
                    totals[i] = left.times_plus(vector, totals[i])
        return totals

    def _store(self, code: Code, totals: list[Vector], place: str) -> None:
        panel = Panel(self.panel.dtype, self.panel.width, self.panel.dtype.itemsize)
        across = len(panel.starts)
        for row in range(len(totals) // across):
            vectors = totals[row * across : (row + 1) * across]
            panel.store(code, vectors, code.advance(place, row, self.rows[-1].result))


def _add_up(code: Code, totals: list[Vector], kept: str, is_first: str) -> None:
    """Add a tile's totals from earlier pieces. The result cannot keep them: tiles may overlap."""
    dtype, lanes = totals[0].dtype, totals[0].lanes
    places = [code.advance(kept, i, lanes * dtype.itemsize) for i in range(len(totals))]
    with code.only_if(is_first):
        for place in places:
            code.store(totals[0].match(0), place, dtype.itemsize, lanes)
    for i, place in enumerate(places):
        totals[i] = totals[i] + code.load(place, dtype, dtype.itemsize, lanes, lanes)
        code.store(totals[i], place, dtype.itemsize, lanes)


def turns(levels: Sequence[Level]) -> int:
    """How often the body of these nested loops runs."""
    return math.prod([level.length for level in levels])


def _moved(code: Code, pointers: list[str], indices: Any, levels: Sequence[Level]) -> list[str]:
    for index, level in zip(indices, levels, strict=True):
        pointers = code.advance_each(pointers, index, level[1:])
    return pointers
