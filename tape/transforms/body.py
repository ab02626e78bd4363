"""Replacing the derivatives of a function's body: what `custom_gradient` and its kin share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.discarded import found_nan
from gradtape.ops import buffers, nest
from gradtape.ops.deferred import boundary_id
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.listeners import Exit, Listener, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import NO_ID, Tensor, is_trainable, wrap
from gradtape.ops.values import array, stop_gradient
from gradtape.ops.variable import Variable
from gradtape.transforms.arguments import new_tensor
from gradtape.transforms.replay import Observer
from gradtape.transforms.vmap import Batcher

FlatRule = Callable[[list[Tensor]], Sequence[Array]]  # upstreams to gradients, or tangents onwards


class Body(Observer):
    """Watches a function whose gradient is replaced, for what that gradient would miss."""

    def __init__(self, name: str, stack: Stack) -> None:
        super().__init__()
        self.name, self.stack = name, stack
        self.first_id = boundary_id()  # older tensors come from outside
        self.allowed: set[int] = set()
        # Under tapes alone the fast paths serve. Being active keeps gt.function from skipping ops.
        self.passive = self.active = stack.quick > 0 and bool(stack.active())

    def check(self, x: Array) -> None:
        """Refuse a tracked tensor that is no argument, since the rule has no slot for it."""
        if not isinstance(x, Tensor) or x.id > self.first_id or x.id in self.allowed:
            return
        if _is_differentiated(x, self.stack.listeners):
            raise ValueError(
                f"{self.name} uses a tracked tensor that is not one of its positional arguments, "
                "so that tensor would get no gradient. Pass it by position, or wrap it in "
                "gt.stop_gradient."
            )

    def trainable_variables(self) -> list[Variable]:
        """The variables that were read and that a tape may watch."""
        return [
            variable
            for variable, snapshot in self.snapshots.items()
            if variable.trainable or _is_differentiated(snapshot, self.stack.listeners)
        ]

    def with_rules(self, marker: Any, inputs: Sequence[Tensor], results: Any, **attrs: Any) -> Any:
        """The results again, now with derivatives by the inputs that come from the rules."""
        leaves = nest.flatten(results)
        for leaf in leaves:
            self.check(leaf)
        if not leaves:
            return results
        values = *inputs, *map(stop_gradient, leaves)
        outputs = marker(*values, count=len(inputs), function_name=self.name, **attrs)
        return nest.pack(results, outputs if len(leaves) > 1 else [outputs])

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        for x in inputs if op.differentiable else ():
            self.check(x)
        return super().handle(op, inputs, attrs, outer)

    def record(self, op: Any, input_ids: Any, inputs: Any, *_: object) -> None:  # type: ignore[override]
        for i, tensor_id in enumerate(input_ids):
            if NO_ID < tensor_id < self.first_id and op.differentiable:
                self.check(wrap(inputs[i], tensor_id))

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.allowed.add(snapshot.id)
        super().on_read(variable, snapshot)

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> Exit:
        if how == "implicit":
            self.check(tensor)
        return how


def _is_differentiated(tensor: Tensor, listeners: Sequence[Listener]) -> bool:
    for listener in reversed(listeners):
        if isinstance(listener, Batcher) and listener.tracks(tensor):
            tensor = listener.whole(tensor)
        elif listener.active and listener.differentiates and listener.tracks(tensor):
            return True
    return False


def marker_op(name: str) -> Any:
    """Define an op that takes a function's arguments and results, and passes the results on.

    Its attrs `rule` and `tangent_rule` hold the derivatives of that one call.
    """
    return primitive(
        name,
        lambda *inputs, count, **_: inputs[count:],
        batch=_batch_marker,
        shape=lambda *shapes, count, **_: list(shapes[count:]),
        foreign=True,
    )


def _batch_marker(
    call: Any, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Any:
    """The rules were written for one example, so they run inside the same `vmap` again."""
    batcher: Batcher = call.batcher
    wholes = [x if b else batcher.whole(x) for x, b in zip(inputs, is_batched, strict=True)]

    def batched(rule: FlatRule) -> FlatRule:
        def run(values: list[Tensor]) -> list[Array]:
            examples = list(map(batcher.example, values))
            with using(current().plus(batcher)):
                results = rule(examples)
            return [x if x is None else batcher.whole(x) for x in results]

        return run

    rules = {name: batched(attrs[name]) for name in ("rule", "tangent_rule") if attrs[name]}
    return call(*wholes, **{**attrs, **rules})


def by_position(f: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A function that prepares a call of `f`, as `(args, kwargs)`.

    Keywords and defaults move to their positions, and arrays and variables become new tensors.
    """
    signature = functools.cache(lambda: inspect.signature(f))
    has_defaults = bool(getattr(f, "__defaults__", None))

    def bind(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if kwargs or has_defaults:
            bound = signature().bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return nest.map_leaves(_new_tensor, args, _is_float_list), kwargs

    return bind


def _is_float_list(x: Any) -> bool:
    return type(x) is list and bool(x) and all(type(y) is float or _is_float_list(y) for y in x)


def _new_tensor(x: Any) -> Any:
    if isinstance(x, (Tensor, list)):
        return new_tensor(x)
    return array(x) if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biufc" else x


def name_of(f: Any) -> str:
    """What to call a function in an error."""
    return str(getattr(f, "__name__", type(f).__name__))


def check_same(first: Any, second: Any, name: str) -> None:
    """Raise unless two runs of a function gave the same results."""
    first, second = nest.flatten(first), nest.flatten(second)
    if len(first) == len(second) and all(map(_has_same_bits, first, second)):
        return
    differs = [x.shape for x in first] != [x.shape for x in second]
    with using(current().undifferentiated()), np.errstate(all="ignore"):
        if differs or found_nan(list(map(_nan_if_apart, first, second))):
            raise RuntimeError(
                f"{name} ran again for its gradient and gave another result, so that gradient "
                "would be wrong. Draw with gt.random rather than np.random, and keep changing "
                "state in variables or pass it as an argument."
            )


def _has_same_bits(a: Tensor, b: Tensor) -> bool:
    """The usual case, told in one pass."""
    x, y = a._value, b._value
    is_plain = isinstance(x, (np.ndarray, np.generic)) and isinstance(y, (np.ndarray, np.generic))
    return is_plain and (x.shape, x.dtype) == (y.shape, y.dtype) and buffers.same_contents(x, y)


def _nan_if_apart(a: Array, b: Array) -> Array:
    if is_trainable(a.dtype):
        # BLAS may round differently when its operands lie elsewhere in memory.
        allowed = 64 * np.finfo(a.dtype).eps * np.max(select(np.isfinite(a), abs(a), 0), initial=0)
        apart = (abs(a - b) > allowed) | (np.isnan(a) != np.isnan(b))
    else:
        apart = a != b
    return select(apart.any(), np.nan, 0.0)
