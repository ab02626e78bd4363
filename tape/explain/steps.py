"""The engine's own backward pass, watched and told one record at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradtape.discarded import OBSERVERS, MaskedSweep, backward
from gradtape.explain import formulas, text
from gradtape.explain.kinks import kink_of
from gradtape.explain.records import Listing, Record, Value
from gradtape.gradients.registry import OUTPUTS, Rule
from gradtape.ops import nest
from gradtape.ops.indexing import Piece, scatter
from gradtape.ops.listeners import current, using
from gradtape.ops.op import Array, Shape
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, read_only
from gradtape.plan import Plan
from gradtape.saving import positions_read
from gradtape.sweep import Sweep, conform


@contextmanager
def observing(observer: Callable[[Sweep], None]) -> Iterator[None]:
    """Hand an observer each sweep that starts in a block."""
    token = OBSERVERS.set((*OBSERVERS.get(), observer))
    try:
        yield
    finally:
        OBSERVERS.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Run the engine's ops on plain arrays, with no tape listening and no warnings."""
    with np.errstate(all="ignore"), using(current().for_arrays()):
        yield


def is_batched(plan: Plan, seeds: Sequence[Tensor]) -> bool:
    """Whether a pass runs for several examples of a `vmap`, or components of a device, at once."""
    values = [x for op in plan.operations for x in op.inputs + op.outputs]
    values += [seed._value for seed in seeds]
    return any(hasattr(x, "batcher") and x.batcher.size > 1 for x in values)


class _Arrivals:
    """All that one value's gradient receives, in order.

    Totals are added up on demand, and pieces from indexing stay sparse until then. Keeping a dense
    copy for each step would take n² memory for a loop of n reads.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.parts: list[Array] = []
        self._latest: tuple[int, Array] = 0, None  # so that reading in order adds each part once

    def part(self, index: int) -> Array:
        part = self.parts[index]
        with unrecorded():
            return _frozen(scatter([part], self.shape) if type(part) is Piece else part)

    def total(self, count: int) -> Array:
        done, total = self._latest if self._latest[0] <= count else (0, None)
        with unrecorded():
            for part in map(self.part, range(done, count)):
                total = part if total is None else total + part
        self._latest = count, total
        return _frozen(total)


def _frozen(gradient: Array) -> Array:
    return None if gradient is None else read_only(np.asarray(gradient))


@dataclass(frozen=True, eq=False)
class Contribution:
    """What one step adds to the gradient of one of its inputs."""

    input: Value
    position: int
    formula: str  # in the names of the record's values
    arithmetic: str | None  # the formula in numbers, if they are few
    raw: Array  # the rule's result, if it then had to be summed over broadcast axes; else None
    cleared: int  # elements with no finite slope that the program discarded, and so became 0
    _arrivals: _Arrivals
    _index: int

    @property
    def value(self) -> Array:
        """The contribution, in the shape and dtype of the input."""
        return self._arrivals.part(self._index)

    @property
    def before(self) -> Array:
        """The input's gradient before this step, or None if this is the first to arrive."""
        return self._arrivals.total(self._index)

    @property
    def total(self) -> Array:
        """The input's gradient so far, this contribution included."""
        return self._arrivals.total(self._index + 1)

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """The axes of `raw` along which the input was broadcast."""
        if self.raw is None:
            return ()
        added = self.raw.ndim - len(self.input.shape)
        lengths = enumerate(self.input.shape, added)
        return (*range(added), *[i for i, n in lengths if n != self.raw.shape[i]])

    @property
    def summing(self) -> str:
        """Such as `sum over axis 0`."""
        axes = self.summed_axes
        return f"sum over {'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"

    def __repr__(self) -> str:
        name, value = self.input.name, text.brief(self.value)
        result = value if self.raw is None else text.brief(self.raw)
        terms = dict.fromkeys([self.formula, self.arithmetic or result, result])
        line = f"∇{name} += {' = '.join(terms)}"
        if self.cleared:
            line += f"; {text.counted(self.cleared, 'discarded element')} set to 0"
        if self.raw is not None:
            line += f"; {name} was broadcast, so {self.summing}: {value}"
        if self._index:
            before, total = text.brief(self.before), text.brief(self.total)
            line += f"; ∇{name} is now {before} + {_bracketed(value)} = {total}"
        return line


@dataclass(frozen=True, eq=False)
class Step:
    """What the backward pass did with one record."""

    operation: Record
    skipped: str | None = None  # why no rule ran, if none did
    upstreams: tuple[Array, ...] = ()  # the gradient of each output; None for an unused one
    contributions: tuple[Contribution, ...] = ()
    saved: tuple[Value, ...] = ()  # the values from the forward pass that the rule needs
    rule_source: str = ""
    kink: str | None = None

    @property
    def upstream(self) -> Array:
        """The gradient of the op's output: a tuple if it has several, and None if skipped."""
        return self.upstreams[0] if len(self.upstreams) == 1 else self.upstreams or None

    def __repr__(self) -> str:
        record = self.operation
        heading = f"#{record.number} {record.equation}"
        if self.skipped:
            return f"{heading}: skipped, since {self.skipped}"
        given = [
            f"∇{output.name} = {text.brief(upstream)}"
            for output, upstream in zip(record.outputs, self.upstreams, strict=True)
            if upstream is not None
        ]
        heading += f", with {' and '.join(given)}"
        if self.saved:
            heading += f"; saved {', '.join(x.name for x in self.saved)}"
        lines = [heading, *map(repr, self.contributions)]
        return "\n    ".join(lines + ([f"kink: {self.kink}"] if self.kink else []))


class Steps(Iterator[Step]):
    """An iterator over a backward pass, from the last record to the first.

    `gradients` is what the pass ends in. Printing this prints every step.
    """

    def __init__(
        self, listing: Listing, plan: Plan, seeds: Sequence[Tensor], sources: Any = None
    ) -> None:
        if is_batched(plan, seeds):
            raise TypeError(
                "steps and visualize got a tape from inside vmap or from a parallel device, whose "
                "tensors have no single value to show. Record one example on its own."
            )
        self.listing, self.plan = listing, plan
        self.seeds = [seed._value for seed in seeds]
        self._arrivals = {x.id: _Arrivals(x.shape) for x in listing.values.values()}
        self._calls: dict[int, _RuleCall] = {}  # by the id of the op's first output
        with unrecorded():
            with observing(self._watch):
                self.results = backward(plan, seeds)
            for target, seed in zip(plan.targets, self.seeds, strict=True):
                self._arrivals.setdefault(target, _Arrivals(seed.shape)).parts.append(seed)
            planned = {op.output_ids[0] for op in plan.operations}
            self.all = [self._step(record, planned) for record in reversed(listing.records)]
        self.gradients = self.results if sources is None else nest.pack(sources, self.results)
        self._remaining = iter(self.all)

    def _watch(self, sweep: Sweep) -> None:
        if sweep.plan is not self.plan:
            return  # a rule is running a tape of its own
        self._calls.clear()  # after a NaN the engine sweeps again, and the last sweep counts
        run_rule = sweep.contributions

        def contributions(op: ForwardOperation, rule: Rule, upstreams: list[Array]) -> list[Array]:
            given = unmasked = list(run_rule(op, rule, upstreams))
            if isinstance(sweep, MaskedSweep):
                unmasked = list(Sweep.contributions(sweep, op, rule, upstreams))
            self._calls[op.output_ids[0]] = _RuleCall(op, rule, upstreams, given, unmasked)
            return given

        sweep.contributions = contributions  # type: ignore[method-assign]

    def _step(self, record: Record, planned: set[int]) -> Step:
        key = record.stored.output_ids[0]
        if key not in planned:
            return Step(record, "it does not depend on a source")
        if not any(self._arrivals[output.id].parts for output in record.outputs):
            return Step(record, "no gradient comes back to it from the target")
        if key not in self._calls:
            return Step(record, "it is declared not differentiable")

        call = self._calls[key]
        contributions = [
            self._contribution(record, call, position)
            for position, given in enumerate(call.given)
            if given is not None and call.op.needs[position]
        ]
        read = sorted(positions_read(call.rule, call.op.needs))
        saved = [record.inputs[i] for i in read if i != OUTPUTS]
        if OUTPUTS in read:
            saved += record.outputs
        return Step(
            record,
            upstreams=tuple(map(_frozen, call.upstreams)),
            contributions=tuple(contributions),
            saved=tuple(x for x in dict.fromkeys(saved) if not x.is_literal),
            rule_source=formulas.rule_source(record, call.rule),
            kink=kink_of(record),
        )

    def _contribution(self, record: Record, call: "_RuleCall", position: int) -> Contribution:
        to, given = record.inputs[position], call.given[position]
        arrivals, raw, cleared = self._arrivals[to.id], None, 0
        index = len(arrivals.parts)
        if type(given) is Piece:
            arrivals.parts.append(given)
        else:
            arrivals.parts.append(conform(given, to))
            raw = None if given.shape == to.shape else _frozen(given)
            if given is not call.unmasked[position]:
                cleared = np.sum(np.isfinite(given) & ~np.isfinite(call.unmasked[position]))
        formula, arithmetic = _in_words_and_numbers(record, call, position)
        return Contribution(to, position, formula, arithmetic, raw, int(cleared), arrivals, index)

    def __next__(self) -> Step:
        return next(self._remaining)

    def __repr__(self) -> str:
        values = self.listing.values
        lines = [
            f"Start from ∇{values[target].name} = {text.brief(seed)}"
            for target, seed in zip(self.plan.targets, self.seeds, strict=True)
            if target in values
        ]
        lines += map(repr, self.all)
        lines += [
            f"End with ∇{values[ids[0]].name} = {text.brief(x._value) if x is not None else None}"
            for ids, x in zip(self.plan.sources, self.results, strict=True)
            if ids and ids[0] in values
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class _RuleCall:
    op: ForwardOperation
    rule: Rule
    upstreams: list[Array]
    given: list[Array]
    unmasked: list[Array]  # what the rule gave before discarded elements were cleared


def _in_words_and_numbers(record: Record, call: _RuleCall, position: int) -> tuple[str, str | None]:
    grads = ", ".join(f"∇{output.name}" for output in record.outputs)
    if type(call.given[position]) is Piece:
        return f"{grads} at the index, 0 elsewhere", None
    expression = formulas.formula(record, call.rule, position)
    if expression is None:
        return f"{record.attrs.get('function_name', record.op_name)}'s rule on {grads}", None

    values = dict(zip("xyz", record.inputs, strict=False), out=record.outputs[0])
    names = {key: _bracketed(x.name) for key, x in values.items()} | {"grad": grads}
    arrays = {key: x.array for key, x in values.items()} | {"grad": call.upstreams[0]}
    used = {key: arrays[key] for key in formulas.parameters(expression)}
    arithmetic = None
    if all(array is not None and 0 < array.size <= 4 for array in used.values()):
        numbers = {key: _bracketed(text.in_full(array)) for key, array in used.items()}
        arithmetic = formulas.filled_in(expression, numbers) if expression != "grad" else None
    return formulas.filled_in(expression, names), arithmetic


def _bracketed(term: str) -> str:
    return f"({term})" if term.startswith("-") else term
