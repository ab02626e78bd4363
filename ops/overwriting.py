"""Changing variables where they lie, while every tensor stays immutable to all who can see it.

1. Each variable's value goes into a hidden tensor, from which nobody can take it up unnoticed.
2. An array that is still referred to, by an older tensor, a tape, a view or an export, is left to
   its holder, and replaced by a copy. The others are ours alone.
3. The arrays are overwritten.

Looking at a hidden tensor reveals it. That first waits for the change under way, or ends it if
Ctrl-C has stopped it: a change that has reached stage 3 is finished, and any other is called off.
"""

import contextvars
import os
import sys
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops import placement
from gradtape.ops.buffers import CACHE_LINE
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.listeners import current
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor, next_id
from gradtape.ops.variable import Variable

# Writes to arrays. It may be stopped anywhere and called again, and still has its effect once.
Job: TypeAlias = Callable[[], None]

# The count of references, seen from a list, to something that has one holder besides the list.
_ONE_HOLDER = 1 + next(map(sys.getrefcount, [object()]))
_snapshot_of = attrgetter("_snapshot")
_array_of, _set_array = Tensor._value.__get__, Tensor._value.__set__  # type: ignore[misc]

_lock = threading.RLock()
# For each change, the ways to end it that were proposed. The first counts.
_under_way: dict[object, list[Sequence[Job]]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def may_overwrite() -> bool:
    """Whether no one has to see a step's ops, and no overflow has to take it back."""
    for listener in current().listeners:
        if listener.active or not listener.differentiates:
            return False
    return not (placement.LEASES or errors_are_wanted())


def overwrite(
    variables: Sequence[Variable], prepare: Callable[[list[Array]], list[Job]], shown: int
) -> None:
    """Run the jobs that `prepare` makes for the variables' arrays: all of them, or none.

    The first `shown` variables are revealed at once. That is wasted on those that are seldom read.
    """
    with _lock:
        _recover()
        try:
            while True:
                proposals = _under_way[object()] = []
                tensors = _hide(variables)
                jobs = prepare(_private_arrays(tensors))
                proposals.append(jobs)
                if proposals[0] is jobs:  # or else a signal handler has looked, and called it off
                    break
            _end_changes()
        finally:
            _recover()
        for tensor in tensors[:shown]:
            tensor.__class__ = Tensor


def _end_changes() -> None:
    for change, proposals in list(_under_way.items()):
        proposals.append(())
        for job in proposals[0]:
            job()
        _under_way.pop(change, None)


def _recover() -> None:
    """End any change that was stopped."""
    if _under_way:
        try:
            # A warning may be what stopped it. The copy keeps Ctrl-C from leaving warnings off.
            contextvars.copy_context().run(np.errstate(all="ignore")(_end_changes))
        except Exception:  # a job that can never be done must not lock the values away
            _under_way.clear()
            raise


class _Hidden(Tensor):
    """A tensor whose value and id nobody has seen yet, so that the value may still change."""

    __slots__ = ()

    @property
    def _value(self) -> Any:
        return self._read()._value

    @property
    def id(self) -> int:  # type: ignore[override]
        return self._read().id

    def _read(self) -> Tensor:
        with _lock:
            _recover()
            self.__class__ = Tensor  # type: ignore[assignment]
        return self


def _hide(variables: Sequence[Variable]) -> list[Tensor]:
    """Give each variable a hidden tensor of its own, unless it still has one."""
    tensors = list(map(_snapshot_of, variables))
    for i, references in enumerate(map(sys.getrefcount, tensors)):
        if references != _ONE_HOLDER or type(tensors[i]) is not _Hidden:
            old, new = tensors[i], object.__new__(Tensor)
            new._value = _array_of(old) if type(old) is _Hidden else old._value
            new.id, new._tapes, new.__class__ = next_id(), (), _Hidden
            tensors[i] = variables[i]._snapshot = new
    return tensors


class _Memory(np.ndarray[Any, Any]):
    """The base of the arrays that may be overwritten.

    A view keeps as its base the last array of its own class, so each view of such an array counts
    as a reference to that array, and none has a `_Memory` as its base.
    """


def _private_arrays(tensors: list[Tensor]) -> list[Array]:
    """The tensors' arrays, after copying those that we did not make or that others refer to."""
    arrays = list(map(_array_of, tensors))
    for i, references in enumerate(map(sys.getrefcount, arrays)):
        if references != _ONE_HOLDER or type(arrays[i].base) is not _Memory:
            arrays[i] = _private_copy(arrays[i])
            _set_array(tensors[i], arrays[i])
    return arrays


def _private_copy(array: Array) -> Array:
    memory = _Memory(array.nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    copy: Array = np.ndarray(array.shape, array.dtype.char, memory, start)
    copy[...] = array
    return copy
