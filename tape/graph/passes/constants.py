"""Constant folding: run now the nodes that depend on no input."""

import numpy as np

from gradtape.graph.graph import Graph, Node
from gradtape.ops.values import compact

_LARGEST = 2**20  # bytes; a larger constant would cost more to keep than to compute


def fold_constants(graph: Graph) -> Graph:
    """The graph with the results of such nodes turned into constants."""
    with np.errstate(all="ignore"):
        return graph.rewritten([node for node in graph.nodes if not _folds(node)], {})


def _folds(node: Node) -> bool:
    for value in node.inputs:
        if value.constant is None:
            return False
    if node.op.stateful or node.op.foreign:
        return False
    inputs = [value.constant for value in node.inputs]
    if node.op.kind == "elementwise":
        inputs = list(map(compact, inputs))  # a seed of ones stays one number, broadcast
    largest = max([_LARGEST, *[np.asarray(compact(x)).nbytes for x in inputs]])
    if node.op.kind == "elementwise":
        size = np.prod(np.broadcast_shapes(*map(np.shape, inputs)))
        if size * node.outputs[0].dtype.itemsize > largest:
            return False
    elif node.op.name != "BroadcastTo" and any(value.nbytes > largest for value in node.outputs):
        return False

    careful = node.op.kind == "multilinear" and node.op.large_kernel  # with a long sum
    results = (careful or node.op.kernel)(*inputs, **node.attrs)
    for value, result in zip(
        node.outputs, results if isinstance(results, tuple) else [results], strict=True
    ):
        value.constant = result if value.weak else np.broadcast_to(result, value.shape)
        value.made_by = None
    return True
