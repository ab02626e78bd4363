"""How a contraction is cut up: tiles for the registers, pieces for the cache, tasks for threads."""

import functools
import math
from collections.abc import Callable

from gradtape.graph.native.contraction import ContractionKernel, Level, turns
from gradtape.graph.native.fusion import Launch, combined_rows
from gradtape.graph.native.layout import View, ceil_div, contiguous, merged_axes
from gradtape.graph.native.machine import REGISTERS, VECTOR_BYTES
from gradtape.graph.native.panels import PackKernel, Panel

_DEPTH = 1024  # terms in one piece of a sum; more would drift
_MOST_PIECES = 256  # in one part, for the same reason
_PANEL_BYTES = 64 * 1024  # of one piece
_CACHE_BYTES = 32 * 1024
_UNCACHED_BYTES = 2**24
_THIN = 16  # rows or columns
_BLOCK_ROWS = 400  # which share the cost of packing a panel
_NEAR_DEPTH = 192  # terms for which a tile of `a` stays in the nearest cache, in any layout
_TASKS = 24  # enough for the threads to finish at about the same time
_TASK_WORK = 400_000  # multiplications that a thread takes at a time
_SHARED_WORK = 50_000  # multiplications, below which one thread does better alone

# Runs a kernel on a view, unless it has run before, and gives the result.
Pack = Callable[[PackKernel, View], View]


def contraction(
    a: View, b: View, result: View, pack: Pack, reuses_b: bool, batch: int, summed: int
) -> list[Launch]:
    """The launches for a contraction. `reuses_b` says that many others have the same `b`."""
    split, columns = len(a.shape) - summed, result.shape[-1]
    outer = _levels(a.shape[:batch], a.strides[:batch], b.strides[:batch], result.strides[:batch])
    rows = _levels(a.shape[batch:split], a.strides[batch:split], None, result.strides[batch:-1])
    inner = _levels(a.shape[split:], a.strides[split:], b.strides[batch:-1], None)
    tallest = 12 if rows[-1].a % 4096 else 6  # rows a page apart share one set of the cache
    height, width, low = _tile(rows[-1].length, columns, VECTOR_BYTES // a.dtype.itemsize, tallest)
    panel = Panel(a.dtype, width, b.strides[-1])
    is_large = math.prod(result.shape) * turns(inner) > 5 * _TASK_WORK
    if is_large and not is_long(a, summed) and (cut := _better_cut(columns, panel)):
        launches = []
        for index in ((..., slice(cut)), (..., slice(cut, None))):
            part = a, b.indexed(index), result.indexed(index)
            launches += contraction(*part, pack, reuses_b, batch, summed)
        return launches
    is_thin = not batch and len(rows) == len(inner) == 1 and min(turns(rows), columns) <= _THIN
    streams = is_thin and max(a.nbytes, b.nbytes) >= _UNCACHED_BYTES
    kernel = ContractionKernel(outer, rows, inner, columns, height, panel, low, streams)

    is_small = turns(inner) * columns * a.dtype.itemsize <= 4 * _PANEL_BYTES
    if not batch and (reuses_b or (is_small and turns(rows) > 3 * _BLOCK_ROWS)):
        kernel, b = _with_packed_right(kernel, b, pack)
    if not batch and _collides(kernel):
        kernel, a = _with_packed_left(kernel, a, pack)

    # A very low tile waits for memory, and takes as long as one of four rows.
    work = turns(outer) * turns(kernel.tiles) * max(height, 4) * columns * turns(inner)
    shares = 1 if work < _SHARED_WORK else 2 * ceil_div(work, 2 * _TASK_WORK)
    kernel = _with_blocks(_with_pieces(kernel, min(shares, _TASKS)), min(shares, _TASKS))
    tasks, parts = math.prod(kernel.counts), ceil_div(turns(kernel.pieces), kernel.part)
    if parts == 1:
        return [Launch(kernel, [a, b, result], tasks, ceil_div(tasks, shares))]
    partial = View.fresh((parts, math.prod(result.shape)), a.dtype)
    kernel = kernel._replace(part_stride=partial.strides[0])
    launch = Launch(kernel, [a, b, partial], tasks, ceil_div(tasks, shares))
    return [launch, *combined_rows(partial, "Add", result)]


def is_long(a: View, summed: int) -> bool:
    """Whether the sum may be shared out in parts, which needs a contiguous result."""
    return math.prod(a.shape[-summed:]) > _DEPTH


def _levels(shape: tuple[int, ...], *strides: tuple[int, ...] | None) -> tuple[Level, ...]:
    given = [each or (0,) * len(shape) for each in strides]
    levels = [Level(n, *[each[axis] for each in given]) for n, axis in merged_axes(shape, given)]
    return tuple(levels or [Level(1, 0, 0, 0)])


@functools.lru_cache(1024)
def _tile(rows: int, columns: int, lanes: int, tallest: int) -> tuple[int, int, int]:
    """The height and width of the tiles that take the fewest cycles, and how many are lower."""

    def step(height: int, vectors: int) -> float:
        # A cycle does two multiplications and nearly two loads. A total is busy for four cycles.
        return max(height * vectors, 1.25 * (height + vectors), 8) / 2 + height / 10 + vectors / 4

    def cycles(choice: tuple[int, int, int]) -> float:
        height, vectors, low = choice
        high = ceil_div(rows, height) - low
        total = high * step(height, vectors) + low * step(height - 1, vectors)
        return total * ceil_div(columns, vectors * lanes) * (1.03 if low else 1)  # more to compile

    choices = [
        (height, vectors, low)
        for vectors in range(1, 6)
        for height in range(1, min(rows, tallest) + 1)
        for low in (0, -rows % height)
        if (height + 1) * vectors < REGISTERS and low < ceil_div(rows, height)
    ]
    height, vectors, low = min(choices, key=cycles)
    return height, min(columns, vectors * lanes), low


def _better_cut(columns: int, panel: Panel) -> int:
    """Where to split an odd number of vectors, if one width of panel would waste much; else 0."""
    vectors = ceil_div(columns, panel.lanes)
    return 3 * panel.lanes if vectors in (7, 11, 13) and vectors % len(panel.starts) else 0


def _with_pieces(kernel: ContractionKernel, tasks: int) -> ContractionKernel:
    """Cut the sum up. If it is long and the result small, its parts make up the tasks wanted."""
    levels, parts = kernel.summed, 1
    if turns(levels) > _DEPTH:
        blocks = ceil_div(turns(kernel.rows), _BLOCK_ROWS)
        parts = ceil_div(2 * tasks, turns(kernel.batch) * blocks * kernel.panels)
        if turns(kernel.rows) <= _THIN and not kernel.panel.is_packed:
            parts = turns(levels)  # the time goes to reading `b`, which is best done in bands
    # A low tile does little with each row of the panel, so that must come from the nearest cache.
    room = _PANEL_BYTES if kernel.height > 3 else _CACHE_BYTES
    longest = min(_NEAR_DEPTH if parts > 1 else _DEPTH, room // kernel.panel.row_bytes)

    i = next(i for i in range(len(levels)) if turns(levels[i + 1 :]) <= longest)
    level, rest = levels[i], levels[i + 1 :]
    length = ceil_div(level.length, ceil_div(level.length, longest // turns(rest)))
    pieces = *levels[:i], level.cut(length)
    return kernel._replace(
        summed=(level._replace(length=length), *rest),
        pieces=pieces,
        last_piece=(level.length - 1) % length + 1,
        part=min(ceil_div(turns(pieces), parts), _MOST_PIECES),
    )


def _with_blocks(kernel: ContractionKernel, tasks: int) -> ContractionKernel:
    """Cut the rows up, finely enough for so many tasks. Then decide whether those pack."""
    tiles, panel = turns(kernel.tiles), kernel.panel
    rows, others = tiles * kernel.height, math.prod(kernel.counts[:-2])
    blocks = ceil_div(rows, _BLOCK_ROWS)
    while others * blocks * kernel.panels < tasks and rows >= 24 * blocks:
        blocks *= 2
    if tasks > 1 and others == 1 and (blocks > 1 or panel.is_packed):
        blocks += blocks % 2  # as in loops, each of two threads then keeps to its own rows
    block = ceil_div(tiles, blocks)

    is_spread = turns(kernel.summed) * abs(kernel.summed[-1].b) > _CACHE_BYTES
    enough = 2 if panel.stride != panel.dtype.itemsize else 4 if is_spread else 12
    if kernel.streams and panel.stride == panel.dtype.itemsize:
        enough = 12  # while it packs, a task would have nothing to do but wait for memory
    return kernel._replace(block=block, packs=block >= enough and not panel.is_packed)


def _collides(kernel: ContractionKernel) -> bool:
    """Whether a transposed `a` falls on so few sets of the cache that a copy of it pays."""
    if len(kernel.rows) > 1 or len(kernel.summed) > 1 or kernel.panels < 4:
        return False
    (rows,), (summed,) = kernel.rows, kernel.summed
    is_transposed = rows.a == kernel.panel.dtype.itemsize
    return is_transposed and summed.length > 32 and summed.a > 0 and summed.a % 1024 == 0


def _with_packed_left(
    kernel: ContractionKernel, a: View, pack: Pack
) -> tuple[ContractionKernel, View]:
    (rows,), (summed,) = kernel.rows, kernel.summed
    strip = Panel(a.dtype, kernel.height, rows.a, vector_bytes=128)  # one vector for a whole tile
    packing = PackKernel(strip, rows.length, ((summed.length, summed.a, strip.row_bytes),))
    levels = (summed._replace(a=strip.row_bytes),)
    kernel = kernel._replace(summed=levels, low_tiles=0, tile_stride=packing.panel_bytes)
    return kernel, pack(packing, a)


def _with_packed_right(
    kernel: ContractionKernel, b: View, pack: Pack
) -> tuple[ContractionKernel, View]:
    steps = contiguous(tuple([x.length for x in kernel.summed]), kernel.panel.row_bytes)
    levels = list(zip(kernel.summed, steps, strict=True))
    rows = tuple([(level.length, level.b, step) for level, step in levels])
    packing = PackKernel(kernel.panel, kernel.columns, rows)
    kernel = kernel._replace(
        summed=tuple([level._replace(b=step) for level, step in levels]),
        panel=kernel.panel.packed(),
        panel_stride=packing.panel_bytes,
    )
    return kernel, pack(packing, b)
