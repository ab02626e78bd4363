"""The code that reads whole rows by index, as an embedding does, and adds them back."""

from typing import NamedTuple

from gradtape.graph.native.ir import Code, DType
from gradtape.graph.native.machine import VECTOR_BYTES
from gradtape.ops.op import Shape


class RowsKernel(NamedTuple):
    """Its operands are a table, the indices, and the chosen rows. The last two are contiguous."""

    dtype: DType
    table_rows: int
    table_strides: Shape
    width: int
    chosen_rows: int
    adds: bool  # the chosen rows are added to the table, rather than read from it

    def write(self, code: Code) -> None:
        """Write the kernel's code."""
        table, indices, chosen = map(code.operand, range(3))
        itemsize, step = self.dtype.itemsize, self.table_strides[1]
        lanes = VECTOR_BYTES // max(itemsize, 4)
        whole = self.width - self.width % lanes
        with code.loop(0, self.chosen_rows) as i:
            index = code.emit(f"load i64, ptr {code.advance(indices, i, 8)}, align 1")
            # A guard rejects a run with a bad index. Until then, it must stay inside the table.
            index = code.call("i64", "umin.i64", ("i64", index), ("i64", str(self.table_rows - 1)))
            ends = [
                code.advance(table, index, self.table_strides[0]),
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
