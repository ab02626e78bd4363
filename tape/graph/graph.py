"""A graph: values, and the ops that compute them, in an order in which they can run."""

import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradtape.ops.op import Attrs, Op, Shape
from gradtape.ops.operation import ForwardOperation, unsaved
from gradtape.ops.tensor import PYTHON_NUMBERS
from gradtape.ops.values import compact


class Value:
    """An array whose shape and dtype are known: an input, a constant or the result of a node."""

    __slots__ = ("constant", "dtype", "made_by", "shape", "weak")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], weak: bool = False) -> None:
        self.shape, self.dtype = shape, dtype
        self.weak = weak  # a Python number, which takes the dtype of the array that it meets
        self.made_by: weakref.ref[Node] | None = None  # weak, so that a graph holds no cycle
        self.constant: Any = None

    @property
    def node(self) -> "Node | None":
        """The node that computes this value, unless it is an input or a constant."""
        return self.made_by() if self.made_by else None

    @classmethod
    def like(cls, example: Any) -> "Value":
        """A value with the shape and dtype of an array or a Python number."""
        if type(example) in PYTHON_NUMBERS:
            return cls((), np.dtype(type(example)), weak=True)
        return cls(example.shape, example.dtype)

    @classmethod
    def fixed(cls, constant: Any) -> "Value":
        """A value that is the same on every run."""
        value = cls.like(constant)
        value.constant = constant
        return value

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def uniform(self) -> Any:
        """The one number that a constant repeats throughout, or None."""
        if self.constant is None or self.weak:
            return self.constant
        stored = compact(self.constant)
        return stored.reshape(())[()] if stored.size == 1 else None


class Node:
    """One op, applied to some values."""

    __slots__ = ("__weakref__", "attrs", "inputs", "op", "outputs", "settings")

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: Attrs,
        outputs: Sequence[Value],
        settings: Hashable = None,
    ) -> None:
        self.op, self.inputs, self.attrs, self.outputs = op, inputs, attrs, outputs
        self.settings = (settings or _settings(op, attrs)) if attrs else None
        for output in outputs:
            output.made_by = weakref.ref(self)


def _settings(op: Op, attrs: Attrs) -> Hashable:
    """A key that is equal for equal attrs. Unlike ==, their text tells x[1] from x[True]."""
    text = None if op.foreign else repr(dict(attrs))
    return object() if text is None or "array(" in text else text


@dataclass
class Graph:
    """A traced computation. It holds only while each guard's value is what the trace saw."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    guards: dict[Value, Any] = field(default_factory=dict)

    @property
    def results(self) -> list[Value]:
        """Everything that a back end must compute: the outputs, then the guards."""
        return [*self.outputs, *self.guards]

    def rewritten(self, nodes: list[Node], replaced: dict[Value, Value]) -> "Graph":
        """This graph with other nodes, in which some values stand in for others."""
        outputs = [replaced.get(value, value) for value in self.outputs]
        guards = {replaced.get(value, value): seen for value, seen in self.guards.items()}
        return Graph(self.inputs, nodes, outputs, guards)

    def operations(self) -> list[ForwardOperation]:
        """The nodes in the form that a tape uses, with shapes in place of values."""
        ids: dict[Value, int] = {}

        def describe(values: Sequence[Value]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
            shown = [
                unsaved(x.shape, x.dtype) if x.constant is None else x.constant for x in values
            ]
            return tuple(shown), tuple([ids.setdefault(x, len(ids) + 1) for x in values])

        describe(self.inputs)
        records = []
        for node in self.nodes:
            (inputs, input_ids), (outputs, output_ids) = (
                describe(node.inputs),
                describe(node.outputs),
            )
            records.append(
                ForwardOperation(node.op.name, inputs, outputs, node.attrs, input_ids, output_ids)
            )
        return records


class Mismatch(Exception):
    """A replay met a shape or dtype that its trace did not have."""


def expect(array: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Check the result of a kernel whose shape may depend on values."""
    array = np.asarray(array[0] if type(array) is tuple and len(array) == 1 else array)
    if array.shape != shape or array.dtype != dtype:
        raise Mismatch(f"a result had the form {array.dtype}{array.shape}, not {dtype}{shape}")
    return array
