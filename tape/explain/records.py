"""A tape's records with numbers and names: `tape.operations` and `print(tape)`."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradtape.explain import text
from gradtape.explain.names import SourceLine, users_frame
from gradtape.explain.notes import Notes
from gradtape.ops.op import Array, Attrs, Shape
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import NO_ID, Tensor, read_only
from gradtape.tape import LEAF, Tape

DEEP = 4  # enough for `model.layers[0].weight`


@dataclass(frozen=True, eq=False)
class Value:
    """An operand or result of a record."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    array: Array  # read-only, or None if the tape did not keep it
    id: int  # of the tracked tensor, or NO_ID for a constant

    @property
    def is_literal(self) -> bool:
        """Whether this is a constant number, which goes by its digits."""
        return self.id == NO_ID and self.array is not None and self.name == text.brief(self.array)

    def describe(self) -> str:
        """The elements if they are few, else the shape and range."""
        if self.array is None:
            return f"<{text.shape_text(self.shape)}, not kept>"
        return text.brief(self.array)

    def __repr__(self) -> str:
        return f"{self.name} = {self.describe()}"


@dataclass(frozen=True, eq=False)
class Record:
    """One op on a tape. Records are numbered from 0, in the order in which they ran."""

    number: int
    op_name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Attrs
    line: SourceLine | None  # known to debug tapes only
    stored: ForwardOperation = field(repr=False)  # as the tape holds it

    @property
    def call(self) -> str:
        """Such as `Sum(x, axis=(0,))`."""
        settings = [
            f"{key}={_setting(value)}"
            for key, value in self.attrs.items()
            if value is not False and value is not None and not callable(value)
        ]
        return f"{self.op_name}({', '.join([x.name for x in self.inputs] + settings)})"

    @property
    def equation(self) -> str:
        """Such as `y = Multiply(a, b)`."""
        return f"{', '.join(x.name for x in self.outputs)} = {self.call}"

    def __repr__(self) -> str:
        return f"#{self.number} {self.equation} = {', '.join(x.describe() for x in self.outputs)}"


def _setting(value: Any) -> str:
    if isinstance(value, slice):
        bounds = [value.start, value.stop, *([] if value.step is None else [value.step])]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if type(value) is tuple:
        return f"({', '.join(map(_setting, value))}{',' * (len(value) == 1)})"
    if isinstance(value, np.ndarray):
        return text.brief(value)
    shown = " ".join((str(value) if isinstance(value, np.dtype) else repr(value)).split())
    return shown if len(shown) <= 40 else shown[:37] + "..."


class Listing:
    """A tape as it stands now, with a name for every value. `known` are tensors at hand."""

    def __init__(self, tape: Tape, known: Iterable[Tensor] = ()) -> None:
        producers = tape.producers.copy()
        stored = {op.output_ids[0]: op for op in producers.values() if op is not LEAF}
        self._notes = notes = _gather_notes(tape, stored.values(), known)
        self._name_counts: Counter[str] = Counter()
        self._unnamed = {prefix: itertools.count() for prefix in ("in", "const", "mask")}
        self._constant_names: dict[tuple[Any, ...], str] = {}

        self.values: dict[int, Value] = {}  # the tracked ones, by id
        self._leaf_ids = {tensor_id for tensor_id, op in producers.items() if op is LEAF}
        self.records = [self._record(number, op) for number, op in enumerate(stored.values())]
        for tensor_id in sorted(self._leaf_ids & notes.arrays.keys()):  # those that no op read
            self._tracked(tensor_id, notes.arrays[tensor_id])
        self.watched = [x for x in self.values.values() if x.id in self._leaf_ids]

    def _record(self, number: int, op: ForwardOperation) -> Record:
        call = self._notes.calls.get(op.output_ids[0])
        inputs = []
        for i, tensor_id in enumerate(op.input_ids):
            array = call.inputs[i] if call else op.inputs[i]
            if tensor_id in self.values or tensor_id in self._leaf_ids:
                inputs.append(self._tracked(tensor_id, array))
            else:
                name = (call and call.input_names[i]) or self._notes.names.get(tensor_id)
                if not name and (stopped := self.stopped_value(tensor_id)):
                    name = f"stop_gradient({stopped.name})"
                inputs.append(self._constant(name, array))
        outputs = [
            self._tracked(tensor_id, array, f"t{number}" + f"_{i}" * (len(op.outputs) > 1))
            for i, (tensor_id, array) in enumerate(zip(op.output_ids, op.outputs, strict=True))
        ]
        line = call.line if call else None
        return Record(number, op.op_name, tuple(inputs), tuple(outputs), op.attrs, line, op)

    def stopped_value(self, tensor_id: int) -> Value | None:
        """The tracked value that a constant is a copy of, if it came from `stop_gradient`."""
        return self.values.get(self._notes.stopped.get(tensor_id, NO_ID))

    def _tracked(self, tensor_id: int, array: Array, default_name: str = "") -> Value:
        if tensor_id not in self.values:
            name = self._notes.names.get(tensor_id) or default_name or self._invent("in")
            array = self._notes.arrays.get(tensor_id, array)
            self.values[tensor_id] = _value(self._unique(name), array, tensor_id)
        return self.values[tensor_id]

    def _constant(self, name: str | None, array: Array) -> Value:
        prefix = "mask" if getattr(array, "dtype", None) == np.bool_ else "const"
        if not _is_at_hand(array):
            return _value(self._unique(name or self._invent(prefix)), array, NO_ID)
        if name is None and np.ndim(array) == 0:
            return _value(text.brief(array), array, NO_ID)
        # Equal constants share a name, and one that was refilled between two ops gets another.
        key = name, array.shape, array.dtype, hash(array.tobytes())
        if key not in self._constant_names:
            self._constant_names[key] = self._unique(name or self._invent(prefix))
        return _value(self._constant_names[key], array, NO_ID)

    def _invent(self, prefix: str) -> str:
        return f"{prefix}{next(self._unnamed[prefix])}"

    def _unique(self, name: str) -> str:
        """A loop binds one name many times: `h`, then `h'2`, then `h'3`."""
        self._name_counts[name] += 1
        count = self._name_counts[name]
        return name if count == 1 else f"{name}'{count}"

    def __str__(self) -> str:
        def row(number: str, what: str, values: Iterable[Value], place: str = "") -> list[str]:
            types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in values)
            return [number, what, types, ", ".join(map(_elements, values)), place]

        constants = {
            x.name: x
            for record in self.records
            for x in record.inputs
            if x.id == NO_ID and not x.is_literal
        }
        rows = [row("", f"{x.name} (watched)", [x]) for x in self.watched]
        rows += [row("", f"{x.name} (constant)", [x]) for x in constants.values()]
        rows += [
            row(
                f"#{each.number}", each.equation, each.outputs, each.line.place if each.line else ""
            )
            for each in self.records
        ]
        heading = f"GradientTape with {text.counted(len(self.records), 'record')}"
        return f"{heading}\n{text.table(rows, '><<<<')}" if rows else heading


def _gather_notes(tape: Tape, stored: Iterable[ForwardOperation], known: Iterable[Tensor]) -> Notes:
    notes = getattr(tape, "notes", Notes()).copy()
    frame = users_frame()
    notes.look_around(tape, frame, DEEP)
    if frame.f_back:  # a function that shows a tape seldom has names for all that is on it
        notes.look_around(tape, users_frame(frame.f_back), DEEP)
    for variable, ids in tape.variables.items():
        if variable.name:
            notes.names.update(dict.fromkeys(ids, str(variable.name)))
    notes.arrays.update({x.id: x._value for x in (*tape.variables, *known)})
    for op in stored:
        for tensor_id, array in zip(
            op.input_ids + op.output_ids, op.inputs + op.outputs, strict=True
        ):
            if tensor_id != NO_ID and _is_at_hand(array):
                notes.arrays.setdefault(tensor_id, array)
    return notes


def _is_at_hand(array: Array) -> bool:
    """False for a value that was not saved, or that stands for each example of a `vmap`."""
    return isinstance(array, np.ndarray | np.generic | int | float | complex)


def _value(name: str, array: Array, tensor_id: int) -> Value:
    if not _is_at_hand(array):
        return Value(name, array.shape, array.dtype, None, tensor_id)
    array = read_only(np.asarray(array))
    return Value(name, array.shape, array.dtype, array, tensor_id)


def _elements(x: Value) -> str:
    if x.array is None:
        return "(not kept)"
    return text.in_full(x.array) if x.array.size <= text.SMALL else ", ".join(text.summary(x.array))
