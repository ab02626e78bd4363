"""Dead code: drop the nodes that no result depends on."""

from gradtape.graph.graph import Graph
from gradtape.ops.op import Op

_MAY_REFUSE = {"Cholesky", "InRange", "Inverse", "Solve", "SolveTriangular"}


def remove_dead_code(graph: Graph) -> Graph:
    """The graph with only the nodes that are needed, or that matter by running at all."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or _matters(node.op):
            kept.append(node)
            needed.update(node.inputs)
    return graph.rewritten(kept[::-1], {})


def _matters(op: Op) -> bool:
    """Whether it moves a generator on, or Python may have seen its error or its result's shape."""
    return op.stateful or op.name in _MAY_REFUSE or (op.kind == "other" and not op.shape)
