"""`Runner`: a graph as runs of machine code, with NumPy's kernels between them where needed."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Value, expect
from gradtape.graph.native import runtime
from gradtape.graph.native.fusion import Launch
from gradtape.graph.native.layout import Buffer, View, contiguous
from gradtape.graph.native.lowering import lower
from gradtape.graph.native.machine import compile_kernels
from gradtape.graph.native.memory import plan_arena
from gradtape.graph.native.schedule import Outside, Schedule
from gradtape.graph.native.sharing import Sharing
from gradtape.graph.native.workspace import Workspace, array_like, forms_table, shared_arena
from gradtape.graph.picking import picker
from gradtape.ops import buffers
from gradtape.ops.dispatch import run_kernel
from gradtape.ops.matmul import matmul_into

_WORTH_WAKING = 8  # pieces of work that other threads could take
_WORTH_SPREADING = 2**19  # bytes; more than that moves faster through the caches of several cores
_CALL = 5000  # bytes that can be copied in the time of one small NumPy call
_COPIED = 4096  # bytes; a smaller result that is not in C order is copied out of the arena
_PLACE_BYTES = 16  # an operand's slot and offset
_ROW_BYTES = 32  # a kernel's address, operands, tasks and grain


class _Run(NamedTuple):
    """Some rows of the table of kernels, which take one call."""

    start: int
    stop: int
    parallel: bool


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.spaces: list[Workspace] = []


class _SharedArena(threading.local):
    def __init__(self) -> None:
        self.last_user = [0]


_this_thread = _SharedArena()


class Runner:
    """Call it with a graph's inputs to get the graph's results.

    Slot 0 is the arena. The others are the inputs, the constants, and the outputs.
    """

    def __init__(self, graph: Graph, examples: Sequence[Any]) -> None:
        self._outputs, self._count = len(graph.outputs), len(graph.results)
        graph = lower(graph)
        self._required = list(graph.guards.values())
        self._bound: list[View] = []
        inputs = list(map(self._give_slot, map(_input_view, graph.inputs, examples)))
        self._numbers = {i: x.dtype for i, x in enumerate(graph.inputs) if x.weak}
        numbers = self._numbers.items()
        # Machine code can read a float where it lies, but not a Python int.
        self._conversions = [(i, dtype.type) for i, dtype in numbers if dtype.kind != "f"]
        schedule = Schedule(graph, inputs)
        self._constants = tuple([array for _, array in schedule.constants])
        for view, _ in schedule.constants:
            self._give_slot(view)
        first_output = len(self._bound) + 1
        self._small: list[Any] = []  # the shapes and dtypes of the outputs that have slots
        self._large: list[Any] = []
        self._lay_out_results(schedule.results)

        lasting = [view.buffer for view in schedule.results]
        self._arena_size = plan_arena(schedule.steps, lasting, first_output)
        self._forms = forms_table(self._bound, {i + 1 for i, dtype in numbers if dtype.kind == "f"})
        self._plan = self._link(schedule.steps)
        self._parallel = _is_worth_waking(schedule.steps)
        self._sharing = Sharing()
        self.calls_numpy = any(type(step) is Outside for step in self._plan)
        self._idle = _PerThread()
        self.pays = _pays(graph, schedule.steps)

    def _give_slot(self, view: View) -> View:
        self._bound.append(view)
        view.buffer.slot = len(self._bound)
        return view

    def _lay_out_results(self, results: list[View]) -> None:
        """An output is computed straight into the new array that the caller gets, if it can be."""
        first, outputs = len(self._bound), results[: self._outputs]
        own = [
            view
            for view in outputs
            if _fills_own_buffer(view) and (view.is_contiguous or view.buffer.nbytes >= _COPIED)
        ]
        for view in sorted(own, key=lambda view: view.buffer.nbytes):
            if not view.buffer.slot:
                shape, dtype = view.shape, np.dtype(view.dtype.char)
                self._give_slot(View(view.buffer, dtype, shape, contiguous(shape, dtype.itemsize)))
                is_small = view.buffer.nbytes < buffers.LARGE
                (self._small if is_small else self._large).append((shape, dtype))

        # The position in the slots of each result that is a whole array. The rest are taken.
        whole = {
            i: at
            for i, view in enumerate(outputs)
            if (at := view.buffer.slot - 1) >= 0
            and at not in self._numbers
            and view.is_same(self._bound[at])
        }
        self._pick = picker([whole.get(i, -1) for i in range(len(results))])
        self._taken = [(i, view) for i, view in enumerate(results) if i not in whole]
        users = collections.Counter([view.buffer for view in outputs])
        self.unshared = {i for i in whole if whole[i] >= first and users[outputs[i].buffer] == 1}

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
            operands += _PLACE_BYTES * len(views)
        self._table = np.array(rows, np.int64)

        plan: list[_Run | Outside] = []
        row = self._table.ctypes.data
        for kind, group in itertools.groupby(steps, type):
            members: list[Any] = list(group)
            if kind is Launch:
                start, row = row, row + _ROW_BYTES * len(members)
                plan.append(_Run(start, row, any(x.tasks > x.grain for x in members)))
            else:
                plan += members
        return plan

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs as arrays, followed by the guards as Python numbers."""
        idle = self._idle.spaces
        space = idle.pop() if idle else self._workspace()
        space.last_user[0] = space.slots
        if self._conversions:
            inputs = list(inputs)
            for i, convert in self._conversions:
                inputs[i] = convert(inputs[i])
        arrays = (*inputs, *self._constants, *space.outputs())
        if self._large:
            arrays += tuple(itertools.starmap(buffers.empty, self._large))
        if (
            self._parallel
            or self.calls_numpy
            or runtime.bind_and_run(id(arrays), space.plan, None) >= 0
        ):
            run = functools.partial(self._run_with_care, space, arrays)
            arrays = self._sharing.run(run) if self._parallel else run(None)
        results = list(self._pick(arrays or (None,)))
        for i, take in space.takers:
            results[i] = take(arrays)
        if space.last_user[0] != space.slots and space.takers:
            # A signal handler ran other code in the arena before the results were out of it.
            idle.append(self._workspace(private=True))
            return self(inputs)
        idle.append(space)
        if not self._required:
            return results
        if results[self._count :] != self._required:
            raise Mismatch("a value was out of range")
        return results[: self._count]

    def _workspace(self, private: bool = False) -> Workspace:
        # Where NumPy has a part, the first call only binds the arrays.
        rows = (0, 0) if self.calls_numpy or not self._plan else self._plan[0][:2]
        # Machine code runs to its end with nothing in between, so all of it can share one arena.
        private = private or self.calls_numpy
        arena = (buffers.aligned_bytes if private else shared_arena)(self._arena_size)
        space = Workspace(arena, self._forms, len(self._bound), rows, self._small)
        if not private:
            space.last_user = _this_thread.last_user
        space.takers = [(i, space.taker(view, i >= self._outputs)) for i, view in self._taken]
        return space

    def _run_with_care(
        self, space: Workspace, arrays: tuple[Any, ...], job: int | None
    ) -> tuple[Any, ...]:
        """Run with workers, with NumPy's kernels, or on inputs that first have to be copied."""
        if job and not self.calls_numpy:
            runtime.workers.wake()
        if runtime.bind_and_run(id(arrays), space.plan, job) >= 0:
            arrays = tuple(map(array_like, arrays, self._bound))
            if runtime.bind_and_run(id(arrays), space.plan, job) >= 0:
                raise Mismatch("an input could not be laid out for the machine code")
        if self.calls_numpy:
            self._alternate(space, arrays, job)
        return arrays

    @np.errstate(all="ignore")
    def _alternate(self, space: Workspace, arrays: tuple[Any, ...], job: int | None) -> None:
        for step in self._plan:
            if isinstance(step, Outside):
                if job and step.wants_cores:
                    runtime.workers.rest()
                _call_kernel(step, [space.array(view, arrays) for view in step.views])
            else:
                if job and step.parallel:
                    runtime.workers.wake()
                runtime.run(space.slots, step.start, step.stop, job)


def _input_view(value: Value, example: Any) -> View:
    """An input is read where it lies, so the code is fitted to the layout of the example."""
    dtype = np.dtype(value.dtype.char)
    strides = example.strides if value.shape else ()
    if not value.size or any(n % dtype.itemsize for n in strides):
        strides = contiguous(value.shape, dtype.itemsize)
    return View(Buffer(0), dtype, value.shape, strides)


def _fills_own_buffer(view: View) -> bool:
    return (
        view.buffer.slot == 0 and view.buffer.nbytes == math.prod(view.shape) * view.dtype.itemsize
    )


def _is_worth_waking(steps: list[Launch | Outside]) -> bool:
    """Whether other threads could take over enough arithmetic, or enough traffic with memory."""
    shared = [step for step in steps if type(step) is Launch and step.tasks > step.grain]
    pieces = sum([step.tasks // step.grain - 1 for step in shared])
    nbytes = sum([view.nbytes for step in shared for view in step.views])
    return pieces >= _WORTH_WAKING or nbytes >= _WORTH_SPREADING


def _pays(graph: Graph, steps: list[Launch | Outside]) -> bool:
    """Whether this beats plain NumPy, given what it costs to call NumPy's kernels from here."""
    outside = [step.node for step in steps if isinstance(step, Outside)]
    copying = [
        x for x in outside if x.op.name != "MatMul" and not isinstance(x.op.kernel, np.ufunc)
    ]
    loss = 10 * _CALL * len(outside) + sum(x.nbytes for node in copying for x in node.outputs)
    fused = sum(x.buffer.nbytes for step in steps if isinstance(step, Launch) for x in step.views)
    return _CALL * (len(graph.nodes) - len(outside)) + fused // 2 >= loss


def _call_kernel(step: Outside, arrays: list[Any]) -> None:
    node = step.node
    inputs = [
        array if not x.weak else array.item() if x.constant is None else x.constant
        for x, array in zip(node.inputs, arrays, strict=False)
    ]
    outputs = arrays[len(inputs) :]
    if node.op.foreign:  # a user's code may keep what it gets, and the arena is overwritten
        inputs = [x.copy() if type(x) is np.ndarray else x for x in inputs]
    if node.op.name == "MatMul":
        matmul_into(*inputs, *outputs)
    elif isinstance(node.op.kernel, np.ufunc) and node.op.large_kernel and step.wants_cores:
        node.op.large_kernel(*inputs, out=outputs[0])
    elif isinstance(node.op.kernel, np.ufunc):
        node.op.kernel(*inputs, out=tuple(outputs))
    else:
        results = run_kernel(node.op, inputs, node.attrs)
        results = results if isinstance(results, tuple) else [results]
        for output, result in zip(outputs, results, strict=True):
            output[...] = expect(result, output.shape, output.dtype)
