"""Running a compiled function's own Python: under a trace, or eagerly."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.floats import standing_in
from gradtape.graph.reads import Read
from gradtape.graph.signature import Call, parts_of, same_objects, unpack
from gradtape.graph.stages import UNCLAIMED, Once
from gradtape.graph.step import Step, as_array
from gradtape.graph.trace import DISTURBED, Trace
from gradtape.graph.witness import Witness
from gradtape.ops import nest, random
from gradtape.ops.dispatch import Relay
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import Stack, current, using
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, unwrap
from gradtape.ops.variable import Variable, locks_of

_IMMUTABLE = (Tensor, np.generic, np.dtype, int, float, complex, str, bytes, type(None))


class Transaction(Relay):
    """A block that puts back the variables that it assigned, if it fails."""

    passive = True

    def __init__(self) -> None:
        self.read_variables = False
        self._before: dict[Variable, Tensor] = {}
        self._after: dict[Variable, Tensor] = {}

    def __enter__(self) -> "Transaction":
        self._block = using(current().plus(self))
        self._block.__enter__()
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._block.__exit__()
        del self._block  # it refers back to this, and would keep the old values alive
        if failure:
            self.undo(partly=True)

    def undo(self, partly: bool = False) -> bool:
        """Put all the variables back, unless another thread has assigned to one of them since."""
        with contextlib.ExitStack() as locks:
            for lock in locks_of(self._after):
                locks.enter_context(lock)
            ours = [x for x, snapshot in self._after.items() if x._snapshot is snapshot]
            if len(ours) < len(self._after) and not partly:
                return False
            for variable in ours:
                variable._snapshot = self._before[variable]
        for outer in current().listeners if ours else ():  # they have heard of the assignments
            if isinstance(outer, Transaction):
                outer._after |= {variable: self._before[variable] for variable in ours}
            elif isinstance(outer, Trace):
                outer.doubt = "it catches the error of a compiled function that assigns"
        self._before, self._after = {}, {}
        return True

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.read_variables = True

    def on_assign(self, variable: Variable, snapshot: Tensor) -> None:
        if variable._snapshot is not self._after.get(variable):  # else it is this block's own
            self._before[variable] = variable._snapshot
        self._after[variable] = snapshot


@unwinding
def run_in_place(f: Callable[..., Any], call: Call) -> Any:
    """The call's result as tensors, with every op shown to whoever is listening."""
    with call.tensors() as (args, kwargs, _), Transaction():
        return f(*args, **kwargs)


@unwinding
def run_eagerly(f: Callable[..., Any], call: Call) -> Any:
    """The call's result, with no graph."""
    with call.tensors() as (args, kwargs, _), Transaction() as transaction:
        result = f(*args, **kwargs)
    return _for_caller(result, call.gives_arrays(transaction.read_variables))


class Traced(NamedTuple):
    """What came of tracing a call."""

    result: Any
    step: Step | None = None
    doubt: str | None = None  # why there is no step
    # The numbers that the function needs as they are: arguments by position, and others by place.
    pinned: Sequence[Any] = ()


@unwinding
def trace_step(f: Callable[..., Any], call: Call, floats: Sequence[Read]) -> Traced:
    """Make the call, and if possible a step that can replay it.

    A Python number that changes between calls needs a `Number` in its place. That is a good
    likeness, but must neither change a result nor end up in a log. So the function first runs on
    real numbers. Only if that has no effect is it undone, and run again on the likenesses.
    """
    places = [read.place for read in floats]
    numbers = [at for at in call.positions if type(call.leaves[at]) in (int, float)] + places
    mark = random.stream.mark()
    with Transaction() as transaction:  # Ctrl-C during compilation fails the call too
        first = _Run(f, call, bool(numbers))
        if first.doubt or not (numbers or first.trace.took_items):
            return first.compiled()
        if not transaction.undo():
            return Traced(first.for_caller(), doubt=DISTURBED)
        sent = [found for op, found in first.trace.stateful_results if type(op.kernel) is Once]

        def rewind() -> None:
            random.stream.rewind(mark)
            UNCLAIMED.set(tuple(sent))

        pinned, second = numbers, None
        with contextlib.suppress(Exception):
            rewind()
            second = _Run(f, call, bool(numbers), floats, with_numbers=True)
        # If the witness objects only now, a likeness may have been stored somewhere.
        if second and not second.witness.doubt and second.agrees_with(first):
            pinned = second.numbers_in_guards()
            if not pinned:
                return second.compiled()._replace(pinned=places if second.doubt else ())
        if second and not (second.read_the_same_as(first) and transaction.undo()):
            return Traced(second.for_caller(), doubt=DISTURBED)
        transaction.undo(partly=True)  # what a run that raised has left
        rewind()
        doubt = "Python needs the value of a number that keeps changing"
        return Traced(run_eagerly(f, call), doubt=doubt, pinned=pinned)


class _Run:
    """One call of the function, under a trace and a witness."""

    def __init__(
        self,
        f: Callable[..., Any],
        call: Call,
        with_route: bool,
        floats: Sequence[Read] = (),
        with_numbers: bool = False,
    ) -> None:
        self.call, self._floats = call, floats
        with (
            call.tensors(True, with_numbers) as (args, kwargs, inputs),
            standing_in(floats) as stand_ins,
        ):
            leaves, form = _unpacked((args, kwargs))
            roots = [(f, getattr(f, "__name__", "the function"))]
            roots += [(x, f"argument {i}") for i, x in enumerate(leaves)]
            roots += [(kind, kind.__name__) for kind in form if isinstance(kind, type)]
            self.witness = witness = Witness(roots)
            self.trace = trace = Trace(witness, follows_items=with_numbers)
            for x in [*inputs, *stand_ins]:
                if isinstance(x, Tensor):
                    trace.add_input(x.id, x._value)
            with using(current().plus(trace)):
                self.result = witness.run(f, args, kwargs, with_route)
            leaves_now, form_now = _unpacked((args, kwargs))
        self._written = [variable._value for variable in trace.writes]
        self.doubt: str | None = witness.doubt or trace.doubt or _objection_to_result(self.result)
        # A tape takes an argument and a closed-over tensor for two, even if they are one.
        outside = trace.constant_ids()
        self.rivals = {
            at: outside | witness.watched if x.id in witness.watched else witness.watched
            for at, x in zip(call.positions, inputs, strict=True)
            if type(call.leaves[at]) is Tensor and witness.watched
        }
        if call.is_among(self.rivals):
            raise ValueError(
                "gt.function got a tensor that the function also closes over, and that a tape in "
                "it watches. Use the argument throughout, or pass gt.stop_gradient(t)."
            )
        if not (same_objects(leaves, leaves_now) and form == form_now):
            self.doubt = "it changes a container that it is passed"

    def for_caller(self) -> Any:
        return _for_caller(self.result, self.call.gives_arrays(bool(self.trace.reads)))

    def compiled(self) -> Traced:
        if self.doubt:
            return Traced(self.for_caller(), doubt=self.doubt)
        state = self.witness.snapshot.reads
        with using(Stack((), current().own)):
            step = Step(self.trace, state, self.call, self.result, self._floats, self.rivals)
        return Traced(self.for_caller(), step)

    def numbers_in_guards(self) -> list[Any]:
        """The positions or places of the numbers for whose one value alone the graph holds."""
        graph = self.trace.graph
        names = [*self.call.positions, *[read.place for read in self._floats]]
        inputs = zip(names, graph.inputs, strict=False)
        return [name for name, x in inputs if x.weak and x in graph.guards]

    def read_the_same_as(self, other: "_Run") -> bool:
        """Whether both found the same values in the variables that they share."""
        mine, theirs = self.trace.first_reads, other.trace.first_reads
        return all(mine[variable] == theirs[variable] for variable in mine.keys() & theirs.keys())

    def agrees_with(self, other: "_Run") -> bool:
        """Whether this took the same route, left out no work, and gave the very same results."""
        if self.witness.route.digest != other.witness.route.digest:  # as after `type(x) is float`
            return False
        if other._arithmetic() - self._arithmetic():
            return False
        mine, theirs = [_unpacked((x.for_caller(), x._written)) for x in (self, other)]
        return mine[1] == theirs[1] and all(map(_equal, mine[0], theirs[0]))

    def _arithmetic(self) -> Counter[str]:
        return Counter([node.op.name for node in self.trace.graph.nodes if node.op.differentiable])


def _equal(a: Any, b: Any) -> bool:
    if type(a) is not type(b) or not isinstance(a, Tensor | np.ndarray | np.generic | float):
        return type(a) is type(b) and a == b
    a, b = np.asarray(unwrap(a)), np.asarray(unwrap(b))
    return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")


def _unpacked(values: Any) -> tuple[list[Any], list[Any]]:
    leaves: list[Any] = []
    form: list[Any] = []
    unpack(values, leaves, form)
    return leaves, form


def _objection_to_result(result: Any) -> str | None:
    for leaf in _unpacked(result)[0]:
        if not (isinstance(leaf, _IMMUTABLE) or type(leaf) is np.ndarray):
            return f"it returns an object of type {type(leaf).__name__}, which a graph cannot make"
    return None


def _for_caller(x: Any, gives_arrays: bool) -> Any:
    """A result with the types that the function gives when it is not compiled."""
    if type(x) is Number:
        return x._value
    if type(x) is Tensor:
        return as_array(x._value) if gives_arrays else x
    if parts_of(x) is None:
        return x
    old = nest.flatten(x, lambda part: part is not x)
    new = [_for_caller(part, gives_arrays) for part in old]
    return x if same_objects(old, new) else nest.pack(x, new, lambda part: part is not x)
