"""Hot tapes: compile the backward pass of a tape that keeps repeating.

The forward pass is real Python every time, so nothing can go stale. Two tapes with the same
structure have the same backward pass, and differ only in the values that it reads.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, count
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any

from gradtape.discarded import OBSERVERS
from gradtape.graph.picking import picker
from gradtape.ops.listeners import current
from gradtape.ops.op import OPS
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, wrap
from gradtape.plan import Work
from gradtape.settings import settings
from gradtape.tape import Tape

if TYPE_CHECKING:
    from gradtape.graph.hot_ops import HotOps
    from gradtape.graph.program import Program

REPEATS = 8  # sightings of a structure before it is compiled
_LONGEST = 100_000  # records
_OUTLINES, _FORMS, _PROGRAMS = 64, 16, 12  # how many of each are remembered
_PATIENCE = 32  # new structures in a row, after which only one tape in _GLANCE is examined
_GLANCE = 7

Gradients = list[Tensor | None]
Producers = dict[int, ForwardOperation]
_COLUMNS = list(map(itemgetter, range(5)))
_NUMBER_TYPES = frozenset(PYTHON_NUMBERS)
_form_of = attrgetter("shape", "dtype")


class Structure:
    """One kind of tape: its ops, wiring, shapes, dtypes and attrs."""

    def __init__(self, attrs: Any) -> None:
        self.attrs = attrs
        self.countdown = self.wait = REPEATS
        self.failures = 0
        self.connected: list[bool] = []  # which sources get a gradient from the compiled pass
        self.compiled: tuple[Program, Callable[[Any], Any]] | None = None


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
        self.attrs = picker([i for i, op in enumerate(records) if op.attrs or _is_foreign(op)])
        self.users_attrs = picker([i for i, op in enumerate(records) if _is_foreign(op)])
        self.structures: OrderedDict[Any, Structure] = OrderedDict()

    def forms(self, values: list[Any]) -> Any:
        """A key for the shapes and dtypes."""
        arrays, numbers = self._arrays(values), self._numbers(values)
        try:
            forms = tuple(map(_form_of, arrays))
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


class HotTapes:
    """The structures that have been seen lately."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ops: HotOps | None = None  # loaded with the first machine code
        self.clear()

    def clear(self) -> None:
        """Forget them all."""
        self._outlines: OrderedDict[Any, Outline] = OrderedDict()
        self._compiled: list[Structure] = []
        self._novelties = 0
        if self._ops:
            self._ops.clear()

    @property
    def in_hot_loop(self) -> bool:
        """Whether the last backward pass ran as machine code, and nobody is listening now."""
        is_hot = settings.hot_tapes and self._ops and self._ops.in_hot_loop
        return bool(is_hot and not current().listeners)

    def gradients(
        self,
        tape: Tape,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        given: bool,
        work: Work | None = None,
    ) -> Gradients:
        """What the tape's own sweep would give. `given` says that the seeds are not just ones.

        `work` replaces that sweep, to make Jacobians say. Equal works must do the same.
        """
        producers = tape.producers.copy()  # a tensor may die meanwhile, and take records with it
        structure, outline, values = self._recognise(
            tape, producers, targets, sources, seeds, (given, work)
        )
        if self._ops:
            self._ops.note_step(was_hot=bool(structure and structure.compiled))
        if structure and (compiled := structure.compiled):
            program, pick = compiled
            if (results := program.run(pick(values))) is not None:
                structure.failures = 0
                found = map(wrap, results)
                return [next(found) if connected else None for connected in structure.connected]
            structure.failures += 1
            if structure.failures == REPEATS:  # a NaN has come to stay, or has gone for good
                structure.compiled, structure.failures = None, 0
                structure.countdown = structure.wait = 4 * structure.wait
        elif structure and outline:
            structure.countdown -= 1
            if structure.countdown == 0:
                return self._compile(
                    structure,
                    outline,
                    tape,
                    producers,
                    targets,
                    sources,
                    seeds,
                    given,
                    work,
                    values,
                )
        return (work or tape.backward)(tape.plan(targets, sources), seeds)

    def _recognise(
        self,
        tape: Tape,
        producers: Producers,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        task: Any,
    ) -> tuple[Structure | None, Outline | None, list[Any]]:
        self._novelties += 1
        if self._novelties > _PATIENCE and self._novelties % _GLANCE:
            return None, None, []
        # Whole columns at a time: a loop in Python would cost as much as the compiled pass saves.
        names, inputs, outputs, attrs, input_ids = [
            tuple(map(column, producers.values())) for column in _COLUMNS
        ]
        position = dict(zip(producers, count())).get
        wiring = tuple(map(position, chain.from_iterable(input_ids)))
        ends = (
            tuple([position(target.id) for target in targets]),
            tuple([tuple(map(position, tape.ids_of(x))) for x in sources]),
        )
        values = [*chain.from_iterable(inputs), *chain.from_iterable(outputs)]
        key = names, wiring, tuple(map(len, inputs)), len(values), ends, task
        values += [seed._value for seed in seeds]
        if "CustomGradient" in names or "Recompute" in names or None in ends[0]:
            return None, None, []  # its rule is a new function every time

        with self._lock:
            outline = _recall(
                self._outlines, key, _OUTLINES, lambda: Outline(producers, wiring, values)
            )
            # To a user's rule, 1 may differ from 1.0, and 0.0 from -0.0.
            attrs = outline.attrs(attrs), [repr(x) for x in outline.users_attrs(attrs) if x]
            forms = outline.forms(values)
            if forms is None:
                del self._outlines[key]
                return None, None, []
            forms = forms, tuple(map(_form_of, targets))
            structure = _recall(outline.structures, forms, _FORMS, lambda: Structure(attrs))
            if not _same(structure.attrs, attrs):
                structure = outline.structures[forms] = Structure(attrs)
        if structure.countdown != REPEATS:
            self._novelties = 0
        return structure, outline, values

    def _compile(
        self,
        structure: Structure,
        outline: Outline,
        tape: Tape,
        producers: Producers,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        given: bool,
        work: Work | None,
        values: list[Any],
    ) -> Gradients:
        from gradtape.graph.backward import trace_backward

        gradients, compiled = trace_backward(
            tape, producers, targets, sources, seeds, given, outline.lifted, values, work
        )
        if compiled:
            structure.connected = [gradient is not None for gradient in gradients]
            structure.compiled = compiled[0], picker(compiled[1])
            if compiled[0].is_native:
                from gradtape.graph.hot_ops import hot_ops

                self._ops = hot_ops
                hot_ops.note_step(was_hot=True)
            with self._lock:
                self._compiled.append(structure)
                if len(self._compiled) > _PROGRAMS:
                    oldest = self._compiled.pop(0)
                    oldest.compiled = None
                    oldest.countdown = oldest.wait = 4 * oldest.wait
        return gradients


def _recall(cache: "OrderedDict[Any, Any]", key: Any, limit: int, make: Callable[[], Any]) -> Any:
    found = cache.get(key)
    if found is None:
        found = cache[key] = make()
        if len(cache) > limit:
            cache.popitem(last=False)
    return found


def _same(attrs: Any, others: Any) -> bool:
    try:
        return bool(attrs == others)
    except (TypeError, ValueError):  # arrays among a user's attrs
        return False


def may_be_hot(tape: Tape) -> bool:
    """Whether this is an ordinary backward pass, which nobody records, watches or alters."""
    return (
        type(tape) is Tape
        and 0 < len(tape.producers) <= _LONGEST
        and not (
            current().active()
            or OBSERVERS.get()
            or tape._strays
            or tape._half_seen
            or tape.registry.overridden()
        )
    )


hot_tapes = HotTapes()
