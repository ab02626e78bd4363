"""Dead code: drop the nodes that no result depends on."""

from gradtape.graph.graph import Graph, Node
from gradtape.ops.op import accepts_all

_INDEXING = {"GetItem", "Scatter", "SetItem"}


def remove_dead_code(graph: Graph) -> Graph:
    """The graph with only the nodes that are needed, or that do more than give a result."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or _has_effect(node):
            kept.append(node)
            needed.update(node.inputs)
    return graph.rewritten(kept[::-1], {})


def _has_effect(node: Node) -> bool:
    op = node.op
    if op.name in _INDEXING:  # an index that comes from an input may be out of range
        return any(x.constant is None and x.dtype.kind in "iu" for x in node.inputs[1:])
    shape_may_vary = op.kind == "other" and not op.shape  # and Python may have seen that shape
    # Eager mode raises for the values that an op refuses, even if nobody reads the result.
    may_refuse = op.raises or op.check not in (None, accepts_all)
    return op.stateful or op.foreign or may_refuse or shape_may_vary
