"""`Snapshot`: the Python state that a function can read."""

import collections
import dataclasses
import enum
import functools
import gc
import operator
import pathlib
import pickle
import re
import threading
import types
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from gradtape.graph.inspection import (
    has_hidden_state,
    has_trusted_code,
    is_built_in,
    is_layer,
    is_trusted,
    is_trusted_class,
    objection_to,
    public_slots,
)
from gradtape.graph.reads import VALUES, Reads, or_missing
from gradtape.ops import buffers, nest
from gradtape.ops.listeners import Listener
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable

_UNCHANGING: tuple[Any, ...] = (
    *VALUES,
    *[np.dtype, np.ufunc, np.finfo, np.iinfo, type(np.sum)],
    *[enum.Enum, re.Pattern, pathlib.PurePath, dataclasses.Field, operator.itemgetter],
    *[types.EllipsisType, types.GenericAlias, types.UnionType],
    *[types.MemberDescriptorType, types.GetSetDescriptorType],
    *[types.MethodDescriptorType, types.WrapperDescriptorType],
    *[type(threading.Lock()), type(threading.RLock())],  # the witness sees any use of these
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
# Where the objects that merely wrap others keep them.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_NUMBERS = frozenset({int, float})
_CACHE = type(functools.cache(len))
_MOST_BYTES, _MOST_ITEMS = 2**27, 100_000  # in one array, and in one container


class Snapshot:
    """Everything reachable from some roots, as far as the code that runs can name it.

    An attribute counts only once some code that mentions its name has been seen, so that a
    trainer's growing `history` does not disturb a step that never touches it.
    """

    def __init__(self) -> None:
        self.doubt: str | None = None  # set if something was met that cannot be watched
        self.functions: dict[types.CodeType, list[types.FunctionType]] = {}
        self.reads = Reads()
        self._seen: dict[Any, Any] = {}
        self._pending: list[tuple[Any, str]] = []
        self._objects: list[tuple[Any, str]] = []  # whose attributes count once they are named
        self._names: set[str] = set()
        self._every_name = self._layer_contents = False

    def add(self, root: Any, label: str) -> None:
        """Note an object and whatever it holds."""
        self._pending.append((root, label))
        self._drain()

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        """Note a global variable, or that there is none of this name."""
        self._read(dict.get, namespace, name, name)
        self._drain()

    def add_function(self, function: types.FunctionType, with_code: bool) -> None:
        """Note what a function that is about to run carries. Notebooks may swap its code."""
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._read(getattr, cell, "cell_contents", name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._read(getattr, function, name, f"a default of {function.__name__}")
        if with_code:
            self._read(getattr, function, "__code__", function.__name__, follow=False)
        self._drain()

    def add_names(self, names: Iterable[str]) -> None:
        """Some code reads attributes of these names."""
        if new := set(names) - self._names:
            self._names |= new
            self._revisit(new)

    def add_every_name(self) -> None:
        """Some code could read any attribute."""
        if not self._every_name:
            self._every_name = True
            self._revisit(self._names)

    def add_layer_contents(self) -> None:
        """Some code looks through all the attributes of layers, for variables and more layers."""
        if not self._layer_contents:
            self._layer_contents = True
            self._revisit(self._names)

    def finish(self) -> None:
        """No more code will run. What it passed over in a layer must stay free of variables."""
        for thing, label in self._objects if self._layer_contents else ():
            if is_layer(type(thing)):
                for name in sorted(vars(thing).keys() - self._names):
                    if not _holds_variables(vars(thing), name):
                        self._read(_holds_variables, vars(thing), name, f"{label}.{name}")

    def _revisit(self, names: Collection[str]) -> None:
        for thing, label in list(self._objects):
            try:
                self._attributes(thing, label, names)
            except Exception:
                self._cannot_watch(thing, label)
        self._drain()

    def _read(self, get: Any, holder: Any, key: Any, label: str, follow: bool = True) -> None:
        if (read := self.reads.add(get, holder, key, label)) and follow:
            self._pending.append((read.value, label))

    def _drain(self) -> None:
        while self._pending:
            thing, label = self._pending.pop()
            if id(thing) not in self._seen and not issubclass(type(thing), _UNCHANGING):
                self._seen[id(thing)] = thing
                try:
                    self._visit(thing, label)
                except Exception:  # a proxy, say, which runs code of its own when looked at
                    self._cannot_watch(thing, label)

    def _cannot_watch(self, thing: Any, label: str) -> None:
        name = type(thing).__name__
        self.doubt = self.doubt or f"it uses {label}, of type {name}, whose state cannot be watched"

    def _visit(self, thing: Any, label: str) -> None:
        kind = type(thing)
        if issubclass(kind, Tensor):  # immutable, or a variable, whose value is an input
            if kind is not Tensor:
                self._add_object(thing, label)
        elif kind in _WRAPPERS:
            self._pending += [(getattr(thing, name), label) for name in _WRAPPERS[kind]]
            if kind is functools.partial and type(thing.func) is types.BuiltinFunctionType:
                self.doubt = self.doubt or objection_to(thing.func)  # no hook sees this call
        elif kind is operator.attrgetter:  # it never changes, but names what no code may mention
            self.add_names(".".join(thing.__reduce__()[1]).split("."))
        elif kind is _CACHE:
            self._visit_cache(thing, label)
        elif kind is types.FunctionType:
            self._visit_function(thing, label)
        elif kind.__name__ == "cython_function_or_method":
            if not is_trusted(thing.__module__):
                self._cannot_watch(thing, label)
        elif isinstance(thing, type):
            if not (is_built_in(thing) or is_trusted_class(thing)):
                self._add_object(thing, label)
                self._pending += [(base, base.__name__) for base in (*thing.__bases__, kind)]
        elif isinstance(thing, types.ModuleType):
            if not is_trusted(thing.__name__):
                self._add_object(thing, label)
        elif _is_too_large(thing):
            self.doubt = f"{label} is too large to check in every call; wrap it in gt.constant"
        elif _records_ops(thing):
            self._cannot_watch(thing, label)
        else:
            if not self._visit_contents(thing, label) and has_hidden_state(kind):
                self._cannot_watch(thing, label)
            elif not is_built_in(kind) or kind is types.SimpleNamespace:
                self._add_object(thing, label)
                self._pending.append((kind, kind.__name__))

    def _visit_function(self, function: types.FunctionType, label: str) -> None:
        self.functions.setdefault(function.__code__, []).append(function)
        module = str(function.__globals__.get("__name__"))
        if is_trusted(module):
            # It may wrap a user's function, as gt.grad(f) does, and what that is given.
            cells = [
                or_missing(getattr, cell, "cell_contents") for cell in function.__closure__ or ()
            ]
            self._pending += [(x, label) for x in cells if _may_be_users(x)]
        elif not module.startswith("gradtape."):  # ours keep nothing in attributes
            self._add_object(function, label)

    def _visit_cache(self, cache: Any, label: str) -> None:
        """A memoised function hands out the same objects again, and they may have state."""
        self._pending.append((cache.__wrapped__, label))
        module = str(getattr(cache, "__module__", None))
        if not (is_trusted(module) or module.startswith("gradtape.")):
            misses = cache.cache_info().misses
            self.reads.contents.append((lambda: cache.cache_info().misses == misses, label))
            for held in gc.get_referents(cache):
                first = next(iter(held.values()), None) if type(held) is dict else None
                if held is not vars(cache) and type(first).__name__ != "_lru_list_elem":
                    self._pending.append((held, f"a result of {label}"))

    def _visit_contents(self, thing: Any, label: str) -> bool:
        """Note what a container holds, if it is of a known kind."""
        if isinstance(thing, np.ndarray) and thing.dtype.kind != "O":
            self.reads.contents.append(
                (functools.partial(_same_array, thing, np.array(thing)), label)
            )
        elif isinstance(thing, tuple | frozenset):
            self._pending += [(item, f"{label}[{i}]") for i, item in enumerate(thing)]
        elif isinstance(thing, list | collections.deque):
            self._read(operator.length_hint, thing, 0, f"the length of {label}")
            for i in range(len(thing)):
                self._read(operator.getitem, thing, i, f"{label}[{i}]")
        elif isinstance(thing, dict | types.MappingProxyType):
            self._read(operator.length_hint, thing, 0, f"the length of {label}")
            get, keys = dict.get if isinstance(thing, dict) else operator.getitem, list(thing)
            self.reads.add_keys(thing)
            for key in keys:
                shown = repr(key) if isinstance(key, VALUES) else "..."
                self._read(get, thing, key, f"{label}[{shown}]")
                self._pending.append((key, label))
        elif isinstance(thing, set | bytearray):
            self.reads.contents.append((functools.partial(operator.eq, thing, thing.copy()), label))
            self._pending += [(item, label) for item in thing]
        elif isinstance(thing, _GENERATORS):
            state = pickle.dumps(thing)
            self.reads.contents.append(
                (lambda: pickle.dumps(thing) == state, f"the generator {label}")
            )
        else:
            return False
        return True

    def _add_object(self, thing: Any, label: str) -> None:
        self._objects.append((thing, label))
        if hasattr(thing, "__dict__") and not isinstance(thing, types.ModuleType):
            self._read(operator.length_hint, vars(thing), 0, f"the attributes of {label}")
        self._attributes(thing, label, self._names)

    def _attributes(self, thing: Any, label: str, names: Collection[str]) -> None:
        kind, is_class = type(thing), isinstance(thing, type)
        if issubclass(kind, Variable) and "trainable" in names:
            self._read(getattr, thing, "trainable", f"{label}.trainable")
        is_module = issubclass(kind, types.ModuleType)
        # No hook watches a trusted class's methods, so they may read anything of their object.
        everything = self._every_name or (not (is_class or is_module) and has_trusted_code(kind))
        # A class gives a new view of its namespace each time, so keep the first.
        namespace = self._seen.setdefault(("vars", id(thing)), getattr(thing, "__dict__", {}))
        if is_module and (everything or "__getattr__" in namespace):
            self._read(operator.length_hint, namespace, 0, f"the attributes of {label}")
        for name, value in list(namespace.items()):
            if (is_class or is_module) and name.startswith(("__", "_abc_")):
                counts = callable(value)  # Python calls special methods without naming them
            else:
                counts = everything and not (is_module and isinstance(value, types.ModuleType))
            if self._layer_contents and is_layer(kind) and name not in self._names:
                counts = counts or _holds_variables(namespace, name)
            if counts or name in names:
                self._read(type(namespace).get, namespace, name, f"{label}.{name}")
        for name in public_slots(kind):
            if everything or name in names:
                self._read(getattr, thing, name, f"{label}.{name}")


def _holds_variables(namespace: dict[str, Any], name: str) -> bool:
    value = namespace[name]
    if issubclass(type(value), _UNCHANGING) or (
        type(value) in (list, tuple) and _NUMBERS.issuperset(map(type, value))
    ):
        return False  # a short cut, for counters, sizes and long histories
    kinds = set(map(type, nest.flatten(value, lambda x: is_layer(type(x)))))
    return any(issubclass(kind, Variable) or is_layer(kind) for kind in kinds)


def _same_array(array: Any, copy: Any) -> bool:
    same_form = (array.shape, array.dtype) == (copy.shape, copy.dtype)
    return same_form and buffers.same_contents(np.asarray(array), copy)


def _may_be_users(thing: Any) -> bool:
    return (
        not is_trusted_class(type(thing))
        or callable(thing)
        or isinstance(thing, np.ndarray | list | tuple | dict)
        or _records_ops(thing)
    )


def _is_too_large(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return thing.nbytes > _MOST_BYTES
    return isinstance(thing, list | dict | collections.deque) and len(thing) > _MOST_ITEMS


def _records_ops(thing: Any) -> bool:
    """Whether it is a tape or accumulator, whose records from before the call no graph can hold."""
    return isinstance(thing, Listener) or type(thing).__module__ == "gradtape.gradient_tape"
