"""The rule for pooling. As for `np.max`, ties share the gradient, and a NaN attracts it."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.pooling import over_tiles


def _spread(pooled: Array, width: int) -> Array:
    """One value for each tile, shaped to broadcast against the tiles."""
    pooled = pooled[..., None, :, None, :]
    # On plain arrays the copy pays for itself, because it lets NumPy work on whole rows.
    return pooled.repeat(width, -2) if type(pooled) is np.ndarray else pooled


@builtin_rule("TileMax")
def tile_max_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (tiles,), (largest,) = op.inputs, op.outputs
    height, _, width, _ = tiles.shape[-4:]
    chosen = (tiles == _spread(largest, width)) | (tiles != tiles)
    if type(chosen) is np.ndarray and height * width < 256:  # NumPy counts fastest in bytes
        ties = over_tiles(np.add, chosen.astype(np.uint8))
    else:
        ties = chosen.astype(np.float32).sum((-4, -2))
    return (select(chosen, _spread(grad / ties, width), 0),)
