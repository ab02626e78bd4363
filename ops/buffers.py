"""Reuse of large arrays from one training step to the next.

Fresh memory costs a page fault every 4 KiB, which is more than most kernels spend on it. So
sizes that recur in successive rounds (a round ends with a backward pass) are kept for reuse.
A one-off computation keeps nothing, and a size that stops recurring is given back.
"""

import math
import sys
import weakref
from collections.abc import Callable
from operator import getitem
from typing import Any

import numpy as np

from gradtape.ops.listeners import current
from gradtape.ops.op import Shape

LARGE = 96 * 1024  # bytes; the system allocator recycles smaller blocks by itself
_LIMIT = 2**30  # bytes in the pool, lent or idle
_PATIENCE = 8  # rounds that an idle buffer is kept
CACHE_LINE = 64


class _Loan(weakref.ref[Any]):
    """A weak reference to the array that every view of a lent buffer keeps alive."""

    __slots__ = ("memory", "round")
    memory: memoryview
    round: int


class _Shelf:
    """The buffers of one size."""

    def __init__(self) -> None:
        self.loans: dict[int, _Loan] = {}  # keeps the weak references alive
        self.returned: list[_Loan] = []  # a stack, so the warmest buffer goes out first
        self.last_round = _round
        self.rounds_seen = 1


_shelves: dict[int, _Shelf] = {}
_round = 0
_pooled = 0
_last_busy_round = -1  # in which a large array was asked for
_models: set[int] = set()  # the ids of those that ran with no tape in this round


def empty(shape: Shape, dtype: Any) -> np.ndarray[Any, Any]:
    """Like `np.empty`, but reusing a buffer of which no view survives."""
    global _pooled, _last_busy_round
    dtype = np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= LARGE:
        _last_busy_round = _round
    if nbytes < LARGE or not _round:
        return np.empty(shape, dtype)
    shelf = _shelves.get(nbytes) or _shelves.setdefault(nbytes, _Shelf())
    if shelf.last_round != _round:
        shelf.last_round = _round
        shelf.rounds_seen += 1
    try:
        previous = shelf.returned.pop()
    except IndexError:
        if shelf.rounds_seen < 2 or _pooled + nbytes > _LIMIT:
            return np.empty(shape, dtype)
        _pooled += nbytes
        memory = aligned_bytes(nbytes).data
    else:
        memory = shelf.loans.pop(id(previous)).memory
    root = np.frombuffer(memory, dtype)
    loan = _Loan(root, shelf.returned.append)
    loan.memory, loan.round = memory, _round
    shelf.loans[id(loan)] = loan
    return root.reshape(shape)


def is_exclusive(owner: Any, key: Any, get: Callable[[Any, Any], Any] = getitem) -> bool:
    """Whether a large array may be overwritten, since only `get(owner, key)` leads to its bytes."""
    if get(owner, key).nbytes < LARGE or type(get(owner, key)) is not np.ndarray:
        return False
    probe = {key: object()}  # to see how many references that is
    if sys.getrefcount(get(owner, key)) != (alone := sys.getrefcount(getitem(probe, key))):
        return False
    array = get(owner, key)
    if not (array.flags.forc and array.flags.writeable):
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    if type(array.base) is not np.ndarray or sys.getrefcount(array.base) != alone:
        return False
    # The memory must come from NumPy or the pool, and not from a file or another library.
    return array.base.flags.owndata or _Loan in map(type, weakref.getweakrefs(array.base))


def aligned_bytes(nbytes: int) -> np.ndarray[Any, Any]:
    """Fresh memory that starts on a cache line, where vector loads are fastest."""
    padded = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -padded.ctypes.data % CACHE_LINE
    return padded[start : start + nbytes]


def end_round() -> None:
    """Note the end of a step, and now and then give back what has lain idle."""
    global _round
    _round += 1
    _models.clear()
    if _shelves and not _round % _PATIENCE:
        give_back(idle_for=_PATIENCE)


def note_evaluation(model: object) -> None:
    """With no backward pass to end it, a round of large arrays ends when a model runs again."""
    if current().listeners:
        return
    if id(model) in _models and _last_busy_round == _round:
        end_round()
    _models.add(id(model))


def give_back(idle_for: int = -1) -> None:
    """Free the buffers that have lain idle for more than some rounds; by default, all idle ones."""
    global _pooled
    stale = _round - idle_for
    for nbytes, shelf in list(_shelves.items()):
        try:
            while shelf.returned[0].round < stale:
                del shelf.loans[id(shelf.returned.pop(0))]
        except IndexError:  # none is left
            pass
        if shelf.last_round < _round - _PATIENCE:
            _shelves.pop(nbytes, None)
    _pooled = sum(nbytes * len(shelf.loans) for nbytes, shelf in list(_shelves.items()))


def copy_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A copy in a reused buffer. A transposed matrix stays transposed, which is faster to copy."""
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return copy_of(array.T).T
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def same_contents(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> bool:
    """Whether two arrays of one shape and dtype hold the same bits, so that NaN equals NaN."""
    if a.nbytes < LARGE or a.itemsize > 8:
        return a.tobytes() == b.tobytes()
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
