"""Telling a thread that works for a `with` block from one that merely runs beside it.

Either may compute `float(v * 2)`, and a float carries no trace of where it came from. But the block
waits for a worker's job, and leaves an evaluation or logging thread alone.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gradtape.ops.listeners import OPEN, Listener

Action = Callable[[Any], None]

# The caller of these pools has no handle on a single job. It waits inside the module for them all.
_POOLS = {"multiprocessing.pool", "joblib.parallel"}
_FUTURES = "concurrent.futures.thread"


def when_awaited(listener: Listener, action: Action) -> None:
    """Call `action(listener)` if, while active, its thread waits for the job that runs here."""
    if listener.thread == threading.get_ident():
        return
    ours = list(_frames(threading.get_ident()))
    jobs = [(threading.current_thread(), "join")]
    for frame in ours:
        if (_module(frame), frame.f_code.co_qualname) == (_FUTURES, "_WorkItem.run"):
            jobs.append((frame.f_locals["self"].future, "result"))
    for job, name in jobs:
        vars(job).setdefault(name, _Wait(job, name)).actions.setdefault(listener, action)

    pools = _POOLS.intersection(map(_module, ours))
    for frame in _frames(listener.thread):  # it may be waiting already
        is_waiting = any(
            frame.f_code.co_name == name and frame.f_locals.get("self") is job for job, name in jobs
        )
        if is_waiting or _module(frame) in pools:
            return action(listener)


class _Wait:
    """Stands in for one thread's `join` or one future's `result`, to see who calls it."""

    def __init__(self, job: Any, name: str) -> None:
        self._job, self._method = job, getattr(type(job), name)
        self.actions: weakref.WeakKeyDictionary[Listener, Action] = weakref.WeakKeyDictionary()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._method(self._job, *args, **kwargs)
        for listener in OPEN.copy():
            is_ours = listener.active and listener.thread == threading.get_ident()
            if is_ours and listener in self.actions:
                self.actions[listener](listener)
        return result


def _frames(thread: int) -> Iterator[FrameType]:
    frame = sys._current_frames().get(thread)
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> Any:
    return frame.f_globals.get("__name__")
