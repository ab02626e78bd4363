"""Where to compute values so that joining them, or reshaping them, takes no copy."""

import itertools
from collections.abc import Collection
from typing import Any

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native.layout import View

JOINS = ("Concatenate", "Stack")


def part_indices(node: Node) -> list[Any]:
    """For a node that assembles an array, the index of each input in it."""
    name, before = node.op.name, (slice(None),) * node.attrs.get("axis", 0)
    if name == "Scatter":
        return list(node.attrs["indices"])
    if name == "SetItem":
        return [(...,), node.attrs["index"]]
    if name == "Stack":
        return [(*before, i) for i in range(len(node.inputs))]
    ends = itertools.accumulate([x.shape[len(before)] for x in node.inputs], initial=0)
    return [(*before, slice(start, stop)) for start, stop in itertools.pairwise(ends)]


def chosen_places(graph: Graph, native: Collection[Node]) -> dict[Value, View]:
    """The places of some values, within the arrays that these nodes will make of them."""
    places: dict[Value, View] = {}
    joined: dict[tuple[Any, ...], View] = {}
    results = set(graph.results)

    def offer(x: Value, view: View | None) -> None:
        """Rows must stay contiguous, and a result needs an array of its own."""
        fits = view and x.dtype == view.dtype and view.strides[-1:] == (x.dtype.itemsize,)
        if view and fits and x not in results:
            places.setdefault(x, view)

    for node in reversed(graph.nodes):
        if node not in native:
            continue
        name, source, result = node.op.name, node.inputs[0], node.outputs[0]
        if name in JOINS:
            whole = places.get(result) or View.fresh(result.shape, result.dtype)
            if node.attrs["axis"] == 0 and result not in places and result not in results:
                # Two arrays of the same elements in the same order can share their memory.
                first = joined.setdefault((result.dtype, *map(_unshaped, node.inputs)), whole)
                whole = whole._replace(buffer=first.buffer)
            places[result] = whole
            for x, index in zip(node.inputs, part_indices(node), strict=True):
                offer(x, whole.indexed(index))
        elif name == "Reshape":
            if source.node and source.node.op.name == "Transpose":
                places.setdefault(result, View.fresh(result.shape, result.dtype))
            if result in places:
                offer(source, places[result].reshaped(source.shape))
        elif name == "Transpose" and result in places:
            axes = node.attrs["axes"]
            offer(source, places[result].transposed(tuple(map(axes.index, range(len(axes))))))
    return places


def _unshaped(x: Value) -> Value:
    return x.node.inputs[0] if x.node and x.node.op.name == "Reshape" else x
