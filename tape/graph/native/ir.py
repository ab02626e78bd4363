"""A small writer of LLVM's text form, in which vector arithmetic reads like Python.

All names are numbered here and all constants are written from numbers, so the text never
contains anything that a user wrote.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

FLOAT32, FLOAT64, BOOL, INT32, INT64 = map(np.dtype, ("f4", "f8", "?", "i4", "i8"))
TYPES = {FLOAT32: "float", FLOAT64: "double", BOOL: "i1", INT32: "i32", INT64: "i64"}
DType = np.dtype[Any]


class Code:
    """The body of one kernel. Scalar integers and pointers are plain strings, such as "%v3"."""

    def __init__(self) -> None:
        self.lines: list[str] = ["start:"]
        self.declarations: set[str] = set()
        self._block, self._count = "start", 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        self._count += 1
        self.lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Call one of LLVM's intrinsics with (type, value) pairs."""
        self.declarations.add(
            f"declare {result} @llvm.{name}({', '.join(t for t, _ in arguments)})"
        )
        return self.emit(f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})")

    def least(self, a: str | int, b: str | int) -> str | int:
        """The smaller of two integers."""
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.call("i64", "smin.i64", ("i64", str(a)), ("i64", str(b)))

    def digits(self, number: str | int, counts: Sequence[int]) -> list[Any]:
        """The indices that a flat index stands for, in an array whose shape is `counts`."""
        digits: list[Any] = []
        for count in reversed(counts):
            digits.append(self.emit(f"urem i64 {number}, {count}") if count > 1 else 0)
            number = self.emit(f"udiv i64 {number}, {count}") if count > 1 else number
        return digits[::-1]

    def share(self, index: str | int, each: int, length: int) -> tuple[Any, Any]:
        """The start and stop of one part of `range(length)`, cut into parts of `each`."""
        if each >= length:
            return 0, length
        start = self.emit(f"mul i64 {index}, {each}")
        return start, self.least(self.emit(f"add i64 {start}, {each}"), length)

    def moved_back(self, index: str | int, each: int, length: int) -> str | int:
        """The start of such a part, if the last overlaps the one before instead of being short."""
        start = index * each if isinstance(index, int) else self.emit(f"mul i64 {index}, {each}")
        return self.least(start, length - each) if length % each else start

    def scratch(self, nbytes: int) -> str:
        """Some memory on the stack of the thread that runs the kernel."""
        name = self._fresh("%s")
        self.lines[0] += f" {name} = alloca [{nbytes} x i8], align 64"
        return name

    def prefetch(self, pointer: str) -> None:
        """Ask for a line of memory ahead of its use. Any address will do: nothing is read."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """Code that runs if a scalar is true."""
        then, after = self._fresh("then"), self._fresh("after")
        self._branch(condition, then, after)
        self._begin(then)
        yield
        self.lines.append(f"br label %{after}")
        self._begin(after)

    def advance(self, pointer: str, index: str | int, stride: int = 1) -> str:
        """A pointer moved on by `index * stride` bytes."""
        if not stride or index == 0:
            return pointer
        step = index * stride if isinstance(index, int) else self.emit(f"mul i64 {index}, {stride}")
        return self.emit(f"getelementptr i8, ptr {pointer}, i64 {step}")

    def advance_each(self, pointers: list[str], index: Any, strides: Iterable[int]) -> list[str]:
        """Some pointers, each moved on by `index` of its own stride."""
        return [self.advance(x, index, step) for x, step in zip(pointers, strides, strict=True)]

    def operand(self, number: int) -> str:
        """A kernel's operand: its table gives a slot, which holds an address, and an offset."""
        slot, offset = (
            self.emit(f"load i64, ptr {self.advance('%operands', 2 * number + i, 8)}")
            for i in (0, 1)
        )
        return self.advance(self.emit(f"load ptr, ptr {self.advance('%slots', slot, 8)}"), offset)

    def _branch(self, condition: str, if_true: str, if_false: str) -> None:
        self.lines.append(f"br i1 {condition}, label %{if_true}, label %{if_false}")

    def _begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def loop(
        self,
        start: str | int,
        stop: str | int,
        step: int = 1,
        carried: list["Vector"] | None = None,
        maybe_empty: bool = False,
    ) -> Iterator[str | int]:
        """A loop over `range(start, stop, step)`. The body may replace the entries of `carried`."""
        if isinstance(start, int) and isinstance(stop, int):
            maybe_empty = start >= stop
            if 0 < stop - start <= step:
                yield start
                return
        carried = [] if carried is None else carried
        before, body, after = self._block, self._fresh("body"), self._fresh("after")
        if maybe_empty:
            self._branch(self.emit(f"icmp slt i64 {start}, {stop}"), body, after)
        else:
            self.lines.append(f"br label %{body}")
        self._begin(body)
        place, index, first = len(self.lines), self._fresh("%i"), list(carried)
        carried[:] = merged = [Vector(self, self._fresh("%c"), x.dtype, x.lanes) for x in first]
        yield index
        # Frozen, the index is hidden from LLVM's loop passes, which take long and gain nothing.
        following = self.emit(f"freeze i64 {self.emit(f'add i64 {index}, {step}')}")
        self._branch(self.emit(f"icmp slt i64 {following}, {stop}"), body, after)
        joins = [
            f"phi {x.type} [{x.name}, %{before}], [{y.name}, %{self._block}]"
            for x, y in zip(first, carried, strict=True)
        ]
        self.lines[place:place] = [
            f"{index} = phi i64 [{start}, %{before}], [{following}, %{self._block}]",
            *[f"{x.name} = {join}" for x, join in zip(merged, joins, strict=True)],
        ]
        self._begin(after)
        if maybe_empty:
            carried[:] = [x.like(join) for x, join in zip(first, joins, strict=True)]

    def rarely(self, lanes: "Vector", usual: "Vector", compute: Any) -> "Vector":
        """`compute()` in the lanes that are true, else `usual`; computed only if there are any."""
        bits = self.emit(f"bitcast {lanes} to i{lanes.lanes}")
        some = self.emit(f"icmp ne i{lanes.lanes} {bits}, 0")
        before, rare, after = self._block, self._fresh("rare"), self._fresh("after")
        self._branch(some, rare, after)
        self._begin(rare)
        other = lanes.select(compute(), usual)
        self.lines.append(f"br label %{after}")
        self._begin(after)
        return usual.like(f"phi {usual.type} [{usual.name}, %{before}], [{other.name}, %{rare}]")

    def constant(self, number: Any, dtype: DType, lanes: int) -> "Vector":
        """A vector with this number in each lane."""
        with np.errstate(all="ignore"):
            number = np.asarray(number).astype(dtype).item()
        text = f"0x{struct.pack('>d', number).hex()}" if dtype.kind == "f" else int(number)
        return Vector(self, f"splat ({TYPES[dtype]} {text})", dtype, lanes)

    def splat(self, scalar: str, dtype: DType, lanes: int) -> "Vector":
        """A vector with this scalar in each lane."""
        one = self.emit(
            f"insertelement <1 x {TYPES[dtype]}> poison, {TYPES[dtype]} {scalar}, i64 0"
        )
        return Vector(self, one, dtype, 1).shuffled([0] * lanes)

    def counting(self, lanes: int, step: int = 1) -> "Vector":
        """The integers 0, step, 2 * step and so on."""
        return Vector(self, f"<{', '.join(f'i64 {i * step}' for i in range(lanes))}>", INT64, lanes)

    def load(
        self,
        pointer: str,
        dtype: DType,
        stride: int,
        lanes: int,
        count: int,
        mask: "Vector | None" = None,
    ) -> "Vector":
        """Read `count` elements that are `stride` bytes apart. Nothing beyond them is read."""
        element = "i8" if dtype == BOOL else TYPES[dtype]
        count = lanes if mask else 1 if stride == 0 else count
        kind = f"<{count} x {element}>"
        if mask:
            if stride == dtype.itemsize:
                name, place = "masked.load", ("ptr", pointer)
            else:
                places = self.emit(
                    f"getelementptr i8, ptr {pointer}, {self.counting(lanes, stride)}"
                )
                name, place = "masked.gather", (f"<{lanes} x ptr>", places)
            suffix = f"{_suffix(dtype, lanes)}.{'p0' if place[0] == 'ptr' else f'v{lanes}p0'}"
            value = self.call(
                kind,
                f"{name}.{suffix}",
                place,
                ("i32", "1"),
                (mask.type, mask.name),
                (kind, "zeroinitializer"),
            )
        elif count == 1 or stride == dtype.itemsize:
            value = self.emit(f"load {kind}, ptr {pointer}, align 1")
        elif abs(stride) in (dtype.itemsize, 2 * dtype.itemsize):
            # Two vectors cover the first element to the last, and a shuffle picks from them.
            step = abs(stride) // dtype.itemsize
            low = self.advance(pointer, count - 1, min(stride, 0))
            high = self.advance(low, count - 1, abs(stride) - dtype.itemsize)
            a, b = (self.emit(f"load {kind}, ptr {x}, align 1") for x in (low, high))
            order = [i + (i >= count) for i in range(0, step * count, step)]
            picks = _picks(order if stride > 0 else order[::-1])
            value = self.emit(f"shufflevector {kind} {a}, {kind} {b}, {picks}")
        else:
            value = "poison"
            for lane in range(count):
                one = self.emit(
                    f"load {element}, ptr {self.advance(pointer, lane, stride)}, align 1"
                )
                value = self.emit(f"insertelement {kind} {value}, {element} {one}, i64 {lane}")
        if dtype == BOOL:
            value = self.emit(f"icmp ne {kind} {value}, zeroinitializer")
        # Spare lanes repeat the last element, so that they hold nothing slow or alarming.
        return Vector(self, value, dtype, count).shuffled([min(i, count - 1) for i in range(lanes)])

    def store(self, value: "Vector", pointer: str, stride: int, count: int) -> None:
        """Write the first `count` lanes, `stride` bytes apart."""
        if count > 1 and stride != value.dtype.itemsize:
            for lane in range(count):
                self.store(value.shuffled([lane]), self.advance(pointer, lane, stride), stride, 1)
            return
        text = str(value.shuffled(range(count)))
        if value.dtype == BOOL:
            text = f"<{count} x i8> {self.emit(f'zext {text} to <{count} x i8>')}"
        self.lines.append(f"store {text}, ptr {pointer}, align 1")


def _picks(order: Sequence[int]) -> str:
    return f"<{len(order)} x i32> <{', '.join(f'i32 {i}' for i in order)}>"


def _suffix(dtype: DType, lanes: int) -> str:
    return f"v{lanes}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def _arithmetic(for_floats: str, for_integers: str, reflected: bool = False) -> Any:
    def method(self: "Vector", other: Any) -> "Vector":
        a, b = (self.match(other), self) if reflected else (self, self.match(other))
        return self.like(f"{for_floats if self.dtype.kind == 'f' else for_integers} {a}, {b.name}")

    return method


def _comparison(for_floats: str, for_integers: str) -> Any:
    def method(self: "Vector", other: Any) -> "Vector":
        test = f"fcmp {for_floats}" if self.dtype.kind == "f" else f"icmp {for_integers}"
        return self.like(f"{test} {self}, {self.match(other).name}", BOOL)

    return method


class Vector:
    """A value in a vector register. Its operators write instructions, with strict rounding."""

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = f"<{lanes} x {TYPES[dtype]}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, instruction: str, dtype: DType | None = None) -> "Vector":
        """The result of an instruction, with as many lanes as this."""
        return Vector(
            self.code,
            self.code.emit(instruction),
            self.dtype if dtype is None else dtype,
            self.lanes,
        )

    def match(self, other: Any) -> "Vector":
        """Another vector as it is, or a number as a vector like this."""
        return (
            other
            if isinstance(other, Vector)
            else self.code.constant(other, self.dtype, self.lanes)
        )

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    within = _comparison("", "ult")  # whether an integer is in `range(other)`
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> Any:
        return self.like(f"fneg {self}") if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs") if self.dtype.kind == "f" else (self < 0).select(-self, self)

    def select(self, if_true: Any, if_false: Any) -> "Vector":
        """For a vector of booleans: one value or the other in each lane."""
        model = if_true if isinstance(if_true, Vector) else if_false
        return model.like(f"select {self}, {model.match(if_true)}, {model.match(if_false)}")

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        """One of LLVM's functions of floats, such as sqrt or fma."""
        arguments = [(self.type, self.match(x).name) for x in (self, *others)]
        result = self.code.call(self.type, f"{name}.{_suffix(self.dtype, self.lanes)}", *arguments)
        return Vector(self.code, result, self.dtype, self.lanes)

    def times_plus(self, factor: Any, addend: Any) -> "Vector":
        """`self * factor + addend`, in one instruction where the processor has one."""
        return self.intrinsic("fmuladd", factor, addend)

    def shuffled(self, order: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """The lanes at these positions. Those of another vector count on from this one's."""
        if list(order) == list(range(self.lanes)):
            return self
        second = other or f"{self.type} poison"
        result = self.code.emit(f"shufflevector {self}, {second}, {_picks(order)}")
        return Vector(self.code, result, self.dtype, len(order))

    def as_bits(self) -> "Vector":
        """Floats as the integers with the same bits, or the other way round."""
        other = np.dtype(f"{'i' if self.dtype.kind == 'f' else 'f'}{self.dtype.itemsize}")
        return self.like(f"bitcast {self} to <{self.lanes} x {TYPES[other]}>", other)

    def cast(self, dtype: DType) -> "Vector":
        """As `astype` does, except from floats to integers."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)  # type: ignore[no-any-return]
        if self.dtype == BOOL:
            return self.select(self.code.constant(1, dtype, self.lanes), 0)
        wider = dtype.itemsize > self.dtype.itemsize
        how = {"ff": ("fptrunc", "fpext"), "ii": ("trunc", "sext"), "if": ("sitofp", "sitofp")}
        return self.like(
            f"{how[self.dtype.kind + dtype.kind][wider]} {self} to <{self.lanes} x {TYPES[dtype]}>",
            dtype,
        )
