"""The maximum over tiles of an image, several times faster than `np.max` over two short axes.

Tiles have the axes (..., row, row in tile, column, column in tile, channel).
"""

import functools
from collections.abc import Callable

import numpy as np

from gradtape.ops.batching import broadcasting
from gradtape.ops.blocks import pooled
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, accepts_all


def over_tiles(combine: Callable[[Array, Array], Array], tiles: Array) -> Array:
    """Reduce each tile. Rows go first, since NumPy is quickest on long contiguous runs."""
    rows = functools.reduce(combine, [tiles[..., i, :, :, :] for i in range(tiles.shape[-4])])
    return functools.reduce(combine, [rows[..., j, :] for j in range(tiles.shape[-2])])


tile_max = primitive(
    "TileMax",
    functools.partial(over_tiles, np.maximum),
    arity=1,
    check=accepts_all,
    large_kernel=functools.partial(over_tiles, pooled(np.maximum)),
    batch=broadcasting(5),
    shape=lambda tiles: (*tiles[:-4], tiles[-3], tiles[-1]),
)
