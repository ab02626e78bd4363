"""Narrowing: of a value from which only one slice is read, compute only that slice.

The gradient by one part of a concatenation is such a slice.
"""

import itertools
from collections import defaultdict
from typing import Any

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.passes.constants import fold_constants
from gradtape.graph.passes.dead_code import remove_dead_code
from gradtape.ops.index import selected_shape, spelt_out


def narrow(graph: Graph) -> Graph:
    """The graph with such slices taken before elementwise ops and joins, rather than after."""
    if not any(map(_is_slice, graph.nodes)):
        return graph
    slices: dict[Value, list[Node]] = defaultdict(list)
    whole = set(graph.results)  # the values that are read in any other way
    replaced: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        steps, cuts = [node], slices[node.outputs[0]]
        is_cut = cuts and node.outputs[0] not in whole and len({x.settings for x in cuts}) == 1
        if is_cut and (narrowed := _narrowed(node, cuts[-1])):
            steps = narrowed
            replaced.update({cut.outputs[0]: steps[-1].outputs[0] for cut in cuts})
        for step in reversed(steps):
            nodes.append(step)
            if _is_slice(step):
                slices[step.inputs[0]].append(step)
            else:
                whole.update(step.inputs)
    if not replaced:
        return graph
    for old in reversed(replaced):  # what stands in for a value may itself have been replaced
        replaced[old] = replaced.get(replaced[old], replaced[old])
    nodes = [node for node in reversed(nodes) if node.outputs[0] not in replaced]
    for node in nodes:
        node.inputs = [replaced.get(x, x) for x in node.inputs]
    return fold_constants(remove_dead_code(graph.rewritten(nodes, replaced)))


def _is_slice(node: Node) -> bool:
    """Whether a node leaves out a good part of an array, and keeps all of its axes."""
    return (
        node.op.name == "GetItem"
        and all([type(entry) is slice or entry is ... for entry in node.attrs["index"]])
        and 0 < node.outputs[0].size <= 0.75 * node.inputs[0].size
    )


def _narrowed(node: Node, cut: Node) -> list[Node]:
    """Nodes that give a slice of this node's result from slices of its inputs, if there are any."""
    op, result = node.op, node.outputs[0]
    index = spelt_out(cut.attrs["index"], len(result.shape))
    if op.name == "Concatenate":
        axis, start = node.attrs["axis"], 0
        wanted = range(result.shape[axis])[index[axis]]
        for x, stop in zip(
            node.inputs, itertools.accumulate([x.shape[axis] for x in node.inputs]), strict=True
        ):
            if start <= wanted[0] <= wanted[-1] < stop and x.dtype == result.dtype:
                index[axis] = slice(wanted[0] - start, wanted[-1] - start + 1, abs(wanted.step))
                return [_sliced(cut, x, index)]
            start = stop
    has_effect = op.foreign or op.stateful or op.check or op.raises
    if op.kind != "elementwise" or has_effect or len(node.outputs) > 1:
        return []
    if any(x.node and x.node.op.name == "Place" for x in node.inputs):
        return []  # machine code can read that op's result only whole
    steps: dict[Value, Node] = {}
    for x in node.inputs:
        if x.size > 1:
            axes = zip(x.shape, index[-len(x.shape) :], strict=True)
            steps[x] = _sliced(cut, x, [entry if n > 1 else slice(None) for n, entry in axes])
    inputs = [steps[x].outputs[0] if x in steps else x for x in node.inputs]
    part = Value(cut.outputs[0].shape, result.dtype)
    return [*steps.values(), Node(op, inputs, node.attrs, [part], node.settings)]


def _sliced(cut: Node, x: Value, index: list[Any]) -> Node:
    part = Value(selected_shape(x.shape, index=tuple(index)), x.dtype)
    return Node(cut.op, [x], {"index": tuple(index)}, [part])
