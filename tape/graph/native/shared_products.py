"""A sum of matrix products is one product: `a @ b + c @ d` is `[a c] @ [b; d]`.

The gradient of a weight that a loop uses again and again is such a sum. One long product writes
its result once, where many short ones each write it and read it back.
"""

from collections import Counter

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.passes.dead_code import remove_dead_code
from gradtape.ops.op import OPS, Attrs, Shape

_WORTHWHILE = 4  # products


def merge_products(graph: Graph) -> Graph:
    """The graph with each long sum of products as one product."""
    readers = Counter([x for node in graph.nodes for x in node.inputs] + graph.results)
    terms: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        result = node.outputs[0]
        alike = node.op.name in ("MatMul", "Add") and all(
            x.dtype == result.dtype and len(x.shape) == 2 for x in node.inputs
        )
        if alike and node.op.name == "MatMul" and result.dtype.kind == "f":
            terms[result] = [node]
        elif alike and all(
            x in terms and readers[x] == 1 and x.shape == result.shape for x in node.inputs
        ):
            terms[result] = terms.pop(node.inputs[0])
            terms[result] += terms.pop(node.inputs[1])
    if all(len(products) < _WORTHWHILE for products in terms.values()):
        return graph

    nodes: list[Node] = []

    def add(name: str, inputs: list[Value], shape: Shape, attrs: Attrs) -> Value:
        nodes.append(Node(OPS[name], inputs, attrs, [Value(shape, inputs[0].dtype)]))
        return nodes[-1].outputs[0]

    def transposed(x: Value) -> Value:
        if x.node and x.node.op.name == "Transpose" and x.node.attrs["axes"] == (1, 0):
            return x.node.inputs[0]
        return add("Transpose", [x], x.shape[::-1], {"axes": (1, 0)})

    def stacked(parts: list[Value]) -> Value:
        return add(
            "Concatenate", parts, (sum(x.shape[0] for x in parts), parts[0].shape[1]), {"axis": 0}
        )

    for node in graph.nodes:
        products = terms.get(node.outputs[0], [])
        if len(products) >= _WORTHWHILE:
            # A backward pass meets the last step first. In forward order the stacked gradients
            # often exist already, as the gradient of the array that the loop takes slices of.
            products.reverse()
            left = transposed(stacked([transposed(each.inputs[0]) for each in products]))
            node = Node(
                OPS["MatMul"],
                [left, stacked([each.inputs[1] for each in products])],
                {},
                node.outputs,
            )
        nodes.append(node)
    return remove_dead_code(graph.rewritten(nodes, {}))
