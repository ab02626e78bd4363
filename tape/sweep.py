"""The backward sweep: walk the records in reverse, handing each rule its upstream gradient."""

import math
from collections.abc import Sequence

import numpy as np

from gradtape.foreign_rules import run_foreign_rule
from gradtape.gradients.registry import Rule
from gradtape.ops.buffers import is_exclusive
from gradtape.ops.indexing import Piece, add_into, scatter
from gradtape.ops.listeners import current
from gradtape.ops.number import Number
from gradtape.ops.op import Array, Shape
from gradtape.ops.operation import ForwardOperation, Unsaved
from gradtape.ops.reductions import sum_to_shape, summed, total_dtype
from gradtape.ops.tensor import NO_ID, PYTHON_NUMBERS, wrap
from gradtape.ops.values import cast, zeros
from gradtape.plan import Plan


class Sweep:
    """One backward pass. Subclasses wrap its methods to watch it or to alter it.

    With nobody listening, the rules get plain arrays and run at NumPy's speed. Otherwise the same
    rules get tensors, so the pass is recorded like any other code: that gives every higher order.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.on_tensors = not current().plain
        self.totals: dict[int, Array] = {}  # the gradient so far, by tensor id
        self._sparse: dict[int, _SparseTotal] = {}
        self._owned: set[int] = set()  # ids whose total is an array that only we hold
        self._widened: set[int] = set()  # float16 tensors whose total is kept in float64
        self._sources: set[int] = set().union(*plan.sources)

    def run(self, seeds: Sequence[Array]) -> list[Array]:
        """The gradient of each source, or None where nothing arrived."""
        targets = self.plan.targets
        if len(seeds) != len(targets):
            raise ValueError(f"A sweep got {len(seeds)} seeds for {len(targets)} targets.")
        for i, target in enumerate(targets):
            self.add(target, seeds[i])
        # A tape is in order already: every consumer of a value comes after its producer.
        for op in reversed(self.plan.operations):
            self.step(op)
        return self.results()

    def step(self, op: ForwardOperation) -> None:
        """Pass the gradient of an op's outputs on to its inputs."""
        upstreams, leads_to_target = [], False
        for output_id in op.output_ids:
            upstreams.append(upstream := self.take(output_id))
            leads_to_target |= upstream is not None
        if not leads_to_target:
            return
        rule = self.plan.registry.lookup(op.op_name)
        if rule.backward is None:
            return
        contributions = self.contributions(
            as_tensors(op) if self.on_tensors else op, rule, upstreams
        )
        for i, contribution in enumerate(contributions):
            if contribution is None or not op.needs[i]:
                continue
            if type(contribution) is Piece:
                self.add_piece(op.input_ids[i], contribution, op.inputs[i].shape)
            else:
                self.add(op.input_ids[i], conform(contribution, op.inputs[i]))

    def contributions(
        self, op: ForwardOperation, rule: Rule, upstreams: list[Array]
    ) -> Sequence[Array]:
        """What the rule gives each input, before broadcasting and dtype are undone."""
        if len(upstreams) > 1 and rule.fill_zeros:
            upstreams = [
                zeros(output.shape, output.dtype) if upstream is None else upstream
                for upstream, output in zip(upstreams, op.outputs, strict=True)
            ]
        if rule.foreign:
            return run_foreign_rule(op, rule, upstreams, self.on_tensors)
        return rule.backward(op, *upstreams)  # type: ignore[misc, no-any-return]

    def add(self, tensor_id: int, gradient: Array) -> None:
        """Add to a tensor's total. A value that was used twice gets the sum of both gradients."""
        if tensor_id not in self.totals:
            self.totals[tensor_id] = gradient
        elif self._owns(tensor_id):
            self.totals[tensor_id] += gradient
        else:
            total = self.totals[tensor_id]
            if total.dtype.char == "e":  # in float16, 2048 + 1 is 2048
                total = cast(total, np.float64)
                self._widened.add(tensor_id)
            self.totals[tensor_id] = total + gradient
            if not self.on_tensors:
                self._owned.add(tensor_id)

    def _owns(self, tensor_id: int) -> bool:
        """Whether a tensor's total may be added to in place."""
        if tensor_id in self._owned:
            return True
        is_alone = not self.on_tensors and is_exclusive(self.totals, tensor_id)
        return is_alone and self.totals[tensor_id].dtype.char != "e"

    def add_piece(self, tensor_id: int, piece: Piece, shape: Shape) -> None:
        """Put off the gradient of an indexed read, so that a loop of n reads costs O(n)."""
        sparse = self._sparse.get(tensor_id) or self._sparse.setdefault(
            tensor_id, _SparseTotal(shape)
        )
        sparse.pieces.append(piece)
        sparse.room -= piece.values.size
        if sparse.room < 0:
            self._make_dense(tensor_id)

    def _make_dense(self, tensor_id: int) -> None:
        sparse = self._sparse.pop(tensor_id)
        if tensor_id in self.totals and not self._owns(tensor_id):
            # The new array is ours, so the total so far can go into it, and no third is needed.
            total = self.totals[tensor_id]
            self.totals[tensor_id] = scatter(sparse.pieces, sparse.shape)
            self.add(tensor_id, total)
        elif _takes_pieces(self.totals.get(tensor_id), len(sparse.pieces)):
            add_into(self.totals[tensor_id], sparse.pieces)
        else:
            self.add(tensor_id, scatter(sparse.pieces, sparse.shape))

    def take(self, tensor_id: int) -> Array:
        """A tensor's finished gradient. It is forgotten here, unless the caller asked for it."""
        if tensor_id in self._sparse:
            self._make_dense(tensor_id)
        if tensor_id in self._widened:
            self._widened.remove(tensor_id)
            self.totals[tensor_id] = cast(self.totals[tensor_id], np.float16)
        if tensor_id in self._sources:
            return self.totals.get(tensor_id)
        return self.totals.pop(tensor_id, None)

    def results(self) -> list[Array]:
        """The gradient of each source, once every step is done."""
        results = []
        for ids in self.plan.sources:
            if len(ids) == 1:
                results.append(self.take(ids[0]))
                continue
            parts = [part for part in map(self.take, ids) if part is not None]
            if len(parts) > 1:
                parts = [summed(np.stack(parts), axis=(0,), keepdims=False)]
            results.append(parts[0] if parts else None)
        return results


class _SparseTotal:
    """Pieces of one gradient, held until they outweigh the dense array a few times over."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.pieces: list[Piece] = []
        self.room = 8 * math.prod(shape)


def _takes_pieces(total: Array, count: int) -> bool:
    """Whether so many pieces can go straight into a total, as those of a tied embedding do."""
    is_real = type(total) is np.ndarray and total.dtype.kind == "f"
    return is_real and total.flags.c_contiguous and total.dtype == total_dtype(total.dtype, count)


def conform(gradient: Array, like: Array) -> Array:
    """A gradient in the shape and dtype of its input."""
    if gradient.shape != like.shape:
        gradient = sum_to_shape(gradient, like.shape)
    if gradient.dtype is not like.dtype and gradient.dtype != like.dtype:
        gradient = cast(gradient, like.dtype)
    return gradient


def as_tensors(op: ForwardOperation) -> ForwardOperation:
    """A record whose saved values are tensors again, under the ids that outer tapes know."""
    inputs = tuple(map(_rebuilt, op.inputs, op.input_ids))
    return ForwardOperation(
        op.op_name, inputs, tuple(map(_rebuilt, op.outputs, op.output_ids)), *op[3:]
    )


def _rebuilt(value: Array, tensor_id: int) -> Array:
    is_number = tensor_id == NO_ID and not isinstance(value, np.ndarray)
    if is_number or type(value) is Unsaved:
        return value
    return Number(value, tensor_id) if type(value) in PYTHON_NUMBERS else wrap(value, tensor_id)
