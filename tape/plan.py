"""What a backward pass starts from: the records that matter, and a seed for each target."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradtape.gradients.registry import GradientRegistry
from gradtape.ops.op import Array, Shape
from gradtape.ops.operation import ForwardOperation, new_record
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import matching


class Plan(NamedTuple):
    """What one backward pass has to do."""

    operations: list[ForwardOperation]  # those that depend on a source, in the order they ran
    targets: list[int]
    sources: list[list[int]]  # a variable has one id for each value that was read from it
    registry: GradientRegistry


# What carries out a plan, given its seeds: the backward sweep, or something built from sweeps.
Work: TypeAlias = Callable[[Plan, Sequence[Tensor]], list[Tensor | None]]


def downstream(
    producers: dict[int, ForwardOperation], starts: Collection[int]
) -> tuple[list[ForwardOperation], set[int]]:
    """The records and the ids that depend on the given ids. The records say which inputs do."""
    operations: list[ForwardOperation] = []
    reached: set[int] = set()
    is_reached, last_outputs = reached.__contains__, None
    # In order, so a watch that came late does not reach back to earlier records. A copy, because
    # a tensor may die meanwhile.
    for tensor_id, op in producers.copy().items():
        name, inputs, outputs, attrs, input_ids, output_ids, _ = op
        if input_ids and True in (needs := tuple(map(is_reached, input_ids))):
            reached.add(tensor_id)
            if output_ids is not last_outputs:  # an op appears once for each output
                fields = name, inputs, outputs, attrs, input_ids, output_ids, needs
                operations.append(new_record(ForwardOperation, fields))
                last_outputs = output_ids
        elif tensor_id in starts:
            reached.add(tensor_id)
    return operations, reached


@functools.lru_cache(256)
def _ones(shape: Shape, dtype: np.dtype[Any]) -> Array:
    return np.broadcast_to(dtype.type(1), shape) if shape else dtype.type(1)


def seeds_for(targets: Sequence[Tensor], given: Sequence[Array] | None) -> list[Tensor]:
    """The gradient that each target starts with: ones, unless the caller gave one."""
    if given and len(given) != len(targets):
        raise ValueError(
            f"output_gradients has {len(given)} entries for {len(targets)} targets. Give one each."
        )
    seeds: list[Tensor] = []
    for target in targets:
        if not given or (seed := given[len(seeds)]) is None:
            seeds.append(wrap(_ones(target.shape, target.dtype)))
        else:
            seeds.append(matching(seed, target, "output_gradients", "target"))
    return seeds
