"""Making a graph's random draws before its machine code starts, which then need not stop."""

import functools
import math
from collections.abc import Callable
from typing import Any

from gradtape.graph.graph import Graph, Node
from gradtape.ops.random import DRAWS, stream

_MOST_BYTES = 2**24  # that are drawn ahead, since they are all in memory at once


def drawn_ahead(graph: Graph) -> tuple[Graph, list[Callable[[], Any]]]:
    """The graph with keys or whole draws as its last inputs, and the function that makes each."""
    keys = [node for node in graph.nodes if node.op.name == "NewKey"]
    if not keys or any(node.op.foreign for node in graph.nodes):  # a user's kernel may draw too
        return graph, []
    readers: dict[Any, list[Node]] = {key.outputs[0]: [] for key in keys}
    for node in graph.nodes:
        if node.op in DRAWS and node.inputs[0] in readers:
            readers[node.inputs[0]].append(node)
    others = {x for node in graph.nodes if node.op not in DRAWS for x in node.inputs}
    others.update(graph.results)

    inputs, done, room = list(graph.inputs), set(keys), _MOST_BYTES
    makers: list[Callable[[], Any]] = []
    for key in keys:
        (value,) = key.outputs
        make: Callable[[], Any] = functools.partial(key.op.kernel, **key.attrs)
        if len(readers[value]) == 1 and value not in others:
            (draw,) = readers[value]
            parameters, (result,) = [x.constant for x in draw.inputs[1:]], draw.outputs
            if result.nbytes <= room and all(x is not None for x in parameters):
                value, make, room = result, _maker(key, draw, parameters), room - result.nbytes
                done.add(draw)
        inputs.append(value)
        makers.append(make)
    nodes = [node for node in graph.nodes if node not in done]
    return Graph(inputs, nodes, graph.outputs, graph.guards), makers


def _maker(key: Node, draw: Node, parameters: list[Any]) -> Callable[[], Any]:
    places = key.attrs["places"] * math.prod(key.attrs["batch"])
    function, attrs = DRAWS[draw.op], {**draw.attrs, "size": draw.outputs[0].shape}
    return lambda: function(stream.take(places), *parameters, **attrs)
