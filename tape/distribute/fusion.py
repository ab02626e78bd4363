"""Summing many arrays over all ranks, fused into one buffer.

The ranks of one host share that buffer, so they need no messages. Each writes its own row, and then
adds up a share of the columns. Only one rank of each host talks to the other hosts.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradtape.distribute.world import World, wait
from gradtape.ops import buffers

HOST_BYTES = 16 * 2**20  # shared memory on each host; containers often have only 64 MiB
_ALIGNMENT = 64

Flat: TypeAlias = np.ndarray[Any, Any]
# An array's number, a part of that array, and the part's place in the buffer.
Piece: TypeAlias = tuple[int, slice, slice]


class Buffer:
    """A row of shared memory for each rank of this host."""

    def __init__(self, job: World) -> None:
        mpi, self._host = job.mpi, job.host
        self._mpi, self._is_first = mpi, job.host.rank == 0
        self._has_other_hosts = job.host.size < job.size
        self._firsts = job.everyone.Split(0 if self._is_first else mpi.UNDEFINED)
        # Rows are equally long on all hosts, so that all cut their arrays at the same places.
        crowd = job.everyone.allreduce(job.host.size, mpi.MAX)
        length = HOST_BYTES // crowd // _ALIGNMENT * _ALIGNMENT
        total = job.host.size * length
        self._window = mpi.Win.Allocate_shared(total * self._is_first, comm=job.host)
        self._window.Lock_all()
        memory, _ = self._window.Shared_query(0)
        self._rows = np.frombuffer(memory, np.uint8, total).reshape(-1, length)

    def weighted_sums(self, arrays: Sequence[Any], weight: float) -> list[Any]:
        """The sum over the ranks of `weight` times each array. All ranks get the same bits."""
        results = [buffers.empty(x.shape, x.dtype) for x in arrays]
        for dtype in dict.fromkeys(x.dtype for x in arrays):
            chosen = [i for i, x in enumerate(arrays) if x.dtype == dtype]
            sources, sums = ([each[i].reshape(-1) for i in chosen] for each in (arrays, results))
            rows = self._rows.view(np.promote_types(dtype, np.float32))  # MPI has no float16
            for pieces in _batches([x.size for x in sources], rows.shape[1]):
                self._sum(rows, pieces, sources, sums, weight)
        return results

    def _sum(
        self, rows: Flat, pieces: list[Piece], sources: list[Flat], sums: list[Flat], weight: float
    ) -> None:
        me, used = self._host.rank, pieces[-1][2].stop
        for i, part, place in pieces:
            if weight:
                np.multiply(sources[i][part], weight, out=rows[me, place], dtype=rows.dtype)
            else:  # the mean of no examples is NaN, and must not spread
                rows[me, place] = 0
        self._wait()
        share = slice(used * me // len(rows), used * (me + 1) // len(rows))
        for row in rows[1:]:
            rows[0, share] += row[share]
        self._wait()
        if self._has_other_hosts:
            if self._is_first:
                wait(self._firsts.Iallreduce(self._mpi.IN_PLACE, rows[0, :used]))
            self._wait()
        for i, part, place in pieces:
            sums[i][part] = rows[0, place]
        self._wait()

    def _wait(self) -> None:
        """Wait until every rank of this host is here, and can see what the others wrote."""
        self._window.Sync()
        wait(self._host.Ibarrier())
        self._window.Sync()


buffer_of = functools.cache(Buffer)


def _batches(sizes: Sequence[int], room: int) -> Iterator[list[Piece]]:
    """Arrays of these sizes, laid end to end and cut wherever the buffer is full."""
    pieces: list[Piece] = []
    used = 0
    for i, size in enumerate(sizes):
        start = 0
        while start < size:
            count = min(size - start, room - used)
            pieces.append((i, slice(start, start + count), slice(used, used + count)))
            start, used = start + count, used + count
            if used == room:
                yield pieces
                pieces, used = [], 0
    if pieces:
        yield pieces
