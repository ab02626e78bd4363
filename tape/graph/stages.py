"""Graphs with an op that cannot be taken back, such as sending values to other processes.

A replay that fails a guard is thrown away, and the call runs again. Two rules keep that from
showing outside. The graph is cut into stages at each such op, so that the op runs only once all
guards before it have held. And if a later stage fails, the op's results are kept: the next attempt
at the call, which has taken the same branches so far, gets them instead of running it again.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.passes import optimize
from gradtape.graph.program import Program
from gradtape.ops import random

UNCLAIMED: ContextVar[tuple[Any, ...]] = ContextVar("results of a failed replay", default=())


class Once:
    """Decorates the kernel of such an op. It must be stateful, and return a tuple of arrays."""

    def __init__(self, kernel: Callable[..., tuple[Any, ...]]) -> None:
        self._kernel = kernel

    def __call__(self, *inputs: Any, **attrs: Any) -> Any:
        if kept := UNCLAIMED.get():
            UNCLAIMED.set(kept[1:])
            return kept[0]
        return self._kernel(*inputs, **attrs)


def program_for(graph: Graph, examples: Sequence[Any]) -> Program:
    """A program for a graph: in stages, if it has an op that may run only once."""
    is_staged = any(type(node.op.kernel) is Once for node in graph.nodes)
    return (StagedProgram if is_staged else Program)(graph, examples)


class _Stage(NamedTuple):
    """A part of the graph that may be thrown away, and the op that ends it, if any."""

    program: Program
    inputs: list[Value]
    outputs: list[Value]
    last: Node | None


class StagedProgram(Program):
    """Replays a graph as several programs, with one op that runs only once between each two."""

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        self.graph = graph = optimize(graph)
        self.used, self.failure = list(range(len(graph.inputs))), ""
        self._stages: list[_Stage] = []
        known, guards = dict(zip(graph.inputs, examples, strict=True)), dict(graph.guards)
        cuts = [i for i, node in enumerate(graph.nodes) if type(node.op.kernel) is Once]
        for start, stop in zip([-1, *cuts], [*cuts, len(graph.nodes)], strict=True):
            nodes, later = graph.nodes[start + 1 : stop], graph.nodes[stop:]
            to_come = {x for node in later for x in node.outputs}
            settled = {x: guards.pop(x) for x in list(guards) if x not in to_come}
            needed = {x for node in later for x in node.inputs}.union(graph.outputs)
            outputs = [x for node in nodes for x in node.outputs if x in needed]
            inputs, part = _extracted(nodes, outputs, settled)
            program = Program(part, [known[x] if x in known else _example(x) for x in inputs])
            inputs = [inputs[i] for i in program.used]
            self._stages.append(_Stage(program, inputs, outputs, later[0] if later else None))
        self.is_native = program.is_native

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        mark = random.stream.mark()
        done: list[Any] = []

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [values.get(x, x.constant) for x in wanted]

        for stage in self._stages:
            results = stage.program.run(read(stage.inputs))
            if results is None:
                self.failure = stage.program.failure
                random.stream.rewind(mark)
                UNCLAIMED.set((*done, *UNCLAIMED.get()))
                return None
            values.update(zip(stage.outputs, results, strict=True))
            if node := stage.last:  # an error in this op is the call's own, and is not retried
                done.append(node.op.kernel(*read(node.inputs), **node.attrs))
                values.update(zip(node.outputs, done[-1], strict=True))
        return [np.asarray(x) for x in read(self.graph.outputs)]


def _extracted(
    nodes: list[Node], outputs: list[Value], guards: dict[Value, Any]
) -> tuple[list[Value], Graph]:
    """The values that some nodes take from outside, and a copy of the nodes as a graph."""
    part, inputs = Graph(), []
    copies: dict[Value, Value] = {}

    def copied(value: Value) -> Value:
        return copies.setdefault(value, Value(value.shape, value.dtype, value.weak))

    def found(value: Value) -> Value:
        if value.constant is None and value not in copies:
            inputs.append(value)
            part.inputs.append(copied(value))
        return copies.get(value, value)

    for node in nodes:
        arguments, results = list(map(found, node.inputs)), list(map(copied, node.outputs))
        part.nodes.append(Node(node.op, arguments, node.attrs, results, node.settings))
    part.outputs = list(map(found, outputs))
    part.guards = {found(value): seen for value, seen in guards.items()}
    return inputs, part


def _example(value: Value) -> Any:
    return np.empty(value.shape, value.dtype)
