"""Lowering: rewrite each node in the few ops that have machine code, where that is possible.

Most kernels are NumPy expressions, so tracing the kernel itself gives the rewrite. A few ops have
another form in `rewrites`, which is traced in the same way.
"""

from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.native import rewrites
from gradtape.graph.native.instructions import is_native, working_dtype
from gradtape.graph.native.ordering import hoist, postpone, search_at_once
from gradtape.graph.native.schedule import moves_data
from gradtape.graph.native.shared_products import merge_products
from gradtape.graph.passes import optimize
from gradtape.graph.shapes import ShapeTrace
from gradtape.ops.listeners import Stack, using
from gradtape.ops.number import Number
from gradtape.ops.operation import unsaved
from gradtape.ops.tensor import wrap


def lower(graph: Graph) -> Graph:
    """A graph with the same results, of which machine code can run more."""
    graph = hoist(merge_products(graph))
    expansions: dict[Any, Graph | None] = {}
    lowered = Graph(graph.inputs)
    # The graph's own guards become outputs, so the only guards left are those that lowering adds.
    lowered.outputs = _copy_into(
        lowered, Graph(graph.inputs, graph.nodes, graph.results), graph.inputs, expansions
    )
    return postpone(search_at_once(optimize(lowered) if any(expansions.values()) else lowered))


def _copy_into(
    target: Graph, graph: Graph, inputs: list[Value], expansions: dict[Any, Graph | None]
) -> list[Value]:
    """Add a graph's nodes to another, expanded where possible. Returns its outputs there."""
    copies = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        arguments = [copies.get(x, x) for x in node.inputs]
        if expansion := None if _stays(node) else _expansion(node, expansions):
            outputs = _copy_into(target, expansion, arguments, expansions)
        else:
            outputs = [Value(x.shape, x.dtype, x.weak) for x in node.outputs]
            target.nodes.append(Node(node.op, arguments, node.attrs, outputs, node.settings))
        copies.update(zip(node.outputs, outputs, strict=True))
    target.guards.update({copies.get(x, x): seen for x, seen in graph.guards.items()})
    return [copies.get(x, x) for x in graph.outputs]


def _stays(node: Node) -> bool:
    if node.op.name in rewrites.REWRITES and not (node.op.name == "GetItem" and moves_data(node)):
        return not is_native(node)
    return (
        isinstance(node.op.kernel, np.ufunc)
        or node.op.stateful
        or _has_code(node)
        or not is_native(node)
    )


def _has_code(node: Node) -> bool:
    return working_dtype(node) is not None or moves_data(node)


def _expansion(node: Node, expansions: dict[Any, Graph | None]) -> Graph | None:
    numbers = [x.constant if x.weak else None for x in node.inputs]
    key = node.op, node.settings, repr(numbers), *[(x.shape, x.dtype, x.weak) for x in node.inputs]
    if key not in expansions:
        expansions[key] = None  # so that an op which calls itself is left alone
        graph = _traced(node, numbers)
        if graph and all(
            _has_code(x) or (not _stays(x) and _expansion(x, expansions)) for x in graph.nodes
        ):
            expansions[key] = graph
    return expansions[key]


def _traced(node: Node, numbers: list[Any]) -> Graph | None:
    trace, arguments = ShapeTrace(), []
    for x, number in zip(node.inputs, numbers, strict=True):
        tensor = Number(x.dtype.type(1).item()) if x.weak else wrap(unsaved(x.shape, x.dtype))
        trace.add_input(tensor.id, tensor._value)
        arguments.append(number if number is not None and x.weak else tensor)
    function = rewrites.REWRITES.get(node.op.name, node.op.kernel)
    try:
        with using(Stack((trace,), ())):
            results = function(*arguments, **node.attrs)
            if results is None:
                return None
            results = results if isinstance(results, tuple) else (results,)
            trace.graph.outputs = [trace.value_of(x) for x in results]
    except Exception:  # the kernel looks at values, or at the layout in memory
        return None
    forms = [
        [(x.shape, x.dtype, x.weak) for x in each] for each in (trace.graph.outputs, node.outputs)
    ]
    return trace.graph if forms[0] == forms[1] else None
