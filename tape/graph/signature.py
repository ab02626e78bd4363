"""Sorting a call's arguments into inputs of a graph, and settings that choose the graph."""

import contextlib
import copy
import enum
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.inspection import is_layer_or_optimizer
from gradtape.ops import nest
from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.number import Number
from gradtape.ops.tensor import BORROWED, Tensor, as_numeric, wrap
from gradtape.ops.values import identity

_ARRAYS = frozenset({Tensor, np.ndarray})
_LEAVES = _ARRAYS | {float, int, bool, str, types.NoneType}
_NUMPY = (np.ndarray, np.number, np.bool_)
_BY_VALUE = (int, str, bytes, types.NoneType, range, np.dtype, enum.Enum, types.MethodType)
_BY_TEXT = (float, complex)  # since 0.0 == -0.0, and NaN equals nothing
# How many values of a number get graphs of their own. An int is often an axis or a size.
_SETTINGS = {float: 1, int: 3}
LARGEST_INT = 2**53  # that may be an input


class Same:
    """A key that equals only the key of the very same object, which it keeps alive."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.thing is self.thing


def parts_of(x: Any) -> dict[Any, Any] | None:
    """What a plain container holds, in its own order. None for anything that is more than that."""
    kind = type(x)
    if kind in _LEAVES:
        return None
    if kind is dict:
        return x  # type: ignore[no-any-return]
    if issubclass(kind, (list, tuple, dict)):
        parts = dict(x) if isinstance(x, dict) else dict(enumerate(x))
        return None if getattr(x, "__dict__", None) else parts
    if not hasattr(kind, "__dataclass_fields__"):
        return None
    parts = {name: getattr(x, name) for name in kind.__dataclass_fields__ if hasattr(x, name)}
    is_model = any(is_layer_or_optimizer(type(each)) for each in (x, *parts.values()))
    return None if is_model or getattr(x, "__dict__", parts).keys() - parts else parts


def unpack(x: Any, leaves: list[Any], key: list[Any]) -> None:
    """Add the leaves of a nest to one list, and a description of its containers to another."""
    kind = type(x)
    if kind is list or kind is tuple:
        key += kind, len(x)
    elif (parts := parts_of(x)) is not None:
        key += kind, tuple(parts), *map(type, parts)
        x = parts.values()
    else:
        leaves.append(x)
        key.append(None)
        return
    if _LEAVES.issuperset(map(type, x)):
        leaves += x
        key.append(...)  # no more containers in this one
    else:
        for part in x:
            unpack(part, leaves, key)


class Call(NamedTuple):
    """One call of a compiled function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any] | tuple[Any, ...]
    key: Any  # equal for calls that one graph can serve
    positions: list[int]  # of the leaves that are inputs
    values: list[Any]  # their arrays or numbers

    @contextlib.contextmanager
    def tensors(
        self, traced: bool = False, with_numbers: bool = False
    ) -> Iterator[tuple[Any, Any, list[Any]]]:
        """The arguments with a tensor for each array, and what stands for each input."""
        leaves, borrowed = list(self.leaves), set()
        # A trace needs new ids: the function may also close over a tensor that it is passed.
        renewed: dict[int, Tensor] = {}
        for position, value in zip(self.positions, self.values, strict=True):
            leaf = leaves[position]
            if type(leaf) in _SETTINGS:
                leaves[position] = Number(leaf) if with_numbers else leaf
            elif type(leaf) is not Tensor:
                leaves[position] = wrap(np.array(value))
                if isinstance(leaf, np.ndarray):
                    borrowed.add(leaves[position].id)
            elif traced:
                leaves[position] = renewed.setdefault(leaf.id, identity(leaf))
        copies: list[tuple[Any, Any]] = []
        args, kwargs = _repacked((self.args, self.kwargs), iter(leaves), copies)
        originals = {id(new): old for old, new in [*zip(self.leaves, leaves, strict=True), *copies]}
        contents = [_contents(twin) for _, twin in copies]
        BORROWED.update(borrowed)
        try:
            yield args, kwargs, [leaves[position] for position in self.positions]
        finally:
            BORROWED.difference_update(borrowed)
            for (original, twin), before in zip(copies, contents, strict=True):
                if not same_objects(before, _contents(twin)):
                    _write_back(original, twin, originals)

    def is_among(self, ids: dict[int, set[int]]) -> bool:
        """Whether the tensor at some position has one of the ids that are listed for it."""
        return any([getattr(self.leaves[at], "id", None) in each for at, each in ids.items()])

    def gives_arrays(self, reads_variables: bool) -> bool:
        """Whether the function, not compiled, would have computed with plain arrays alone."""
        if reads_variables or Tensor in map(type, self.leaves):
            return False
        return any(isinstance(x, np.ndarray | np.generic | float) for x in self.leaves)

    def __str__(self) -> str:
        forms = [
            f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor | np.ndarray) else type(x).__name__
            for x in self.leaves[:8]
        ]
        return f"({', '.join(forms)}{', ...' * (len(self.leaves) > 8)})"


def same_objects(these: list[Any], those: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _repacked(x: Any, leaves: Iterator[Any], copies: list[tuple[Any, Any]]) -> Any:
    """A nest with other leaves. A container that gets no new one is kept; copies are noted."""
    parts = parts_of(x)
    if parts is None:
        return next(leaves)
    new = [_repacked(part, leaves, copies) for part in parts.values()]
    if same_objects(new, list(parts.values())):
        return x
    if isinstance(x, list | tuple):
        twin = nest.pack(x, new, lambda part: part is not x)
    else:
        twin = copy.copy(x)
        store: Any = type(x).__setitem__ if isinstance(x, dict) else object.__setattr__
        for name, part in zip(parts, new, strict=True):
            store(twin, name, part)
    copies.append((x, twin))
    return twin


def _attributes(x: Any) -> dict[str, Any]:
    return {name: getattr(x, name) for name in getattr(x, "__dict__", x.__dataclass_fields__)}


def _contents(x: Any) -> list[Any]:
    if isinstance(x, list | tuple):
        return list(x)
    items = x if isinstance(x, dict) else _attributes(x)
    return [*items, *items.values()]


def _write_back(original: Any, twin: Any, originals: dict[int, Any]) -> None:
    """Do to the caller's container whatever the function did to its copy."""
    if isinstance(original, list):
        original[:] = [originals.get(id(item), item) for item in twin]
    elif isinstance(original, dict):
        original.clear()
        for key, item in twin.items():
            original[key] = originals.get(id(item), item)
    else:
        for name, item in _attributes(twin).items():
            object.__setattr__(original, name, originals.get(id(item), item))


class Signature:
    """Reads calls. A number is a setting until it is seen to change, and an input from then on."""

    def __init__(self) -> None:
        # All by position among the leaves.
        self._values: dict[int, set[Any]] = {}
        self._lifted: set[int] = set()  # the numbers that are inputs
        self._pinned: set[int] = set()  # those that turned out to be needed as they are

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Split the arguments into inputs and a key."""
        leaves: Any = args
        key: list[Any] = []
        if kwargs or not _LEAVES.issuperset(map(type, args)):
            leaves = []
            unpack(args, leaves, key)
            if kwargs:
                unpack(kwargs, leaves, key)
        positions, values = [], []
        first: dict[int, int] = {}
        for position, x in enumerate(leaves):
            kind = type(x)
            if kind in PLAIN_TENSORS:
                value = x._value
                # The same tensor twice is one source to a tape, so it needs a graph of its own.
                key += value.shape, value.dtype, first.setdefault(x.id, position)
            elif isinstance(x, _NUMPY) and x.dtype.kind in "biufc":
                is_plain = kind is np.ndarray and x.dtype.isnative
                value = x if is_plain else as_numeric(x, "gt.function")
                key += value.shape, value.dtype, None
            elif position in self._lifted and (
                kind is float or (kind is int and abs(x) < LARGEST_INT)
            ):
                value = x
                key += kind, ...
            else:
                key += kind, _setting(x)
                continue
            positions.append(position)
            values.append(value)
        return Call(args, kwargs, leaves, tuple(key), positions, values)

    def lift_changing_numbers(self, call: Call) -> bool:
        """Before a trace: whether some number has had too many values, and is an input now."""
        before = len(self._lifted)
        for position, x in enumerate(call.leaves):
            if type(x) in _SETTINGS and not (position in self._lifted or position in self._pinned):
                values = self._values.setdefault(position, set())
                values.add(x)
                if len(values) > _SETTINGS[type(x)]:
                    self._lifted.add(position)
        return len(self._lifted) > before

    def pin(self, positions: Iterable[int]) -> None:
        """Make these numbers settings again, for good."""
        self._pinned.update(positions)
        self._lifted -= self._pinned


def _setting(x: Any) -> Any:
    """A key for an argument that is no input."""
    if type(x) in _BY_TEXT:
        return repr(x)
    if type(x) is slice and {int, types.NoneType}.issuperset(map(type, (x.start, x.stop, x.step))):
        return x.start, x.stop, x.step
    return x if issubclass(type(x), _BY_VALUE) else Same(x)
