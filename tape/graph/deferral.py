"""Deferral: in a hot loop, put the forward ops off, and run both passes as one program.

The user's Python runs as always. Each op that it calls is compared with the next step of a script,
and gives a tensor that has a shape but no value yet. If anything needs a value too early, or the
calls leave the script, the ops so far run one by one, and the tapes carry on as ordinary tapes.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gradtape.graph.backlog import Backlog
from gradtape.graph.ending import Ending
from gradtape.graph.foresight import foresee
from gradtape.graph.hot import HEAVIEST, Gradients, is_ordinary
from gradtape.graph.script import END, GRADIENT, WATCH, Call, Scene, Site, Step, mirrored
from gradtape.graph.waiting import is_fixed, may_wait, passes_check
from gradtape.ops.deferred import PENDING, Deferred, Place
from gradtape.ops.dispatch import hand_to
from gradtape.ops.float_errors import ERRSTATE, errors_are_wanted
from gradtape.ops.listeners import OPEN, Listener, Stack, current
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable
from gradtape.tape import LEAF, Tape
from gradtape.why_none import Wiring

_new, _errstate, _RLock = object.__new__, ERRSTATE.get, type(threading.RLock())


def begin(site: Site, tape: Tape) -> "Deferral | None":
    """What is to follow a tape that is entered now, while no other is open."""
    stack = current()
    if stack.listeners or stack.in_rule or errors_are_wanted() or not is_ordinary(tape):
        return None
    if not site.is_worth_a_try():
        return None
    # A loss that is kept, but never looked at, must not keep all its inputs for ever.
    if (ref := PENDING.get(id(site))) and (earlier := ref()):
        earlier.catch_up()
    deferral = Deferral(site)
    PENDING[id(site)] = deferral.ref
    return deferral


class Deferral:
    """Follows the calls made under one outermost tape, and under the tapes inside it.

    While they are those of a known script it *defers* them. From the first new call on it *learns*:
    the calls run at once, and are added to the site's scripts. It may stop following at any time.
    """

    _is_learning = False
    _stack: Stack | None = None  # the one whose ops come here
    _scene: Scene = ((), {})
    _ever_paused: frozenset[Tape] = frozenset()
    _replayed: Callable[[int, Tape], Wiring] | None = None  # set if a program did all the work

    def __init__(self, site: Site) -> None:
        self._site, self._backlog, self._errstate = site, Backlog(), _errstate()
        self._step: Step | None = site.start  # the latest; None once the calls are not followed
        self._tapes: list[Tape] = []
        self._joined_at: dict[Tape, int] = {}  # how many calls had been made by then
        self._retired: dict[Tape, Wiring | None] = {}  # nobody can ask these for a gradient
        self._lock = _RLock()  # any thread may ask for a value
        self.ref = weakref.ref(self)

    def defer(self, op: Op, inputs: Sequence[Array], attrs: Attrs) -> Any:
        """An op's result, as `apply` would give it; or None if the op is to run as usual."""
        with self._lock:
            is_waiting = type(inputs[0]) is Deferred or type(inputs[-1]) is Deferred
            if not (self._step and (is_waiting or self._concerns_a_tape(op, inputs))):
                return None
            if _errstate() is not self._errstate and not self._note_errstate():
                return None
            before, self._step = self._step, None  # and so it stays, if anything here fails
            call, backlog = [op, attrs, self._scene], self._backlog
            for x in inputs:
                if type(x) is Deferred and x._deferral is self:
                    call.append(x._place)
                elif type(x) is float and op.name != "Power":
                    call.append(float)
                    backlog.operands.inputs.append(x)
                else:  # an exponent is a setting in all but name
                    call.append(backlog.operands.describe(x, before.depth, op.name == "Power"))
            for step in before.after:
                if step.call == call:
                    break
            else:
                step = before.followed_by(mirrored(call))
            if (
                not step
                or self._is_learning
                or (step.checks and not passes_check(op, inputs, attrs))
            ):
                return self._run_and_learn(before, call, inputs)
            if len(step.places) > 1:
                return tuple(self._put_off(step))
            backlog.steps.append(step)  # what `_put_off` does, for the usual single result
            result = _new(Deferred)
            result._deferral, result._place = self, step.places[0]
            backlog.promised.append(weakref.ref(result))
            self._step = step
            return result

    def join(self, tape: Tape) -> None:
        """Follow a tape that has just been opened."""
        with self._lock:
            if self._step:
                self._joined_at[tape] = self._step.depth
                self._tapes.append(tape)
                tape.deferral = self
            self.note_listeners()

    def set_recording(self, tape: Tape, is_recording: bool) -> None:
        """Pause a tape, or resume it."""
        with self._lock:
            self._detach()
            tape.active = is_recording
            self._ever_paused |= {tape}
            self.note_listeners()

    def note_listeners(self) -> None:
        """A tape has started or stopped recording."""
        with self._lock:
            self._detach()
            stack, numbers = current(), []
            for listener in stack.listeners:
                if listener not in self._tapes:
                    self._step = None
                elif listener.active:
                    numbers.append(self._tapes.index(listener))
                elif listener in self._ever_paused and listener not in self._retired:
                    numbers.append(~self._tapes.index(listener))
            self._scene = tuple(numbers), self._scene[1]
            if self._step and numbers:
                self._stack, stack.deferral = stack, self

    def watch(self, tape: Tape, x: Tensor) -> None:
        """Have a tape watch a tensor, which may be one of the results."""
        if not isinstance(x, Variable) and (place := self._place_of(x)):
            with self._lock:
                if before := self._step:
                    call = [WATCH, self._tapes.index(tape), self._scene, place]
                    self._follow(before, call, lambda: tape.watch(x) or [])  # type: ignore[func-returns-value]
                    return
        tape.watch(x)

    def before_leaf(self, tape: Tape, tensor_id: int) -> None:
        """A tape is about to track a tensor. That must not reach back to ops that were put off."""
        operands = self._backlog.operands
        found = operands.known.get(tensor_id)
        if type(found) is Place:  # a variable has taken a result, and no script can say so
            self._step = None
        elif found is not None and operands.last_read[tensor_id] >= self._joined_at[tape]:
            self.catch_up()

    def vouch_for(self, tape: Tape, sources: list[Tensor]) -> None:
        """Compute the deferred sources, unless the script shows that the tape will track them."""
        with self._lock:
            before, self._step = self._step, None
            places = {self._place_of(x) for x in sources if type(x) is Deferred}
            request = self._tapes.index(tape), self._watched_inputs(tape)
            if not before:
                self.catch_up()
            elif not any(step.had_sources(places, *request) for step in before.after):
                self._start_learning()
            self._step = before

    def gradients(
        self,
        tape: Tape,
        targets: list[Tensor],
        sources: list[Tensor],
        seeds: list[Tensor],
        compute: Callable[[], Gradients],
    ) -> Gradients:
        """The gradients that `compute` would give, which may be deferred like any other result."""
        with self._lock:
            if self._stack or current().listeners:
                self.note_listeners()
            if _errstate() is not self._errstate:
                self._note_errstate()
            before, self._step = self._step, None
            if before and not any(map(isinstance, targets, repeat(Variable))):
                operands = self._names((*targets, *sources, *seeds), tape, before.depth)
                if (watched := self._watched_inputs(tape)) is not None:
                    if len(self._tapes) > 1:  # a rule may read any input, while other tapes listen
                        self._backlog.operands.read_all(before.depth)
                    request = self._tapes.index(tape), len(targets), len(sources), watched
                    call = [GRADIENT, request, self._scene, *operands]
                    return self._follow(before, call, compute)
            self.catch_up()
        return compute()

    def retire(self, tape: Tape) -> None:
        """A tape is used up. Once all are, the ops run."""
        with self._lock:
            self._retired.setdefault(tape)
            if len(self._retired) == len(self._tapes):
                self.catch_up()
            elif not self._backlog.steps:
                self._perform()

    def abandon(self, tape: Tape) -> None:
        """A tape's owner has died. Any code may be running just now, so this takes no lock."""
        self._retired.setdefault(tape)
        tape.deferral, self._backlog.held = None, {}  # which refer back to this
        if not self._backlog.steps:
            tape.clear()

    def wiring_of(self, tape: Tape) -> Wiring | None:
        """What remains of a retired tape."""
        self.retire(tape)  # again, in case Ctrl-C stopped that
        self.catch_up()
        if self._replayed:
            return self._replayed(self._tapes.index(tape), tape)
        return self._retired[tape]

    def computed(self, x: Deferred) -> Tensor:
        """One of the results, as a plain tensor."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            # A signal handler has cut into our own work, which must go on undisturbed afterwards.
            return self._backlog.preview(self._tapes, {x._place})[x._place]
        self.catch_up()
        return x

    def foreseen(self, x: Deferred) -> Any:
        """The value of one of the results, if that can be had while the calls stay put off."""
        if self._lock._is_owned():  # type: ignore[attr-defined]
            return None
        with self._lock:
            may_go_on = self._step and x._deferral and len(self._retired) < len(self._tapes)
            return foresee(x, self._step, self._backlog, self._tapes) if may_go_on else None  # type: ignore[arg-type]

    def catch_up(self) -> None:
        """Run the ops that were put off, and leave the tapes to themselves."""
        with self._lock:
            last, self._step = self._step, None
            if last and self._backlog.steps and len(self._retired) == len(self._tapes):
                self._end(last)
            elif not self._replayed:
                if self._backlog.steps:
                    self._site.note_waste()
                self._perform()
            self._detach()
            for tape in self._tapes:
                if tape.deferral is self:  # after `reset` it may be in a later step
                    tape.deferral = None
            self._backlog.clear()
            if PENDING.get(id(self._site)) is self.ref:
                PENDING.pop(id(self._site), None)

    # Following a script.

    def _concerns_a_tape(self, op: Op, inputs: Sequence[Array]) -> bool:
        """Ops on data that no tape tracks run at once, since Python often looks at the results."""
        for x in inputs:
            if type(x) is Deferred:
                return True
            if type(x) is Tensor:
                for tape in self._tapes:
                    if op.differentiable and x.id in tape.producers:
                        return True
                if self._backlog.operands.place_of(x):
                    return True
        return False

    def _place_of(self, x: Tensor) -> Place | None:
        operands = self._backlog.operands
        return x._place if type(x) is Deferred and x._deferral is self else operands.place_of(x)

    def _names(self, tensors: Sequence[Tensor], tape: Tape, now: int) -> list[Any]:
        """Targets, sources and seeds as the operands of a call."""
        operands, names = self._backlog.operands, []
        for x in tensors:
            if type(x) is Deferred and x._deferral is self:
                names.append(x._place)
            elif isinstance(x, Variable):  # it stands for each value that was read from it
                operands.inputs.append(x)
                names.append([*map(operands.known.get, tape.variables.get(x, ()))])
            else:
                names.append(operands.describe(x, now))
        return names

    def _watched_inputs(self, tape: Tape) -> list[int | None] | None:
        """Their positions; or None if the script does not say all that bears on a backward pass."""
        if not is_ordinary(tape) or (OPEN and not set(OPEN).issubset(self._tapes)):
            return None
        known, watched = self._backlog.operands.known, []
        for tensor_id, op in tape.producers.copy().items():
            found = known.get(tensor_id)
            if op is LEAF and type(found) is not Place:
                watched.append(found)
            elif type(found) is int or not self._is_learning:
                return None  # an op was recorded without coming here, as one inside `vmap` is
        return watched  # type: ignore[return-value]

    def _note_errstate(self) -> bool:
        self._errstate, self._scene = _errstate(), (self._scene[0], np.geterr())
        if errors_are_wanted():  # only an op that runs at once can raise in time
            self._step = None
        return self._step is not None

    def _detach(self) -> None:
        if self._stack:
            self._stack.deferral = None
            self._stack = None

    def _follow(self, before: Step, call: Call, compute: Callable[[], Gradients]) -> Gradients:
        """Put a call off if it is known, or else make it now and learn it."""
        self._step = None
        if not self._is_learning and (step := before.followed_by(call)):
            return self._put_off(step)
        self._start_learning()
        results = compute()
        self._learn(before, call, results)
        return results

    def _put_off(self, step: Step) -> list[Any]:
        self._backlog.steps.append(step)
        results = []
        for place in step.places:
            result = None
            if place:
                result = _new(Deferred)
                result._deferral, result._place = self, place
                self._backlog.promised.append(weakref.ref(result))
            results.append(result)
        self._step = step
        return results

    def _end(self, before: Step) -> None:
        backlog, waiting = self._backlog, self._backlog.waiting()
        call = [END, None, None, *[x._place for x in waiting]]
        ending = before.followed_by(call) or self._site.add(Ending(call), before)
        self._replayed = ending and ending.replay(backlog, waiting)
        self._site.note_arrival(was_served=bool(self._replayed))
        if self._replayed:
            return
        if ending and ending.structure.is_due():
            ending.compile(backlog, waiting, self._tapes, self._perform)
        else:
            self._perform()

    def _perform(self, inputs: Sequence[Any] = (), *outermost: Listener) -> list[Any]:
        """Work off the backlog. Gives what remains of each tape that is retired."""
        self._backlog.perform(self._tapes, inputs, *outermost)
        for tape, wiring in self._retired.copy().items():
            if not wiring:
                self._retired[tape] = Wiring(tape)
                tape.clear()
        return list(map(self._retired.get, self._tapes))

    # Learning a script.

    def _start_learning(self) -> None:
        if not self._is_learning:
            self._is_learning = True
            self._perform()

    def _run_and_learn(self, before: Step, call: Call, inputs: Sequence[Array]) -> Any:
        op, attrs = call[:2]
        self._start_learning()
        outputs = hand_to(current(), op, inputs, attrs)
        if may_wait(call, inputs, outputs):
            self._learn(before, call, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _learn(self, before: Step, call: Call, results: Sequence[Tensor | None]) -> None:
        operands = self._backlog.operands
        if operands.nbytes > HEAVIEST:
            return
        places = [x if x is None else Place(x.shape, x.dtype, is_fixed(call)) for x in results]
        if step := before.followed_by(call) or self._site.add(Step(call, places), before):
            for place, result in zip(step.places, results, strict=True):
                if place and result is not None:
                    operands.known.setdefault(result.id, place)
        self._step = step
