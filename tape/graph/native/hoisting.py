"""Hoisting: compute a slope in the loop that computes the activation.

The two share most of their work, and then it is the slope that is kept instead of its argument.
"""

from collections import defaultdict

from gradtape.graph.graph import Graph, Node, Value


def hoist(graph: Graph) -> Graph:
    """The graph with each last function of a value moved up to the value's previous reader."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    results = set(graph.results)
    followers: dict[Node, Node] = {}
    for x, nodes in readers.items():
        if len(nodes) == 2 and x.node and x not in results and all(map(_is_simple, nodes)):
            followers[nodes[0]] = nodes[1]
    moved, nodes = set(followers.values()), []
    for node in graph.nodes:
        if node not in moved:
            nodes += [node, followers[node]] if node in followers else [node]
    return graph.rewritten(nodes, {})


def _is_simple(node: Node) -> bool:
    op, inputs = node.op, node.inputs
    is_pure = op.kind == "elementwise" and not (op.foreign or op.stateful)
    return is_pure and len(inputs) == 1 and node.outputs[0].nbytes <= inputs[0].nbytes
