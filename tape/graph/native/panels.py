"""Packing: copying a strip of a matrix so that a product can read it in order.

Rows that lie far apart fall on the same few sets of the cache, and each fills only part of a line.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from gradtape.graph.native.ir import Code, DType, Vector
from gradtape.graph.native.layout import ceil_div
from gradtape.graph.native.machine import VECTOR_BYTES

_SHUFFLED = 16  # bytes, within which processors shuffle fastest


class Panel(NamedTuple):
    """A strip of `width` columns, which lie `stride` bytes apart. A row is a few vectors."""

    dtype: DType
    width: int
    stride: int
    is_packed: bool = False
    vector_bytes: int = VECTOR_BYTES

    @property
    def filled(self) -> int:
        """The columns in each vector."""
        return min(self.width, self.vector_bytes // self.dtype.itemsize)

    @property
    def lanes(self) -> int:
        return 1 << (self.filled - 1).bit_length()

    @property
    def starts(self) -> list[int]:
        """Each vector's first column. A last one that would stick out moves back."""
        return [min(start, self.width - self.filled) for start in range(0, self.width, self.filled)]

    @property
    def row_bytes(self) -> int:
        """The size of a row once it is packed."""
        return len(self.starts) * self.lanes * self.dtype.itemsize

    def packed(self) -> "Panel":
        """This panel with its vectors side by side."""
        return self._replace(stride=self.dtype.itemsize, is_packed=True)

    def _vectors(self, code: Code, row: str) -> tuple[list[str], int]:
        """Where the vectors of a row lie, and how many lanes of each are in memory."""
        starts = range(0, self.width, self.lanes) if self.is_packed else self.starts
        places = [code.advance(row, start, self.stride) for start in starts]
        return places, self.lanes if self.is_packed else self.filled

    def load(self, code: Code, row: str) -> list[Vector]:
        """Read one row."""
        places, count = self._vectors(code, row)
        return [code.load(x, self.dtype, self.stride, self.lanes, count) for x in places]

    def store(self, code: Code, vectors: list[Vector], row: str) -> None:
        """Write one row."""
        places, count = self._vectors(code, row)
        for vector, place in zip(vectors, places, strict=True):
            code.store(vector, place, self.stride, count)

    def pack(self, code: Code, ends: list[str], levels: list[Any], shortest: int) -> None:
        """Copy from a source to a target. A level is a length, and a stride in each of them.

        The innermost level's length may be known only as the code runs; it is at least `shortest`.
        """
        *outer, (length, step, new_step) = levels
        run = _SHUFFLED // self.dtype.itemsize
        if (
            step != self.dtype.itemsize
            or self.filled != self.lanes
            or min(self.lanes, shortest) < run
        ):
            with nested(code, ends, levels) as (source, target):
                return self.packed().store(code, self.load(code, source), target)
        with nested(code, ends, outer) as ends, code.loop(0, length, run) as row:
            row = code.least(row, code.emit(f"sub i64 {length}, {run}"))
            source, target = code.advance_each(ends, row, (step, new_step))
            blocks = [self._turned(code, code.advance(source, i, self.stride)) for i in self.starts]
            for i, vectors in enumerate(zip(*blocks, strict=True)):
                self.packed().store(code, list(vectors), code.advance(target, i, new_step))

    def _turned(self, code: Code, corner: str) -> list[Vector]:
        """One vector for each of a few rows, if it is the columns that are contiguous."""
        dtype, lanes = self.dtype, self.lanes
        run = _SHUFFLED // dtype.itemsize
        vectors = [
            code.load(code.advance(corner, i, self.stride), dtype, dtype.itemsize, run, run)
            for i in range(lanes)
        ]
        while len(vectors) > run:  # side by side go the columns that are `run` apart
            vectors = [
                x.shuffled(range(2 * x.lanes), vectors[i + run])
                for i, x in enumerate(vectors)
                if i // run % 2 == 0
            ]
        # Interleaving the first half of the vectors with the second, often enough, transposes.
        half = run // 2
        low = [i - i % run + i % run // 2 + i % 2 * lanes for i in range(lanes)]
        for _ in range(run.bit_length() - 1):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [x.shuffled([i + n for i in low], y) for x, y in pairs for n in (0, half)]
        return vectors


@contextmanager
def nested(
    code: Code, pointers: list[str], levels: list[tuple[Any, ...]], carried: Any = None
) -> Iterator[list[str]]:
    """Loops within loops, each a length and a stride for each pointer. Gives the moved pointers."""
    with ExitStack() as loops:
        for length, *strides in levels:
            index = loops.enter_context(code.loop(0, length, 1, carried))
            pointers = code.advance_each(pointers, index, strides)
        yield pointers


class PackKernel(NamedTuple):
    """Packs a whole matrix, a panel in each task, for products that read it again and again."""

    panel: Panel
    columns: int
    rows: tuple[tuple[int, int, int], ...]  # levels, as for `Panel.pack`

    @property
    def panel_bytes(self) -> int:
        return math.prod([length for length, _, _ in self.rows]) * self.panel.row_bytes

    @property
    def tasks(self) -> int:
        return ceil_div(self.columns, self.panel.width)

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        matrix, panels = map(code.operand, range(2))
        with code.loop("%first", "%end") as task:
            column = code.moved_back(task, self.panel.width, self.columns)
            source = code.advance(matrix, column, self.panel.stride)
            target = code.advance(panels, task, self.panel_bytes)
            self.panel.pack(code, [source, target], list(self.rows), self.rows[-1][0])
