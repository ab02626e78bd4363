"""`Program`: a graph, optimised and handed to a back end."""

import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from gradtape.graph.draws import drawn_ahead
from gradtape.graph.graph import Graph
from gradtape.graph.numpy_backend import Writer
from gradtape.graph.passes import optimize
from gradtape.ops import buffers, random
from gradtape.settings import settings

Replay = Callable[[Sequence[Any]], list[Any]]


class Program:
    """Replays a traced graph on new inputs."""

    unshared: Set[int] = frozenset()  # the outputs that are known to share memory with nothing

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        """`examples` has a value for each input; machine code is fitted to their layouts."""
        self.graph = graph = optimize(graph)
        used = {value for node in graph.nodes for value in node.inputs}.union(graph.results)
        self.used = [i for i, value in enumerate(graph.inputs) if value in used]
        graph.inputs = [graph.inputs[i] for i in self.used]
        self._count, self._expected = len(graph.outputs), list(graph.guards.values())
        self._draws = any(node.op.stateful for node in graph.nodes)
        self.failure = ""  # why the last run that gave None did so
        self.is_native = may_be_native() and not _holds_objects(graph)
        self._replay: Replay
        if self.is_native:
            rest, makers = drawn_ahead(graph)
            drawn = [np.empty(x.shape, x.dtype) for x in rest.inputs[len(self.used) :]]
            self._replay = run = self._machine_code(rest, [examples[i] for i in self.used] + drawn)
            if makers:
                self._replay = lambda inputs: run([*inputs, *map(operator.call, makers)])
        if self.is_native:
            buffers.give_back()  # its arena does the work of what the ops have pooled
        else:
            writer = Writer(graph)
            self.unshared = writer.unshared
            # A replay may follow a branch that a guard then rejects, so it gives no warnings.
            self._replay = np.errstate(all="ignore")(writer.function())

    def _machine_code(self, graph: Graph, examples: list[Any]) -> Replay:
        if not graph.nodes:  # the draws that come first, or the update that comes last, are all
            return Writer(graph).function()
        from gradtape.graph.native.runner import Runner

        runner = Runner(graph, examples)
        self.is_native, self.unshared = runner.pays, runner.unshared
        return runner

    @functools.cached_property
    def source(self) -> str:
        """The graph as straight-line NumPy."""
        return Writer(self.graph).source

    def run(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, given the inputs at the positions in `used`; None if the graph fails them.

        A failed run has no effect. The caller then runs the real code, which raises any real error.
        """
        mark = random.stream.mark() if self._draws else None
        try:
            results = self._replay(inputs)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
        else:
            if results[self._count :] == self._expected:
                buffers.end_round()
                del results[self._count :]
                return results
            self.failure = "a branch on a tensor's value went another way"
        if mark:
            random.stream.rewind(mark)
        return None


def _holds_objects(graph: Graph) -> bool:
    """Whether a value, such as an integer of over 64 bits, is a pointer that no arena may hold."""
    values = [x for node in graph.nodes for x in (*node.inputs, *node.outputs)]
    return any(
        x.dtype.hasobject or (type(x.constant) is int and abs(x.constant) >= 2**63) for x in values
    )


def may_be_native() -> bool:
    """Whether machine code is wanted, and llvmlite is there to make it."""
    is_hidden = sys.modules.get("llvmlite", True) is None
    return settings.native and not is_hidden and bool(importlib.util.find_spec("llvmlite"))
