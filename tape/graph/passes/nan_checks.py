"""Cheaper ways for a backward pass to make sure that its gradients hold no NaN.

A sum holds none if its terms hold none and are too small to overflow. Checking the terms instead
saves a pass over an embedding's gradient, and in a Hessian-vector product it saves computing the
gradient at all. A false alarm only has the real Python run.
"""

import math
from collections import defaultdict

import numpy as np

from gradtape.graph.graph import Graph, Node, Value
from gradtape.ops.buffers import LARGE
from gradtape.ops.op import OPS

_REARRANGING = ("BroadcastTo", "Reshape", "Transpose")
_WIDE = 32  # rows, columns and terms, from which a product costs far more than reading its factors


def cheapen_nan_checks(graph: Graph) -> Graph:
    """The graph with each check made on values that are smaller, or that are needed anyway."""
    checks = [node for node in graph.nodes if node.op.name == "HoldsNaN"]
    if not checks:
        return graph
    needed = set(graph.results)
    for node in reversed(graph.nodes):
        if node.op.name != "HoldsNaN" and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)

    added: dict[Node | None, list[Node]] = defaultdict(list)  # by the node that they follow
    for check in checks:
        expects_none = not graph.guards.get(check.outputs[0], True)
        checked: list[Value] = []
        for x in map(_before_rearranging, check.inputs):
            terms, scale = _terms(x, x in needed) if expects_none else ([], 0)
            for term in map(_before_rearranging, terms):
                # If the first product overflows, the second is NaN.
                scaling = _times(term, scale)
                added[term.node] += [scaling, clearing := _times(scaling.outputs[0], 0.0)]
                checked += clearing.outputs
            checked += [] if terms else [x]
        check.inputs = checked
    nodes = [each for node in graph.nodes for each in (node, *added[node])]
    return graph.rewritten(added[None] + nodes, {})


def _before_rearranging(value: Value) -> Value:
    """The earliest value with the same elements, zeros aside."""
    while value.size and (node := value.node):
        is_padding = node.op.name == "Scatter" and len(node.inputs) == 1
        if not (is_padding or node.op.name in _REARRANGING):
            break
        value = node.inputs[0]
    return value


def _terms(x: Value, is_needed: bool) -> tuple[list[Value], float]:
    """What to check in place of a value, if anything, and a factor that they must have room for."""
    if not (node := x.node) or x.dtype.char not in "fd":
        return [], 0
    terms = [each for each in node.inputs if each.dtype.kind not in "iu"]
    if any(each.dtype != x.dtype for each in terms):
        return [], 0
    count = sum([each.size for each in terms])
    if node.op.name == "Scatter" and len(terms) == 1 and x.nbytes >= LARGE and count <= x.size:
        return terms, 2.0 * count
    is_wide = all([len(each.shape) > 1 and min(each.shape[-2:]) >= _WIDE for each in terms])
    if node.op.name == "MatMul" and len(terms) == 2 and is_wide and not is_needed:
        return terms, math.sqrt(np.finfo(x.dtype).max) * math.sqrt(2 * terms[0].shape[-1])
    return [], 0


def _times(x: Value, number: float) -> Node:
    return Node(OPS["Multiply"], [x, Value.fixed(number)], {}, [Value(x.shape, x.dtype)])
