"""What all ranks do together. Each collective is an op, so `gt.function` can replay it."""

import functools
from collections.abc import Sequence
from os import PathLike
from typing import Any

import numpy as np

from gradtape.devices.device import HOST
from gradtape.devices.placer import moved, placer, scoped
from gradtape.distribute.fusion import buffer_of
from gradtape.distribute.world import World, rank, size, wait, world
from gradtape.graph.stages import Once
from gradtape.nn.module import find
from gradtape.ops import nest, placement
from gradtape.ops.dispatch import primitive
from gradtape.ops.listeners import current
from gradtape.ops.op import Array, Shape
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.ops.values import as_tensor, cast, zeros
from gradtape.ops.variable import Variable
from gradtape.optim.optimizers import Optimizer
from gradtape.transforms.arguments import is_number_list

_uneven = False  # whether the latest `shard` gave some ranks more rows than others


def shard(batch: Any) -> Any:
    """This rank's rows of an array, or of each array in a nest. Every rank passes the whole.

    No row is dropped or repeated, so lengths may differ by one, and a shard may be empty.
    """
    global _uneven
    leaves = nest.flatten(batch, _is_list_of_rows)
    lengths = {len(x) if isinstance(x, list) or np.ndim(x) else None for x in leaves}
    if len(lengths) != 1 or (length := lengths.pop()) is None:
        raise ValueError(
            f"shard got the shapes {[np.shape(x) for x in leaves]}. It cuts along the first axis, "
            "so pass arrays that have one, of the same length."
        )
    count, extra = divmod(length, size())
    start, stop = (i * count + min(i, extra) for i in (rank(), rank() + 1))
    _uneven = extra > 0
    return nest.pack(batch, [x[start:stop] for x in leaves], _is_list_of_rows)


def _is_list_of_rows(x: Any) -> bool:
    """Whether a list is one to cut, of numbers, texts or paths, and no nest of arrays."""
    is_texts = isinstance(x, list) and all(isinstance(each, str | bytes | PathLike) for each in x)
    return is_texts or is_number_list(x)


def _forms(arrays: Sequence[Any]) -> str:
    return ", ".join([_form(x.dtype, x.shape) for x in arrays])


@functools.lru_cache(4096)  # naming a dtype takes longer than a small collective
def _form(dtype: np.dtype[Any], shape: Shape) -> str:
    return f"{dtype}{list(shape)}"


def _job() -> World:
    job = world()
    assert job, "a process that runs alone needs no collectives"
    return job


@Once
def _average_kernel(examples: Any, *arrays: Any, present: tuple[bool, ...]) -> tuple[Any, ...]:
    """Which of the values any rank has, and then the average of each."""
    job, arrays = _job(), tuple(map(np.asarray, arrays))
    action = f"an average of {_forms(arrays)}"
    counts, uneven, complete = job.meet(action, float(examples), _uneven, all(present)).T
    if np.isnan(counts).all():
        if uneven.any():
            raise ValueError(
                "The latest shard gave the ranks different numbers of rows, so a plain average "
                "would be wrong. Pass examples=len(x) to DistributedGradientTape or average, or "
                "examples=1 to count all ranks alike."
            )
        counts = np.ones(job.size)
    _check_counts(counts)
    anywhere = np.array(present)
    if not complete.any():
        wait(job.everyone.Iallreduce(job.mpi.IN_PLACE, anywhere, job.mpi.LOR))
    with np.errstate(all="ignore"):  # a warning could raise, on one rank alone
        averages = buffer_of(job).weighted_sums(arrays, float(counts[job.rank] / counts.sum()))
    return anywhere | complete.any(), *averages


def _check_counts(counts: np.ndarray[Any, Any]) -> None:
    if not ((counts >= 0).all() and 0 < counts.sum() < np.inf):
        raise ValueError(
            f"An average got examples={counts.tolist()} from the ranks. Pass a count on every "
            "rank or on none; none may be negative, and one must be positive."
        )


@Once
def _broadcast_kernel(*arrays: Any, root: int) -> tuple[Any, ...]:
    job, copies = _job(), [np.array(x, order="C") for x in arrays]
    job.meet(f"a broadcast from rank {root} of {_forms(copies)}")
    for copy in copies:
        wait(job.everyone.Ibcast(copy.reshape(-1).view(np.uint8), root))
    return tuple(copies)


_average = primitive("AverageOverRanks", _average_kernel, differentiable=False, stateful=True)
_broadcast = primitive("BroadcastToRanks", _broadcast_kernel, differentiable=False, stateful=True)


def average(values: Any, examples: Array = None) -> Any:
    """The mean over all ranks of a value, or of each in a nest, such as a loss or an accuracy.

    With `examples`, each rank counts in proportion to the number that it passes.
    """
    leaves = [as_tensor(x) for x in nest.flatten(values, is_number_list)]
    floats = [x if is_trainable(x.dtype) else cast(x, np.float64) for x in leaves]
    return nest.pack(values, averaged(floats, floats, examples), is_number_list)


def averaged(values: list[Tensor | None], like: list[Tensor], examples: Array) -> list[Array]:
    """The mean of each value. None counts as zeros, and stays None only if all ranks have that."""
    if examples is not None and np.shape(examples) != ():
        raise TypeError(f"examples got shape {np.shape(examples)}. Pass one count, such as len(x).")
    recording = [each for each in current().active() if each.differentiates]
    if any(each.tracks(x) for each in recording for x in values if x is not None):
        raise TypeError(
            "An average over the ranks got a tensor that a tape is tracking, but no gradient can "
            "cross between ranks. Call it after the tape's block, or on gt.stop_gradient(t)."
        )
    if not (world() and values):
        return values
    filled = [
        zeros(y.shape, y.dtype) if x is None else x for x, y in zip(values, like, strict=True)
    ]
    inputs = [np.nan if examples is None else examples, *filled]
    anywhere, *means = _on_host(_average, inputs, present=tuple([x is not None for x in values]))
    if placement.LEASES:
        means = list(map(placer.beside, means, like))
    return [mean if values[i] is not None or anywhere[i] else None for i, mean in enumerate(means)]


def _on_host(collective: Any, inputs: list[Array], **attrs: Any) -> tuple[Tensor, ...]:
    if placement.LEASES:
        with scoped():
            results = collective(*[moved(x, HOST) for x in inputs], **attrs)
    else:
        results = collective(*inputs, **attrs)
    return results if isinstance(results, tuple) else (results,)


def broadcast_variables(things: Any, root: int = 0) -> None:
    """Give variables the values that they have on one rank.

    `things` is a variable, a module, an optimiser or a nest of them.
    """
    found = list(find(Variable, [things]).values())
    for optimizer in find(Optimizer, [things]).values():
        found += find(Variable, [optimizer.step, [*optimizer.slots.values()]]).values()
        found += find(Variable, [optimizer.learning_rate]).values()
    if not found or root not in range(size()):
        raise ValueError(
            f"broadcast_variables got {len(found)} variables and root={root!r}. Pass variables, "
            f"modules or optimisers, and a rank below {size()}."
        )
    if world():
        for variable, value in zip(found, _on_host(_broadcast, found, root=int(root)), strict=True):
            variable.assign(value)
