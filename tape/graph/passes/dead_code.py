"""Dead code: drop the nodes that no result depends on."""

from gradtape.graph.graph import Graph


def remove_dead_code(graph: Graph) -> Graph:
    """The graph with only the nodes that are needed, or that move a random generator on."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if node.op.stateful or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(node.inputs)
    return graph.rewritten(kept[::-1], {})
