"""The memory plan: give each buffer a place in one arena, reusing those of the dead."""

import bisect
from collections.abc import Iterable, Sequence

from gradtape.graph.native.layout import Buffer, ceil_div

_ALIGNMENT = 64


def plan_arena(steps: Sequence[Iterable[Buffer]], lasting: Iterable[Buffer]) -> int:
    """Set the buffers' offsets, and return the size of the arena.

    `steps` has the buffers that each step touches. The `lasting` ones are read after the last.
    """
    uses = [*steps, lasting]
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    arena, placed = _Arena(), set()
    for time, buffers in enumerate(uses):
        buffers = [buffer for buffer in dict.fromkeys(buffers) if buffer.slot == 0]
        for buffer in buffers:
            if buffer not in placed:
                placed.add(buffer)
                buffer.offset = arena.take(_padded(buffer))
        for buffer in buffers:
            if last_use[buffer] == time:
                arena.give_back(buffer.offset, _padded(buffer))
    return arena.size


def _padded(buffer: Buffer) -> int:
    return ceil_div(max(buffer.nbytes, 1), _ALIGNMENT) * _ALIGNMENT


class _Arena:
    """Hands out the first gap that fits, and grows when none does."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), in order

    def take(self, nbytes: int) -> int:
        # Only a few gaps are tried, so that planning stays linear in the length of the graph.
        for i, (start, stop) in enumerate(self._gaps[:64]):
            if stop - start >= nbytes:
                self._gaps[i : i + 1] = [(start + nbytes, stop)] if stop - start > nbytes else []
                return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        if start + nbytes < self.size:
            self._gaps.append((start + nbytes, self.size))
        self.size = max(self.size, start + nbytes)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        stop = start + nbytes
        i = bisect.bisect(self._gaps, (start, stop))
        if i < len(self._gaps) and self._gaps[i][0] == stop:
            stop = self._gaps.pop(i)[1]
        if i and self._gaps[i - 1][1] == start:
            i -= 1
            start = self._gaps.pop(i)[0]
        self._gaps.insert(i, (start, stop))
