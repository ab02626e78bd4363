"""Finding the user's code on the call stack, and the names that it gave to its arrays."""

import inspect
import itertools
import linecache
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradtape.ops.escapes import package_of
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor

_NOT_THE_USERS = {"gradtape", "numpy", "contextlib"}
_MOST_OBJECTS = 2000  # that one search looks at
_MOST_ITEMS = 200  # of one container


class SourceLine(NamedTuple):
    """A line of the user's code."""

    path: str
    number: int
    text: str

    @property
    def place(self) -> str:
        """The file, without its folder, and the line number."""
        path = Path(self.path)
        if path.parent.name.startswith("ipykernel_"):  # a notebook's cell, named by a hash
            return f"line {self.number}"
        return f"{path.name}:{self.number}"


def users_frame(start: FrameType | None = None) -> FrameType:
    """From a frame outwards, the first that belongs neither to this library nor to NumPy."""
    frame = start or sys._getframe()
    while frame.f_back and package_of(frame) in _NOT_THE_USERS:
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> SourceLine:
    """The line that a frame is running."""
    path, number = frame.f_code.co_filename, frame.f_lineno
    return SourceLine(path, number, linecache.getline(path, number, frame.f_globals).strip())


def named_arrays(frame: FrameType, depth: int) -> Iterator[tuple[str, Array]]:
    """The tensors and arrays that a frame's code can name, shortest route first.

    With a depth above 0 this looks inside containers, for names such as `params['w']`.
    """
    scope = dict(frame.f_locals)
    for name in frame.f_code.co_names:
        if name in frame.f_globals:
            scope.setdefault(name, frame.f_globals[name])
    # Names with an underscore in front are private, or are a notebook's earlier outputs.
    queue = deque((name, x, 0) for name, x in scope.items() if name[:1] != "_" and name != "Out")
    for _ in range(_MOST_OBJECTS):
        if not queue:
            return
        name, x, level = queue.popleft()
        if issubclass(type(x), Tensor | np.ndarray):
            yield name, x
        elif level < depth:
            queue.extend((name + suffix, part, level + 1) for suffix, part in _parts(x))


def _parts(x: Any) -> list[tuple[str, Any]]:
    """What an object holds, found without running any of its code."""
    kind = type(x)
    if kind in (list, tuple):
        return [(f"[{i}]", part) for i, part in enumerate(x[:_MOST_ITEMS])]
    if issubclass(kind, dict):
        items = itertools.islice(dict.items(x), _MOST_ITEMS)
        return [(f"[{key!r}]", part) for key, part in items if type(key) in (str, int)]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [(f".{field}", part) for field, part in zip(x._fields, x, strict=True)]
    has_own_dict = type(inspect.getattr_static(x, "__dict__", None)) is GetSetDescriptorType
    if has_own_dict and not issubclass(kind, type | ModuleType):
        attributes = object.__getattribute__(x, "__dict__").items()
        return [(f".{key}", part) for key, part in attributes if not str(key).startswith("_")]
    return []
