"""Machine code for an optimiser's update, which writes each result over the input it replaces."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Node, Value
from gradtape.graph.native import runtime
from gradtape.graph.native.instructions import is_native
from gradtape.graph.native.layout import View
from gradtape.graph.native.runner import Runner
from gradtape.ops.updates import Formula


class UpdateKernel(Runner):
    """Runs on (value, gradient, rate, *slots). Only one thread at a time may use it."""

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        super().__init__(graph, examples)
        gradient = self._bound[1]
        if self.calls_numpy or self._constants or gradient.strides != examples[1].strides:
            raise Mismatch("one call of machine code cannot do this update")
        self.dtype = gradient.dtype  # the very object that a gradient must have
        self._space = self._workspace(private=True)

    def _lay_out_results(self, results: list[View]) -> None:
        value, _, _, *slots = self._bound[: len(results) + 2]
        self._replaced = [
            (x.buffer, y.buffer) for x, y in zip([value, *slots], results, strict=True)
        ]
        self._taken = []
        for old, new in self._replaced:
            new.slot = old.slot

    def _link(self, steps: list[Any]) -> list[Any]:
        uses = [{view.buffer for view in step.views} for step in steps]
        for old, new in self._replaced:
            written = [new in buffers for buffers in uses].index(True)
            if any(old in buffers for buffers in uses[written + 1 :]):
                raise Mismatch("an input is still needed once it has been overwritten")
        return super()._link(steps)

    @staticmethod
    def job(calls: Sequence[tuple["UpdateKernel", tuple[Any, ...]]]) -> Callable[[], None]:
        """A function that runs each kernel on its arrays, once however often it is called."""
        plans = iter([kernel._space.plan for kernel, _ in calls])
        is_shared = any([kernel._parallel for kernel, _ in calls])

        def run(job: int | None) -> None:
            if job:
                runtime.workers.wake()
            # One call from Python for all, which Ctrl-C cannot stop, and which uses `plans` up.
            addresses = [id(arrays) for _, arrays in calls]
            if max(map(runtime.bind_and_run, addresses, plans, repeat(job)), default=-1) >= 0:
                raise ValueError("An optimiser's slots do not fit their variable. Clear them.")

        return lambda: runtime.workers.lend(run) if is_shared else run(None)


def compile_update(
    formula: Formula, grad: Any, rate: Any, arrays: Sequence[Any]
) -> UpdateKernel | None:
    """Code for a variable's value and slots in C order, and a gradient laid out as this one is."""
    value, *slots = [np.empty(x.shape, x.dtype) for x in arrays]
    examples = [value, grad, rate, *slots]
    inputs, outputs = list(map(Value.like, examples)), list(map(Value.like, arrays))
    node = Node(formula.op, inputs, formula.settings, outputs)
    try:
        return UpdateKernel(Graph(inputs, [node], outputs), examples) if is_native(node) else None
    except Mismatch:
        return None
