"""Common subexpressions: compute the same op of the same values only once."""

from typing import Any

from gradtape.graph.graph import Graph, Node, Value


def merge_common(graph: Graph) -> Graph:
    """The graph with each repeat of a node replaced by the first."""
    first: dict[Any, Node] = {}
    replaced: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        node.inputs = [replaced.get(value, value) for value in node.inputs]
        # A user's kernel may draw random numbers of its own.
        unique = node.op.stateful or node.op.foreign
        original = (
            node if unique else first.setdefault((node.op, node.settings, *node.inputs), node)
        )
        if original is node:
            kept.append(node)
        else:
            replaced.update(zip(node.outputs, original.outputs, strict=True))
    return graph.rewritten(kept, replaced)
