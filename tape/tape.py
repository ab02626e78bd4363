"""`Tape`: the list of ops that ran on watched tensors."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType

import numpy as np

from gradtape.curvature import with_curvatures
from gradtape.discarded import backward
from gradtape.gradients.registry import GradientRegistry, registry
from gradtape.ops import nest, placement
from gradtape.ops.dispatch import hand_to
from gradtape.ops.escapes import escape_error
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import Exit, Listener, Stack, current
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.operation import NO_ATTRS, ForwardOperation, new_record
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable, unwrap
from gradtape.ops.variable import Variable
from gradtape.plan import Plan, downstream, seeds_for
from gradtape.saving import MODEST, SMALL, SPARE, Copies, values_to_keep
from gradtape.strays import Claim, note_half_seen, note_strays, refuse_half_seen, refuse_strays

LEAF = ForwardOperation("Watch", (), (), NO_ATTRS, (), ())  # the producer of a watched tensor
# An id's uses add up: READ for each record that reads it, and ALIVE while the result itself exists.
# Only ALIVE is odd, so one number tells both.
ALIVE, READ = 1, 2


class Tape(Listener):
    """Records the ops that depend on watched tensors. `GradientTape` is its friendly front.

    A tensor is *tracked* if it is watched, or is the result of a recorded op. Only floats and
    complex numbers are ever tracked. Between `open()` and `close()` ops record themselves.
    """

    differentiates = passive = True

    def __init__(
        self, watch_accessed_variables: bool = False, registry: GradientRegistry = registry
    ) -> None:
        self.watch_accessed_variables = watch_accessed_variables
        self.registry = registry
        self.clear()

    def open(self) -> None:
        self._as_tuple: tuple[Tape, ...] = (self,)  # one for all results, rather than one each
        super().open()

    def close(self) -> None:
        super().close()
        self._as_tuple = ()  # a cycle would keep the records until the collector runs

    def clear(self) -> None:
        """Drop every record and every watch."""
        self._uses: dict[int, int] = {}  # for each tracked id, what keeps it on the tape
        self.producers: dict[int, ForwardOperation] = {}  # for each tracked id, oldest first
        self.variables: dict[Variable, list[int]] = {}  # the ids of the values read from each
        self.cuts: dict[int, set[str]] = {}  # the ways in which a tracked value left the tape
        self._strays: dict[int, Claim] = {}  # results that another thread computed from ours
        self._half_seen: set[int] = set()  # gradients of a forward pass that this tape missed
        self._copies: Copies = {}
        self._spare = SPARE

    def watch(self, tensor: Tensor) -> None:
        """Track a tensor or variable from now on."""
        if not is_trainable(tensor.dtype):
            return
        if isinstance(tensor, Variable):
            self.variables.setdefault(tensor, [])
            self.on_read(tensor, tensor._snapshot)
        elif tensor.id not in self._uses:
            self._add_leaf(tensor.id)

    def unwatch(self, tensor: Tensor) -> None:
        """Stop tracking a watched tensor or variable."""
        ids = self.variables.pop(tensor, []) if isinstance(tensor, Variable) else [tensor.id]
        for tensor_id in ids:
            if self.producers.get(tensor_id) is LEAF:
                del self.producers[tensor_id], self._uses[tensor_id]

    def _add_leaf(self, tensor_id: int) -> None:
        if self.deferral:
            self.deferral.before_leaf(self, tensor_id)
        self._uses[tensor_id] = 0
        self.producers[tensor_id] = LEAF

    def tracks(self, tensor: Tensor) -> bool:
        """Whether a tensor is watched, or is the result of a recorded op."""
        return tensor.id in self._uses

    def should_record(self, tensors: Iterable[Array]) -> bool:
        """Whether any of these is tracked, and so of a trainable dtype."""
        return any(isinstance(x, Tensor) and x.id in self._uses for x in tensors)

    def record_operation(
        self,
        op_name: str,
        inputs: Sequence[Array],
        outputs: Sequence[Tensor],
        attrs: Attrs = NO_ATTRS,
    ) -> None:
        """Store an op that ran, if `should_record(inputs)`. List inputs are flattened."""
        inputs = [x._read() if isinstance(x, Tensor) else x for x in nest.flatten(list(inputs))]
        if any(x is output for x in inputs for output in outputs):
            raise ValueError(
                f"record_operation got one tensor as both input and output of {op_name}. Pass a "
                "new tensor as the output, such as gt.stop_gradient(t)."
            )
        if self.should_record(inputs):
            for output in outputs:  # this record replaces any other, and takes its turn last
                self.producers.pop(output.id, None)
            self._record_many(op_name, inputs, outputs, dict(attrs))

    def _record_many(
        self, op_name: str, inputs: Sequence[Array], outputs: Sequence[Tensor], attrs: Attrs
    ) -> None:
        uses = self._uses
        input_ids = tuple([x.id if isinstance(x, Tensor) else NO_ID for x in inputs])
        if uses.keys().isdisjoint(input_ids):
            return
        tracked = [output for output in outputs if is_trainable(output._value.dtype)]
        if not tracked:
            return self._note_cut(input_ids, f"{op_name}, which gives {outputs[0].dtype} values")
        rule, values = self.registry.table().get(op_name), map(unwrap, inputs)
        saved = values_to_keep(rule, uses, input_ids, values, map(unwrap, outputs), self._copies)
        output_ids = tuple([output.id for output in outputs])
        attrs = MappingProxyType(attrs) if attrs else NO_ATTRS
        op = new_record(ForwardOperation, (op_name, *saved, attrs, input_ids, output_ids, ()))
        for tensor_id in input_ids:
            if tensor_id in uses:
                uses[tensor_id] += READ
        for output in tracked:
            self.producers[output.id] = op
            uses[output.id] = uses.get(output.id, 0) | ALIVE
            output._tapes += (self,)

    def record(
        self,
        op: Op,
        input_ids: tuple[int, ...],
        inputs: tuple[Array, ...],
        output: Tensor,
        attrs: Attrs | None,
        nbytes: int,
    ) -> None:
        """`record_operation` for the fast paths: one float result, and no outside arrays."""
        if not (self.active and op.differentiable):
            return self._note_cut(input_ids, op.name if self.active else "stop_recording")
        uses = self._uses
        tracked = False
        for tensor_id in input_ids:
            if tensor_id in uses:
                uses[tensor_id] += READ
                tracked = True
        if not tracked:
            return
        output_id, outputs = output.id, (output._value,)
        if nbytes >= SMALL:
            self._spare -= outputs[0].nbytes
            if nbytes >= MODEST or self._spare < 0:
                rule = self.registry.table().get(op.name)
                inputs, outputs = values_to_keep(
                    rule, uses, input_ids, inputs, outputs, self._copies
                )
        attrs = MappingProxyType(attrs) if attrs else NO_ATTRS
        self.producers[output_id] = new_record(
            ForwardOperation, (op.name, inputs, outputs, attrs, input_ids, (output_id,), ())
        )
        uses[output_id] = ALIVE
        output._tapes += self._as_tuple

    def delete_trace(self, tensor_id: int) -> None:
        """A tensor has died: free the records that nothing else leads back to."""
        uses = self._uses.get(tensor_id, 0)
        if uses & ALIVE:
            self._uses[tensor_id] = uses - ALIVE
            if uses == ALIVE:
                self._free(tensor_id)
        elif type(tensor_id) is not int:
            raise TypeError(f"delete_trace got a {type(tensor_id).__name__}. Pass tensor.id.")

    def _free(self, tensor_id: int) -> None:
        uses, unused = self._uses, [tensor_id]
        while unused:
            op = self.producers.get(unused.pop(), LEAF)
            # An op's outputs stay tracked together: its rule may read one that the user dropped.
            if op is LEAF or any(map(uses.get, op.output_ids)):
                continue
            for output_id in op.output_ids:
                self.producers.pop(output_id, None)
                uses.pop(output_id, None)
                for cut in self.cuts.pop(output_id, ()):
                    self._note_cut(op.input_ids, cut)
            for input_id in op.input_ids:
                if input_id in uses:
                    uses[input_id] -= READ
                    unused.append(input_id)

    def _note_cut(self, ids: Iterable[int], how: str) -> None:
        for tensor_id in ids:
            if tensor_id in self._uses:
                self.cuts.setdefault(tensor_id, set()).add(how)

    def ids_of(self, source: Tensor) -> list[int]:
        """The tracked ids that make up a tensor or variable."""
        if isinstance(source, Variable):
            return self.variables.get(source, [])
        return [source.id] if source.id in self._uses else []

    def plan(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Plan:
        """Choose the records that depend on the sources, and the inputs that need a gradient."""
        target_ids = []
        for target in targets:
            if isinstance(target, Variable):  # it may have been assigned since it was last read
                self.on_read(target, target._snapshot)
            target_ids.append(target.id)
        if self._strays:
            refuse_strays(self._strays, self.producers, target_ids)
        if self._half_seen:
            refuse_half_seen(self._half_seen, self.producers, target_ids)
        source_ids, starts = [], set()
        for source in sources:
            source_ids.append(ids := self.ids_of(source))
            starts.update(ids)
        operations, _ = downstream(self.producers, starts)
        return new_record(Plan, (operations, target_ids, source_ids, self.registry))

    @unwinding
    def compute_gradient(
        self,
        targets: Sequence[Tensor],
        sources: Sequence[Tensor],
        output_gradients: Sequence[Array] | None = None,
    ) -> list[Tensor | None]:
        """The gradient of the targets' sum for each source, or None where there is no path."""
        plan, seeds = self.plan(targets, sources), seeds_for(targets, output_gradients)
        if placement.LEASES:
            sweep, ends = placement.placer.sweep, [*targets, *sources]
            return sweep(type(self).backward, ends, self, plan, seeds)  # type: ignore[no-any-return]
        return self.backward(plan, seeds)

    def backward(self, plan: Plan, seeds: Sequence[Tensor]) -> list[Tensor | None]:
        """Carry out a plan, starting from one seed for each of its targets."""
        if not current().listeners:  # there will be no higher derivative
            return backward(plan, seeds)
        gradients = backward(with_curvatures(plan, seeds, Tape), seeds)
        note_half_seen(self, plan, gradients)
        return gradients

    def missed(self, op: ForwardOperation) -> bool:
        ids = self._uses.keys()
        return ids.isdisjoint(op.output_ids) and not ids.isdisjoint(op.input_ids)

    def distrust(self, gradient: Tensor) -> None:
        self._half_seen.add(gradient.id)

    # What dispatch tells its listeners.

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        outputs = hand_to(outer, op, inputs, attrs)
        self._take_note(op, inputs, outputs, attrs)
        return outputs

    def _take_note(
        self, op: Op, inputs: Sequence[Array], outputs: Sequence[Tensor], attrs: Attrs
    ) -> None:
        """Record as the fast paths do, where they could. A user's rule is held to its `saves`."""
        is_simple = len(outputs) == 1 and current().quick >= 0 and not op.foreign
        ids, values, nbytes = [], [], 0
        for x in inputs:
            if isinstance(x, Tensor):
                ids.append(x.id)
                values.append(value := x._value)
                nbytes += getattr(value, "nbytes", 0)
            else:
                ids.append(NO_ID)
                values.append(x)
                is_simple &= type(x) is not np.ndarray
        if not (self.active and op.differentiable):
            self._note_cut(ids, op.name if self.active else "stop_recording")
        elif is_simple and type(outputs[0]._value) is np.ndarray and is_trainable(outputs[0].dtype):
            self.record(op, tuple(ids), tuple(values), outputs[0], attrs, nbytes)
        else:
            self._record_many(op.name, inputs, outputs, attrs)

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        if self._would_watch(variable) and snapshot.id not in self._uses:
            self._add_leaf(snapshot.id)
            self.variables.setdefault(variable, []).append(snapshot.id)

    def _would_watch(self, variable: Variable) -> bool:
        automatic = self.active and self.watch_accessed_variables and variable.trainable
        return automatic or variable in self.variables

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if how == "implicit" and self.active and tensor.id in self._uses:
            raise escape_error(call, "a tape")
        if how in ("implicit", "explicit"):
            self._note_cut([tensor.id], call)

    def overhear(
        self, name: str, inputs: Sequence[Array], outputs: Sequence[Tensor], alone: bool
    ) -> None:
        if self.active:
            note_strays(self, name, inputs, outputs, alone)
