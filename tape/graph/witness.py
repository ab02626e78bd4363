"""`Witness`: watches the Python side of a traced call, to say whether a graph can stand for it.

A graph repeats the ops and nothing else. That is faithful only if the call had no other effect,
and depended only on state that is still the same. A profile hook sees which code runs; its
bytecode says what it can read; and a `Snapshot` of that, taken before it runs, shows both whether
the call changed it and whether anybody changes it later.
"""

import dataclasses
import functools
import gc
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradtape.discarded import OBSERVERS
from gradtape.gradients.registry import registry
from gradtape.graph.inspection import IMPURE, OUTSIDE_WORLD, is_trusted, mentions, objection_to
from gradtape.graph.route import Route
from gradtape.graph.snapshot import Snapshot
from gradtape.ops import random
from gradtape.ops.listeners import current
from gradtape.sweep import Sweep
from gradtape.tape import Tape

_IMPORT_MACHINERY = ("importlib", "importlib._bootstrap")
# The modules of the listeners that never call a rule: tapes, traces and transactions.
_ONLY_TAKE_NOTES = ("gradtape.tape", "gradtape.graph.trace", "gradtape.graph.first_run")
_name_of = operator.attrgetter("op_name")
# Trusted functions whose work is no op, so that a replay would leave it out.
_UNREPEATABLE = {id(f.__code__) for f in (random.seed, random.get_state, random.set_state)}


class Witness:
    """Watches one call. `roots` are the function and its arguments, named."""

    def __init__(self, roots: Iterable[tuple[Any, str]]) -> None:
        self.snapshot = Snapshot()
        self.route = Route()
        self.doubt: str | None = None  # why no graph can stand for the call
        self.watched: set[int] = set()  # the ids of the tensors that a tape was told to watch
        self._examined: set[tuple[types.CodeType, int, int]] = set()
        self._made_here: set[types.CodeType] = set()  # the code of functions defined in the call
        self._harmless: dict[int, types.CodeType] = {}  # trusted code that was seen, by id
        self._importing: types.FrameType | None = None
        self._undo: list[Any] = []  # the calls that put the interpreter back as it was
        for root, label in roots:
            self.snapshot.add(root, label)

    def run(self, f: Callable[..., Any], args: Any, kwargs: Any, with_route: bool) -> Any:
        """Make the call, and watch it."""
        numpy_state, outer_hook = _numpy_random_state(), sys.getprofile()
        steps = self._undo
        steps += [sys.getprofile, sys.gettrace, functools.partial(sys.setprofile, None)]
        steps += [gc.enable] * gc.isenabled()
        # cProfile's hook is an object that cannot be called.
        steps.append(getattr(outer_hook, "enable", functools.partial(sys.setprofile, outer_hook)))
        steps.append(functools.partial(OBSERVERS.set, observers := OBSERVERS.get()))
        restore = map(operator.call, steps)
        try:
            gc.disable()  # a collection runs other people's callbacks, which are not the call's
            OBSERVERS.set((*observers, _look_away_from))
            if with_route:
                self.route.begin(steps)
            sys.setprofile(self._on_event)
            result = f(*args, **kwargs)
        finally:
            hook, tracer, *_ = list(restore)  # one call, with no Python code for Ctrl-C to stop
            if tracer not in (self.route.on_call, sys.gettrace()):  # a debugger has come or gone
                sys.settrace(tracer)

        if numpy_state != _numpy_random_state():
            self.doubt = "it draws from np.random, which a graph would freeze; use gt.random"
        if not self.doubt and (change := self.snapshot.reads.changed()):
            self.doubt = f"it has an effect that a graph cannot repeat: {change}"
        self.snapshot.finish()
        self._object(self.snapshot.doubt)
        if hook != self._on_event:
            self._object("the profile hook that watches it was removed")
        return result

    def join_route(self) -> None:
        """Note the route from the middle of the call on, if that is not being done already."""
        if self.route.has_begun:
            return
        self.route.begin(self._undo)
        frame: Any = sys._getframe()
        while frame and frame.f_code is not Witness.run.__code__:
            if not str(frame.f_globals.get("__name__")).startswith("gradtape."):
                self.route.follow(frame)
            frame = frame.f_back

    def add_rule_of(self, op_name: str) -> None:
        """Note the rules of a user's op, which tapes find in the registry and no code names."""
        if rule := registry.table().get(op_name):
            self.snapshot.add(rule.backward, f"the gradient rule of {op_name}")
            self.snapshot.add(rule.jvp, f"the forward rule of {op_name}")

    def _object(self, doubt: str | None) -> None:
        self.doubt = self.doubt or doubt

    def _on_event(self, frame: types.FrameType, event: str, target: Any) -> None:
        if event == "call":
            if id(frame.f_code) not in self._harmless and not self._importing:
                self._on_new_frame(frame)
        elif event == "c_call":
            suspect = target.__module__ in OUTSIDE_WORLD or target.__name__ in IMPURE
            if suspect or id(frame.f_code) not in self._harmless:
                self._on_compiled_call(frame, target, suspect)
        elif frame is self._importing and event == "return":
            self._importing = None

    def _on_compiled_call(self, frame: types.FrameType, function: Any, suspect: bool) -> None:
        if not self._importing and (suspect or not is_trusted(frame.f_globals.get("__name__"))):
            self._object(objection_to(function))

    def _on_new_frame(self, frame: types.FrameType) -> None:
        module = frame.f_globals.get("__name__")
        if is_trusted(module):
            self._on_trusted_call(frame)
        elif module in _IMPORT_MACHINERY:  # a module's first import is no part of the step
            self._importing = frame
        elif not self.doubt:
            self._on_call(frame, is_ours=str(module).startswith("gradtape."))

    def _on_trusted_call(self, frame: types.FrameType) -> None:
        """Note the few ways in which trusted code reaches state that no other code names."""
        code = frame.f_code
        if code is dataclasses.fields.__code__:  # as nests do
            instance = frame.f_locals[code.co_varnames[0]]
            self.snapshot.add_names(getattr(instance, "__dataclass_fields__", ()))
        elif code is Tape.watch.__code__:
            self.watched.add(frame.f_locals["tensor"].id)
        elif id(code) in _UNREPEATABLE:
            self._object(f"it calls gt.random.{code.co_name}, which a graph cannot repeat")
        else:
            self._harmless[id(code)] = code

    def _on_call(self, frame: types.FrameType, is_ours: bool) -> None:
        """Note whatever the code that is about to run could read."""
        code, snapshot = frame.f_code, self.snapshot
        if not is_ours:
            self.route.follow(frame)
        functions = snapshot.functions.get(code, [])
        occasion = code, id(frame.f_globals), len(functions)
        if occasion in self._examined:
            return
        self._examined.add(occasion)
        self._made_here.update(each for each in code.co_consts if type(each) is types.CodeType)
        if code.co_freevars and not (functions or is_ours or code in self._made_here):
            # It was reached by a route that no snapshot follows.
            functions = [x for x in gc.get_referrers(code) if type(x) is types.FunctionType]
        for function in list(functions):
            snapshot.add_function(function, with_code=not is_ours)

        names = mentions(code)
        snapshot.add_names(names.attributes)
        if is_ours:
            if "vars" in names.globals:
                snapshot.add_layer_contents()
            return
        if names.reflects:
            snapshot.add_every_name()
        for name in names.globals:
            snapshot.add_global(frame.f_globals, name)
        for name in names.imports:
            self._add_import(name, frame.f_globals.get("__package__") or "")
        if "random" in names.attributes and {"seed", "set_state"} & names.attributes:
            # Seeding NumPy's generator twice alike shows no change, yet a later call must do it.
            snapshot.add(np.random.get_bit_generator(), "of np.random")  # type: ignore[attr-defined]

    def _add_import(self, name: str, package: str) -> None:
        """Note each module that an import statement may mean, be it absolute or relative."""
        parents = package.split(".") if package else []
        relative = [".".join(filter(None, [*parents[: n + 1], name])) for n in range(len(parents))]
        for candidate in {name, name.partition(".")[0], *relative}:
            if not is_trusted(candidate):
                self.snapshot.add_global(sys.modules, candidate)


def _look_away_from(sweep: Sweep) -> None:
    """The hook triples the time of a backward pass, so leave it off if no user's code can run."""
    rules, names = sweep.plan.registry.table(), set(map(_name_of, sweep.plan.operations))
    if "Recompute" in names or any(name not in rules or rules[name].foreign for name in names):
        return
    if not all(type(each).__module__ in _ONLY_TAKE_NOTES for each in current().listeners):
        return

    def run(seeds: Any) -> Any:
        del sweep.run  # which would be a cycle
        hook = sys.getprofile()
        try:
            sys.setprofile(None)
            return sweep.run(seeds)
        finally:
            sys.setprofile(hook)

    if "run" not in vars(sweep):
        sweep.run = run  # type: ignore[method-assign]


def _numpy_random_state() -> bytes:
    return pickle.dumps(np.random.get_state())
