"""Scheduling: fuse nodes into loops, and put loops and all other work in order.

Each shape has one open loop, which elementwise nodes and reductions of that shape join. A loop
closes when something needs one of its values in memory, so it runs as late as it can.
"""

from collections import Counter
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native.fusion import Launch, Loop
from gradtape.graph.native.instructions import REDUCTIONS, is_native, working_dtype
from gradtape.graph.native.layout import Buffer, View, ceil_div
from gradtape.graph.native.panels import PackKernel
from gradtape.graph.native.placing import JOINS, chosen_places, part_indices
from gradtape.graph.native.recomputing import recomputed_values
from gradtape.graph.native.rows import RowsKernel
from gradtape.graph.native.tiling import contraction, is_long
from gradtape.graph.numpy_backend import takes_large_kernel
from gradtape.ops.convolution import window_strides
from gradtape.ops.index import ARRAY
from gradtape.ops.op import Shape
from gradtape.ops.values import compact

_VIEWS = {"Reshape", "Transpose", "BroadcastTo", "GetItem", "Place", "Windows"}
_ASSEMBLIES = {*JOINS, "Scatter", "SetItem"}
_SCHEDULED = {*_VIEWS, *_ASSEMBLIES, "Contract", "TakeRows", "AddRows"}
_OFTEN = 3  # products with the same right factor, which is then packed once for all
_LARGE = 2**20  # bytes
_PACKED_AT_ONCE = 2**16  # bytes


class Outside(NamedTuple):
    """A node with no machine code, which runs its NumPy kernel."""

    node: Node
    views: list[View]  # of its inputs, then its outputs
    wants_cores: bool  # it has a large kernel, and inputs that are large enough for it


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
        self._begun: set[Buffer] = set()
        self._packs: dict[tuple[PackKernel, View], View] = {}
        self._factors = Counter([x.inputs[1] for x in graph.nodes if x.op.name == "Contract"])
        fused = {x: dtype for x in graph.nodes if (dtype := working_dtype(x)) is not None}
        moving = {node for node in graph.nodes if node not in fused and moves_data(node)}
        views = {node for node in moving if node.op.name in _VIEWS}
        self._dtypes, self._places = fused, chosen_places(graph, moving)
        self._recomputed = recomputed_values(graph, fused, views)
        for node in graph.nodes:
            if node.outputs[0] in self._recomputed:
                continue
            if node in fused:
                self._fuse(node)
            elif node not in moving:
                self._outside(node)
            elif node in views:
                self._views[node.outputs[0]] = self._view(node, self._in_memory(node.inputs[0]))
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
            view = self._place(value)
            loop.store(loop.registers[value], view)
        else:
            stored = np.array(compact(value.constant), order="C")
            self.constants.append((View.fresh(stored.shape, stored.dtype), stored))
            view = self.constants[-1][0].broadcast(value.shape)
        self._views[value] = view
        return view

    def _place(self, value: Value) -> View:
        return self._places.get(value) or View.fresh(value.shape, value.dtype)

    def _close(self, shape: Shape) -> None:
        self._steps.append(self._open.pop(shape))

    def _join(self, shape: Shape, inputs: Any, op: Any = None) -> tuple[Loop, list[int]]:
        """The open loop of a shape, and its instructions for these values."""
        loop = self._open.get(shape)
        if loop and loop.is_full(op):
            self._close(shape)
        for x in inputs:  # this may close the loop: a row's sum is not there until the row ends
            self._prepare(x, loop.registers if loop else ())
        if shape not in self._open:
            self._open[shape] = Loop(shape)
            self._open[shape].first_op = op
        loop = self._open[shape]
        return loop, [self._instruction(loop, x) for x in inputs]

    def _prepare(self, x: Value, at_hand: Container[Value]) -> None:
        """See that all that `x` is made of is in memory, or else at hand."""
        if x in self._recomputed and (node := x.node):
            for each in node.inputs:
                self._prepare(each, at_hand if node in self._dtypes else ())
        elif x.constant is None and x not in at_hand:
            self._in_memory(x)

    def _instruction(self, loop: Loop, x: Value, path: tuple[Node, ...] = ()) -> int:
        """A value in a loop, as seen through the view nodes of a path."""
        if x in self._recomputed and (node := x.node):
            if node not in self._dtypes:
                seen = self._instruction(loop, node.inputs[0], (node, *path))
                if node.op.name == "Place":
                    return loop.placed(seen, x.dtype, node.inputs[0].shape, node.attrs["corner"])
                return seen
            arguments = [self._instruction(loop, each, path) for each in node.inputs]
            return loop.compute(node.op.name, self._dtypes[node], *arguments)
        if x in loop.registers and not path:
            return loop.registers[x]
        if (number := x.uniform()) is not None:
            return loop.constant(number, x.dtype)
        view = self._in_memory(x)
        for node in path:
            view = self._view(node, view.broadcast(node.inputs[0].shape))
        return loop.load(view)

    def _fuse(self, node: Node) -> None:
        name, (result,), dtype = node.op.name, node.outputs, self._dtypes[node]
        if name in REDUCTIONS:
            loop, (argument,) = self._join(node.inputs[0].shape, node.inputs, node.op)
            self._views[result] = View.fresh(result.shape, dtype)
            loop.reduce(argument, REDUCTIONS[name], node.attrs["axis"], self._views[result])
        else:
            self._begin_large_join(result)
            loop, arguments = self._join(result.shape, node.inputs, node.op)
            loop.registers[result] = loop.compute(name, dtype, *arguments)
        self._homes[result] = loop

    def _begin_large_join(self, part: Value) -> None:
        """The first part of a large array starts a loop, so what came before can be freed first."""
        place = self._places.get(part)
        if place and place.buffer.nbytes >= _LARGE and place.buffer not in self._begun:
            self._begun.add(place.buffer)
            if part.shape in self._open and place.buffer.nbytes > 16 * part.nbytes:
                self._close(part.shape)

    def _view(self, node: Node, view: View) -> View:
        name, attrs, shape = node.op.name, node.attrs, node.outputs[0].shape
        assert not view.window, "only a loop can read the result of Place"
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
        whole = self._views[result] = self._place(result)
        if name == "Scatter":
            self._fill_with_zeros(whole)
        parts = dict(enumerate(map(whole.indexed, part_indices(node))))
        if name in JOINS:  # no two parts overlap, so their order is free
            homes = []
            for i, x in enumerate(node.inputs):
                home, view = self._homes.get(x), self._views.get(x)
                if view and view.is_same(parts[i]):
                    del parts[i]
                elif home and x in home.registers:
                    if view is None and x in self._places and self._places[x].is_same(parts[i]):
                        self._views[x] = parts[i]
                    home.store(home.registers[x], parts.pop(i))
                homes += [home] if home else []
            for home in homes:
                if self._open.get(home.shape) is home:
                    self._close(home.shape)
        for i, part in parts.items():
            loop, (argument,) = self._join(part.shape, [node.inputs[i]])
            loop.store(argument, part, "Add" if name == "Scatter" and i else "")
            self._close(part.shape)

    def _fill_with_zeros(self, view: View) -> None:
        loop = Loop(view.shape)
        loop.store(loop.constant(0, view.dtype), view)
        self._steps.append(loop)

    def _move_rows(self, node: Node) -> None:
        data, indices = map(self._in_memory, node.inputs)
        result = self._views[node.outputs[0]] = View.fresh(node.outputs[0].shape, data.dtype)
        if not indices.is_contiguous:
            indices = self._copy(indices)
        if not data.is_contiguous and data.shape[0] <= indices.shape[0]:
            data = self._copy(data)  # a table of which only a part is read stays where it is
        if adds := node.op.name == "AddRows":
            self._fill_with_zeros(result)
        table, chosen = (result, data) if adds else (data, result)
        (rows, width), (count,) = table.shape, indices.shape
        kernel = RowsKernel(data.dtype, rows, table.strides, width, count, adds)
        self._steps.append(Launch(kernel, [table, indices, chosen], kernel.tasks))

    def _contract(self, node: Node) -> None:
        a, b = map(self._in_memory, node.inputs)
        result = self._place(node.outputs[0])
        if is_long(a, node.attrs["summed"]) and not result.is_contiguous:
            result = View.fresh(result.shape, result.dtype)
        self._views[node.outputs[0]] = result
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
        self._steps.append(Outside(node, inputs + outputs, takes_large_kernel(node)))
