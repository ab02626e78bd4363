"""Hot tapes: compile the backward pass of a tape that keeps repeating.

The forward pass is real Python every time, so nothing can go stale. Two tapes with the same
structure have the same backward pass, and differ only in the values that it reads.
"""

import contextvars
import threading
from collections import OrderedDict
from collections.abc import Callable
from itertools import chain, count
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from gradtape.discarded import OBSERVERS
from gradtape.foreign_rules import CUSTOM_CALLS
from gradtape.graph.hot_ops import hot_ops
from gradtape.graph.outline import BackwardPass, Outline, Producers, Structure, form_of
from gradtape.graph.picking import picker
from gradtape.ops.listeners import current
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.variable import Variable
from gradtape.plan import Work
from gradtape.settings import settings
from gradtape.tape import Tape

if TYPE_CHECKING:
    from gradtape.graph.program import Program
    from gradtape.graph.script import Site

REPEATS = 8  # sightings of a structure before it is compiled
SIGHTINGS_TO_DEFER = 2  # and before its `with` statement starts to learn its forward pass
HEAVIEST = 2**28  # bytes; beyond these products take the time, and a program adds memory
_LONGEST = 100_000  # records
# How many of each are remembered.
_DIGESTS, _OUTLINES, _FORMS, _PROGRAMS, _SITES = 32, 64, 16, 12, 16
# Ops that compute next to nothing. A short tape of only these gains nothing from a program.
_VIEWS = {"Watch", "Conjugate", "Identity", "Imag", "Real", "Reshape", "Transpose", "ZerosLike"}

Gradients = list[Tensor | None]
_NAME, _OUTPUTS, *_COLUMNS = map(itemgetter, (0, 2, 1, 3, 4))  # fields of a record


class HotTapes:
    """The structures that have been seen lately."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Forget them all."""
        self._outlines: OrderedDict[Any, Outline] = OrderedDict()
        # For each digest of a tape's ops and results: its sightings that no structure has counted.
        self._digests: OrderedDict[int, int] = OrderedDict()
        self._compiled: list[Structure] = []
        self.sites: OrderedDict[Any, Site] = OrderedDict()  # by where the `with` statement is
        hot_ops.clear()

    @property
    def in_hot_loop(self) -> bool:
        """Whether the last backward pass ran compiled, and nobody is listening now."""
        return settings.hot_tapes and hot_ops.in_hot_loop and not current().listeners

    def gradients(
        self,
        tape: Tape,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        given: bool,
        work: Work | None = None,
        site: Any = None,
    ) -> Gradients:
        """What the tape's own sweep would give. `given` says that the seeds are not just ones.

        `work` replaces that sweep, to make Jacobians say. Equal works must do the same.
        `site` names the code that entered the tape.
        """
        producers = tape.producers.copy()  # a tensor may die meanwhile, and take records with it
        structure, outline, values = self._recognise(
            tape, producers, targets, sources, seeds, (given, work)
        )
        if not (structure and structure.compiled):
            hot_ops.note_step(was_hot=False)
        if structure and outline:
            structure.sightings += 1
            job = BackwardPass(tape, producers, values, targets, sources, seeds, given, work)
            if outline.custom_calls:
                records, context = list(producers.values()), contextvars.copy_context()
                context.run(CUSTOM_CALLS.set, [records[i].attrs for i in outline.custom_calls])
                found = context.run(self._serve, job, structure, outline)
            else:
                if site and structure.sightings >= SIGHTINGS_TO_DEFER and site not in self.sites:
                    self._add_site(site, values)
                found = self._serve(job, structure, outline)
            if found is not None:
                return found
        return (work or tape.backward)(tape.plan(targets, sources), seeds)

    def _serve(self, job: BackwardPass, structure: Structure, outline: Outline) -> Gradients | None:
        """The gradients, if the structure has a program that holds, or is due for one."""
        if (results := self.replay(structure, job.values)) is not None:
            found = map(wrap, results)
            return [next(found) if connected else None for connected in structure.connected]
        if structure.is_due() and _saved_bytes(job.values) <= HEAVIEST:
            return self._compile(job, structure, outline)
        return None

    def replay(self, structure: Structure, values: list[Any]) -> list[Any] | None:
        """The results of a structure's program, if it has one and that holds for these values."""
        if not (compiled := structure.compiled):
            return None
        program, pick = compiled
        hot_ops.note_step(was_hot=True)
        results = program.run(pick(values))
        structure.failures = structure.failures + 1 if results is None else 0
        if structure.failures == REPEATS:  # a NaN has come to stay, or has gone for good
            structure.back_off()
        return results

    def keep(self, structure: Structure, program: "Program", pick: Callable[[Any], Any]) -> None:
        """Give a structure its program. `pick` finds the program's inputs among its values."""
        from gradtape.graph.program import may_be_native

        structure.compiled = program, pick
        if may_be_native():
            hot_ops.serve_tapes()
        with self._lock:
            self._compiled.append(structure)
            if len(self._compiled) > _PROGRAMS:
                self._compiled.pop(0).back_off()

    def _add_site(self, site: Any, values: list[Any]) -> None:
        from gradtape.graph.script import Site

        if _saved_bytes(values) <= HEAVIEST:
            with self._lock:
                _recall(self.sites, site, _SITES, Site)

    def _recognise(
        self,
        tape: Tape,
        producers: Producers,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        task: Any,
    ) -> tuple[Structure | None, Outline | None, list[Any]]:
        """The tape's structure, its outline and its values; None for a tape not worth a look."""
        # Whole columns at a time: a loop in Python would cost as much as the compiled pass saves.
        names, outputs = tuple(map(_NAME, producers.values())), map(_OUTPUTS, producers.values())
        results = list(chain.from_iterable(outputs))
        digest = hash((names, *map(form_of, results)))
        if digest not in self._digests:  # tapes that never repeat get no further
            with self._lock:
                _recall(self._digests, digest, _DIGESTS, lambda: 1)
            return None, None, []
        inputs, attrs, input_ids = [tuple(map(column, producers.values())) for column in _COLUMNS]
        position = dict(zip(producers, count())).get
        wiring = tuple(map(position, chain.from_iterable(input_ids)))
        ends = (
            tuple([position(target.id) for target in targets]),
            tuple([tuple(map(position, tape.ids_of(x))) for x in sources]),
        )
        values = [*chain.from_iterable(inputs), *results]
        key = names, wiring, tuple(map(len, inputs)), len(values), ends, task
        values += [seed._value for seed in seeds]
        if "Recompute" in names or Variable in map(type, targets):
            return None, None, []  # its rule is a backward pass of its own, which may be hot

        with self._lock:
            earlier, self._digests[digest] = self._digests.pop(digest, 0), 0
            outline = _recall(
                self._outlines, key, _OUTLINES, lambda: Outline(producers, wiring, values)
            )
            # To a user's rule, 1 may differ from 1.0, and 0.0 from -0.0.
            attrs = outline.attrs(attrs), [repr(x) for x in outline.users_attrs(attrs) if x]
            forms = outline.forms(values)
            if forms is None:
                del self._outlines[key]
                return None, None, []
            forms = forms, tuple(map(form_of, targets))
            structure = _recall(
                outline.structures, forms, _FORMS, lambda: Structure(attrs, REPEATS, earlier)
            )
            if not _same(structure.attrs, attrs):
                structure = outline.structures[forms] = Structure(attrs, REPEATS)
        return structure, outline, values

    def _compile(self, job: BackwardPass, structure: Structure, outline: Outline) -> Gradients:
        """Run a backward pass under a trace, and keep the program for the next of its structure."""
        from gradtape.graph.backward import trace_backward

        gradients, compiled = trace_backward(job, outline.lifted)
        if compiled:
            program, positions = compiled
            structure.connected = [gradient is not None for gradient in gradients]
            self.keep(structure, program, picker(positions))
        return gradients


def _saved_bytes(values: list[Any]) -> int:
    return sum({id(x): getattr(x, "nbytes", 0) for x in values}.values())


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
    """Whether this is an ordinary backward pass, which nobody records, and which has work to do."""
    if len(tape.producers) < 8 and _VIEWS.issuperset(map(_NAME, tape.producers.copy().values())):
        return False
    return len(tape.producers) <= _LONGEST and not current().active() and is_ordinary(tape)


def is_ordinary(tape: Tape) -> bool:
    """Whether nobody watches or alters the tape's sweeps, and it has missed nothing."""
    return type(tape) is Tape and not (
        OBSERVERS.get() or tape._strays or tape._half_seen or tape.registry.overridden()
    )


hot_tapes = HotTapes()
