"""Passes over a graph. Each keeps every result exactly as it is."""

from gradtape.graph.graph import Graph
from gradtape.graph.passes.common import merge_common
from gradtape.graph.passes.constants import fold_constants
from gradtape.graph.passes.dead_code import remove_dead_code
from gradtape.graph.passes.nan_checks import cheapen_nan_checks
from gradtape.graph.passes.narrowing import narrow
from gradtape.graph.passes.simplify import simplify


def optimize(graph: Graph) -> Graph:
    """Run the passes that help both back ends."""
    graph = fold_constants(remove_dead_code(graph))
    graph = remove_dead_code(merge_common(cheapen_nan_checks(simplify(graph))))
    return narrow(graph)
