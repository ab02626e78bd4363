"""`Snapshot`: the Python state that a function can read, and a quick test that it is unchanged."""

import collections
import dataclasses
import enum
import functools
import operator
import pathlib
import pickle
import re
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.tensor import Tensor

_VALUES = (int, float, complex, str, bytes, bool, types.NoneType, range, slice, np.generic)
_UNCHANGING = (
    *_VALUES,
    Tensor,  # a variable's value is an input of the graph
    np.dtype,
    np.ufunc,
    np.finfo,
    np.iinfo,
    enum.Enum,
    re.Pattern,
    pathlib.PurePath,
    dataclasses.Field,
    type(np.sum),
    types.EllipsisType,
    types.GenericAlias,
    types.UnionType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
# Where the objects that merely wrap others keep them.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_WRITTEN_IN_PYTHON = 1 << 9  # among a type's flags
_IMMUTABLE_TYPE = 1 << 8


class Snapshot:
    """Everything reachable from some roots, as far as the code that runs can name it.

    An attribute counts only once some code that mentions its name has been seen, so that a
    trainer's growing `history` does not disturb a step that never touches it.
    """

    def __init__(self, is_trusted: Callable[[str], bool]) -> None:
        self._is_trusted = is_trusted  # by a module's name: whether its code depends on no state
        self.doubt: str | None = None
        self.functions: dict[types.CodeType, list[tuple[types.FunctionType, str]]] = {}
        # Parallel lists, so that one `map` repeats all the reads: get(holder, key) gave value.
        self._gets: list[Any] = []
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._labels: list[str] = []
        self._copies: list[tuple[Callable[[], bool], str]] = []  # tests of contents
        self._seen: dict[Any, Any] = {}
        self._pending: list[tuple[Any, str]] = []
        self._objects: list[tuple[Any, str]] = []
        self._names: set[str] = set()
        self._every_name = False

    def add(self, root: Any, label: str) -> None:
        """Note an object and whatever it holds."""
        self._pending.append((root, label))
        self._drain()

    def add_global(self, namespace: dict[str, Any], name: str) -> None:
        """Note a global variable, or that there is none of this name."""
        self._read(dict.get, namespace, name, name)
        self._drain()

    def add_function(self, function: types.FunctionType) -> None:
        """Note what a function that is about to run carries with it."""
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._read(_cell_contents, cell, None, name)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._read(getattr, function, name, f"a default of {function.__name__}")
        self._drain()

    def add_names(self, names: Iterable[str] | None) -> None:
        """Some code reads attributes of these names; None if it could read any."""
        new = None if names is None else set(names) - self._names
        if self._every_name or new == set():
            return
        self._every_name = new is None
        self._names |= new or set()
        for thing, label in list(self._objects):
            self._attributes(thing, label, new)
        self._drain()

    def changed(self) -> str | None:
        """What is no longer as it was, if anything."""
        try:
            now = list(map(operator.call, self._gets, self._holders, self._keys))
        except (LookupError, AttributeError):
            now = list(map(_or_missing, self._gets, self._holders, self._keys))
        if not all(map(operator.is_, now, self._values)):
            for new, old, label in zip(now, self._values, self._labels, strict=True):
                equal = (
                    type(new) is type(old) and isinstance(old, _VALUES) and repr(new) == repr(old)
                )
                if new is not old and not equal:
                    return f"{label} changed"
        for is_same, label in self._copies:
            if not is_same():
                return f"the contents of {label} changed"
        return None

    def _read(self, get: Any, holder: Any, key: Any, label: str) -> None:
        place = (get, id(holder), key if isinstance(key, str | int) else id(key))
        if place not in self._seen:
            self._seen[place] = holder
            value = _or_missing(get, holder, key)
            self._gets.append(get)
            self._holders.append(holder)
            self._keys.append(key)
            self._values.append(value)
            self._labels.append(label)
            self._pending.append((value, label))

    def _drain(self) -> None:
        while self._pending:
            thing, label = self._pending.pop()
            if id(thing) not in self._seen and not isinstance(thing, _UNCHANGING):
                self._seen[id(thing)] = thing
                self._visit(thing, label)

    def _visit(self, thing: Any, label: str) -> None:
        kind = type(thing)
        if kind in _WRAPPERS or kind.__name__ == "cython_function_or_method":
            parts = _WRAPPERS.get(kind, ())
            self._pending += [(getattr(thing, name), label) for name in parts]
        elif kind is types.FunctionType:
            self.functions.setdefault(thing.__code__, []).append((thing, label))
            if self._is_trusted(thing.__globals__.get("__name__", "")):
                # It may wrap a user's function, as gt.grad(f) does, and what that is given.
                cells = [_cell_contents(cell, None) for cell in thing.__closure__ or ()]
                self._pending += [(x, label) for x in cells if _may_be_users(x, self._is_trusted)]
            else:
                self._add_object(thing, label)
        elif isinstance(thing, types.ModuleType | type):
            name = thing.__module__ if isinstance(thing, type) else thing.__name__
            frozen = isinstance(thing, type) and thing.__flags__ & _IMMUTABLE_TYPE
            if not (frozen or self._is_trusted(name)):
                self._add_object(thing, label)
                self._pending += [(base, label) for base in getattr(thing, "__bases__", ())]
        else:
            self._visit_instance(thing, label)

    def _visit_instance(self, thing: Any, label: str) -> None:
        kind, known = type(thing), True
        if isinstance(thing, np.ndarray) and thing.dtype.kind != "O":
            self._copies.append((functools.partial(_same_array, thing, np.array(thing)), label))
        elif isinstance(thing, tuple | frozenset):
            self._pending += [(item, f"{label}[{i}]") for i, item in enumerate(thing)]
        elif isinstance(thing, list | dict | collections.deque | types.MappingProxyType):
            self._read(_length, thing, None, f"the length of {label}")
            is_mapping = hasattr(thing, "keys")
            for key in list(thing) if is_mapping else range(len(thing)):
                get = dict.get if isinstance(thing, dict) else operator.getitem
                self._read(
                    get, thing, key, f"{label}[{key if isinstance(key, _VALUES) else '...'!r}]"
                )
                self._pending.append((key, label))
        elif isinstance(thing, set | bytearray):
            self._copies.append((functools.partial(operator.eq, thing, thing.copy()), label))
        elif kind.__module__.startswith("numpy.random"):
            state = pickle.dumps(thing)
            self._copies.append((lambda: pickle.dumps(thing) == state, f"the generator {label}"))
        elif hasattr(kind, "_traced_function"):
            self._pending.append((thing._traced_function(), label))
        else:
            known = False
        bases = [base for base in kind.__mro__[:-1] if base is not types.SimpleNamespace]
        in_python = [
            base.__flags__ & _WRITTEN_IN_PYTHON and not base.__flags__ & _IMMUTABLE_TYPE
            for base in bases
        ]
        if not known and (not all(in_python) or _records_ops(thing)):
            self.doubt = f"it uses {label}, a {kind.__name__}, whose state cannot be watched"
        elif any(in_python) or not known:
            self._add_object(thing, label)
            self._pending.append((kind, kind.__name__))

    def _add_object(self, thing: Any, label: str) -> None:
        self._objects.append((thing, label))
        if type(getattr(thing, "__dict__", None)) is dict and not isinstance(
            thing, types.ModuleType
        ):
            self._read(_length, vars(thing), None, f"the attributes of {label}")
        # The library's layers and optimisers go through all their attributes.
        is_ours = not isinstance(thing, type) and any(
            base.__module__.startswith("gradtape.") for base in type(thing).__mro__
        )
        self._attributes(thing, label, None if self._every_name or is_ours else self._names)

    def _attributes(self, thing: Any, label: str, names: set[str] | None) -> None:
        namespace = getattr(thing, "__dict__", {})
        if isinstance(thing, types.ModuleType) and names is None:
            names = self._names
        for name, value in list(namespace.items()):
            # Python calls special methods without anyone naming them.
            special = isinstance(thing, type) and name.startswith("__")
            if callable(value) if special else names is None or name in names:
                self._read(type(namespace).get, namespace, name, f"{label}.{name}")
        for base in () if isinstance(thing, type) else type(thing).__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType and (names is None or name in names):
                    self._read(getattr, thing, name, f"{label}.{name}")


def _or_missing(get: Any, holder: Any, key: Any) -> Any:
    try:
        return get(holder, key)
    except (LookupError, AttributeError):
        return ...


def _length(container: Any, _: None) -> int:
    return len(container)


def _cell_contents(cell: Any, _: None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ...


def _same_array(array: Any, copy: Any) -> bool:
    same_form = (array.shape, array.dtype) == (copy.shape, copy.dtype)
    return same_form and buffers.same_contents(np.asarray(array), copy)


def _may_be_users(thing: Any, is_trusted: Callable[[str], bool]) -> bool:
    return (
        not is_trusted(type(thing).__module__)
        or callable(thing)
        or isinstance(thing, np.ndarray)
        or _records_ops(thing)
    )


def _records_ops(thing: Any) -> bool:
    """Whether it is a tape or accumulator, whose records from before the call no graph can hold."""
    return type(thing).__module__ in (
        "gradtape.gradient_tape",
        "gradtape.tape",
        "gradtape.transforms.forward",
    )
