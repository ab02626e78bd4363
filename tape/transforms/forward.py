"""`ForwardAccumulator`: forward mode for the ops of a `with` block."""

import contextlib
import contextvars
import copy
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gradtape.curvature import nudge_for
from gradtape.gradient_tape import Unconnected
from gradtape.gradients.registry import registry
from gradtape.leaves import tensor_leaves
from gradtape.ops import buffers, nest
from gradtape.ops.deferred import boundary_id
from gradtape.ops.dispatch import hand_to
from gradtape.ops.escapes import escape_error
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import NOBODY, STACK, Exit, Listener, Stack, current, using
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable, unwrap, wrap
from gradtape.ops.values import zeros
from gradtape.ops.variable import Variable
from gradtape.settings import settings
from gradtape.tape import LEAF
from gradtape.transforms.arguments import directions_of
from gradtape.transforms.postponed import PostponedTangents, history
from gradtape.transforms.tangents import push_forward, quick_tangent

# Where ops on arrays give arrays, and nothing warns. It is far quicker to enter than two blocks.
_ON_ARRAYS = contextvars.Context()
_ON_ARRAYS.run(STACK.set, NOBODY.for_arrays())
_ON_ARRAYS.run(np.seterr, all="ignore")
_NO_ENTRY = None, None


class ForwardAccumulator(Listener):
    """Computes, as each op in a `with` block runs, its derivative in one direction.

    `primals` is a nest of tensors or variables, and `tangents` gives the direction of each.
    """

    differentiates = True

    def __init__(self, primals: Any, tangents: Any) -> None:
        # By tensor id: a tangent, or the error to raise if anyone asks for it; and for a computed
        # tensor, the weak reference that removes the entry.
        self._tangents: dict[int, tuple[Array, weakref.ref[Any] | None]] = {}
        leaves = tensor_leaves(primals, "ForwardAccumulator", "primals", trainable=True)
        self._primals = dict(zip(leaves, directions_of(primals, leaves, tangents), strict=True))
        if len(self._primals) != len(leaves):
            raise ValueError("ForwardAccumulator got the same primal twice. Add its tangents up.")
        for primal, tangent in self._primals.items():
            self._tangents[primal.id] = tangent, None
        self._postponed: PostponedTangents | None = None
        self._tracked: dict[int, Any] = self._tangents  # or the records that are put off
        self._lock = threading.RLock()  # for those records: other threads may run in this context
        self._was_asked = False
        self._ops = self._bytes_read = 0
        self._first_id = NO_ID  # of the tensors that were made since it was first entered
        self._needs_curvature = False  # for a second derivative, which only a tape can supply

    @unwinding
    def __enter__(self) -> Self:
        if self.active:
            raise ValueError(
                "This ForwardAccumulator is active already. Nest a second one instead."
            )
        # With nobody outside, tangents are computed on plain arrays, straight from the fast paths.
        self.passive = not current().listeners
        self._catch_up()
        may_pay = history.hope and self.passive and settings.hot_tapes
        if may_pay and not (self._first_id or registry.overridden()):
            self._postponed = PostponedTangents()
            for primal, tangent in self._primals.items():
                self._postponed.add_primal(primal.id, tangent)
            self._tracked = self._postponed.records
        self._first_id = self._first_id or boundary_id()
        self.open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
        if self.passive:
            history.add(self._ops, self._bytes_read)
            buffers.end_round()  # no backward pass will tell that a step is over

    def __del__(self) -> None:
        vars(self).get("_tangents", {}).clear()  # its entries refer back to it

    def jvp(self, tensors: Any, unconnected_gradients: Unconnected = "none") -> Any:
        """The tangent of each tensor in a nest: None or zeros where no primal affects it."""
        if unconnected_gradients not in ("none", "zero"):
            raise ValueError(
                f"jvp got unconnected_gradients={unconnected_gradients!r}. Use 'none' or 'zero'."
            )
        tangents, leaves = [], tensor_leaves(tensors, "jvp", "tensors")
        with self._lock:
            self._settle(leaves)
        for tensor in leaves:
            tangent: Array = self._primals.get(tensor, self._tangent_of(tensor.id))
            if isinstance(tangent, LookupError):
                raise copy.copy(tangent)
            if tangent is None and unconnected_gradients == "zero":
                tangent = zeros(tensor.shape, tensor.dtype)
            tangents.append(_wrapped(tangent))
        return nest.pack(tensors, tangents)

    def _settle(self, tensors: list[Tensor]) -> None:
        """Find these tangents, if they were put off. Whoever asks twice gets all of them."""
        is_first, self._was_asked = not self._was_asked, True
        if self._postponed and is_first and not (self.active or registry.overridden()):
            results = [x for x in tensors if self._postponed.records.get(x.id, LEAF) is not LEAF]
            with contextlib.suppress(LookupError):  # it may come from an op that does not matter
                found = self._postponed.tangents_of(results) if results else []
                for result, tangent in zip(results, found, strict=True):
                    if tangent is not None:
                        self._keep(result, tangent)
                return
        self._catch_up()

    def _catch_up(self) -> None:
        """Find the tangents that were put off, and from now on each as its op runs."""

        if not self._postponed:
            return

        def find_all(records: list[ForwardOperation], stack: Stack) -> None:
            STACK.set(stack)
            for name, inputs, (value,), attrs, input_ids, (output_id,), _ in records:
                if not self._tangents.keys().isdisjoint(input_ids):
                    self._find(OPS[name], input_ids, inputs, wrap(value, output_id), attrs)

        with self._lock:
            if self._postponed:
                records = [op for op in list(self._postponed.records.values()) if op is not LEAF]
                # In a new context, since rules may have been overridden since those ops ran.
                contextvars.Context().run(
                    find_all, records, Stack((), (*current().own, self), True)
                )
                self._postponed, self._tracked = None, self._tangents

    def _tangent_of(self, tensor_id: int) -> Array:
        return self._tangents.get(tensor_id, _NO_ENTRY)[0]

    def tracks(self, tensor: Tensor) -> bool:
        return tensor.id in self._tracked

    def missed(self, op: ForwardOperation) -> bool:
        # By its age, since the tangent of an op that was seen may be forgotten by now.
        is_older = op.output_ids[0] < self._first_id
        ids = self._tracked.keys()
        return is_older and ids.isdisjoint(op.output_ids) and not ids.isdisjoint(op.input_ids)

    def distrust(self, gradient: Tensor) -> None:
        error = LookupError(
            "jvp got a tensor that depends on a tape's gradient, but this accumulator missed part "
            "of that tape's forward pass. Enter it before the pass starts."
        )
        self._catch_up()
        self._keep(gradient, error)

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        outputs = hand_to(outer, op, inputs, attrs)
        input_ids = tuple([x.id if isinstance(x, Tensor) else NO_ID for x in inputs])
        if not (self.active and op.differentiable) or self._tracked.keys().isdisjoint(input_ids):
            return outputs
        if self._postponed or outer.active():
            # They may keep what a rule reads, and the caller may write to it.
            inputs = [x.copy() if type(x) is np.ndarray else x for x in inputs]
        values = tuple(map(unwrap, inputs))
        if not any([is_trainable(output.dtype) for output in outputs]):
            return outputs
        if outer.listeners or len(outputs) > 1:
            self._catch_up()
            self._push(op, input_ids, values, outputs, attrs, outer)
        else:
            nbytes = sum([getattr(x, "nbytes", 0) for x in values])
            self.record(op, input_ids, values, outputs[0], attrs, nbytes)
        return outputs

    def record(
        self,
        op: Op,
        input_ids: tuple[int, ...],
        inputs: tuple[Array, ...],
        output: Tensor,
        attrs: Attrs | None,
        nbytes: int,
    ) -> None:
        """Find or put off the tangent of an op's one result, when nobody listens outside."""
        if not (self.active and op.differentiable) or self._tracked.keys().isdisjoint(input_ids):
            return
        self._ops += 1
        self._bytes_read += nbytes
        if self._postponed:
            with self._lock:
                postponed = self._postponed
                if postponed and postponed.takes(op, input_ids, inputs, output, attrs, nbytes):
                    return
                self._catch_up()
        self._find(op, input_ids, inputs, output, attrs or {})

    def _find(
        self, op: Op, input_ids: tuple[int, ...], inputs: Any, output: Tensor, attrs: Attrs
    ) -> None:
        given, usual = [], True
        for tensor_id in input_ids:
            tangent = self._tangents.get(tensor_id, _NO_ENTRY)[0]
            if tangent is not None and type(tangent) is not np.ndarray:
                tangent, usual = unwrap(tangent), usual and not isinstance(tangent, LookupError)
            given.append(tangent)
        rule, values = registry.table().get(op.name), (*inputs, output._value)
        run = _ON_ARRAYS.copy().run
        if usual and (tangent := run(quick_tangent, op, rule, values, given, attrs)) is not None:
            self._keep(output, tangent)
        else:
            self._push(op, input_ids, inputs, (output,), attrs, current().for_arrays())

    @unwinding
    def _push(
        self,
        op: Op,
        input_ids: tuple[int, ...],
        inputs: tuple[Array, ...],
        outputs: tuple[Tensor, ...],
        attrs: Attrs | None,
        outer: Stack,
    ) -> None:
        """Find the tangents of any op, in a way that the listeners outside can follow."""
        values, ids = tuple(map(unwrap, outputs)), tuple([output.id for output in outputs])
        record = ForwardOperation(op.name, inputs, values, attrs or {}, input_ids, ids)
        given = list(map(self._tangent_of, input_ids))
        listening = outer.active()
        tangents = [error for error in given if isinstance(error, LookupError)][:1] * len(outputs)
        if not tangents:
            try:
                with np.errstate(all="ignore"), using(outer if listening else outer.for_arrays()):
                    self._needs_curvature |= bool(listening and nudge_for(record))
                    tangents = push_forward(
                        record, list(map(_wrapped if listening else unwrap, given))
                    )
            except LookupError as error:  # it may never matter
                tangents = [LookupError(*error.args)] * len(outputs)
        for output, tangent in zip(outputs, tangents, strict=True):
            if tangent is not None and is_trainable(output.dtype):
                self._keep(output, tangent)

    def _keep(self, output: Tensor, tangent: Array) -> None:
        # Kept as long as the value, not the tensor: an inner tape may save the value for its rules.
        if isinstance(output._value, np.generic):  # which takes no weak reference
            output._value = np.asarray(output._value)
        forget = functools.partial(self._tangents.pop, output.id)
        self._tangents[output.id] = tangent, weakref.ref(output._value, forget)

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        if variable in self._primals:
            self._tangents[snapshot.id] = self._primals[variable], None
            if postponed := self._postponed:
                postponed.add_primal(snapshot.id, self._primals[variable])

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if how == "implicit" and self.active and self.tracks(tensor):
            raise escape_error(call, "a ForwardAccumulator")

    def overhear(
        self, name: str, inputs: Sequence[Array], outputs: Sequence[Tensor], alone: bool
    ) -> None:
        if name in OPS and not OPS[name].differentiable:
            return
        ids = {x.id for x in inputs if isinstance(x, Tensor) and x.id in self._tracked}
        is_given = [i in self._tangents and self._tangents[i][1] is None for i in ids]
        if ids and (alone or not all(is_given)):
            raise RuntimeError(
                f"{name} got a tensor whose tangent another thread or task is computing. Run this "
                "work with contextvars.copy_context().run, or pass gt.stop_gradient(t)."
            )


def _wrapped(tangent: Array) -> Array:
    return tangent if tangent is None or isinstance(tangent, Tensor) else wrap(tangent)
