"""Using hot tapes for the transforms: work on a tape that keeps repeating is compiled."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradtape.discarded import backward
from gradtape.graph.hot import Gradients, hot_tapes, may_be_hot
from gradtape.ops.listeners import Stack, current, using
from gradtape.ops.operation import ForwardOperation, Unsaved, new_record, unsaved
from gradtape.ops.tensor import Tensor, wrap
from gradtape.plan import Plan, Work
from gradtape.settings import settings
from gradtape.strays import note_half_seen
from gradtape.tape import LEAF, Tape
from gradtape.transforms.vmap import Batched, Batcher


class _Limits(NamedTuple):
    """The most elements in one saved value and in all results, for compiling to pay."""

    value: float
    results: float


# A sweep for each row of a Jacobian is unrolled, and on large values it is all matrix products.
_MANY_SWEEPS, _ONE_SWEEP = _Limits(2**18, 2**20), _Limits(math.inf, 2**25)


class _Job(NamedTuple):
    """A function of a plan and of the shapes and dtypes at its ends. It can serve as a key."""

    function: Callable[..., Gradients]
    targets: tuple[Unsaved, ...]
    sources: tuple[Unsaved, ...]

    def __call__(self, plan: Plan, seeds: Sequence[Tensor]) -> Gradients:
        return self.function(plan, self.targets, self.sources, *seeds)


def carry_out(
    tape: Tape,
    targets: Sequence[Tensor],
    sources: Sequence[Tensor],
    seeds: list[Tensor],
    function: Callable[..., Gradients],
    entries: int,
) -> Gradients:
    """`function(plan, targets, sources, *seeds)`, whose results have this many entries.

    The function gets only the shapes and dtypes of the targets and sources.
    """
    job: Any = _Job(function, _forms(targets), _forms(sources))
    limits = _ONE_SWEEP if seeds else _MANY_SWEEPS
    if _is_worth_compiling(tape, entries, limits):
        return hot_tapes.gradients(tape, list(targets), list(sources), seeds, True, job)
    if found := _for_all_examples(tape, list(targets), list(sources), seeds, job, entries, limits):
        return found
    plan = tape.plan(targets, sources)
    results: Gradients = job(plan, seeds)
    note_half_seen(tape, plan, results)
    return results


def _forms(tensors: Sequence[Tensor]) -> tuple[Unsaved, ...]:
    return tuple([unsaved(x.shape, x.dtype) for x in tensors])


def _is_worth_compiling(tape: Tape, entries: int, limits: _Limits) -> bool:
    if entries > limits.results or not (settings.hot_tapes and may_be_hot(tape)):
        return False
    rules = tape.registry.table()
    for op in tape.producers.copy().values():
        # A compiled pass runs users' rules as opaque ops, which have no derivatives of their own.
        if op is not LEAF and (op.op_name not in rules or rules[op.op_name].foreign):
            return False
        if op.op_name == "Recompute":
            return False
        for x in op.inputs + op.outputs if limits.value < math.inf else ():
            if getattr(x, "size", 1) > limits.value:
                return False
    return True


class _BatchedSweep(NamedTuple):
    """The work on a tape inside `vmap`, from records that hold all the examples."""

    size: int
    work: Work

    def __call__(self, plan: Plan, seeds: Sequence[Tensor]) -> Gradients:
        """The gradients that vary from example to example, and then those that do not."""
        batcher = Batcher(self.size)

        def rebatched(op: ForwardOperation) -> ForwardOperation:
            attrs, count = dict(op.attrs), len(op.inputs)
            flags, ids = attrs.pop("is_batched"), op.input_ids + op.output_ids
            parts = zip(op.inputs + op.outputs, flags, ids, strict=True)
            values = tuple([Batched(batcher, wrap(x, i)) if b else x for x, b, i in parts])
            return op._replace(inputs=values[:count], outputs=values[count:], attrs=attrs)

        plan = plan._replace(operations=list(map(rebatched, plan.operations)))
        with using(current().plus(batcher)):
            found = self.work(plan, seeds)
        varying = [batcher.whole(x) if batcher.tracks(x) else None for x in found]
        return varying + [None if batcher.tracks(x) else x for x in found]


def per_example_gradients(
    tape: Tape, targets: list[Tensor], sources: list[Tensor], seeds: list[Tensor]
) -> Gradients | None:
    """The gradients for seeds of ones, if one `vmap` alone listens and compiling may pay."""
    entries = sum([x.size for x in sources])
    return _for_all_examples(tape, targets, sources, seeds, backward, entries, _ONE_SWEEP)


def _for_all_examples(
    tape: Tape,
    targets: list[Tensor],
    sources: list[Tensor],
    seeds: list[Tensor],
    work: Work,
    entries: int,
    limits: _Limits,
) -> Gradients | None:
    """Some work, if one `vmap` alone listens and compiling may pay. Each example has `entries`."""
    stack = current()
    listeners = stack.active()
    if len(listeners) != 1 or type(batcher := listeners[0]) is not Batcher:
        return None
    if any(map(batcher.tracks, seeds)) or not all(map(tape.tracks, targets)):
        return None

    def unbatched(op: ForwardOperation) -> ForwardOperation:
        values, count = op.inputs + op.outputs, len(op.inputs)
        flags = tuple([type(x) is Batched and x.batcher is batcher for x in values])
        values = tuple([x.whole._value if b else x for x, b in zip(values, flags, strict=True)])
        attrs = {**op.attrs, "is_batched": flags}
        fields = op.op_name, values[:count], values[count:], attrs, *op[4:]
        return new_record(ForwardOperation, fields)

    plain = copy.copy(tape)
    records = tape.producers.copy().items()
    plain.producers = {i: op if op is LEAF else unbatched(op) for i, op in records}
    with using(Stack((), stack.own)):
        if not _is_worth_compiling(plain, batcher.size * entries, limits):
            return None
        sweep: Any = _BatchedSweep(batcher.size, work)
        found = hot_tapes.gradients(plain, targets, sources, seeds, work is not backward, sweep)
    pairs = zip(found, found[len(found) // 2 :], strict=False)
    return [shared if whole is None else batcher.example(whole) for whole, shared in pairs]
