"""Ways to run an op on a whole batch at once, shared by families of ops.

A batching rule is `rule(call, inputs, is_batched, **attrs)`. `call` runs the op. The inputs
marked in `is_batched` have an extra leading axis, and every result must have it too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops.op import Array

Call = Callable[..., Any]


def batch_size(inputs: Sequence[Array], is_batched: Sequence[bool]) -> int:
    """The length of the batch axis."""
    return int(inputs[is_batched.index(True)].shape[0])


def with_rank(x: Array, rank: int) -> Array:
    """A batched value with new axes after the batch axis, so that each example has this rank."""
    missing = rank + 1 - x.ndim
    return x.reshape(x.shape[:1] + (1,) * missing + x.shape[1:]) if missing > 0 else x


def all_batched(inputs: Sequence[Array], is_batched: Sequence[bool]) -> list[Array]:
    """The inputs, with the unbatched ones repeated along a new batch axis."""
    if False not in is_batched:
        return list(inputs)
    size = batch_size(inputs, is_batched)
    return [
        x if batched else np.broadcast_to(x, (size, *np.shape(x)))
        for x, batched in zip(inputs, is_batched, strict=True)
    ]


def broadcasting(*core_ranks: int) -> Call:
    """The rule for ops that broadcast all but the last `core_ranks[i]` axes of input `i`.

    With no arguments it suits elementwise ops; `broadcasting(2, 2)` suits stacks of matrices.
    """

    def rule(call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any) -> Any:
        parts = list(zip(inputs, is_batched, core_ranks or [0] * len(inputs), strict=True))
        rank = max([getattr(x, "ndim", 0) - batched - core for x, batched, core in parts])
        aligned = [with_rank(x, rank + core) if batched else x for x, batched, core in parts]
        return call(*aligned, **attrs)

    return rule


def along_axis(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], axis: Any, **attrs: Any
) -> Any:
    """The rule for ops that work along `axis`: a non-negative integer, or a tuple of them."""
    shifted = tuple([each + 1 for each in axis]) if isinstance(axis, tuple) else axis + 1
    return call(*all_batched(inputs, is_batched), axis=shifted, **attrs)


def all_examples(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Any:
    """The rule for ops that work along the last axis, on inputs with the same leading axes."""
    return call(*all_batched(inputs, is_batched), **attrs)


def whole_batch(call: Call, inputs: Sequence[Array], is_batched: Sequence[bool]) -> Any:
    """The rule for a question about all examples together. Its one answer is not batched."""
    return call(*inputs)
