"""`vmap`: run a function written for one example on a whole batch."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, NoReturn

import numpy as np

from gradtape.ops import buffers, nest
from gradtape.ops.batching import along_axis, whole_batch
from gradtape.ops.deferred import boundary_id
from gradtape.ops.dispatch import apply, hand_to
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import Exit, Listener, Stack, current, using
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.reductions import as_axes
from gradtape.ops.shapes import broadcast, moveaxis, stack
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor, zeros
from gradtape.ops.variable import Variable
from gradtape.transforms.arguments import is_number_list, like_arguments

_INTEGERS = (int, np.integer)


class Batched:
    """The value of a tensor inside `vmap`: it looks like one example, and stands for them all."""

    __slots__ = ("__weakref__", "batcher", "dtype", "ndim", "shape", "whole")

    def __init__(self, batcher: "Batcher", whole: Tensor) -> None:
        self.batcher = batcher
        self.whole = whole  # all examples, along the first axis
        value = whole._value
        self.shape, self.dtype, self.ndim = value.shape[1:], value.dtype, value.ndim - 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.batcher.leak_message)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(self.batcher.leak_message)

    def __repr__(self) -> str:
        return self.batcher.summary(self.whole)


class Batcher(Listener):
    """Turns each op on one example into ops on the whole batch, for the listeners outside it."""

    active = True
    leak_message = (
        "A tensor made inside vmap was used outside it, where it has no single value. Return it "
        "from the mapped function instead."
    )

    def __init__(self, size: int) -> None:
        self.size = size
        self.hides_from = boundary_id()

    def example(self, whole: Array) -> Tensor:
        """The tensor that stands for each entry along the first axis."""
        return wrap(Batched(self, whole if type(whole) is Tensor else as_tensor(whole)))

    def whole(self, x: Array) -> Tensor:
        """All examples of a value, along a new first axis."""
        if self.tracks(x):
            return x._value.whole  # type: ignore[no-any-return]
        x = as_tensor(x)
        return broadcast(x, shape=(self.size, *x.shape))  # type: ignore[no-any-return]

    def tracks(self, tensor: Array) -> bool:
        value = tensor._value if type(tensor) is Tensor else None
        return type(value) is Batched and value.batcher is self

    def passed_on(self, tensor: Tensor) -> Tensor:
        return self.whole(tensor) if self.tracks(tensor) else tensor

    def summary(self, whole: Tensor) -> str:
        """How a batched value prints."""
        return f"<one of {self.size} examples>"

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        wholes, is_batched = list(inputs), [False] * len(inputs)
        for i, x in enumerate(inputs):
            if type(x) is Tensor and getattr(value := x._value, "batcher", None) is self:
                wholes[i], is_batched[i] = value.whole, True
        if True not in is_batched and (inputs or not op.stateful):
            return hand_to(outer, op, inputs, attrs)

        if op.kind == "elementwise" and not op.batch:  # most ops, so it takes the short way
            if len(inputs) > 1:
                _align(inputs, wholes, outer)
            results = hand_to(outer, op, wholes, attrs)
        else:
            with using(outer):
                results = self.run(op, wholes, is_batched, attrs)
            results = results if isinstance(results, tuple) else (results,)
            if op.batch is whole_batch:
                return results
        return tuple(map(self.example, results))

    def run(self, op: Op, inputs: list[Array], is_batched: list[bool], attrs: Attrs) -> Any:
        """Run an op on the whole batch: by its own rule, by that of its kind, or in a loop."""

        def call(*inputs: Array, **attrs: Any) -> Any:
            return apply(op, inputs, attrs)

        if op.batch and not inputs:
            return op.batch(call, self.size, **attrs)
        if op.batch:
            call.batcher = self  # type: ignore[attr-defined]
            return op.batch(call, inputs, is_batched, **attrs)
        if op.kind == "reduction" and "axis" in attrs and len(inputs) == 1:
            axes = as_axes(attrs["axis"], inputs[0].ndim - 1)
            axis = axes[0] if isinstance(attrs["axis"], int) else axes
            return along_axis(call, inputs, is_batched, **{**attrs, "axis": axis})
        return self._loop(op, call, inputs, is_batched, attrs)

    def _loop(
        self, op: Op, call: Any, inputs: list[Array], is_batched: list[bool], attrs: Attrs
    ) -> Any:
        def one(i: int) -> tuple[Tensor, ...]:
            args = list(inputs)
            for position, x in enumerate(inputs):
                if is_batched[position]:
                    # An empty batch still needs the shapes of its results.
                    args[position] = x[i] if self.size else zeros(x.shape[1:], x.dtype)
            result = call(*args, **attrs)
            return result if isinstance(result, tuple) else (result,)

        columns = list(zip(*map(one, range(self.size or 1)), strict=True))
        if any(len({part.shape for part in column}) > 1 for column in columns):
            raise ValueError(
                f"vmap cannot batch {op.name}, whose shape differs from example to example. Keep "
                "shapes fixed, as np.where(mask, x, 0) does where x[mask] does not."
            )
        return tuple([stack(column)[: self.size] for column in columns])

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if self.tracks(tensor):
            raise TypeError(
                f"{call} got a tensor inside vmap, which has a value for each example. Use "
                "np.where for `if`, gt.array for np.array, and gt.array(a)[i] for a[i]."
            )

    def on_assign(self, variable: Variable, snapshot: Tensor) -> None:
        if self.tracks(snapshot):
            raise TypeError(
                "A variable was given a tensor inside vmap, which has a value for each example. "
                "Return the tensor, and assign it outside."
            )


def _align(examples: Sequence[Array], wholes: list[Array], outer: Stack) -> None:
    """Give the inputs of an elementwise op the new axes that keep the batch axis in front."""
    ranks = list(map(getattr, examples, repeat("ndim"), repeat(0)))
    rank = max(ranks)
    for i, whole in enumerate(wholes):
        if ranks[i] < rank and whole is not examples[i]:
            shape = whole.shape[:1] + (1,) * (rank - ranks[i]) + whole.shape[1:]
            (wholes[i],) = hand_to(outer, OPS["Reshape"], (whole,), {"shape": shape})


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that maps `f` over an axis of its arguments, with no Python loop.

    `in_axes` is an axis, None for an argument that all examples share, or a tuple with one such
    entry (or a nest of them) for each positional argument. Keyword arguments are mapped over axis
    0. `out_axes` says likewise where the batch axis goes in each result.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return _map(f, in_axes, out_axes, args, kwargs)

    return mapped


@unwinding
def _map(f: Callable[..., Any], in_axes: Any, out_axes: Any, args: Any, kwargs: Any) -> Any:
    batcher, sizes = Batcher(0), set()

    def example(axis: int | None, leaf: Any) -> Any:
        if axis is None or leaf is None:
            return leaf
        whole = _axis_first(leaf, axis)
        sizes.add(whole.shape[0])
        return batcher.example(whole)

    examples = _by_axis(example, in_axes, args, "in_axes")
    keywords = kwargs and _by_axis(example, 0, kwargs, "in_axes")
    if len(sizes) != 1:
        raise ValueError(
            f"vmap got mapped axes of the lengths {sorted(sizes)}. It needs at least one, and "
            "all of one length; give shared arguments None in in_axes."
        )
    (batcher.size,) = sizes
    with using(current().plus(batcher)):
        result = f(*examples, **keywords)

    result = _by_axis(functools.partial(_output, batcher), out_axes, result, "out_axes")
    if not current().listeners:
        buffers.end_round()  # no plain backward pass inside could tell that a step is over
    fresh = None if None in nest.flatten(out_axes) else result
    return like_arguments(result, (*args, *kwargs.values()), fresh)


def _by_axis(function: Callable[[Any, Any], Any], axes: Any, values: Any, name: str) -> Any:
    """A nest of `function(axis, leaf)`, where `axes` is the top part of the nest of values."""
    if type(axes) is int:
        return nest.map_leaves(functools.partial(function, axes), values, is_number_list)
    parts = nest.flatten_like(axes, values, f"For {name}, the value")
    leaves: list[Any] = []
    for i, axis in enumerate(nest.flatten(axes)):
        leaves += map(function, repeat(axis), nest.flatten(parts[i], is_number_list))
    return nest.pack(values, leaves, is_number_list)


def _axis_first(leaf: Any, axis: int) -> Tensor:
    tensor = as_tensor(leaf)
    if not isinstance(axis, _INTEGERS) or not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(
            f"vmap got the axis {axis!r} for an argument of shape {tensor.shape}. Choose an axis "
            "that it has, or None in in_axes to share it."
        )
    return moveaxis(tensor, axis, 0) if axis else tensor


def _output(batcher: Batcher, axis: int | None, leaf: Any) -> Any:
    if axis is None and batcher.tracks(leaf):
        raise ValueError("vmap got None in out_axes for a result that varies. Give it an axis.")
    if axis is None or leaf is None:
        return leaf
    whole = batcher.whole(leaf)
    if not isinstance(axis, _INTEGERS) or not -whole.ndim <= axis < whole.ndim:
        raise ValueError(
            f"vmap got {axis!r} in out_axes for a result of shape {whole.shape[1:]}. Choose an "
            f"axis from {-whole.ndim} to {whole.ndim - 1}."
        )
    return moveaxis(whole, 0, axis) if axis else whole
