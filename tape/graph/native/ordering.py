"""Changes to the order of nodes, so that more of them fall into the same loop."""

from collections import defaultdict

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native.instructions import REDUCTIONS


def hoist(graph: Graph) -> Graph:
    """The graph with each slope moved up to its activation, the only other reader of its input.

    The two share most of their work, and then it is the slope that is kept instead of the input.
    """
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            readers[x].append(node)
    results = set(graph.results)
    followers: dict[Node, list[Node]] = {}
    for x, nodes in readers.items():
        if len(nodes) == 2 and x.node and x not in results and all(map(_is_simple, nodes)):
            followers[nodes[0]] = nodes[1:]
    return _moved_up(graph, followers)


def search_at_once(graph: Graph) -> Graph:
    """The graph with each search for a NaN moved up into the loop that computes the value."""
    followers: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.op.name == "Any" and (test := node.inputs[0].node) and test.op.name == "IsNan":
            maker = test.inputs[0].node
            if maker and maker.op.kind == "elementwise" and maker not in followers:
                followers[maker] = [test, node]
    return _moved_up(graph, followers)


def _moved_up(graph: Graph, followers: dict[Node, list[Node]]) -> Graph:
    nodes = [each for node in graph.nodes for each in (node, *followers.get(node, ()))]
    return graph.rewritten(list(dict.fromkeys(nodes)), {})


def _is_simple(node: Node) -> bool:
    op, inputs = node.op, node.inputs
    is_pure = op.kind == "elementwise" and not (op.foreign or op.stateful)
    return is_pure and len(inputs) == 1 and node.outputs[0].nbytes <= inputs[0].nbytes


def postpone(graph: Graph) -> Graph:
    """The graph with small work on the totals of a large loop put off until it is needed.

    Such work would end the loop, which the next nodes of its shape can now still join.
    """
    nodes: list[Node] = []
    waiting: list[Node] = []
    limits: dict[Value, int] = {}  # for a total, or what waits: the largest size that is small
    late: set[Value] = set()
    for node in graph.nodes:
        op, limit = node.op, max([limits.get(x, 0) for x in node.inputs], default=0)
        is_pure = not (op.foreign or op.stateful)
        if limit and is_pure and all([x.size <= limit for x in (*node.inputs, *node.outputs)]):
            waiting.append(node)
            late.update(node.outputs)
            limits.update(dict.fromkeys(node.outputs, limit))
            continue
        if not late.isdisjoint(node.inputs):
            nodes += waiting
            waiting, late, limits = [], set(), {}
        nodes.append(node)
        if op.name in REDUCTIONS and node.inputs[0].size >= 512:
            limits[node.outputs[0]] = node.inputs[0].size // 4
    return graph.rewritten(nodes + waiting, {})
