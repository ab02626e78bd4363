"""Putting random generators back as they were, after a check has called a function many times."""

from __future__ import annotations

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from gradtape.ops.random import get_state, set_state

_MOST_OBJECTS = 20_000  # a function may close over a whole data set
_LIBRARIES = {"gradtape", "numpy", "scipy", *sys.stdlib_module_names}  # hold no user's generator


@contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Restore the global generators, and each one that can be reached from `roots`."""
    with ExitStack() as undo:
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        undo.callback(set_state, get_state())
        undo.callback(random.setstate, random.getstate())
        for found in _reachable(roots):
            if isinstance(found, np.random.BitGenerator):
                undo.callback(setattr, found, "state", found.state)
            elif isinstance(found, np.random.RandomState):
                undo.callback(found.set_state, found.get_state(legacy=False))
            elif type(found) is random.Random:
                undo.callback(found.setstate, found.getstate())
        yield


def _reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield the objects that code could get at from `roots`, the nearest first."""
    seen: dict[int, Any] = {}
    pending = deque(roots)
    while pending and len(seen) < _MOST_OBJECTS:
        found = pending.popleft()
        if id(found) not in seen:
            seen[id(found)] = found
            yield found
            pending.extend(filter(gc.is_tracked, _neighbours(found)[:_MOST_OBJECTS]))


def _neighbours(found: Any) -> list[Any]:
    if isinstance(found, FunctionType):
        held: list[Any] = [found.__closure__, found.__defaults__, found.__kwdefaults__]
        if _is_users(found.__module__):
            names = _names(found.__code__)
            held += [found.__globals__.get(name) for name in names]
            modules = [each for each in held if isinstance(each, ModuleType)]
            held += [vars(m).get(name) for m in modules if _is_users(m.__name__) for name in names]
        return held
    if isinstance(found, type):
        return [*vars(found).values(), *found.__bases__] if _is_users(found.__module__) else []
    return [] if isinstance(found, ModuleType) else gc.get_referents(found)


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if type(each) is CodeType for name in _names(each)]
    return [*code.co_names, *inner]
