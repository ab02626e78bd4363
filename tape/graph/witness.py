"""`Witness`: watches the Python side of a traced call, to say whether a graph can stand for it.

A graph repeats the ops and nothing else. That is faithful only if the call had no other effect,
and depended only on state that is still the same. A profile hook sees which code runs; its
bytecode says what it can read; and a `Snapshot` of that, taken before it runs, shows both whether
the call changed it and whether anybody changes it later.
"""

import dis
import functools
import gc
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from gradtape.graph.snapshot import Snapshot

# Packages whose Python code computes its results from its arguments alone.
_TRUSTED_TEXT = """
    gradtape numpy scipy math cmath operator itertools functools contextlib copy copyreg abc
    collections dataclasses enum inspect numbers types typing weakref builtins
    _abc _collections _functools _operator _weakrefset
"""
_TRUSTED = set(_TRUSTED_TEXT.split())
_STATEFUL_PARTS = ("gradtape.nn", "gradtape.optim")  # these keep settings in attributes
_IMPURE = {
    *["print", "input", "open", "exec", "eval", "globals", "breakpoint"],
    *["fromfile", "tofile", "dump", "seterr", "_load_from_filelike"],
}
_OUTSIDE_WORLD = {"io", "_io", "posix", "nt", "time", "_random", "_socket"}
_ANY_ATTRIBUTE = {
    "getattr",
    "hasattr",
    "setattr",
    "vars",
    "dir",
    "__dict__",
    "attrgetter",
    "asdict",
    "astuple",
    "replace",
    "copy",
    "deepcopy",
    "format",
}


@functools.lru_cache(4096)
def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED and not module.startswith(_STATEFUL_PARTS)


class _Mentions(NamedTuple):
    """The names in a piece of code."""

    globals: set[str]
    attributes: set[str]
    imports: set[str]


@functools.lru_cache(1024)
def _mentions(code: types.CodeType) -> _Mentions:
    found = _Mentions(set(), set(), set())
    for instruction in dis.get_instructions(code):
        if instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS"))
            kind = found.globals if is_global else found.attributes
            (found.imports if instruction.opname == "IMPORT_NAME" else kind).add(instruction.argval)
    if any(each.opname == "MATCH_CLASS" for each in dis.get_instructions(code)):
        found.attributes.add("__dict__")
    return found


class Witness:
    """A context manager around the traced call of `f`, which also gets `arguments`."""

    def __init__(self, f: Callable[..., Any], arguments: Iterable[Any]) -> None:
        self._snapshot = Snapshot(_is_trusted)
        self.changed = self._snapshot.changed
        self.doubt: str | None = None
        self._snapshot.add(f, getattr(f, "__name__", "the function"))
        for i, argument in enumerate(arguments):
            self._snapshot.add(argument, f"argument {i}")
        self._seen: set[tuple[types.CodeType, int]] = set()
        self._made_here: set[types.CodeType] = set()  # the code of functions defined in the call
        self._importing: types.FrameType | None = None

    def __enter__(self) -> Self:
        self._numpy_state = _numpy_random_state()
        self._collects = gc.isenabled()
        gc.disable()  # a collection runs other people's callbacks, which are no part of the call
        self._outer_hook = sys.getprofile()
        sys.setprofile(self._on_event)
        return self

    def __exit__(self, *exception: object) -> None:
        sys.setprofile(None)
        if self._collects:
            gc.enable()
        if hasattr(self._outer_hook, "enable"):  # cProfile
            self._outer_hook.enable()  # type: ignore[union-attr]
        else:
            sys.setprofile(self._outer_hook)
        if self._numpy_state != _numpy_random_state():
            self.doubt = "it draws from np.random, which a graph would freeze; use gt.random"
        if (change := self.changed()) and not self.doubt:
            self.doubt = f"it has an effect that a graph cannot repeat: {change}"
        self.doubt = self.doubt or self._snapshot.doubt

    def _on_event(self, frame: types.FrameType, event: str, target: Any) -> None:
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            module = frame.f_globals.get("__name__") or ""
            if not _is_trusted(module):
                self._on_call(frame, module)
        elif event == "c_call":
            trusted = _is_trusted(frame.f_globals.get("__name__") or "")
            if not trusted or target.__module__ in _OUTSIDE_WORLD or target.__name__ in _IMPURE:
                self._on_builtin(target)

    def _on_call(self, frame: types.FrameType, module: str) -> None:
        code, snapshot = frame.f_code, self._snapshot
        if "importlib" in module:  # a module's first import is no part of the step
            self._importing = frame
            return
        functions = snapshot.functions.get(code, [])
        if (code, len(functions)) in self._seen:
            return
        self._seen.add((code, len(functions)))
        self._made_here.update(each for each in code.co_consts if type(each) is types.CodeType)
        ours, mentions = module.startswith("gradtape."), _mentions(code)
        if code.co_freevars and not (functions or ours or code in self._made_here):
            # It was reached by a route that no snapshot sees, as a registered rule is.
            functions = [(x, "") for x in gc.get_referrers(code) if type(x) is types.FunctionType]
        for function, _ in list(functions):
            snapshot.add_function(function)
        snapshot.add_names(mentions.attributes)
        if ours:
            return
        if not _ANY_ATTRIBUTE.isdisjoint(
            mentions.globals | (mentions.attributes - {"copy", "format", "replace"})
        ):
            snapshot.add_names(None)
        for name in mentions.globals:
            snapshot.add_global(frame.f_globals, name)
        for name in mentions.imports & sys.modules.keys():
            snapshot.add(sys.modules[name], name)

    def _on_builtin(self, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        kind = owner if isinstance(owner, type) else type(owner)
        module = function.__module__ or kind.__module__
        # A method may be inherited: the class that defines it is the one that counts.
        for base in kind.__mro__ if not function.__module__ else ():
            if function.__name__ in vars(base):
                module = base.__module__
                break
        if function.__name__ in _IMPURE or not _is_trusted(module):
            name = (
                function.__qualname__
                if module == "builtins"
                else f"{module}.{function.__qualname__}"
            )
            self.doubt = self.doubt or f"it calls {name}, which a graph cannot repeat"


def _numpy_random_state() -> bytes:
    import numpy.random

    return pickle.dumps(numpy.random.get_state())
