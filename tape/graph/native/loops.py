"""The code of a fused loop: read each operand once, compute in registers, and write the results."""

import functools
import math
from typing import Any, NamedTuple

from gradtape.graph.native.instructions import CHAINS, input_dtypes, neutral, vector_code
from gradtape.graph.native.ir import BOOL, INT32, INT64, Code, DType, Vector
from gradtape.graph.native.layout import ceil_div
from gradtape.graph.native.machine import VECTOR_BYTES
from gradtape.ops.op import Shape

_UNCACHED = 2**18  # elements, from which a loop's arrays come from far away
_LONG_ROW, _WORTH_MORE_CODE = 256, 2**15  # elements
_AHEAD = 1536  # bytes to ask for early; the processor by itself stops at the end of each page


class Operand(NamedTuple):
    """How a loop steps through an array."""

    dtype: DType
    strides: Shape  # in bytes, for each level of the loop
    window: tuple[tuple[int, int], ...] | None = None
    task_stride: int = 0  # for partial results: each task has its own


class Instruction(NamedTuple):
    """An op on earlier instructions; "load" of an operand, or "inside" its window; "constant"."""

    name: str
    dtype: DType
    arguments: tuple[Any, ...]


class Write(NamedTuple):
    """Put an instruction's value in an operand, or combine it with what is there."""

    instruction: int
    operand: int
    combine: str = ""  # the name of an instruction
    reduces: bool = False  # the operand starts out neutral, rather than as it is


class LoopKernel(NamedTuple):
    """A nest of loops, the innermost in vectors. Each task takes `span` turns of the outermost."""

    shape: Shape
    span: int
    operands: tuple[Operand, ...]
    body: tuple[Instruction, ...]
    writes: tuple[Write, ...]

    @property
    def lanes(self) -> int:
        widest = max(
            [x.dtype.itemsize for x in self.operands]
            + [x.dtype.itemsize for x in self.body if x.name != "constant"]
        )
        lanes = self._vectors * VECTOR_BYTES // max(widest, 4)
        return min(lanes, 1 << (self.shape[-1] - 1).bit_length())

    @property
    def _vectors(self) -> int:
        """The steps of an exp or a total wait for each other, so several go side by side."""
        is_chain = len(self.body) < 40 and any(x.name in CHAINS for x in self.body)
        is_total = len(self.body) < 8 and any(
            self._is_along(x) and self.operands[x.operand].dtype.kind == "f" for x in self.writes
        )
        is_large = self.shape[-1] >= _LONG_ROW and math.prod(self.shape) >= _WORTH_MORE_CODE
        if is_large and (is_chain or is_total):
            return 2 if VECTOR_BYTES > 32 else 4
        return 2 if is_chain and not any(write.reduces for write in self.writes) else 1

    def _is_along(self, write: Write) -> bool:
        """Whether this is a reduction along the row, which stays in registers until its end."""
        return write.reduces and not self.operands[write.operand].strides[-1]

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        pointers = [code.operand(i) for i in range(len(self.operands))]
        if self.span >= self.shape[0]:
            return self._task(code, pointers, 0, self.shape[0])
        with code.loop("%first", "%end") as task:
            start = code.emit(f"mul i64 {task}, {self.span}")
            stop = code.least(code.emit(f"add i64 {start}, {self.span}"), self.shape[0])
            own = [
                code.advance(p, task, x.task_stride)
                for p, x in zip(pointers, self.operands, strict=True)
            ]
            self._task(code, own, start, stop)

    def _task(self, code: Code, pointers: list[str], start: Any, stop: Any) -> None:
        for write in self.writes:
            if write.reduces and self._revisits(write):
                self._clear(code, write, pointers[write.operand], start, stop)
        self._nest(code, pointers, [], start, stop)

    def _revisits(self, write: Write) -> bool:
        """Whether several rows of the loop go into the same elements of a reduction."""
        return 0 in self.operands[write.operand].strides[:-1]

    def _clear(self, code: Code, write: Write, pointer: str, start: Any, stop: Any) -> None:
        dtype, strides = self.operands[write.operand][:2]
        if strides[0]:  # this task's part of the result
            start, stop = (code.emit(f"mul i64 {x}, {strides[0]}") for x in (start, stop))
        else:
            extents = [n * stride for n, stride in zip(self.shape, strides, strict=True)]
            start, stop = 0, max(dtype.itemsize, *extents)
        lanes = math.gcd(self.lanes, (strides[0] or stop) // dtype.itemsize)
        value = code.constant(neutral(write.combine, dtype), dtype, lanes)
        with code.loop(start, stop, lanes * dtype.itemsize) as offset:
            code.store(value, code.advance(pointer, offset), dtype.itemsize, lanes)

    def _nest(
        self, code: Code, pointers: list[str], indices: list[Any], start: Any, stop: Any
    ) -> None:
        level = len(indices)
        if level == len(self.shape) - 1:
            return self._row(code, pointers, indices, start, stop)
        with code.loop(start, stop) as index:
            moved = self._moved(code, pointers, index, level)
            self._nest(code, moved, [*indices, index], 0, self.shape[level + 1])

    def _moved(self, code: Code, pointers: list[str], index: Any, level: int) -> list[str]:
        """The operands' pointers after so many turns of one level."""
        pairs = zip(pointers, self.operands, strict=True)
        return [code.advance(pointer, index, operand.strides[level]) for pointer, operand in pairs]

    def _row(
        self, code: Code, pointers: list[str], indices: list[Any], start: Any, stop: Any
    ) -> None:
        lanes, length = self.lanes, self.shape[-1]
        along = list(filter(self._is_along, self.writes))
        totals = []
        for write in along:
            dtype = self.operands[write.operand].dtype
            totals.append(code.constant(neutral(write.combine, dtype), dtype, lanes))

        def run(first: Any, end: Any, count: int, masked: bool = True) -> None:
            with code.loop(first, end, lanes, totals, maybe_empty=True) as index:
                here = self._moved(code, pointers, index, level=-1)
                if count == lanes and math.prod(self.shape) > _UNCACHED:
                    for pointer, operand in zip(here, self.operands, strict=True):
                        if 0 not in operand.strides:
                            code.prefetch(code.advance(pointer, _AHEAD))
                values = self._compute(code, here, [*indices, index], count, masked)
                for write in self.writes:
                    value = values[write.instruction].cast(self.operands[write.operand].dtype)
                    if write not in along:
                        self._put(code, write, value, here[write.operand], count)
                        continue
                    i = along.index(write)
                    combined = vector_code(write.combine, totals[i], value)
                    if count != lanes:  # the lanes beyond the row's end keep their totals
                        combined = (code.counting(lanes) < count).select(combined, totals[i])
                    totals[i] = combined

        whole = length - length % lanes
        if indices and (interior := self._interior(code, indices)):
            run(0, interior[0], lanes)
            run(*interior, lanes, masked=False)
            run(interior[1], whole, lanes)
        elif whole:
            run(start, whole if isinstance(stop, int) else code.least(stop, whole), lanes)
        if whole < length:
            run(whole, stop, length - whole)
        for write, total in zip(along, totals, strict=True):
            while (half := total.lanes // 2) > 0:
                low, high = total.shuffled(range(half)), total.shuffled(range(half, 2 * half))
                total = vector_code(write.combine, low, high)
            self._put(code, write, total, pointers[write.operand], 1)

    def _put(self, code: Code, write: Write, value: Vector, pointer: str, count: int) -> None:
        stride = self.operands[write.operand].strides[-1]
        if write.combine and (self._revisits(write) or not write.reduces):
            present = code.load(pointer, value.dtype, stride, value.lanes, count)
            value = vector_code(write.combine, present, value)
        elif write.combine == "Add":
            value = value + 0  # as for NumPy, not even a sum of one term is -0.0
        code.store(value, pointer, stride, count)

    def _compute(
        self, code: Code, pointers: list[str], indices: list[Any], count: int, masked: bool
    ) -> list[Vector]:
        lanes = self.lanes
        values: list[Vector] = []
        inside = functools.cache(lambda window: self._inside(code, window, indices))
        for name, dtype, arguments in self.body:
            if name == "constant":
                number = float.fromhex(arguments[0]) if dtype.kind == "f" else arguments[0]
                value = code.constant(number, dtype, lanes)
            elif name == "inside":
                window = self.operands[arguments[0]].window
                value = inside(window) if masked else code.constant(True, BOOL, lanes)
            elif name == "load":
                operand, pointer = self.operands[arguments[0]], pointers[arguments[0]]
                mask = inside(operand.window) if operand.window and masked else None
                value = code.load(pointer, dtype, operand.strides[-1], lanes, count, mask)
            else:
                wanted = input_dtypes(name, dtype, len(arguments))
                inputs = [values[i].cast(to) for i, to in zip(arguments, wanted, strict=True)]
                value = vector_code(name, *inputs)
            values.append(value)
        return values

    def _interior(self, code: Code, indices: list[Any]) -> tuple[str, int] | None:
        """The whole vectors of a row that are inside all windows, and so need no masks."""
        windows, lanes = [x.window for x in self.operands if x.window], self.lanes
        if not windows:
            return None
        *outer, (low, high) = [
            (max([low for low, _ in level]), min([high for _, high in level]))
            for level in zip(*windows, strict=True)
        ]
        first, end = ceil_div(low, lanes) * lanes, high // lanes * lanes
        if end - first < 2 * lanes:
            return None
        start = str(first)
        for index, (low, high) in zip(indices, outer, strict=True):
            row = code.emit(
                f"icmp ult i64 {code.emit(f'sub i64 {index}, {low}')}, {max(high - low, 0)}"
            )
            start = code.emit(f"select i1 {row}, i64 {start}, i64 {end}")
        return start, end

    def _inside(
        self, code: Code, window: tuple[tuple[int, int], ...], indices: list[Any]
    ) -> Vector:
        """Which lanes fall within an operand's window."""
        *outer, (low, high) = window
        lanes = self.lanes
        dtype = INT32 if 8 * lanes > VECTOR_BYTES and self.shape[-1] < 2**30 else INT64
        end = code.constant(high, dtype, 1)  # or 0, if the whole row is outside
        for index, (start, stop), length in zip(indices, outer, self.shape, strict=False):
            if (start, stop) != (0, length):
                end = (code.splat(index, INT64, 1) - start).within(stop - start).select(end, 0)
        first = code.splat(indices[-1], INT64, 1).cast(dtype).shuffled([0] * lanes)
        position = first + code.counting(lanes).cast(dtype)
        inside: Any = position < end.shuffled([0] * lanes)
        return inside & (position > low - 1) if low else inside  # type: ignore[no-any-return]
