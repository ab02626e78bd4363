"""Deferral: in a hot loop, put the forward ops off, and run both passes as one program.

The user's Python runs as always. Each op that it calls is compared with the next step of a script,
and gives a tensor that has a shape but no value yet. If anything needs a value too early, or the
calls leave the script, the ops so far run one by one, and the tapes carry on as ordinary tapes.
"""

import contextvars
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph import script
from gradtape.graph.ending import Ending
from gradtape.graph.hot import HEAVIEST, Gradients, is_ordinary
from gradtape.graph.operands import Operands
from gradtape.graph.script import Call, Request, Site, Step
from gradtape.ops.deferred import Deferred, Place
from gradtape.ops.dispatch import hand_to
from gradtape.ops.float_errors import ERRSTATE, errors_are_wanted
from gradtape.ops.listeners import OPEN, Listener, Stack, current
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor, is_trainable, unwrap
from gradtape.ops.variable import Variable
from gradtape.tape import LEAF, Tape
from gradtape.why_none import Wiring

_new, _errstate, _RLock = object.__new__, ERRSTATE.get, type(threading.RLock())


def begin(site: Site, tape: Tape) -> "Deferral | None":
    """What is to follow a tape that is entered now, while no other is open."""
    if current().listeners or current().in_rule or errors_are_wanted() or not is_ordinary(tape):
        return None
    return Deferral(site) if site.is_worth_a_try() else None


class Deferral:
    """Follows the calls made under one outermost tape, and under the tapes inside it.

    While they are those of a known script it *defers* them. From the first new call on it *learns*:
    the calls run at once, and are added to the site's scripts. It may stop following at any time.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._step: Step | None = site.start  # the latest; None once the calls are not followed
        self._is_learning = False
        self._steps: list[Step] = []  # those that have been put off
        self._operands = Operands()
        self._promised: list[weakref.ref[Deferred]] = []
        self._results: dict[Place, Tensor] = {}
        self._tapes: list[Tape] = []
        self._joined_at: list[int] = []  # for each tape, how many steps had been put off by then
        self._retired: set[Tape] = set()  # those that nobody can ask for a gradient any more
        self._wirings: dict[Tape, Wiring] = {}
        self._wiring: Callable[[int, Tape], Wiring] | None = None
        self._stack: Stack | None = None  # the one whose ops come here
        self._listening: list[int] = []
        self._context, self._errstate = contextvars.copy_context(), _errstate()
        self._lock = _RLock()  # any thread may ask for a value

    def defer(self, op: Op, inputs: Sequence[Array], attrs: Attrs) -> Any:
        """An op's result, as `apply` would give it; or None if the op is to run as usual."""
        with self._lock:
            is_waiting = type(inputs[0]) is Deferred or type(inputs[-1]) is Deferred
            if not (self._step and (is_waiting or self._concerns_a_tape(op, inputs))):
                return None
            if _errstate() is not self._errstate and not self._follow_errstate():
                return None
            before, self._step = self._step, None  # and so it stays, if anything here fails
            call = [op, attrs]
            for x in inputs:
                if type(x) is Deferred and x._deferral is self:
                    call.append(x._place)
                elif type(x) is float and op.name != "Power":
                    call.append(float)
                    self._operands.inputs.append(x)
                else:  # an exponent is a setting in all but name
                    call.append(self._operands.describe(x, len(self._steps), op.name == "Power"))
            for step in before.after:
                if step.call == call:
                    break
            else:
                return self._run_and_learn(before, call, inputs)
            if self._is_learning or (step.checks and not _checked(op, inputs, attrs)):
                return self._run_and_learn(before, call, inputs)
            if len(step.places) > 1:
                return tuple(self._put_off(step))
            self._steps.append(step)  # what `_put_off` does, for the usual single result
            result = _new(Deferred)
            result._deferral, result._place = self, step.places[0]
            self._promised.append(weakref.ref(result))
            self._step = step
            return result

    def join(self, tape: Tape) -> None:
        """Follow a tape that has just been opened."""
        with self._lock:
            if self._step:
                tape.deferral = self
                self._tapes.append(tape)
                self._joined_at.append(len(self._steps))
            self.note_listeners()

    def note_listeners(self) -> None:
        """A tape has started or stopped recording."""
        with self._lock:
            self._detach()
            stack = current()
            try:
                numbers = [self._tapes.index(each) for each in stack.listeners if each.active]
            except ValueError:  # there are other listeners
                self._step = None
                return
            if numbers != self._listening:
                self._listening = numbers
                self._follow([script.LISTEN, numbers])
            if self._step and numbers:
                self._stack, stack.deferral = stack, self

    def watch(self, tape: Tape, x: Tensor) -> None:
        """Have a tape watch a tensor, which may be one of the results."""
        with self._lock:
            if place := self._place_of(x):
                self._follow([script.WATCH, self._tapes.index(tape), place])
            if not (place and self._step and type(x) is Deferred):
                tape.watch(x)

    def before_leaf(self, tape: Tape, tensor_id: int) -> None:
        """A tape is about to track a tensor. That must not reach back to ops that were put off."""
        last_read = self._operands.last_read.get(tensor_id)
        if last_read is None or not self._operands.is_input(tensor_id):
            return
        if last_read >= self._joined_at[self._tapes.index(tape)]:
            self.catch_up()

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
            self.note_listeners()
            if _errstate() is not self._errstate:
                self._follow_errstate()
            before, self._step = self._step, None
            if not (before and self._has_seen_all(tape) and Variable not in map(type, targets)):
                self.catch_up()
                _refuse_untracked(tape, sources)
                return compute()
            operands, now = self._operands, len(self._steps)
            parts = [self._describe_end(x, tape) for x in (*targets, *sources, *seeds)]
            leaves = [operands.known.get(i) for i, op in tape.producers.items() if op is LEAF]
            watched = [x for x in leaves if type(x) is int]
            request = Request(self._tapes.index(tape), len(targets), len(sources), watched)
            call = [script.GRADIENT, request, *parts]
            operands.last_read = dict.fromkeys(operands.last_read, now)  # as the rules may read any
            if (step := before.followed_by(call)) and not self._is_learning:
                return self._put_off(step)
            self._start_learning()
            _refuse_untracked(tape, sources)
            gradients = compute()
            self._learn(before, call, gradients)
            return gradients

    def retire(self, tape: Tape) -> None:
        """A tape is used up. Once all are, the ops run."""
        with self._lock:
            self._retired.add(tape)
            if len(self._retired) == len(self._tapes):
                if self._step and self._steps:
                    self._end(self._step)
                if self._wiring:
                    self._let_go()
                else:
                    self.catch_up()
            elif not self._steps:
                self._perform()

    def abandon(self, tape: Tape) -> None:
        """A tape's owner has died. Any code may be running just now, so this takes no lock."""
        self._retired.add(tape)
        tape.deferral = None
        if not self._steps:
            tape.clear()

    def wiring_of(self, tape: Tape) -> Wiring:
        """What remains of a retired tape."""
        self.catch_up()
        return self._wiring(self._tapes.index(tape), tape) if self._wiring else self._wirings[tape]

    def catch_up(self) -> None:
        """Run the ops that were put off, and leave the tapes to themselves."""
        with self._lock:
            self._step = None
            if self._steps:
                self._site.note_waste()
            self._perform()
            self._let_go()

    # Following a script.

    def _concerns_a_tape(self, op: Op, inputs: Sequence[Array]) -> bool:
        """Ops on data that no tape tracks run at once, since Python often looks at the results."""
        for x in inputs:
            if type(x) is Deferred:
                return True
            if type(x) is Tensor:
                for tape in self._tapes:
                    if op.differentiable and tape.tracks(x):
                        return True
                if self._operands.place_of(x):
                    return True
        return False

    def _place_of(self, x: Tensor) -> Place | None:
        is_ours = type(x) is Deferred and x._deferral is self
        return x._place if is_ours else self._operands.place_of(x)

    def _describe_end(self, x: Tensor, tape: Tape) -> Any:
        if isinstance(x, Variable):  # it stands for each value that was read from it
            self._operands.inputs.append(x)
            return list(map(self._operands.known.get, tape.ids_of(x)))
        return self._place_of(x) or self._operands.describe(x, len(self._steps))

    def _put_off(self, step: Step) -> list[Any]:
        self._steps.append(step)
        results = []
        for place in step.places:
            result = None
            if place:
                result = _new(Deferred)
                result._deferral, result._place = self, place
                self._promised.append(weakref.ref(result))
            results.append(result)
        self._step = step
        return results

    def _follow(self, call: Call) -> None:
        """Take a step that has no results."""
        before, self._step = self._step, None
        if before and (step := before.followed_by(call)) and not self._is_learning:
            self._put_off(step)
        elif before:
            self._start_learning()
            self._learn(before, call, [])

    def _follow_errstate(self) -> bool:
        self._errstate = _errstate()
        if errors_are_wanted():  # only an op that runs at once can raise in time
            self._step = None
        self._follow([script.ERRSTATE, np.geterr()])
        return self._step is not None

    def _has_seen_all(self, tape: Tape) -> bool:
        """Whether the script says all that bears on a backward pass of this tape."""
        if not is_ordinary(tape) or not all(each in self._tapes for each in OPEN):
            return False
        # An op may have been recorded without coming here, as one inside `vmap` is.
        recorded = [i for i, op in tape.producers.copy().items() if op is not LEAF]
        return not any(map(self._operands.is_input, recorded) if self._is_learning else recorded)

    # Learning a script.

    def _start_learning(self) -> None:
        self._is_learning = True
        self._perform()

    def _run_and_learn(self, before: Step, call: Call, inputs: Sequence[Array]) -> Any:
        op, attrs = call[:2]
        self._start_learning()
        outputs = hand_to(current(), op, inputs, attrs)
        if script.may_wait(op, inputs, outputs):
            self._learn(before, call, outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _learn(self, before: Step, call: Call, results: Sequence[Tensor | None]) -> None:
        if self._operands.nbytes > HEAVIEST:
            return
        places = [x if x is None else Place(x.shape, x.dtype) for x in results]
        if step := before.followed_by(call) or self._site.add(Step(call, places), before):
            for place, result in zip(step.places, results, strict=True):
                if place and result is not None:
                    self._operands.known.setdefault(result.id, place)
        self._step = step

    # Running what was put off.

    def _waiting(self) -> list[Deferred]:
        """The results that somebody holds, and that have no value yet."""
        return [x for ref in self._promised if type(x := ref()) is Deferred]

    def _end(self, before: Step) -> None:
        self._step, waiting = None, self._waiting()
        call = [script.END, None, *[x._place for x in waiting]]
        ending = before.followed_by(call)
        if ending is None:
            ending = self._site.add(Ending(call), before)
        elif ending.structure.countdown >= 0:  # or else it could not be compiled
            self._site.note_hit()
        if ending and (wiring := ending.replay(self._operands, waiting)):
            self._wiring, self._steps = wiring, []
            return
        if ending and ending.structure.is_due():
            ending.compile(self._steps, self._operands, waiting, self._tapes, self._make_calls)
        self._perform()

    def _make_calls(self, inputs: list[Any], *outermost: Listener) -> None:
        waiting = self._waiting()
        if self._steps:
            wanted, last_read = {x._place for x in waiting}, self._operands.last_read
            self._operands.last_read = {}  # a watch among these calls comes at the right time
            job = script.perform, self._steps, inputs, self._tapes, wanted, outermost
            self._results, self._steps = self._context.copy().run(*job), []
            self._operands.last_read = last_read
        for x in waiting:  # after an interrupt, the next call carries on here
            twin = self._results[x._place]
            self._operands.known.setdefault(twin.id, x._place)
            x.become(twin._value, twin.id, twin)
        self._promised, self._results = [], {}

    def _perform(self) -> None:
        self._make_calls(self._operands.inputs)
        for tape in self._retired.difference(self._wirings) if not self._wiring else ():
            self._wirings[tape] = Wiring(tape)
            tape.clear()

    def _detach(self) -> None:
        if self._stack:
            self._stack.deferral = None
        self._stack = None

    def _let_go(self) -> None:
        self._detach()
        for tape in self._tapes:
            tape.deferral = None
        self._operands, self._promised = Operands(), []


def _refuse_untracked(tape: Tape, sources: list[Tensor]) -> None:
    """Whether a tape tracks a deferred source can be told only once that has been computed."""
    for x in sources:
        if not isinstance(x, Variable) and not tape.tracks(x):
            raise ValueError(f"gradient cannot use a source. {Wiring(tape).why_none([], x)}")


def _checked(op: Op, inputs: Sequence[Array], attrs: Attrs) -> bool:
    """Raise now for a bad index or label. False if that cannot be told without computing."""
    if any(type(x) is Deferred and not is_trainable(x.dtype) for x in inputs):
        return False
    op.check(*[x if type(x) is Deferred else unwrap(x) for x in inputs], **attrs)  # type: ignore[misc]
    return True
