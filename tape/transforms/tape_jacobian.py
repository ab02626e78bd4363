"""Jacobians from a tape's records: one sweep under `vmap` gives many rows, or many columns."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradtape.curvature import nudge_for, with_curvatures
from gradtape.discarded import backward, found_nan
from gradtape.ops import buffers
from gradtape.ops.listeners import current, using
from gradtape.ops.op import Array, Shape
from gradtape.ops.shapes import concatenate, moveaxis
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import cast, zeros
from gradtape.plan import Plan, seeds_for
from gradtape.tape import Tape
from gradtape.transforms.repeated import carry_out
from gradtape.transforms.rows import check_rows_independent
from gradtape.transforms.tangents import sweep_forward
from gradtape.transforms.vmap import Batcher

_CHUNK_BYTES = 2 * 2**20  # for the widest value of a sweep: small enough to stay in the cache
_LEAST_ROWS = 16  # fewer, and reading each saved value again costs more than the work on it


Block = Tensor | None  # the Jacobian of one target by one source


def jacobians(
    tape: Tape, targets: Sequence[Tensor], sources: Sequence[Tensor]
) -> list[list[Block]]:
    """For each target and source, an array of shape `target.shape + source.shape`, or None."""
    entries = sum([x.size for x in targets]) * sum([x.size for x in sources])
    blocks = iter(carry_out(tape, targets, sources, [], all_blocks, entries))
    return [[next(blocks) for _ in sources] for _ in targets]


def all_blocks(plan: Plan, targets: Sequence[Array], sources: Sequence[Array]) -> list[Block]:
    """The Jacobian of each of a plan's targets by each of its sources, target by target."""
    rows, columns = (sum([x.size for x in side]) for side in (targets, sources))
    is_real = all([x.dtype.kind == "f" for x in (*targets, *sources)])
    if is_real and columns < rows and not any(map(nudge_for, plan.operations)):
        try:
            by_source = [_by_columns(plan, targets, source, i) for i, source in enumerate(sources)]
        except (LookupError, TypeError, AttributeError):
            pass  # a user's rule works only in reverse, or its jvp reads what the tape dropped
        else:
            # Only the backward sweep can tell whether a NaN comes from a discarded element.
            if not found_nan([x for blocks in by_source for x in blocks if x is not None]):
                return [blocks[i] for i in range(len(targets)) for blocks in by_source]
    plans = [plan._replace(targets=[target_id]) for target_id in plan.targets]
    return [x for each in zip(plans, targets, strict=True) for x in _by_rows(*each, sources)]


def _by_rows(plan: Plan, target: Array, sources: Sequence[Array]) -> list[Block]:
    def sweep(seed: Tensor) -> Sequence[Array]:
        return backward(with_curvatures(plan, [seed], Tape), [seed])

    if target.ndim == 0:  # a plain gradient
        return list(sweep(*seeds_for([target], None)))
    return _over_basis(plan, target, sources, sweep)


def _by_columns(plan: Plan, targets: Sequence[Tensor], source: Tensor, index: int) -> list[Block]:
    def sweep(direction: Tensor) -> list[Array]:
        return sweep_forward(plan, dict.fromkeys(plan.sources[index], direction))

    with np.errstate(all="ignore"):
        blocks = _over_basis(plan, source, [zeros(x.shape, source.dtype) for x in targets], sweep)
    in_front = range(source.ndim)
    return [x if x is None else moveaxis(x, in_front, range(-source.ndim, 0)) for x in blocks]


def _over_basis(
    plan: Plan, space: Array, results: Sequence[Array], sweep: Callable[[Tensor], Sequence[Array]]
) -> list[Block]:
    """Run a sweep for each one-hot array like `space`, a chunk at a time, and stack the results."""
    count = space.size
    # Allocated first, so that a Jacobian which cannot fit is refused before any work.
    stores = [_room_for(space.shape, x) for x in results]
    widest = max([x.size * x.dtype.itemsize for x in (space, *results, *_outputs(plan))])
    step = max(_CHUNK_BYTES // max(widest, 1), min(_LEAST_ROWS, count // 8), 1)
    listening = bool(current().active())
    chunks: list[list[Tensor]] = [[] for _ in results]
    for start in range(0, max(count, 1), step):
        batcher = Batcher(min(step, count - start))
        basis = np.eye(batcher.size, count, start, space.dtype).reshape(batcher.size, *space.shape)
        seed = batcher.example(wrap(basis))
        with using(current().plus(batcher)):
            found = sweep(seed)
        if not listening and start <= step:
            buffers.end_round()  # from now on the chunks reuse each other's memory
        for store, parts, x in zip(stores, chunks, found, strict=True):
            if x is None:
                continue
            if listening or step >= count:
                parts.append(cast(batcher.whole(x), store.dtype))
            else:
                store[start : start + step] = batcher.whole(x)._value
                parts[:] = [wrap(store)]
    return [
        _joined(parts).reshape(space.shape + x.shape) if parts else None
        for parts, x in zip(chunks, results, strict=True)
    ]


def _joined(parts: list[Tensor]) -> Array:
    return parts[0] if len(parts) == 1 else concatenate(parts)


def _outputs(plan: Plan) -> list[Array]:
    return [output for op in plan.operations for output in op.outputs]


def _room_for(shape: Shape, like: Array) -> Array:
    try:
        return np.empty((math.prod(shape), *like.shape), like.dtype)
    except (MemoryError, ValueError):
        gigabytes = math.prod(shape) * like.size * like.dtype.itemsize / 1e9
        raise MemoryError(
            f"A Jacobian of {math.prod(shape):,} by {like.size:,} entries needs {gigabytes:,.0f} "
            "GB. Use gt.jvp, gt.vjp or gt.hvp for its products, or batch_jacobian for its blocks."
        ) from None


def batch_jacobian(tape: Tape, target: Tensor, source: Tensor) -> Block:
    """The Jacobian of each row of the target by the same row of the source, as `(*T, B, *S)`."""
    entries = math.prod(target.shape[1:]) * source.size
    return carry_out(tape, [target], [source], [], _blocks_of_rows, entries)[0]


def _blocks_of_rows(plan: Plan, targets: Sequence[Array], sources: Sequence[Array]) -> list[Block]:
    (target,) = targets
    check_rows_independent(plan, target, *sources)

    def sweep(seed: Tensor) -> Sequence[Array]:
        seeds: list[Array] = [np.broadcast_to(seed, target.shape)]
        return backward(with_curvatures(plan, seeds, Tape), seeds)

    return _over_basis(plan, zeros(target.shape[1:], target.dtype), sources, sweep)
