"""The code that reads whole rows by index, as an embedding does, and adds them back."""

from typing import NamedTuple

from gradtape.graph.native.ir import Code, DType
from gradtape.graph.native.layout import ceil_div
from gradtape.graph.native.machine import VECTOR_BYTES
from gradtape.ops.op import Shape
from gradtape.ops.threads import cores

_TASK_BYTES = 2**16
_MOST_TASKS = 16
_WIDE = 128  # bytes in a row for each task that adds, since each has to look at every index


class RowsKernel(NamedTuple):
    """Its operands are a table, the indices, and the chosen rows. The last two are contiguous."""

    dtype: DType
    table_rows: int
    table_strides: Shape
    width: int
    chosen_rows: int
    adds: bool  # the chosen rows are added to the table, rather than read from it

    @property
    def tasks(self) -> int:
        """Each takes a share of the rows that are written, so no result depends on their number."""
        row_bytes = self.width * self.dtype.itemsize
        most = min(cores(), row_bytes // _WIDE) if self.adds else _MOST_TASKS
        wanted = max(1, min(most, self.chosen_rows * row_bytes // _TASK_BYTES))
        return ceil_div(self._written, ceil_div(self._written, wanted))

    @property
    def _written(self) -> int:
        return self.table_rows if self.adds else self.chosen_rows

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        table, indices, chosen = map(code.operand, range(3))
        with code.loop("%first", "%end") as task:
            start, stop = code.share(task, ceil_div(self._written, self.tasks), self._written)
            with code.loop(*((0, self.chosen_rows) if self.adds else (start, stop))) as i:
                index = code.emit(f"load i64, ptr {code.advance(indices, i, 8)}, align 1")
                # A guard rejects a run with a bad index. Until then, it must stay in the table.
                if self.adds:
                    place, count = (code.emit(f"sub i64 {x}, {start}") for x in (index, stop))
                    with code.only_if(code.emit(f"icmp ult i64 {place}, {count}")):
                        self._move_row(code, table, index, chosen, i)
                else:
                    last = str(self.table_rows - 1)
                    index = code.call("i64", "umin.i64", ("i64", index), ("i64", last))
                    self._move_row(code, table, index, chosen, i)

    def _move_row(self, code: Code, table: str, index: str, chosen: str, i: str | int) -> None:
        itemsize = self.dtype.itemsize
        lanes = min(VECTOR_BYTES // max(itemsize, 4), 1 << (self.width - 1).bit_length())
        whole = self.width - self.width % lanes
        row_step, step = self.table_strides
        ends = [
            code.advance(table, index, row_step),
            code.advance(chosen, i, self.width * itemsize),
        ]
        for start, stop, count in ((0, whole, lanes), (whole, self.width, self.width - whole)):
            if start < stop:
                with code.loop(start, stop, lanes) as column:
                    here, there = code.advance_each(ends, column, (step, itemsize))
                    self._move(code, here, there, lanes, count)

    def _move(self, code: Code, in_table: str, in_chosen: str, lanes: int, count: int) -> None:
        itemsize = self.dtype.itemsize
        value = code.load(in_table, self.dtype, self.table_strides[1], lanes, count)
        if self.adds:
            value = value + code.load(in_chosen, self.dtype, itemsize, lanes, count)
        code.store(value, in_table if self.adds else in_chosen, itemsize, count)
