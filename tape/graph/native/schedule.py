"""Scheduling: fuse nodes into loops, and put loops and all other work in order.

Each shape has one open loop, which elementwise nodes and reductions of that shape join. A loop
closes when something needs one of its values in memory, so it runs as late as it can.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native.extra_ops import window_strides
from gradtape.graph.native.fusion import Launch, Loop
from gradtape.graph.native.instructions import REDUCTIONS, is_native, working_dtype
from gradtape.graph.native.layout import View, ceil_div
from gradtape.graph.native.panels import PackKernel
from gradtape.graph.native.rows import RowsKernel
from gradtape.graph.native.tiling import contraction
from gradtape.ops.index import ARRAY
from gradtape.ops.op import Shape
from gradtape.ops.values import compact

_VIEWS = {"Reshape", "Transpose", "BroadcastTo", "GetItem", "Place", "Windows"}
_ASSEMBLIES = {"Concatenate", "Stack", "Scatter", "SetItem"}
_SCHEDULED = {*_VIEWS, *_ASSEMBLIES, "Contract", "TakeRows", "AddRows"}
_OFTEN = 3  # products with the same right factor, which is then packed once for all
_PACKED_AT_ONCE = 2**16  # bytes


class Outside(NamedTuple):
    """A node with no machine code, which runs its NumPy kernel."""

    node: Node
    views: list[View]  # of its inputs, then its outputs


def moves_data(node: Node) -> bool:
    """Whether the schedule itself can run this node: as a view, as copies or as a contraction."""
    name = node.op.name
    if name not in _SCHEDULED or (name == "Scatter" and node.outputs[0].dtype == bool):
        return False
    indices = node.attrs.get("indices", [node.attrs.get("index", ())])
    is_basic = not any(x is ARRAY or type(x) is bool for index in indices for x in index)
    return is_basic and is_native(node)


class Schedule:
    """The steps that compute a graph's results."""

    def __init__(self, graph: Graph, inputs: list[View]) -> None:
        self.constants: list[tuple[View, Any]] = []  # each with the array that it stands for
        self._steps: list[Loop | Launch | Outside] = []
        self._views = dict(zip(graph.inputs, inputs, strict=True))
        self._open: dict[Shape, Loop] = {}
        self._homes: dict[Value, Loop] = {}
        self._copies: dict[View, View] = {}
        self._packs: dict[tuple[PackKernel, View], View] = {}
        self._factors = Counter([x.inputs[1] for x in graph.nodes if x.op.name == "Contract"])
        for node in graph.nodes:
            if (dtype := working_dtype(node)) is not None:
                self._fuse(node, dtype)
            elif not moves_data(node):
                self._outside(node)
            elif node.op.name in _VIEWS:
                self._views[node.outputs[0]] = self._view(node)
            elif node.op.name in _ASSEMBLIES:
                self._assemble(node)
            elif node.op.name == "Contract":
                self._contract(node)
            else:
                self._move_rows(node)
        self.results = list(map(self._in_memory, graph.results))
        self.steps: list[Launch | Outside] = []
        for step in self._steps:
            self.steps += step.launches() if isinstance(step, Loop) else [step]

    def _in_memory(self, value: Value) -> View:
        """Where a value lies. Its loop is closed, and stores it, if that has not happened yet."""
        loop, view = self._homes.get(value), self._views.get(value)
        if loop and self._open.get(loop.shape) is loop:
            self._close(loop.shape)
        if view is not None:
            return view
        if loop:
            view = View.fresh(value.shape, value.dtype)
            loop.store(loop.registers[value], view)
        else:
            stored = np.array(compact(value.constant), order="C")
            self.constants.append((View.fresh(stored.shape, stored.dtype), stored))
            view = self.constants[-1][0].broadcast(value.shape)
        self._views[value] = view
        return view

    def _close(self, shape: Shape) -> None:
        self._steps.append(self._open.pop(shape))

    def _join(self, shape: Shape, inputs: Any, op: Any = None) -> tuple[Loop, list[int]]:
        """The open loop of a shape, and its instructions for these values."""
        loop = self._open.get(shape)
        if loop and loop.is_full(op):
            self._close(shape)
        for x in inputs:  # this may close the loop: a row's sum is not there until the row ends
            if x.constant is None and not (loop and x in loop.registers):
                self._in_memory(x)
        if shape not in self._open:
            self._open[shape] = Loop(shape)
            self._open[shape].first_op = op
        loop, arguments = self._open[shape], []
        for x in inputs:
            if x in loop.registers:
                arguments.append(loop.registers[x])
            elif (number := x.uniform()) is not None:
                arguments.append(loop.constant(number, x.dtype))
            else:
                arguments.append(loop.load(self._in_memory(x)))
        return loop, arguments

    def _fuse(self, node: Node, dtype: np.dtype[Any]) -> None:
        name, (result,) = node.op.name, node.outputs
        if name in REDUCTIONS:
            loop, (argument,) = self._join(node.inputs[0].shape, node.inputs, node.op)
            self._views[result] = View.fresh(result.shape, dtype)
            loop.reduce(argument, REDUCTIONS[name], node.attrs["axis"], self._views[result])
        else:
            loop, arguments = self._join(result.shape, node.inputs, node.op)
            loop.registers[result] = loop.compute(name, dtype, *arguments)
        self._homes[result] = loop

    def _view(self, node: Node) -> View:
        name, attrs, shape = node.op.name, node.attrs, node.outputs[0].shape
        view = self._in_memory(node.inputs[0])
        if name == "Reshape":
            return view.reshaped(shape) or self._copy(view).reshaped(shape)  # type: ignore[return-value]
        if name == "Transpose":
            return view.transposed(attrs["axes"])
        if name == "GetItem":
            return view.indexed(attrs["index"])
        if name == "Place":
            return view.placed(shape, attrs["corner"])
        if name == "Windows":
            return view._replace(
                shape=shape,
                strides=window_strides(view.strides, attrs["stride"], attrs["dilation"]),
            )
        return view.broadcast(shape)

    def _copy(self, view: View) -> View:
        """A contiguous copy, which is made only once."""
        if view not in self._copies:
            loop, self._copies[view] = Loop(view.shape), View.fresh(view.shape, view.dtype)
            loop.store(loop.load(view), self._copies[view])
            self._steps.append(loop)
        return self._copies[view]

    def _assemble(self, node: Node) -> None:
        """Write each input to its place in the result, from within its own loop if that is open."""
        name, (result,) = node.op.name, node.outputs
        whole = self._views[result] = View.fresh(result.shape, result.dtype)
        before = (slice(None),) * node.attrs.get("axis", 0)
        if name == "Scatter":
            indices = node.attrs["indices"]
            self._fill_with_zeros(whole)
        elif name == "SetItem":
            indices = [(...,), node.attrs["index"]]
        elif name == "Stack":
            indices = [(*before, i) for i in range(len(node.inputs))]
        else:
            ends = np.cumsum([x.shape[len(before)] for x in node.inputs]).tolist()
            indices = [
                (*before, slice(start, stop)) for start, stop in zip([0, *ends], ends, strict=False)
            ]
        parts = dict(enumerate(map(whole.indexed, indices)))
        if name in ("Concatenate", "Stack"):  # no two parts overlap, so their order is free
            homes = []
            for i, x in enumerate(node.inputs):
                if (home := self._homes.get(x)) and x in home.registers:
                    home.store(home.registers[x], parts.pop(i))
                    homes.append(home)
            for home in homes:
                if self._open.get(home.shape) is home:
                    self._close(home.shape)
        for i, part in parts.items():
            loop, (argument,) = self._join(part.shape, [node.inputs[i]])
            loop.store(argument, part, "Add" if name == "Scatter" else "")
            self._close(part.shape)

    def _fill_with_zeros(self, view: View) -> None:
        loop = Loop(view.shape)
        loop.store(loop.constant(0, view.dtype), view)
        self._steps.append(loop)

    def _move_rows(self, node: Node) -> None:
        data, indices = [
            x if x.is_contiguous else self._copy(x) for x in map(self._in_memory, node.inputs)
        ]
        result = self._views[node.outputs[0]] = View.fresh(node.outputs[0].shape, data.dtype)
        if adds := node.op.name == "AddRows":
            self._fill_with_zeros(result)
        table, chosen = (result, data) if adds else (data, result)
        kernel = RowsKernel(data.dtype, table.shape[0], table.shape[1], indices.shape[0], adds)
        self._steps.append(Launch(kernel, [table, indices, chosen]))

    def _contract(self, node: Node) -> None:
        a, b = map(self._in_memory, node.inputs)
        result = self._views[node.outputs[0]] = View.fresh(node.outputs[0].shape, a.dtype)
        reuses_b = self._factors[node.inputs[1]] >= _OFTEN
        self._steps += contraction(a, b, result, self._pack, reuses_b, **node.attrs)

    def _pack(self, kernel: PackKernel, view: View) -> View:
        if (kernel, view) not in self._packs:
            shape = kernel.tasks, kernel.panel_bytes // view.dtype.itemsize
            panels = self._packs[kernel, view] = View.fresh(shape, view.dtype)
            grain = ceil_div(_PACKED_AT_ONCE, kernel.panel_bytes)
            self._steps.append(Launch(kernel, [view, panels], kernel.tasks, grain))
        return self._packs[kernel, view]

    def _outside(self, node: Node) -> None:
        inputs = list(map(self._in_memory, node.inputs))
        outputs = [View.fresh(x.shape, x.dtype) for x in node.outputs]
        self._views.update(zip(node.outputs, outputs, strict=True))
        self._steps.append(Outside(node, inputs + outputs))
