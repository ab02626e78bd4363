"""Simplification: drop the nodes that change nothing, and read through those that only repeat."""

import numpy as np

from gradtape.graph.graph import Graph, Node, Value

_PASS_ON = {
    "Assign",
    "BroadcastTo",
    "Cast",
    "Conjugate",
    "Identity",
    "NoDerivative",
    "Real",
    "Reshape",
    "StopGradient",
}


def simplify(graph: Graph) -> Graph:
    """The graph without identities, products with 1 and the like."""
    replaced: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        if node.op.name in ("CustomGradient", "Recompute"):  # any need of its rule has been traced
            replaced.update(zip(node.outputs, node.inputs[node.attrs["count"] :], strict=True))
            continue
        _read_through(node)
        same, result = _equal_input(node), node.outputs[0]
        if same and not same.weak and (same.shape, same.dtype) == (result.shape, result.dtype):
            replaced[result] = same
        else:
            kept.append(node)
    return graph.rewritten(kept, replaced)


def _made_by(value: Value, op_name: str) -> Node | None:
    return value.node if value.node and value.node.op.name == op_name else None


def _read_through(node: Node) -> None:
    if node.op.name == "Reshape" and (earlier := _made_by(node.inputs[0], "Reshape")):
        node.inputs = earlier.inputs
    if node.op.kind != "elementwise" or node.op.foreign or len(node.inputs) < 2:
        return
    for i, value in enumerate(node.inputs):
        if earlier := _made_by(value, "BroadcastTo"):  # the op can broadcast by itself
            inputs = [*node.inputs[:i], earlier.inputs[0], *node.inputs[i + 1 :]]
            if np.broadcast_shapes(*[x.shape for x in inputs]) == node.outputs[0].shape:
                node.inputs = inputs


def _equal_input(node: Node) -> Value | None:
    """The input that the node passes on, provided that shape and dtype stay the same."""
    name, inputs = node.op.name, node.inputs
    if name in _PASS_ON:
        return None if name == "Conjugate" and inputs[0].dtype.kind == "c" else inputs[0]
    if node.outputs[0].dtype.kind == "c":  # 1 * (inf + 0j) is not inf + 0j
        return None
    if name in ("Multiply", "Divide") and inputs[1].uniform() == 1:
        return inputs[0]
    if name == "Multiply" and inputs[0].uniform() == 1:
        return inputs[1]
    if name == "Where" and (condition := inputs[0].uniform()) is not None:
        return inputs[1 if condition else 2]
    if name == "Transpose" and (earlier := _made_by(inputs[0], "Transpose")):
        order = [earlier.attrs["axes"][axis] for axis in node.attrs["axes"]]
        return earlier.inputs[0] if order == sorted(order) else None
    return None
