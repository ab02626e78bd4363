"""`vmap`: run a function written for one example on a whole batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gradtape.ops import nest
from gradtape.ops.batching import along_axis, broadcasting, whole_batch
from gradtape.ops.dispatch import apply, hand_to
from gradtape.ops.listeners import Exit, Listener, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.reductions import as_axes
from gradtape.ops.shapes import broadcast, moveaxis, stack
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor, zeros
from gradtape.ops.variable import Variable
from gradtape.transforms.arguments import is_number_list, like_arguments


class Batched:
    """The value of a tensor inside `vmap`: it looks like one example, and stands for them all."""

    __slots__ = ("__weakref__", "batcher", "dtype", "ndim", "shape", "whole")

    def __init__(self, batcher: "Batcher", whole: Tensor) -> None:
        self.batcher = batcher
        self.whole = whole  # all examples, along the first axis
        self.shape, self.dtype = whole._value.shape[1:], whole._value.dtype
        self.ndim = len(self.shape)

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

    def example(self, whole: Array) -> Tensor:
        """The tensor that stands for each entry along the first axis."""
        return wrap(Batched(self, as_tensor(whole)))

    def whole(self, x: Array) -> Tensor:
        """All examples of a value, along a new first axis."""
        if self.tracks(x):
            return x._value.whole  # type: ignore[no-any-return]
        x = as_tensor(x)
        return broadcast(x, shape=(self.size, *x.shape))  # type: ignore[no-any-return]

    def tracks(self, tensor: Array) -> bool:
        value = tensor._value if type(tensor) is Tensor else None
        return type(value) is Batched and value.batcher is self

    def summary(self, whole: Tensor) -> str:
        """How a batched value prints."""
        return f"<one of {self.size} examples>"

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        is_batched = list(map(self.tracks, inputs))
        if True not in is_batched and (inputs or not op.stateful):
            return hand_to(outer, op, inputs, attrs)
        wholes = [x._value.whole if b else x for x, b in zip(inputs, is_batched, strict=True)]

        def call(*inputs: Array, **attrs: Any) -> Any:
            return apply(op, inputs, attrs)

        with using(outer):
            results = self.run(op, call, wholes, is_batched, attrs)
            results = results if isinstance(results, tuple) else (results,)
            return results if op.batch is whole_batch else tuple(map(self.example, results))

    def run(
        self, op: Op, call: Any, inputs: list[Array], is_batched: list[bool], attrs: Attrs
    ) -> Any:
        """Run an op on the whole batch: by its own rule, by that of its kind, or in a loop."""
        if op.batch and not inputs:
            return op.batch(call, self.size, **attrs)
        if op.batch:
            call.batcher = self
            return op.batch(call, inputs, is_batched, **attrs)
        if op.kind == "elementwise":
            return _elementwise(call, inputs, is_batched, **attrs)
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


_elementwise = broadcasting()


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that maps `f` over an axis of its arguments, with no Python loop.

    `in_axes` is an axis, None for an argument that all examples share, or a tuple with one such
    entry (or a nest of them) for each positional argument. Keyword arguments are mapped over axis
    0. `out_axes` says likewise where the batch axis goes in each result.
    """

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves = nest.flatten((args, kwargs), is_number_list)
        axes = _axis_of_each_leaf((in_axes, 0), (args, kwargs), "in_axes")
        wholes = {
            i: _axis_first(leaf, axis)
            for i, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and leaf is not None
        }
        sizes = {len(whole) for whole in wholes.values()}
        if len(sizes) != 1:
            raise ValueError(
                f"vmap got mapped axes of the lengths {sorted(sizes)}. It needs at least one, and "
                "all of one length; give shared arguments None in in_axes."
            )
        batcher = Batcher(sizes.pop())
        for i, whole in wholes.items():
            leaves[i] = batcher.example(whole)
        examples, keywords = nest.pack((args, kwargs), leaves, is_number_list)
        with using(current().plus(batcher)):
            result = f(*examples, **keywords)

        axes = _axis_of_each_leaf(out_axes, result, "out_axes")
        outputs = map(
            functools.partial(_output, batcher), nest.flatten(result, is_number_list), axes
        )
        return like_arguments(nest.pack(result, outputs, is_number_list), (args, kwargs))

    return mapped


def _axis_of_each_leaf(axes: Any, values: Any, name: str) -> list[int | None]:
    """Spread each axis over the leaves below it, where `axes` is the top part of the nest."""
    parts = nest.flatten_like(axes, values, f"For {name}={axes!r}, the value")
    return [
        axis
        for axis, part in zip(nest.flatten(axes), parts, strict=True)
        for _ in nest.flatten(part, is_number_list)
    ]


def _axis_first(leaf: Any, axis: int) -> Tensor:
    tensor = as_tensor(leaf)
    if not isinstance(axis, int | np.integer) or not -tensor.ndim <= axis < tensor.ndim:
        raise ValueError(
            f"vmap got the axis {axis!r} for an argument of shape {tensor.shape}. Choose an axis "
            "that it has, or None in in_axes to share it."
        )
    return moveaxis(tensor, axis, 0) if axis else tensor


def _output(batcher: Batcher, leaf: Any, axis: int | None) -> Any:
    if axis is None and batcher.tracks(leaf):
        raise ValueError("vmap got None in out_axes for a result that varies. Give it an axis.")
    if axis is None or leaf is None:
        return leaf
    return moveaxis(batcher.whole(leaf), 0, axis) if axis else batcher.whole(leaf)
