"""`Reads`: what was found in some places, and the test that it is all still there."""

import operator
import types
from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.source import Source

VALUES = (int, float, complex, str, bytes, types.NoneType, range, slice, np.generic)
_GONE = (LookupError, AttributeError, ValueError)  # what reading from an empty place raises
_MOST_SPELT_OUT = 20_000  # reads; more would take too long to compile
_ATTRIBUTES = {
    name: f"{{}}.{name} is not {{}}" for name in ("cell_contents", "__code__", "trainable")
}
_PLAIN = (dict, list, types.MappingProxyType)
_GET_ITEM = (dict.get, types.MappingProxyType.get, operator.getitem)


class Read(NamedTuple):
    """`get(holder, key)` gave `value`."""

    get: Any
    holder: Any
    key: Any
    value: Any
    label: str

    @property
    def place(self) -> Hashable:
        """A key that is equal for two reads of the same place."""
        return place_of(self.get, self.holder, self.key)

    def again(self) -> Any:
        """What is there now."""
        return or_missing(self.get, self.holder, self.key)


class Reads:
    """Reads by place, with the keys of the mappings and the contents of the arrays among them."""

    def __init__(self) -> None:
        self.by_place: dict[Hashable, Read] = {}
        self.contents: list[tuple[Callable[[], bool], str]] = []  # tests of equality with a copy
        self._mappings: list[Any] = []
        self._keys: list[Any] = []  # of all mappings, in their order

    def add(self, get: Any, holder: Any, key: Any, label: str) -> Read | None:
        """Read a place, unless that has been done already."""
        if (place := place_of(get, holder, key)) in self.by_place:
            return None
        read = self.by_place[place] = Read(get, holder, key, or_missing(get, holder, key), label)
        return read

    def add_keys(self, mapping: Any) -> None:
        """Note the keys of a mapping, and their order."""
        self._mappings.append(mapping)
        self._keys += mapping

    def let_vary(self, read: Read) -> None:
        """From now on, a place need only hold a value of the same type."""
        self.by_place[read.place] = Read(_type_now, read, None, type(read.value), read.label)

    def outdated(self) -> Iterator[Read]:
        """The reads that would give something else now."""
        for read in self.by_place.values():
            get, holder, key, value, _ = read
            try:
                now = get(holder, key)
            except _GONE:
                now = ...
            if now is not value and not _same_value(now, value):
                yield read

    def changed(self) -> str | None:
        """What is no longer as it was, if anything."""
        for read in self.outdated():
            return f"{read.label} changed"
        return self._changed_within()

    def _changed_within(self) -> str | None:
        if self._keys and not all(map(operator.is_, chain(*self._mappings), self._keys)):
            return "the keys of a dict changed"
        for is_same, label in self.contents:
            if not is_same():
                return f"the contents of {label} changed"
        return None

    def compiled(self) -> Callable[[], str | None]:
        """`changed`, several times quicker where nothing has: each read is spelt out."""
        if len(self.by_place) > _MOST_SPELT_OUT:
            return self.changed
        source, empty = Source(), []
        source.add("try:")
        for read in self.by_place.values():
            if read.get is operator.length_hint and type(read.holder) in _PLAIN and not read.value:
                empty.append(read.holder)
            else:
                differs, *things = _test_of(read)
                source.add(f"    if {differs}: raise LookupError", *things)
        source.add("    if any({}): raise LookupError", empty)
        source.add("except {}: return {}()", _GONE, self.changed)
        if self._keys or self.contents:
            source.add("return {}()", self._changed_within)
        return source.function()


def _test_of(read: Read) -> tuple[Any, ...]:
    """The quickest condition that tells that a read may be outdated, and the objects in it."""
    get, holder, key, value, _ = read
    if value is ...:
        return "{}() is not ...", read.again
    if get is operator.length_hint:
        return "len({}) != {}", holder, value
    if get is getattr and key in _ATTRIBUTES:
        return _ATTRIBUTES[key], holder, value
    if get in _GET_ITEM and type(holder) in _PLAIN and value is not None:  # None may be no item
        return "{}[{}] is not {}", holder, key, value
    return "{}({}, {}) is not {}", get, holder, key, value


def place_of(get: Any, holder: Any, key: Any) -> Hashable:
    """A key that stands for a place for as long as its holder lives."""
    return get, id(holder), key if isinstance(key, (str, int)) else id(key)


def or_missing(get: Any, holder: Any, key: Any) -> Any:
    """What is in a place, or `...` if it is empty."""
    try:
        return get(holder, key)
    except _GONE:
        return ...


def _type_now(read: Read, _: None) -> type:
    return type(read.get(read.holder, read.key))


def _same_value(new: Any, old: Any) -> bool:
    """Unlike ==, this tells 1 from 1.0 and 0.0 from -0.0, and NaN equals NaN."""
    return type(new) is type(old) and isinstance(old, VALUES) and repr(new) == repr(old)
