"""`Trace`: the listener that writes down a graph while the ops really run."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.gradients.registry import OPAQUE_RULE
from gradtape.graph.graph import Graph, Node, Value, compact
from gradtape.ops import placement
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Exit, Listener, Stack
from gradtape.ops.number import ARITHMETIC
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable

_GIVES_NUMBER = frozenset(ARITHMETIC.values())


class Trace(Listener):
    """Adds a node for each op. Whatever does not come from an input or a variable is a constant."""

    active = True

    def __init__(self, is_witnessed: bool = False) -> None:
        self.is_witnessed = is_witnessed
        self.graph = Graph()
        self.reads: list[Variable] = []  # their values are the last inputs, in this order
        self._read: set[Variable] = set()
        self.writes: dict[Variable, Value] = {}
        self.doubt: str | None = None  # why the graph may not stand for another call
        self._values: dict[Any, Value] = {}  # by tensor id; Python numbers by their text

    def add_input(self, tensor_id: int, example: Any) -> None:
        """Make the tensor with this id an input of the graph."""
        self._values[tensor_id] = Value.like(example)
        self.graph.inputs.append(self._values[tensor_id])

    def value_of(self, x: Array) -> Value:
        """The graph's value for a tensor, an array or a number."""
        if type(x) is np.ndarray:  # the caller may write to it later
            return Value.fixed(np.broadcast_to(compact(x).copy(), x.shape))
        key, constant = (x.id, x._value) if isinstance(x, Tensor) else (repr(x), x)
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = Value.fixed(constant)
        return value

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        # Kernels run again in every replay, so the witness's profile hook need not see them.
        hook = sys.getprofile() if self.is_witnessed else None
        if hook is None:
            return self._add_node(op, inputs, attrs, outer)
        sys.setprofile(None)
        try:
            return self._add_node(op, inputs, attrs, outer)
        finally:
            sys.setprofile(hook)

    def _add_node(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        results = self.evaluate(op, inputs, attrs, outer)
        outputs = []
        for result in results:
            value = Value(result._value.shape, result._value.dtype, op in _GIVES_NUMBER)
            self._values[result.id] = value
            outputs.append(value)
        self.graph.nodes.append(Node(op, list(map(self.value_of, inputs)), attrs, outputs))
        if op.stateful and op.name.endswith(OPAQUE_RULE):
            self.doubt = f"{op.name} runs on plain arrays, and may read tensors of this call"
        if placement.LEASES and placement.placer.involves([*inputs, *results]):
            self.doubt = "it uses a device other than cpu:0"
        return results

    def evaluate(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        """The op's results in this run."""
        return hand_to(outer, op, inputs, attrs)

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        known = self._values.get(snapshot.id)
        if known is None or known.constant is not None:
            if variable in self.writes or variable in self._read:
                self.doubt = "another thread assigned to one of its variables during the trace"
            self.reads.append(variable)
            self._read.add(variable)
            self.add_input(snapshot.id, snapshot._value)

    def on_assign(self, variable: Variable, snapshot: Tensor) -> None:
        if variable._snapshot is snapshot:
            self.doubt = "it creates a variable"
        self.writes[variable] = self.value_of(snapshot)

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        value = self._values.get(tensor.id)
        if value is None or value.constant is not None or self.doubt:
            return
        if value.size == 1 and (how == "branch" or value.weak or value.dtype.kind in "biu"):
            self.guard(tensor, how)
        else:
            self.doubt = f"{call} takes a value out of a tensor"

    def guard(self, tensor: Tensor, how: Exit) -> None:
        """Python has seen this one-element tensor, so the graph holds only while it is the same."""
        if how == "branch" and tensor.dtype != bool:
            (tensor,) = self.handle(OPS["NotEqual"], (tensor, 0), {}, Stack((), ()))
        self.graph.guards[self.value_of(tensor)] = np.asarray(tensor._value).item()
