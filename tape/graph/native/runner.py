"""`Runner`: a graph as runs of machine code, with NumPy's kernels between them where needed."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Node, expect
from gradtape.graph.native import runtime
from gradtape.graph.native.fusion import Launch
from gradtape.graph.native.layout import Buffer, View, contiguous
from gradtape.graph.native.lowering import lower
from gradtape.graph.native.machine import compile_kernels
from gradtape.graph.native.memory import plan_arena
from gradtape.graph.native.schedule import Outside, Schedule
from gradtape.graph.native.workspace import Workspace, array_like
from gradtape.graph.picking import picker
from gradtape.ops import buffers
from gradtape.ops.dispatch import run_kernel
from gradtape.ops.matmul import matmul_into


class _Run(NamedTuple):
    """Some rows of the table of kernels, which take one call."""

    start: int
    stop: int
    parallel: bool


class Runner:
    """Call it with a graph's inputs to get the graph's results.

    Slot 0 is the arena. The others are arrays: inputs, large results, and constants.
    """

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        self._count = len(graph.results)
        graph = lower(graph)
        self._required = list(graph.guards.values())
        inputs = self._lay_out_inputs(graph, examples)
        schedule = Schedule(graph, inputs)

        # A large result is computed straight into the new array that the caller gets.
        self._constants = tuple([array for _, array in schedule.constants])
        for view, _ in schedule.constants:
            self._give_slot(view)
        large = {
            x.buffer: x
            for x in schedule.results
            if _fills_own_buffer(x) and x.buffer.nbytes >= buffers.LARGE
        }
        self._fresh = [((x.buffer.nbytes // x.dtype.itemsize,), x.dtype) for x in large.values()]
        for buffer, (shape, dtype) in zip(large, self._fresh, strict=True):
            self._give_slot(View(buffer, dtype, shape, (dtype.itemsize,)))
        self._first_fresh = len(self._bound) - len(large) + 1
        self._results = schedule.results
        self._arena_size = plan_arena(
            [[view.buffer for view in step.views] for step in schedule.steps],
            lasting=[view.buffer for view in schedule.results],
            early=[view.buffer for view, _ in self._packs],
        )
        forms = [
            (id(x.dtype), len(x.shape), *itertools.chain(*zip(x.shape, x.strides, strict=True)))
            for x in self._bound
        ]
        self._forms = np.array(list(itertools.chain(*forms)), np.int64)
        self._forms_address = self._forms.ctypes.data
        self._plan = self._link(schedule.steps)
        self._parallel = any(type(step) is _Run and step.parallel for step in self._plan)
        self._calls_numpy = any(type(step) is Outside for step in self._plan)
        self._idle: list[Workspace] = []

    def _give_slot(self, view: View) -> View:
        self._bound.append(view)
        view.buffer.slot = len(self._bound)
        return view

    def _lay_out_inputs(self, graph: Graph, examples: Sequence[Any]) -> list[View]:
        """Arrays are read where they lie. Scalars are gathered in the arena, by dtype."""
        self._bound: list[View] = []
        views: dict[int, View] = {}
        scalars: dict[np.dtype[Any], list[int]] = {}
        for i, (value, example) in enumerate(zip(graph.inputs, examples, strict=True)):
            if value.shape:
                dtype = np.dtype(value.dtype.char)
                usable = value.size and all(
                    stride > 0 and stride % dtype.itemsize == 0 for stride in example.strides
                )
                strides = (
                    example.strides
                    if usable and _distinct(example)
                    else contiguous(value.shape, dtype.itemsize)
                )
                views[i] = self._give_slot(View(Buffer(0), dtype, value.shape, strides))
            else:
                scalars.setdefault(value.dtype, []).append(i)
        self._arrays = picker(list(views))
        self._packs: list[tuple[View, Callable[[Any], Any]]] = []
        for dtype, positions in scalars.items():
            pack = View.fresh((len(positions),), dtype)
            self._packs.append((pack, picker(positions)))
            views.update(
                {
                    i: View(pack.buffer, dtype, (), (), n * dtype.itemsize)
                    for n, i in enumerate(positions)
                }
            )
        return [views[i] for i in range(len(graph.inputs))]

    def _link(self, steps: list[Launch | Outside]) -> list[_Run | Outside]:
        """Write the table of kernels, and cut it into runs at each NumPy kernel."""
        launches = [step for step in steps if type(step) is Launch]
        self._code = compile_kernels([launch.kernel for launch in launches])
        places = [
            (x.buffer.slot, x.buffer.offset + x.offset) for launch in launches for x in launch.views
        ]
        self._operands = np.array(places, np.int64)
        rows, operands = [], self._operands.ctypes.data
        for kernel, views, tasks, grain in launches:
            rows.append((self._code[kernel].address, operands, tasks, grain))
            operands += 16 * len(views)
        self._table = np.array(rows, np.int64)

        plan: list[_Run | Outside] = []
        row = self._table.ctypes.data
        for kind, group in itertools.groupby(steps, type):
            members: list[Any] = list(group)
            if kind is Launch:
                members = [
                    _Run(row, row + 32 * len(members), any(x.tasks > x.grain for x in members))
                ]
                row = members[0].stop
            plan += members
        return plan

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        try:
            space = self._idle.pop()  # each thread needs its own
        except IndexError:
            space = Workspace(self._arena_size, len(self._bound), self._packs, self._results)
        for pack, pick in space.packs:
            pack[:] = pick(inputs)
        arrays = (
            *self._arrays(inputs),
            *self._constants,
            *itertools.starmap(buffers.empty, self._fresh),
        )
        if runtime.bind(id(arrays), self._forms_address, space.slots + 8, len(arrays)) >= 0:
            arrays = self._bind_copies(arrays, space)

        if self._calls_numpy or self._parallel:
            self._run_plan(space, arrays)
        else:
            for start, stop, _ in self._plan:  # type: ignore[misc]
                runtime.run(space.slots, start, stop, None)
        results = [
            self._result(view, space, arrays) if x is None else x.copy()
            for view, x in space.results
        ]
        self._idle.append(space)
        if results[self._count :] != self._required:
            raise Mismatch("a value was out of range")
        return results[: self._count]

    def _bind_copies(self, arrays: tuple[Any, ...], space: Workspace) -> tuple[Any, ...]:
        """Copy the inputs that are not laid out as the code expects."""
        arrays = tuple(map(array_like, arrays, self._bound))
        if runtime.bind(id(arrays), self._forms_address, space.slots + 8, len(arrays)) >= 0:
            raise Mismatch("an input could not be laid out for the machine code")
        return arrays

    def _run_plan(self, space: Workspace, arrays: tuple[Any, ...]) -> None:
        helpers = runtime.helpers
        helped: list[bool] = []
        try:
            # In one call, so that an interrupt cannot come between taking the lock and noting it.
            helped.extend(map(helpers.lock.acquire, [False] * self._parallel))
            with np.errstate(all="ignore"):
                for step in self._plan:
                    if isinstance(step, Outside):
                        _call_kernel(step.node, [space.array(view, arrays) for view in step.views])
                    elif step.parallel and True in helped:
                        helpers.wake()
                        runtime.run(space.slots, step.start, step.stop, helpers.job)
                    else:
                        runtime.run(space.slots, step.start, step.stop, None)
        finally:
            if True in helped:
                helpers.lock.release()

    def _result(self, view: View, space: Workspace, arrays: tuple[Any, ...]) -> Any:
        array = space.array(view, arrays)
        return array if view.buffer.slot >= self._first_fresh else array.copy()


def _fills_own_buffer(view: View) -> bool:
    return view.buffer.slot == 0 and view.buffer.nbytes == np.prod(view.shape) * view.dtype.itemsize


def _distinct(array: Any) -> bool:
    """Whether no two elements share memory, as they do in a sliding window."""
    extent = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride < extent:
            return False
        extent += stride * (length - 1)
    return True


def _call_kernel(node: Node, arrays: list[Any]) -> None:
    inputs = [
        array if not x.weak else array.item() if x.constant is None else x.constant
        for x, array in zip(node.inputs, arrays, strict=False)
    ]
    outputs = arrays[len(inputs) :]
    if node.op.name == "MatMul":
        matmul_into(*inputs, *outputs)
    elif isinstance(node.op.kernel, np.ufunc):
        node.op.kernel(*inputs, *outputs)
    else:
        results = run_kernel(node.op, inputs, node.attrs)
        for output, result in zip(
            outputs, results if isinstance(results, tuple) else [results], strict=True
        ):
            output[...] = expect(result, output.shape, output.dtype)
