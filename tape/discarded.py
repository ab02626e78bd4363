"""Keeping discarded elements out of the gradient.

In `where(x > 0, log(x), 0)` at x = 0, the upstream of `log` is 0 and its slope is infinite, so a
plain sweep gives NaN. Yet "zero beats infinity" would be wrong for a zero that comes from
arithmetic, as in `cbrt(x)**3`. To tell the two apart, a probe sweeps backwards with NaN as its
seed. NaN survives all arithmetic, so exact zeros in the probe mark what was discarded. A last
sweep then clears those elements.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np

from gradtape.gradients.reductions import sum_gradient
from gradtape.gradients.registry import Rule
from gradtape.ops import buffers
from gradtape.ops.batching import whole_batch
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.float_errors import ERRSTATE, ignoring_all
from gradtape.ops.listeners import STACK, current, using
from gradtape.ops.op import OPS, Array
from gradtape.ops.operation import ForwardOperation, Unsaved
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.ops.values import compact, stop_gradient
from gradtape.plan import Plan
from gradtape.sweep import Sweep

# Each of these is handed every sweep before it runs, and may wrap its methods to watch it.
OBSERVERS: ContextVar[tuple[Callable[[Sweep], None], ...]] = ContextVar("observers", default=())
# The elementwise ops and reductions that are linear: their rules only move the upstream.
MOVING = {"Add", "Cast", "Identity", "Negative", "Subtract", "Sum", "Where"}
MOVING |= {"Conjugate", "Imag", "Real", "ZerosLike"}
_WITHOUT_SLOPE = MOVING | {"Relu"}
# These drop a whole row only now and then, and a loop that reacted to it could not stay compiled.
_ACTIVATIONS = {"Relu", "TileMax"}
_ONE_THREAD = 10_000  # elements
_NAME, _VALUE = operator.attrgetter("op_name"), operator.attrgetter("_value")


def any_nan(*values: Array) -> bool:
    """Whether there may be a NaN among the values. One pass over each tells."""
    for value in values:
        if value.nbytes >= buffers.LARGE:
            value = compact(value)
        flat = value.ravel("K")
        if flat.dtype.kind == "c":
            flat = flat.view(flat.real.dtype)
        if flat.dtype.char not in "fd":
            if np.isnan(flat).any():
                return True
        # `dot` starts sooner, but a long one leaves BLAS's threads spinning on the other cores.
        elif math.isnan(flat.dot(flat) if flat.size <= _ONE_THREAD else flat.max()):
            return True
    return False


holds_nan = primitive(
    "HoldsNaN", any_nan, differentiable=False, shape=lambda *_: (), batch=whole_batch
)


def backward(plan: Plan, seeds: Sequence[Tensor]) -> list[Tensor | None]:
    """Sweep a plan, under whoever is listening, and leave out what the program discarded."""
    stack, errstate = current(), ERRSTATE.get()
    listeners = stack.listeners and stack.active()
    try:  # `with np.errstate(...), using(...)` would take a tenth of a short pass
        ERRSTATE.set(ignoring_all(errstate))
        STACK.set(stack if listeners else stack.for_arrays())
        values = list(seeds if listeners else map(_VALUE, seeds))
        # A NaN may show only in a higher derivative, and by then it is too late to look.
        nested = listeners and any(each.differentiates for each in listeners)
        gradients = _run(_careful_sweep(plan, values) if nested else Sweep(plan), values)
        if _has_slopes(plan):
            found = [gradient for gradient in gradients if gradient is not None]
            if found_nan(found) if listeners else any_nan(*found):
                gradients = _run(MaskedSweep(plan, probe(plan, values, thorough=True)), values)
    finally:
        STACK.set(stack)
        ERRSTATE.set(errstate)
    if not listeners and not stack.in_rule:
        buffers.end_round()
    return [each if each is None or isinstance(each, Tensor) else wrap(each) for each in gradients]


def _careful_sweep(plan: Plan, seeds: Sequence[Array]) -> Sweep:
    """A sweep that clears what was discarded, after no longer a search than it takes."""
    if not _hides_a_pole(plan):
        is_masked = _holds_zero([seed for seed in seeds if seed.size > 1 and _is_fixed(seed)])
        if not (is_masked or _discarding(plan)):
            return Sweep(plan)
        found = probe(plan, seeds, thorough=False, is_masked=is_masked)
        if not _holds_zero(found.beyond):
            return MaskedSweep(plan, found)
    return MaskedSweep(plan, probe(plan, seeds, thorough=True))


def _holds_zero(values: Sequence[Array]) -> bool:
    if not values:
        return False
    with using(current().undifferentiated()):
        return found_nan([select(np.all(x != 0), 0.0, np.nan) for x in values])


def _is_fixed(seed: Array) -> bool:
    """A zero in a seed discards, unless the seed is itself being differentiated."""
    return not any(each.differentiates and each.tracks(seed) for each in current().active())


def _has_slopes(plan: Plan) -> bool:
    """Whether any rule multiplies. If all just move their upstream, no slope can spoil it."""
    for name in map(_NAME, plan.operations):
        if name not in _WITHOUT_SLOPE and (name not in OPS or OPS[name].kind != "linear"):
            return True
    return False


def _run(sweep: Sweep, seeds: Sequence[Array]) -> list[Array]:
    for observe in OBSERVERS.get():
        observe(sweep)
    return sweep.run(seeds)


def found_nan(values: Sequence[Array]) -> bool:
    """Whether there may be a NaN among the tensors: under `vmap`, in any example."""
    with using(current().undifferentiated()), np.errstate(all="ignore"):
        return bool(values) and bool(holds_nan(*values))


def _hides_a_pole(plan: Plan) -> bool:
    """Whether a finite slope may have an infinite derivative, as that of x**1.5 has at 0."""
    exponents = [op.inputs[1] for op in plan.operations if op.op_name == "Power"]
    return not all(type(y) in (int, float) and y % 1 == 0 for y in exponents)


def _discarding(plan: Plan) -> set[str]:
    rules = plan.registry.table()
    return {name for name in rules.keys() & map(_NAME, plan.operations) if rules[name].discards}


def probe(plan: Plan, seeds: Sequence[Array], thorough: bool, is_masked: bool = False) -> "Probe":
    """Find the discarded elements. A quick probe stops at each matmul, or op like it."""
    stack = current()
    is_marked = [(thorough or is_masked) and _is_fixed(seed) for seed in seeds]
    quiet = stack.undifferentiated()
    with using(quiet if quiet.active() else stack.for_arrays()):
        found = Probe(plan, thorough)
        if is_masked or not _discarding(plan) <= _ACTIVATIONS:
            found.inner = {i for op in plan.operations for i in op.output_ids}
        for target, seed, marked in zip(plan.targets, seeds, is_marked, strict=True):
            if not marked:
                found.whole.add(target)
            else:
                seed = seed if found.on_tensors else unwrap(seed)
                found.add(target, select(seed != 0, _nans(seed), 0))
        for op in reversed(plan.operations):
            found.step(op)
    return found


class Probe(Sweep):
    """A sweep whose "gradients" are NaN for elements that count and 0 for discarded ones."""

    def __init__(self, plan: Plan, thorough: bool) -> None:
        super().__init__(plan)
        self.thorough = thorough
        self.whole: set[int] = set()  # tensors of which every element counts
        self.inner: set[int] = set()  # tensors behind which a discarded element could do harm
        self.beyond: list[Array] = []  # their marks, where a quick probe went no further
        # By an op's first output id: what counts of each input, and for products of the output.
        self.counts: dict[int, list[Array]] = {}
        self.product_counts: dict[int, Array] = {}
        self.recomputed_counts: dict[int, list[Array]] = {}  # of each output

    def add(self, tensor_id: int, gradient: Array) -> None:
        # A complex element counts as a whole. Were only one part marked, a rule that swaps the
        # parts could drop the mark on its way to a real input.
        if gradient.dtype.kind == "c":
            gradient = select(gradient != 0, _nans(gradient), 0)
        super().add(tensor_id, gradient)

    def step(self, op: ForwardOperation) -> None:
        if not self.whole.isdisjoint(op.output_ids):
            if len(op.outputs) == 1 and not self.plan.registry.lookup(op.op_name).discards:
                self.whole.update(op.input_ids)
                return
            for tensor_id, output in zip(op.output_ids, op.outputs, strict=True):
                if tensor_id in self.whole:
                    self.add(tensor_id, _nans(output))
        super().step(op)

    def contributions(
        self, op: ForwardOperation, rule: Rule, upstreams: list[Array]
    ) -> Sequence[Array]:
        kind = OPS[op.op_name].kind if op.op_name in OPS else "other"
        run = super().contributions
        if kind == "linear" and not rule.foreign:
            return run(op, rule, upstreams)  # no slopes, so nothing here to clear

        if kind == "elementwise" or (kind == "reduction" and not rule.foreign):
            reached = functools.reduce(operator.add, [x for x in upstreams if x is not None])
            if kind == "reduction":
                (reached,) = sum_gradient(op, reached)
            marks = [reached] * len(op.inputs)
            if rule.discards and not rule.foreign:
                chosen = run(op, rule, upstreams)
                marks = [x if x is None else select(reached != 0, x, 0) for x in chosen]
        elif op.op_name == "Recompute":
            # Its rule is a whole backward pass, which does its own clearing once it knows how.
            counts = self.recomputed_counts[op.output_ids[0]] = [
                np.zeros(output.shape, bool) if x is None else x != 0
                for x, output in zip(upstreams, op.outputs, strict=True)
            ]
            op = op._replace(attrs={**op.attrs, "counts": counts})
            return run(op, rule, upstreams) if self.thorough else self._stop(op, rule, upstreams)
        elif rule.foreign:
            # A user's rule may choke on NaN, or clean it away, so it is never probed.
            self.whole.update(op.input_ids)
            return ()
        elif op.op_name == "Expm":  # its rule may overflow; a matrix counts as a whole
            reached = np.sum(upstreams[0], (-2, -1), keepdims=True)
            marks = [np.broadcast_to(reached, upstreams[0].shape)]
        elif not (self.thorough or rule.discards):
            return self._stop(op, rule, upstreams)
        elif kind == "multilinear":
            self.product_counts[op.output_ids[0]] = upstreams[0] != 0
            marks = list(run(_with_floats(op, _ones), rule, upstreams))
        else:
            marks = self._marks_of_any_op(op, rule, upstreams)
        self.counts[op.output_ids[0]] = [
            x != 0 if needed and x is not None else None
            for x, needed in zip(marks, op.needs, strict=True)
        ]
        return marks

    def _stop(self, op: ForwardOperation, rule: Rule, upstreams: list[Array]) -> Sequence[Array]:
        """Take all inputs to count, and note the marks that would show this to be wrong."""
        self.whole.update(op.input_ids)
        needs = tuple([i in self.inner for i in op.input_ids])
        if op.op_name == "MatMul" and min(op.inputs[0].ndim, op.inputs[1].ndim) > 1:
            # Only a whole row or column can discard anything, and finding one takes no product.
            axes = itertools.compress((-1, -2), needs)
            self.beyond += [np.any(upstreams[0] != 0, axis) for axis in axes]
        elif any(needs):
            marks = super().contributions(op._replace(needs=needs), rule, upstreams)
            self.beyond += [x for x in itertools.compress(marks, needs) if x is not None]
        return ()

    def _marks_of_any_op(
        self, op: ForwardOperation, rule: Rule, upstreams: list[Array]
    ) -> list[Array]:
        run = super().contributions
        marks = list(run(op, rule, upstreams))
        if self.thorough:
            # A NaN in a discarded row spoils that row's marks, so look again without it. Only
            # zeros that are due to the upstream may be believed, not those due to the new values.
            clean = _with_floats(op, lambda x: select(np.isfinite(x), x, 1))
            everything = [x if x is None else _nans(x) for x in upstreams]
            seen = zip(
                marks, run(clean, rule, upstreams), run(clean, rule, everything), strict=True
            )
            marks = [
                x if x is None else select((some != 0) | (all_ == 0), x, 0)
                for x, some, all_ in seen
            ]
        return marks


class MaskedSweep(Sweep):
    """A sweep that clears what a probe found to be discarded."""

    def __init__(self, plan: Plan, found: Probe) -> None:
        super().__init__(plan)
        self.found = found

    def contributions(
        self, op: ForwardOperation, rule: Rule, upstreams: list[Array]
    ) -> Sequence[Array]:
        run = super().contributions
        if counts := self.found.recomputed_counts.get(op.output_ids[0]):
            op = op._replace(attrs={**op.attrs, "counts": counts})
        input_counts = self.found.counts.get(op.output_ids[0], ())
        if input_counts and self.on_tensors and OPS[op.op_name].kind in ("other", "reduction"):
            op = op._replace(inputs=tuple(map(_cut_off, op.inputs, input_counts)))
        gradients = list(run(op, rule, upstreams))
        if (counts := self.found.product_counts.get(op.output_ids[0])) is not None:
            # A product sums over elements, so a NaN must be kept out before the sum, not after.
            finite = run(_with_floats(op, lambda x: select(np.isfinite(x), x, 0)), rule, upstreams)
            spoilt = run(_with_floats(op, _faults), rule, [counts.astype(upstreams[0].dtype)])
            gradients = [
                x if x is None else select(fault != 0, x, clean)
                for x, clean, fault in zip(gradients, finite, spoilt, strict=True)
            ]
        for i, counts in enumerate(input_counts):
            if counts is None or gradients[i] is None or gradients[i].shape != counts.shape:
                continue
            if self.found.on_tensors or not counts.all():
                gradients[i] = select(counts, gradients[i], 0)
        return gradients


def _cut_off(x: Array, counts: Array) -> Array:
    """A saved input whose discarded elements get no higher derivative through the others."""
    if counts is None or not isinstance(x, Tensor) or x.shape != counts.shape:
        return x
    return select(counts, x, stop_gradient(x))


def _nans(like: Array) -> Array:
    nan = complex(np.nan, np.nan) if like.dtype.kind == "c" else np.nan
    return np.broadcast_to(np.array(nan, like.dtype), like.shape)


def _ones(like: Array) -> Array:
    return np.ones(like.shape, like.dtype)


def _faults(x: Array) -> Array:
    return (~np.isfinite(x)).astype(x.dtype)


def _with_floats(op: ForwardOperation, change: Callable[[Array], Array]) -> ForwardOperation:
    """A record with a change made to each of its saved arrays of floats."""

    def changed(x: Array) -> Array:
        is_floats = hasattr(x, "dtype") and x.dtype.kind in "fc" and type(x) is not Unsaved
        return change(x) if is_floats else x

    return op._replace(
        inputs=tuple(map(changed, op.inputs)), outputs=tuple(map(changed, op.outputs))
    )
