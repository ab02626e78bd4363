"""Which values loops compute again where they need them, because that beats going through memory.

An example is `x @ w + bias`: whatever reads the sum can as well read the product and the bias.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native.instructions import COSTLY, REDUCTIONS

_SMALL = 512  # elements, which cost nothing to keep
_MOST_OPS = 6


class _Recipe(NamedTuple):
    """What it takes to compute one element of a value from those that are stored."""

    ops: dict[Value, int]
    reads: dict[Value, float]  # bytes
    has_window: bool  # as the result of Place has; no further view can be taken of that


def recomputed_values(graph: Graph, fused: Collection[Node], views: Collection[Node]) -> set[Value]:
    """The values that are never stored. Loops run the `fused` nodes, and `views` move no data."""
    # A round ends at each product or other such work. What outlasts one may be kept for long.
    ends = [node not in fused and node not in views for node in graph.nodes]
    rounds = dict(zip(graph.nodes, itertools.accumulate(ends), strict=True))
    last_round: dict[Value, int] = defaultdict(int)
    stored, viewed = set(graph.results), set()
    for node in reversed(graph.nodes):
        result = node.outputs[0]
        if node in views and result not in stored and _only_picks(node):
            viewed.add(node.inputs[0])
            last_round[node.inputs[0]] = max(last_round[node.inputs[0]], last_round[result])
            continue
        shape = node.inputs[0].shape if node.op.name in REDUCTIONS else result.shape
        for x in node.inputs:
            last_round[x] = max(last_round[x], rounds[node])
            if node not in fused or x.shape != shape:
                stored.add(x)

    recipes: dict[Value, _Recipe] = {}
    for node in graph.nodes:
        name, result = node.op.name, node.outputs[0]
        if result in stored:
            continue
        if node in views and (whole := recipes.get(node.inputs[0])):
            ops, reads = sum(whole.ops.values()), sum(whole.reads.values())
            recipes[result] = _Recipe({result: ops}, {result: reads}, name == "Place")
        elif node in fused and name not in COSTLY and name not in REDUCTIONS:
            # A view would end the loop, and a mask is quick to make but slow to store.
            awkward = result in viewed or result.dtype == bool
            allowed = 20 if awkward and last_round[result] == rounds[node] else 0
            recipe = _recipe(node, recipes, allowed) if result.size >= _SMALL else None
            if recipe and not (recipe.has_window and result in viewed):
                recipes[result] = recipe
    return set(recipes)


def _recipe(node: Node, recipes: dict[Value, _Recipe], allowed: int) -> _Recipe | None:
    """The recipe for a node, if it is short and reads about as much as the result, or `allowed`."""
    result = node.outputs[0]
    ops, reads = {result: 1}, dict[Value, float]()
    for x in node.inputs:
        if x in recipes:
            ops |= recipes[x].ops
            reads |= recipes[x].reads
        elif x.uniform() is None:
            source = x.node.inputs[0] if x.node and x.node.op.name == "BroadcastTo" else x
            reads[x] = source.nbytes / result.size
    has_window = any(
        recipes[x].has_window if x in recipes else x.node and x.node.op.name == "Place"
        for x in node.inputs
    )
    is_light = sum(reads.values()) <= max(1.5 * result.dtype.itemsize, allowed)
    is_short = sum(ops.values()) <= _MOST_OPS
    return _Recipe(ops, reads, has_window) if is_light and is_short else None


def _only_picks(view: Node) -> bool:
    """Whether a view repeats no element, and can be taken of an array with any strides."""
    if view.op.name != "Reshape":
        return view.op.name in ("GetItem", "Place", "Transpose")
    before, after = (
        {1, *itertools.accumulate(x.shape, operator.mul)} for x in (*view.inputs, *view.outputs)
    )
    return before <= after  # it splits axes, and merges none
