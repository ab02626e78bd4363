"""The memory plan: give each buffer a place in one arena, reusing those of the dead."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradtape.graph.native.layout import Buffer, ceil_div
from gradtape.graph.native.loops import LoopKernel

_ALIGNMENT = 64
_LARGE = 4096  # bytes


def plan_arena(steps: Sequence[Any], lasting: Iterable[Buffer], first_output: int) -> int:
    """Set the buffers' offsets, and return the size of the arena.

    The `lasting` buffers are read after the last step. Slots from `first_output` on are new arrays.
    """
    uses = [*[[view.buffer for view in step.views] for step in steps], list(lasting)]
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    first_use = {buffer: time for time in range(len(uses))[::-1] for buffer in uses[time]}

    # A loop may write over an array that it is the last to read, which is still in the cache.
    heirs: dict[Buffer, Buffer] = {}
    for time, step in enumerate(steps):
        taken = set()
        for old, new in _overwritable(step):
            is_free = old.slot == 0 and last_use[old] == time and old not in heirs
            is_new = first_use[new] == time and not 0 < new.slot < first_output
            if is_free and is_new and new not in taken:
                heirs[old] = new
                taken.add(new)
    for old in reversed(heirs):
        heirs[old] = last = heirs.get(heirs[old], heirs[old])
        old.slot = last.slot

    arena, placed = _Arena(), set()
    for time, buffers in enumerate(uses):
        buffers = [x for x in dict.fromkeys([heirs.get(x, x) for x in buffers]) if x.slot == 0]
        for buffer in buffers:
            if buffer not in placed:
                placed.add(buffer)
                buffer.offset = arena.take(_padded(buffer))
        for buffer in buffers:
            if last_use[buffer] == time:
                arena.give_back(buffer.offset, _padded(buffer))
    for old, last in heirs.items():
        old.offset = last.offset
    return arena.size


def _overwritable(step: Any) -> Iterator[tuple[Buffer, Buffer]]:
    """The pairs of whole buffers that a loop reads and writes element for element."""
    kernel = getattr(step, "kernel", None)
    if not isinstance(kernel, LoopKernel):
        return
    buffers = [view.buffer for view in step.views]
    whole = [
        i
        for i, x in enumerate(step.views)
        if x.buffer.nbytes >= _LARGE and x.fills_buffer and buffers.count(x.buffer) == 1
    ]
    written = {write.operand: write.combine for write in kernel.writes}
    for new in whole:
        if written.get(new) == "":
            for old in whole:
                if old not in written and kernel.operands[old] == kernel.operands[new]:
                    yield buffers[old], buffers[new]


def _padded(buffer: Buffer) -> int:
    """Large arrays of a round size are set apart, or they would compete for the same cache sets."""
    lines = ceil_div(max(buffer.nbytes, 1), _ALIGNMENT)
    return (lines + 5 if lines % 32 == 0 else lines) * _ALIGNMENT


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
