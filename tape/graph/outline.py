"""What tells one kind of tape from another: its outline, and within that its structure."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from gradtape.graph.picking import picker
from gradtape.ops.op import OPS
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor
from gradtape.plan import Work
from gradtape.tape import Tape

if TYPE_CHECKING:
    from gradtape.graph.program import Program

Producers = dict[int, ForwardOperation]
form_of = attrgetter("shape", "dtype")
_NUMBER_TYPES = frozenset(PYTHON_NUMBERS)


class BackwardPass(NamedTuple):
    """One backward pass that is to be compiled."""

    tape: Tape
    producers: Producers  # the tape's records, as they were when it was recognised
    values: list[Any]  # the inputs of all those records, then their outputs, then the seeds
    targets: list[Tensor]
    sources: list[Tensor]
    seeds: list[Tensor]
    given: bool  # whether the seeds are more than ones
    work: Work | None  # what replaces the tape's own sweep


class Structure:
    """One kind of tape: its ops, wiring, shapes, dtypes and attrs."""

    def __init__(self, attrs: Any, wait: int, sightings: int = 0) -> None:
        self.attrs = attrs
        self.sightings, self.wait, self.failures = sightings, wait, 0
        self.countdown = wait - sightings  # sightings until it is compiled
        self.connected: list[bool] = []  # which sources get a gradient from the compiled pass
        self.compiled: tuple[Program, Callable[[Any], Any]] | None = None

    def is_due(self) -> bool:
        """Count a sighting that no program served. True if it is time to compile one."""
        if self.compiled:
            return False
        self.countdown -= 1
        return self.countdown == 0

    def back_off(self) -> None:
        """Drop the program, and wait longer than last time before compiling another."""
        self.compiled, self.failures = None, 0
        self.countdown = self.wait = 4 * self.wait


class Outline:
    """The ops and wiring of a tape, and where to look for the rest of its structure.

    A tape's values are laid out in one list: all inputs, then all outputs, then the seeds.
    """

    def __init__(
        self, producers: Producers, wiring: Sequence[int | None], values: list[Any]
    ) -> None:
        records = list(producers.values())
        readers = [op for op in records for _ in op.inputs]
        makers = [op for op in records for _ in op.outputs]
        outside = [
            i for i, source in enumerate(wiring) if source is None or not records[source].inputs
        ]
        numbers = {i for i in outside if type(values[i]) in PYTHON_NUMBERS}
        # An exponent is a setting in all but name: x**2 and x**0.5 have little code in common.
        exponents = sorted(i for i in numbers if readers[i].op_name == "Power")
        self.lifted = numbers.difference(exponents)
        # Other shapes follow from those that come from outside.
        unsure = [len(wiring) + i for i, op in enumerate(makers) if _shape_may_differ(op)]
        self._arrays = picker([*[i for i in outside if i not in numbers], *unsure])
        self._numbers, self._exponents = picker(sorted(numbers)), picker(exponents)
        self.custom_calls = [i for i, op in enumerate(records) if op.op_name == "CustomGradient"]
        others = [(i, op) for i, op in enumerate(records) if op.op_name != "CustomGradient"]
        self.attrs = picker([i for i, op in others if op.attrs or _is_foreign(op)])
        self.users_attrs = picker([i for i, op in others if _is_foreign(op)])
        self.structures: OrderedDict[Any, Structure] = OrderedDict()

    def forms(self, values: list[Any]) -> Any:
        """A key for the shapes and dtypes."""
        arrays, numbers = self._arrays(values), self._numbers(values)
        try:
            forms = tuple(map(form_of, arrays))
        except AttributeError:  # a number, where an earlier tape had an array
            return None
        types = tuple(map(type, numbers))
        if not _NUMBER_TYPES.issuperset(types):  # or the other way round
            return None
        return forms, types, repr(self._exponents(values))


def _is_foreign(op: Any) -> bool:
    return bool(op.inputs) and (op.op_name not in OPS or OPS[op.op_name].foreign)


def _shape_may_differ(op: Any) -> bool:
    return _is_foreign(op) or op.op_name == "GetItem" or OPS[op.op_name].kind == "other"
