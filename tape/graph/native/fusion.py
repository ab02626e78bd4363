"""`Loop`: nodes of one shape that run together, so that their values stay in registers."""

import math
from typing import Any, NamedTuple

from gradtape.graph.graph import Value
from gradtape.graph.native.instructions import COSTLY
from gradtape.graph.native.ir import BOOL, FLOAT32, FLOAT64, DType
from gradtape.graph.native.layout import Buffer, View, ceil_div, contiguous, merged_axes
from gradtape.graph.native.loops import Instruction, LoopKernel, Operand, Write
from gradtape.graph.native.machine import Kernel
from gradtape.ops.op import Shape
from gradtape.ops.reductions import reduced_shape

_TASK_WORK = 300_000  # simple operations in one task, which takes some microseconds
_SHARED_WORK = 20_000  # below which one thread does better alone
_MOST_TASKS = 64
_APART = 256  # bytes between the totals of two tasks, so that their threads share no cache line
_LARGE = 40_000  # elements
_LONG, _LONGEST = 32, 96  # nodes in a loop
_STREAMS = 16  # large arrays that one loop reads; they all have to be in memory until it runs
_RUN = 1024  # terms that one float32 total may take before rounding shows


class Launch(NamedTuple):
    """One run of a kernel. Its tasks are independent, and threads take `grain` at a time."""

    kernel: Kernel
    views: list[View]
    tasks: int = 1
    grain: int = 1


class Loop:
    """Collects instructions over one shape. Each method returns an instruction's number."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.registers: dict[Value, int] = {}  # the values that are computed here
        self.first_op: Any = None
        self._body: dict[Instruction, int] = {}
        self._views: dict[View, int] = {}
        self._writes: list[Write] = []

    def is_full(self, next_op: Any) -> bool:
        """Whether to start another loop for the next op.

        A long loop ends where its first op comes round again. An unrolled Python loop so falls
        into equal pieces, which share one kernel.
        """
        length = len(self.registers)
        if len(self._views) >= _STREAMS and math.prod(self.shape) >= _LARGE:
            return True
        return length >= _LONGEST or (length >= _LONG and next_op is self.first_op)

    def compute(self, name: str, dtype: DType, *arguments: Any) -> int:
        """Apply an instruction to earlier ones."""
        return self._body.setdefault(Instruction(name, dtype, arguments), len(self._body))

    def constant(self, number: Any, dtype: DType) -> int:
        """A number. Floats are kept as text, in which NaN equals itself and -0.0 is not 0.0."""
        return self.compute(
            "constant", dtype, float(number).hex() if dtype.kind == "f" else int(number)
        )

    def load(self, view: View) -> int:
        """Read an array, broadcast to the loop's shape."""
        return self.compute("load", view.dtype, self._operand(view.broadcast(self.shape)))

    def placed(self, instruction: int, dtype: DType, shape: Shape, corner: Shape) -> int:
        """An instruction's value within a block of the loop's shape, and zero around it."""
        block = View(Buffer(0), BOOL, shape, (0,) * len(shape)).placed(self.shape, corner)
        inside = self.compute("inside", BOOL, self._operand(block))
        return self.compute("Where", dtype, inside, instruction, self.constant(0, dtype))

    def store(self, instruction: int, view: View, combine: str = "") -> None:
        """Write to an array of the loop's shape, or combine with what it holds."""
        self._writes.append(Write(instruction, self._operand(view), combine))

    def reduce(self, instruction: int, combine: str, axis: Shape, view: View) -> None:
        """Combine along some axes, into a contiguous array."""
        kept = reduced_shape(self.shape, axis)
        spread = view._replace(shape=kept, strides=contiguous(kept, view.dtype.itemsize))
        self._writes.append(
            Write(instruction, self._operand(spread.broadcast(self.shape)), combine, True)
        )

    def _operand(self, view: View) -> int:
        return self._views.setdefault(view, len(self._views))

    def launches(self, divisible: bool = True) -> list[Launch]:
        """The loop as a kernel, followed by any that finish its reductions."""
        if not self._writes:
            return []
        views = list(self._views)
        shape, operands = self._levels(views)
        span = self._span(shape, operands) if divisible else shape[0]
        tasks, finishing = ceil_div(shape[0], span), []
        for write in self._writes:
            if not write.reduces:
                continue
            i = write.operand
            drifts = write.combine == "Add" and _drifts(operands[i], (span, *shape[1:]))
            parts = 1 if operands[i].strides[0] else tasks  # tasks must not share a total
            if drifts or parts > 1:
                result = _as_one_row(views[i])
                views[i], operands[i] = _partial_totals(result, operands[i], parts, widen=drifts)
                finishing += combined_rows(views[i], write.combine, result)
        kernel = LoopKernel(shape, span, tuple(operands), tuple(self._body), tuple(self._writes))
        return [Launch(kernel, views, tasks), *finishing]

    def _levels(self, views: list[View]) -> tuple[Shape, list[Operand]]:
        """The lengths of the fewest nested loops that will do, and each view's way through them."""
        windowed = {
            axis
            for x in views
            for axis, span in enumerate(x.window or ())
            if span != (0, self.shape[axis])
        }
        levels = merged_axes(self.shape, [x.strides for x in views], windowed)
        if len(levels) == 2 and not windowed and _prefers_swapped(views, levels):
            levels.reverse()
        operands = []
        for x in views:
            strides = tuple([x.strides[axis] for _, axis in levels]) or (x.dtype.itemsize,)
            window = x.window and tuple([_window_in(x, *level) for level in levels])
            operands.append(Operand(x.dtype, strides, window or None))
        return tuple([length for length, _ in levels]) or (1,), operands

    def _span(self, shape: Shape, operands: list[Operand]) -> int:
        """How many turns of the outermost level make one task. It is the same on any machine."""
        cost = len(self._writes) + sum(
            [8 if name in COSTLY else 1 for name, _, _ in self._body if name != "constant"]
        )
        work = math.prod(shape[:-1]) * max(shape[-1], 8) * cost
        splits_total = any(not operands[x.operand].strides[0] for x in self._writes)
        if work < _SHARED_WORK * (5 if splits_total else 1):
            return shape[0]
        tasks = min(_MOST_TASKS, 2 * ceil_div(work, 2 * _TASK_WORK))
        unit = 64 if len(shape) == 1 else 1  # whole vectors
        return ceil_div(shape[0], tasks * unit) * unit


def _window_in(x: View, length: int, last_axis: int) -> tuple[int, int]:
    """The window of a level. Only the first of the axes that it merges can have one."""
    inner, axis = 1, last_axis
    while inner * x.shape[axis] < length:
        inner, axis = inner * x.shape[axis], axis - 1
    low, high = x.window[axis]  # type: ignore[index]
    return low * inner, high * inner


def _prefers_swapped(views: list[View], levels: list[tuple[int, int]]) -> bool:
    """Whether only the outer of two levels would read and write whole vectors."""
    outer, inner = (
        all([x.strides[axis] in (0, x.dtype.itemsize) for x in views]) for _, axis in levels
    )
    return outer and not inner


def _drifts(total: Operand, task: Shape) -> bool:
    """Whether a task of this shape adds so many terms to one float32 that rounding shows."""
    terms = math.prod([n for n, stride in zip(task, total.strides, strict=True) if not stride])
    return total.dtype == FLOAT32 and terms > (_RUN if total.strides[-1] else 4 * _RUN)


def _as_one_row(view: View) -> View:
    itemsize = view.dtype.itemsize
    return view._replace(shape=(1, view.nbytes // itemsize), strides=(0, itemsize))


def _partial_totals(result: View, total: Operand, parts: int, widen: bool) -> tuple[View, Operand]:
    """A row of totals for each part, to stand in for a result. `widen` makes them float64."""
    size, dtype = result.shape[1], FLOAT64 if widen else total.dtype
    apart = _APART // dtype.itemsize if parts > 1 else 0
    partial = View.fresh((parts, size + apart), dtype)._replace(shape=(parts, size))
    strides = tuple([2 * stride for stride in total.strides]) if widen else total.strides
    task_stride = partial.strides[0] if parts > 1 else 0
    return partial, Operand(partial.dtype, strides, None, task_stride)


def combined_rows(partial: View, combine: str, result: View) -> list[Launch]:
    """Combine the rows of partial results, and give the total the dtype of the result."""
    loop, result = Loop(partial.shape), _as_one_row(result)
    if partial.shape[0] == 1:
        loop.store(loop.load(partial), result)
        return loop.launches()
    total = result if partial.dtype == result.dtype else View.fresh(result.shape, partial.dtype)
    loop.reduce(loop.load(partial), combine, (0,), total)
    launches = loop.launches(divisible=False)
    return launches if total is result else launches + combined_rows(total, combine, result)
