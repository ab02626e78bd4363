"""Common subexpressions: compute the same op of the same values only once."""

from typing import Any

from gradtape.graph.graph import Graph, Node, Value


def merge_common(graph: Graph) -> Graph:
    """The graph with each repeat of a node replaced by the first."""
    first: dict[Any, Node] = {}
    first_number: dict[Any, Value] = {}
    replaced: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        for value in node.inputs:
            if value.constant is not None and value not in replaced:
                replaced[value] = first_number.setdefault(_number_key(value), value)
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


def _number_key(constant: Value) -> Any:
    """A key that is equal for constants that repeat the same number."""
    number = constant.uniform()
    if number is None or constant.dtype.kind not in "bif":
        return constant
    bits = repr(number) if constant.weak else number.tobytes()  # which tell 0.0 from -0.0
    return bits, constant.dtype, constant.shape
