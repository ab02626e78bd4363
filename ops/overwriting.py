"""Changing variables where they lie, while every tensor stays immutable to all who can see it.

1. Each variable gets a tensor whose value is awaited. Nobody can take up an old value any more.
2. An old array that is still referred to, by a tensor, a tape, a view or an export, is left to
   its holder, and replaced by a copy. The others are ours alone.
3. The arrays are overwritten, and become the values of the new tensors.

Whoever asks for an awaited value waits for the change to end, or ends it if Ctrl-C has
stopped it. A change that has not reached stage 3 then ends with the old values.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops import placement
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.listeners import current
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor, next_id
from gradtape.ops.variable import Variable, holding, locks_of, swap_in

# Writes to arrays. It may be stopped anywhere and called again, and still writes each place once.
Job: TypeAlias = Callable[[], None]
Prepare: TypeAlias = Callable[[list[Array]], list[Job]]

_CACHE_LINE = 64
(_ONLY_IN_LIST,) = map(sys.getrefcount, [object()])
_lock = threading.RLock()
_under_way: set["_Change"] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def may_overwrite() -> bool:
    """Whether no one has to see a step's ops, and no overflow has to take it back."""
    if any(each.active or not each.differentiates for each in current().listeners):
        return False
    return not (placement.LEASES or errors_are_wanted())


def overwrite(variables: Sequence[Variable], prepare: Prepare) -> None:
    """Run the jobs that `prepare` makes for the variables' arrays: all of them, or none."""
    locks = locks_of(variables)
    while not holding(locks, lambda: _Change(variables).attempt(variables, prepare)):
        pass  # a signal handler read a variable early on, which called the change off


class _Change:
    """The arrays of some variables, on their way from the old tensors to the new."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.arrays = [variable._snapshot._value for variable in variables]
        self.tensors = []
        for _ in variables:
            tensor = object.__new__(_Awaited)
            tensor.id, tensor._tapes = next_id(), ()
            self.tensors.append(tensor)
        self._decided: dict[str, list[Job]] = {}

    def attempt(self, variables: Sequence[Variable], prepare: Prepare) -> bool:
        """Go through the three stages, and tell whether the last was reached."""
        with _lock:
            try:
                _under_way.add(self)
                swap_in(variables, self.tensors)
                _make_private(self.arrays)
                jobs = prepare(self.arrays)
                is_on = self._decide(jobs) is jobs
                self.finish()
            except BaseException:
                _finish_all()
                raise
        return is_on

    def _decide(self, jobs: list[Job]) -> list[Job]:
        """The jobs that were proposed first. From then on there is no way back."""
        return self._decided.setdefault("jobs", jobs)

    def finish(self) -> None:
        """Do what is left of the jobs, and hand out the values."""
        for job in self._decide([]):
            job()
        self.hand_out()

    def hand_out(self) -> None:
        """Make ordinary tensors of the awaited ones."""
        for tensor, array in zip(self.tensors, self.arrays, strict=True):
            tensor._value = array
            tensor.__class__ = Tensor  # type: ignore[assignment]
        _under_way.discard(self)


class _Awaited(Tensor):
    """A tensor whose `_value` is not set yet."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name != "_value":
            raise AttributeError(name)
        _finish_all()
        return self._value


def _finish_all() -> None:
    with _lock, np.errstate(all="ignore"):  # a warning may be what stopped a change
        for change in list(_under_way):
            try:
                change.finish()
            except Exception:  # a job that can never be done must not lock the values away
                change.hand_out()
                raise


class _Memory(np.ndarray[Any, Any]):
    """The base of the arrays that may be overwritten.

    A view keeps as its base the last array of its own class, so each view of such an array counts
    as a reference to that array, and none has a `_Memory` as its base.
    """


def _make_private(arrays: list[Array]) -> None:
    """Replace by a copy each array that we did not make, or that anything else refers to."""
    for i, references in enumerate(map(sys.getrefcount, arrays)):
        if references != _ONLY_IN_LIST or type(arrays[i].base) is not _Memory:
            arrays[i] = _private_copy(arrays[i])


def _private_copy(array: Array) -> Array:
    memory = _Memory(array.nbytes + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    copy: Array = np.ndarray(array.shape, array.dtype.char, memory, start)
    copy[...] = array
    return copy
