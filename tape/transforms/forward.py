"""Forward mode: `ForwardAccumulator`, and `jvp` on top of it."""

import contextvars
import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gradtape.curvature import nudge_for
from gradtape.discarded import any_nan, found_nan
from gradtape.gradient_tape import Unconnected
from gradtape.gradients.registry import registry
from gradtape.leaves import tensor_leaves, trainable_leaves
from gradtape.ops import nest
from gradtape.ops.deferred import boundary_id
from gradtape.ops.dispatch import hand_to
from gradtape.ops.escapes import escape_error
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import STACK, Exit, Listener, Stack, current, using
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable, unwrap, wrap
from gradtape.ops.values import zeros
from gradtape.ops.variable import Variable
from gradtape.transforms.arguments import (
    as_results,
    directions_of,
    like_arguments,
    primals_and_tangents,
    split_aux,
)
from gradtape.transforms.replay import Observer, Replay
from gradtape.transforms.reverse import vjp
from gradtape.transforms.tangents import fitted, push_forward, short_cut_for


class ForwardAccumulator(Listener):
    """Computes, as each op in a `with` block runs, its derivative in one direction.

    `primals` is a nest of tensors or variables, and `tangents` gives the direction of each.
    """

    differentiates = True

    def __init__(self, primals: Any, tangents: Any) -> None:
        # By tensor id: a tangent, or the error to raise if anyone asks for it; and for a computed
        # tensor, the weak reference that removes the entry.
        self._tangents: dict[int, tuple[Array, weakref.ref[Any] | None]] = {}
        leaves = trainable_leaves(primals, "ForwardAccumulator", "primals")
        self._primals = dict(zip(leaves, directions_of(primals, tangents), strict=True))
        if len(self._primals) != len(leaves):
            raise ValueError("ForwardAccumulator got the same primal twice. Add its tangents up.")
        for primal, tangent in self._primals.items():
            self._tangents[primal.id] = tangent, None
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
        self._first_id = self._first_id or boundary_id()
        self.open()
        self._on_arrays = contextvars.copy_context()  # far quicker to enter than two `with` blocks
        self._on_arrays.run(STACK.set, current().for_arrays())
        self._on_arrays.run(np.errstate(all="ignore").__enter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
        del self._on_arrays

    def __del__(self) -> None:
        vars(self).get("_tangents", {}).clear()  # its entries refer back to it

    def jvp(self, tensors: Any, unconnected_gradients: Unconnected = "none") -> Any:
        """The tangent of each tensor in a nest: None or zeros where no primal affects it."""
        if unconnected_gradients not in ("none", "zero"):
            raise ValueError(
                f"jvp got unconnected_gradients={unconnected_gradients!r}. Use 'none' or 'zero'."
            )
        tangents = []
        for tensor in tensor_leaves(tensors, "jvp", "tensors"):
            tangent: Array = self._primals.get(tensor, self._tangent_of(tensor.id))
            if isinstance(tangent, LookupError):
                raise copy.copy(tangent)
            if tangent is None and unconnected_gradients == "zero":
                tangent = zeros(tensor.shape, tensor.dtype)
            tangents.append(_wrapped(tangent))
        return nest.pack(tensors, tangents)

    def _tangent_of(self, tensor_id: int) -> Array:
        return self._tangents.get(tensor_id, (None,))[0]

    def tracks(self, tensor: Tensor) -> bool:
        return tensor.id in self._tangents

    def missed(self, op: ForwardOperation) -> bool:
        # By its age, since the tangent of an op that was seen may be forgotten by now.
        is_older = op.output_ids[0] < self._first_id
        ids = self._tangents.keys()
        return is_older and ids.isdisjoint(op.output_ids) and not ids.isdisjoint(op.input_ids)

    def distrust(self, gradient: Tensor) -> None:
        error = LookupError(
            "jvp got a tensor that depends on a tape's gradient, but this accumulator missed part "
            "of that tape's forward pass. Enter it before the pass starts."
        )
        self._keep(gradient, error)

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        outputs = hand_to(outer, op, inputs, attrs)
        input_ids = tuple([x.id if isinstance(x, Tensor) else NO_ID for x in inputs])
        if not (self.active and op.differentiable) or self._tangents.keys().isdisjoint(input_ids):
            return outputs
        if outer.active():  # they may keep what a rule reads, and the caller may write to it
            inputs = [x.copy() if type(x) is np.ndarray else x for x in inputs]
        values = tuple(map(unwrap, inputs))
        if not any([is_trainable(output.dtype) for output in outputs]):
            return outputs
        if outer.listeners or len(outputs) > 1:
            self._push(op, input_ids, values, outputs, attrs, outer)
        else:
            self.record(op, input_ids, values, outputs[0], attrs)
        return outputs

    def record(
        self,
        op: Op,
        input_ids: tuple[int, ...],
        inputs: tuple[Array, ...],
        output: Tensor,
        attrs: Attrs | None,
        nbytes: int = 0,
    ) -> None:
        """Find the tangent of an op's one result, when nobody listens outside."""
        given, tracked, usual = [], False, True
        for tensor_id in input_ids:
            tangent: Array = None
            if entry := self._tangents.get(tensor_id):
                tangent, tracked = entry[0], True
                if type(tangent) is not np.ndarray:
                    tangent, usual = unwrap(tangent), usual and not isinstance(tangent, LookupError)
            given.append(tangent)
        if not (tracked and op.differentiable and self.active):
            return
        value, tangent = output._value, None
        if usual and (short_cut := short_cut_for(op, registry.table().get(op.name))):
            tangent = self._on_arrays.copy().run(short_cut, (*inputs, value), given, attrs or {})
        if tangent is None:
            return self._push(op, input_ids, inputs, (output,), attrs, current().for_arrays())
        if tangent.shape != value.shape or tangent.dtype is not value.dtype:
            tangent = self._on_arrays.copy().run(fitted, tangent, value)
        self._keep(output, tangent)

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

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if how == "implicit" and self.active and self.tracks(tensor):
            raise escape_error(call, "a ForwardAccumulator")

    def overhear(
        self, name: str, inputs: Sequence[Array], outputs: Sequence[Tensor], alone: bool
    ) -> None:
        if name in OPS and not OPS[name].differentiable:
            return
        entries = [self._tangents.get(x.id) for x in inputs if isinstance(x, Tensor)]
        if any(entry and (alone or entry[1]) for entry in entries):
            raise RuntimeError(
                f"{name} got a tensor whose tangent another thread or task is computing. Run this "
                "work with contextvars.copy_context().run, or pass gt.stop_gradient(t)."
            )


def _wrapped(tangent: Array) -> Array:
    return tangent if tangent is None or isinstance(tangent, Tensor) else wrap(tangent)


@unwinding
def jvp(f: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """`f(*primals)` and its derivative in the direction of `tangents`, in one forward pass.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(value, tangent, aux)`.
    """
    inputs, given = primals_and_tangents(primals, tangents, "jvp")
    observer = Observer()
    with ForwardAccumulator(inputs, given) as accumulator, using(current().plus(observer)):
        value, aux = split_aux(f(*inputs), has_aux, "jvp")
        value = as_results(value)
    tangent = accumulator.jvp(value, "zero")

    # A NaN may be a zero in the direction meeting an infinite slope. Only a tape can tell.
    floats = [x for x in nest.flatten(tangent) if is_trainable(x.dtype)]
    if accumulator._needs_curvature or _has_nan(floats):

        def again(*inputs: Any) -> Any:
            with using(current().plus(Replay(observer))):
                return split_aux(f(*inputs), has_aux, "jvp")[0]

        tangent = _by_tapes(again, inputs, list(accumulator._primals.values()), tangent)
    return like_arguments(
        (value, tangent, aux) if has_aux else (value, tangent), (primals, tangents)
    )


def _has_nan(tensors: list[Tensor]) -> bool:
    if current().listeners:
        return found_nan(tensors)
    with np.errstate(all="ignore"):
        return any_nan(*map(unwrap, tensors))


def _by_tapes(f: Callable[..., Any], inputs: Any, directions: Any, tangent: Any) -> Any:
    """The same tangent, as the transpose of the pullback."""
    leaves = nest.flatten(tangent)
    floats = [i for i, leaf in enumerate(leaves) if is_trainable(leaf.dtype)]

    def float_results(*inputs: Any) -> list[Any]:
        results = nest.flatten(as_results(f(*inputs)))
        return [results[i] for i in floats]

    value, pullback = vjp(float_results, *inputs)
    try:
        _, transpose = vjp(pullback, [wrap(np.ones(y.shape, y.dtype)) for y in value])
        (found,) = transpose(nest.pack(inputs, directions))
    except LookupError:  # a rule that cannot be transposed
        return tangent
    for i, leaf in zip(floats, found, strict=True):
        leaves[i] = leaf
    return nest.pack(tangent, leaves)
