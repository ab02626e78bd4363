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
_BLOCK_ROWS = 400  # which share the cost of packing a panel
_TASKS = 24  # enough for the threads to finish at about the same time
_TASK_WORK = 400_000  # multiplications that a thread takes at a time
_SHARED_WORK = 50_000  # multiplications, below which one thread does better alone

# Runs a kernel on a view, unless it has run before, and gives the result.
Pack = Callable[[PackKernel, View], View]


def contraction(
    a: View, b: View, result: View, pack: Pack, reuses_b: bool, batch: int, summed: int
) -> list[Launch]:
    """The launches for a contraction. `reuses_b` says that many others have the same `b`."""
    split, columns, dtype = len(a.shape) - summed, result.shape[-1], a.dtype
    outer = _levels(a.shape[:batch], a.strides[:batch], b.strides[:batch], result.strides[:batch])
    rows = _levels(a.shape[batch:split], a.strides[batch:split], None, result.strides[batch:-1])
    inner = _levels(a.shape[split:], a.strides[split:], b.strides[batch:-1], None)
    height, width = _tile(rows[-1].length, columns, VECTOR_BYTES // dtype.itemsize)
    panel, depth = Panel(dtype, width, b.strides[-1]), turns(inner)
    tiles, panels = turns([*rows[:-1], rows[-1].cut(height)]), ceil_div(columns, width)

    tile_stride = panel_stride = 0
    blocks = ceil_div(tiles * height, _BLOCK_ROWS)
    is_small = depth * columns * dtype.itemsize <= 4 * _PANEL_BYTES
    if not batch and (reuses_b or (blocks >= 4 and is_small)):
        b, steps, panel_stride = _packed(b, panel, columns, [(x.length, x.b) for x in inner], pack)
        inner = [x._replace(b=step) for x, step in zip(inner, steps, strict=True)]
        panel = panel.packed()
    if not batch and len(rows) == 1 and panels >= 4 and _collides(rows[0], inner):
        strip, levels = Panel(dtype, height, dtype.itemsize), [(x.length, x.a) for x in inner]
        if len(strip.starts) == 1:
            a, steps, tile_stride = _packed(a, strip, rows[0].length, levels, pack)
            inner = [x._replace(a=step) for x, step in zip(inner, steps, strict=True)]

    work = turns(outer) * tiles * max(height, 4) * columns * depth  # a low tile waits for memory
    wanted = 1 if work < _SHARED_WORK else min(_TASKS, 2 * ceil_div(work, 2 * _TASK_WORK))
    parts = ceil_div(2 * wanted, turns(outer) * blocks * panels) if depth > _DEPTH else 1
    # A low tile does little with each row of the panel, so that must come from the nearest cache.
    longest = min(_DEPTH, (_PANEL_BYTES if height > 3 else _CACHE_BYTES) // panel.row_bytes)
    if parts > 1 and abs(inner[-1].a) < 512:  # so can a tile of `a`, whatever its layout
        longest = min(longest, 192)
    pieces, within, last_piece = _pieces(inner, longest)
    part = min(ceil_div(turns(pieces), parts), _MOST_PIECES)
    parts = ceil_div(turns(pieces), part)
    while turns(outer) * parts * blocks * panels < wanted and tiles * height >= 24 * blocks:
        blocks *= 2
    if wanted > 1 and not batch and parts == 1 and (panel.is_packed or tiles * height >= 192):
        blocks += blocks % 2  # as in loops, each thread then keeps to its own rows
    block = ceil_div(tiles, blocks)

    total = View.fresh((parts, math.prod(result.shape)), dtype) if parts > 1 else result
    kernel = ContractionKernel(
        tuple(outer),
        tuple(rows),
        height,
        block,
        columns,
        panel,
        _is_worth_packing(panel, within, block),
        pieces,
        within,
        last_piece,
        part,
        total.strides[0] if parts > 1 else 0,
        (tile_stride, panel_stride),
    )
    tasks = math.prod(kernel.counts)
    grain = tasks if wanted == 1 else ceil_div(tasks, 2 * ceil_div(work, 2 * _TASK_WORK))
    launch = Launch(kernel, [a, b, total], tasks, grain)
    return [launch, *combined_rows(total, "Add", result)] if parts > 1 else [launch]


def is_long(a: View, summed: int) -> bool:
    """Whether the sum may be shared out in parts, which needs a contiguous result."""
    return math.prod(a.shape[-summed:]) > _DEPTH


def _levels(shape: tuple[int, ...], *strides: tuple[int, ...] | None) -> list[Level]:
    given = [each or (0,) * len(shape) for each in strides]
    loops = merged_axes(shape, given)
    return [Level(n, *[each[axis] for each in given]) for n, axis in loops] or [Level(1, 0, 0, 0)]


@functools.lru_cache(1024)
def _tile(rows: int, columns: int, lanes: int) -> tuple[int, int]:
    """The height and width of the tile that covers a result in the fewest cycles."""

    def cycles(tile: tuple[int, int]) -> float:
        height, vectors = tile
        # A cycle does two multiplications and nearly two loads. A total is busy for four cycles.
        step = max(height * vectors, 1.25 * (height + vectors), 8) / 2 + height / 10 + vectors / 4
        return step * ceil_div(rows, height) * ceil_div(columns, vectors * lanes)

    fitting = [
        (height, vectors)
        for vectors in range(1, 6)
        for height in range(1, min(rows, 12) + 1)
        if (height + 1) * vectors < REGISTERS
    ]
    height, vectors = min(fitting, key=cycles)
    return height, min(columns, vectors * lanes)


def _pieces(levels: list[Level], longest: int) -> tuple[tuple[Level, ...], tuple[Level, ...], int]:
    """Cut a sum up. Gives the levels over the pieces and within one, and the last one's length."""
    i = next(i for i in range(len(levels)) if turns(levels[i + 1 :]) <= longest)
    level, rest = levels[i], levels[i + 1 :]
    length = ceil_div(level.length, ceil_div(level.length, longest // turns(rest)))
    within = level._replace(length=length), *rest
    return (*levels[:i], level.cut(length)), within, (level.length - 1) % length + 1


def _collides(rows: Level, summed: list[Level]) -> bool:
    """Whether a tile's way through `a` falls on so few sets of the cache that nothing stays."""
    return (
        len(summed) == 1
        and 0 < rows.a <= 8
        and summed[0].a % 1024 == 0 < summed[0].a
        and summed[0].length > 32
    )


def _is_worth_packing(panel: Panel, summed: tuple[Level, ...], tiles: int) -> bool:
    if panel.is_packed or tiles == 1:
        return False
    is_spread = turns(summed) * abs(summed[-1].b) > _CACHE_BYTES
    return panel.stride != panel.dtype.itemsize or tiles >= (4 if is_spread else 12)


def _packed(
    x: View, panel: Panel, columns: int, levels: list[tuple[int, int]], pack: Pack
) -> tuple[View, tuple[int, ...], int]:
    """A matrix in panels, the strides of its levels there, and the stride between panels."""
    steps = contiguous(tuple([length for length, _ in levels]), panel.row_bytes)
    rows = [(*level, step) for level, step in zip(levels, steps, strict=True)]
    kernel = PackKernel(panel, columns, tuple(rows))
    return pack(kernel, x), steps, kernel.panel_bytes
