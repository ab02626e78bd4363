"""Machine code for an optimiser's update, which writes each result over the input it replaces."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Node, Value
from gradtape.graph.native import runtime
from gradtape.graph.native.instructions import is_native
from gradtape.graph.native.layout import View
from gradtape.graph.native.runner import Runner
from gradtape.ops.interrupts import unwinding
from gradtape.ops.op import OPS
from gradtape.ops.updates import Formula

_plan_of, _is_parallel = attrgetter("_space.plan"), attrgetter("_parallel")


class UpdateKernel(Runner):
    """Runs on (value, gradient, rate, factor for the gradient, *slots), in one thread at a time."""

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        super().__init__(graph, examples)
        if self.calls_numpy or self._constants or self._bound[1].strides != examples[1].strides:
            raise Mismatch("one call of machine code cannot do this update")
        self._space = self._workspace(private=True)

    def _lay_out_results(self, results: list[View]) -> None:
        value, _, _, _, *slots = self._bound[: len(results) + 3]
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
    def job(kernels: list["UpdateKernel"], inputs: list[tuple[Any, ...]]) -> Callable[[], None]:
        """A function that runs each kernel on its inputs, once however often it is called."""
        plans = map(_plan_of, kernels)

        def run(job: int | None = None) -> None:
            if job:
                runtime.workers.wake()
            # One call from Python for all, which Ctrl-C cannot stop, and which uses `plans` up.
            misfits = map(runtime.bind_and_run, map(id, inputs), plans, repeat(job))
            if max(misfits, default=-1) >= 0:
                raise ValueError("An optimiser's slots do not fit their variable. Clear them.")

        return partial(runtime.workers.lend, run) if any(map(_is_parallel, kernels)) else run


@unwinding
def compile_update(formula: Formula, grad: Any, variables: Sequence[Any]) -> UpdateKernel | None:
    """Code for a variable's value and slots in C order, and a gradient laid out as this one is."""
    value, *slots = [np.empty(x.shape, x.dtype) for x in variables]
    number = np.empty((), value.dtype)
    examples = [value, grad, number, number, *slots]
    inputs, outputs = list(map(Value.like, examples)), list(map(Value.like, [value, *slots]))
    old, given, rate, factor, *states = inputs
    scaling = Node(OPS["Multiply"], [given, factor], {}, [Value.like(grad)])
    update = Node(formula.op, [old, *scaling.outputs, rate, *states], formula.settings, outputs)
    graph = Graph(inputs, [scaling, update], outputs)
    try:
        return UpdateKernel(graph, examples) if is_native(update) else None
    except Mismatch:
        return None
