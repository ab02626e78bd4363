"""The memory plan: give each buffer a place in one arena, reusing those of the dead."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gradtape.graph.native.fusion import Launch
from gradtape.graph.native.layout import Buffer, ceil_div
from gradtape.graph.native.loops import LoopKernel
from gradtape.ops import buffers as pool

_ALIGNMENT = 64
_LARGE = 4096  # bytes

Lives = dict[Buffer, tuple[int, int]]  # the first and the last step that touch each buffer


def plan_arena(steps: Sequence[Any], lasting: list[Buffer], first_output: int) -> int:
    """Give each buffer a place, and return the size of the arena.

    The `lasting` buffers are read after the last step. Slots from `first_output` on are new arrays.
    """
    uses = [*[[view.buffer for view in step.views] for step in steps], lasting]
    lives: Lives = {}
    for time, buffers in enumerate(uses):
        for buffer in buffers:
            if not 0 < buffer.slot < first_output:
                lives[buffer] = lives.get(buffer, (time,))[0], time

    heirs = _heirs(steps, lives)
    # NumPy's kernels find a buffer in the arena or at the start of a slot, and nowhere else.
    exposed = [x.buffer for step in steps if type(step) is not Launch for x in step.views]
    _lodge_in_outputs(lives, {heirs.get(x, x) for x in exposed}, len(uses))

    born: list[list[Buffer]] = [[] for _ in uses]
    dying: list[list[Buffer]] = [[] for _ in uses]
    for buffer, (first, last) in lives.items():
        if buffer.slot == 0:
            born[first].append(buffer)
            dying[last].append(buffer)
    arena = _Arena()
    for new, old in zip(born, dying, strict=True):
        for buffer in new:
            buffer.offset = arena.take(_padded(buffer))
        for buffer in old:
            arena.give_back(buffer.offset, _padded(buffer))
    for buffer, heir in heirs.items():
        buffer.slot, buffer.offset = heir.slot, heir.offset
    return arena.size


def _heirs(steps: Sequence[Any], lives: Lives) -> dict[Buffer, Buffer]:
    """A loop may write over an array that it is the last to read, which is still in the cache.

    Gives the last buffer of each such line of succession, whose life then covers all of theirs.
    """
    heirs: dict[Buffer, Buffer] = {}
    for time, step in enumerate(steps):
        for old, new in _overwritable(step):
            if old in lives and new in lives and old.slot == 0:
                (first, last), (birth, death) = lives[old], lives[new]
                if first < last == time == birth:
                    heirs[old], lives[new] = new, (first, death)
                    del lives[old]
    for old in reversed(heirs):
        heirs[old] = heirs.get(heirs[old], heirs[old])
    return heirs


def _lodge_in_outputs(lives: Lives, unmovable: set[Buffer], duration: int) -> None:
    """Move buffers that are alive when the arena is fullest into outputs not yet written."""
    changes = [0] * (duration + 1)
    for buffer, (first, last) in lives.items():
        if buffer.slot == 0:
            changes[first] += buffer.nbytes
            changes[last + 1] -= buffer.nbytes
    totals = list(itertools.accumulate(changes))
    peak = totals.index(max(totals))
    large = sorted([x for x in lives if x.nbytes >= pool.LARGE], key=lambda x: -x.nbytes)
    room = {x: x.nbytes for x in reversed(large) if x.slot}  # the smallest first
    for guest in large:
        first, last = lives[guest]
        if guest.slot == 0 and first <= peak <= last and guest not in unmovable:
            fitting = (x for x in room if room[x] >= _padded(guest) and lives[x][0] > last)
            if host := next(fitting, None):
                guest.slot, guest.offset = host.slot, host.nbytes - room[host]
                room[host] -= _padded(guest)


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
