"""Sorting a call's arguments into inputs of a graph, and settings that choose the graph."""

import contextlib
import enum
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gradtape.ops import nest
from gradtape.ops.number import Number
from gradtape.ops.tensor import Tensor, as_numeric, wrap
from gradtape.ops.values import identity

_ARRAYS = frozenset({Tensor, np.ndarray})
_BY_VALUE = (int, str, bytes, bool, types.NoneType, range, np.dtype, enum.Enum, types.MethodType)


class Same:
    """A key that equals only the key of the very same object, which it keeps alive."""

    __slots__ = ("thing",)

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.thing is self.thing


class Call(NamedTuple):
    """One call of a compiled function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: list[Any] | tuple[Any, ...]
    key: Any  # equal for calls that one graph can serve
    positions: list[int]  # of the leaves that are inputs
    values: list[Any]  # their arrays or numbers

    @contextlib.contextmanager
    def tensors(self, traced: bool = False) -> Iterator[tuple[Any, Any, list[Tensor]]]:
        """The arguments with a tensor for each array, and the tensors that are inputs."""
        leaves = list(self.leaves)
        # A trace needs new ids: the function may also close over a tensor that it is passed.
        renewed: dict[int, Tensor] = {}
        for position, value in zip(self.positions, self.values, strict=True):
            if type(leaves[position]) not in (Tensor, float):
                leaves[position] = wrap(np.array(value))
            elif traced and type(value) is float:
                leaves[position] = Number(value)
            elif traced:
                leaves[position] = renewed.setdefault(
                    leaves[position].id, identity(leaves[position])
                )
        copies: list[tuple[Any, Any]] = []
        args, kwargs = _repacked((self.args, self.kwargs), iter(leaves), copies)
        originals = {id(new): old for old, new in [*zip(self.leaves, leaves, strict=True), *copies]}
        try:
            yield args, kwargs, [leaves[position] for position in self.positions]
        finally:
            for original, copy in copies:
                _write_back(original, copy, originals)

    def gives_arrays(self, reads_variables: bool) -> bool:
        """Whether the function, not compiled, would have computed with plain arrays alone."""
        inputs = {type(self.leaves[position]) for position in self.positions}
        return bool(inputs - {float}) and Tensor not in inputs and not reads_variables

    def __str__(self) -> str:
        forms = [
            f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else type(x).__name__
            for x in self.leaves[:8]
        ]
        return f"({', '.join(forms)}{', ...' * (len(self.leaves) > 8)})"


def _repacked(values: Any, leaves: Iterator[Any], copies: list[tuple[Any, Any]]) -> Any:
    """Like `nest.pack`, but a container with no new leaf is the caller's own. Notes the copies."""
    parts = nest.flatten(values, lambda x: x is not values)
    if len(parts) == 1 and parts[0] is values:
        return next(leaves)
    new = [_repacked(part, leaves, copies) for part in parts]
    if all(a is b for a, b in zip(parts, new, strict=True)):
        return values
    copies.append((values, nest.pack(values, new, lambda x: x is not values)))
    return copies[-1][1]


def _write_back(original: Any, copy: Any, originals: dict[int, Any]) -> None:
    """Do to the caller's container whatever the function did to its copy."""
    if isinstance(original, list):
        original[:] = [originals.get(id(item), item) for item in copy]
    elif isinstance(original, dict):
        original.update({key: originals.get(id(item), item) for key, item in copy.items()})
        for key in original.keys() - copy.keys():
            del original[key]
    elif not isinstance(original, tuple):
        for name in copy.__dataclass_fields__:
            item = getattr(copy, name)
            object.__setattr__(original, name, originals.get(id(item), item))


class Signature:
    """Reads calls. A float is a setting until it is seen to change, and an input from then on."""

    def __init__(self) -> None:
        self._floats: dict[int, float] = {}  # by position among the leaves: the last value traced
        self._lifted: set[int] = set()

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Split the arguments into inputs and a key."""
        leaves: Any = args
        key: list[Any] = []
        if kwargs or not _ARRAYS.issuperset(map(type, args)):
            leaves = nest.flatten((args, kwargs))
            key.append(nest.structure((args, kwargs)))
        positions, values = [], []
        first: dict[int, int] = {}
        for position, x in enumerate(leaves):
            if type(x) is Tensor:
                value = x._value
                # The same tensor twice is one source to a tape, so it needs a graph of its own.
                key += value.shape, value.dtype, first.setdefault(x.id, position)
            elif isinstance(x, np.ndarray | np.number | np.bool_) and x.dtype.kind in "biufc":
                value = as_numeric(x, "gt.function")
                key += value.shape, value.dtype, None
            elif type(x) is float and position in self._lifted:
                value = x
                key.append(float)
            else:
                by_text = type(x) in (float, complex)  # 0.0 == -0.0, and NaN equals nothing
                key += type(x), repr(x) if by_text else x if isinstance(x, _BY_VALUE) else Same(x)
                continue
            positions.append(position)
            values.append(value)
        return Call(args, kwargs, leaves, tuple(key), positions, values)

    def lift_changed_floats(self, call: Call) -> bool:
        """Before a trace: whether some float differs from the last trace, and is now an input."""
        floats = {
            i: x for i, x in enumerate(call.leaves) if type(x) is float and i not in self._lifted
        }
        changed = {i for i, x in floats.items() if self._floats.get(i, x) != x}
        self._floats.update(floats)
        self._lifted |= changed
        return bool(changed)
