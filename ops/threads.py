"""One thread for each further core, to help with large kernels: NumPy's and compiled ones alike.

A caller never relies on them. It takes tasks from the same pile, so all that a late helper costs is
its help.
"""

import contextlib
import contextvars
import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from gradtape.ops.float_errors import errors_are_wanted

_WORTH_A_HELPER = 3e-4  # seconds of work, which pay for waking it and for passing the GIL around
_MOST_HELPERS = 7  # for NumPy's kernels; more would only queue for the GIL between its calls
this_core: Any = ctypes.PyDLL(None).sched_getcpu if hasattr(os, "sched_setaffinity") else None


def cores() -> int:
    """How many threads a large loop may use. OMP_NUM_THREADS limits it, as it does for BLAS."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(available or 1, int(limit) or 1) if limit.isdigit() else available or 1


def keep_off(core: int, threads: Iterable[threading.Thread]) -> None:
    """Have some threads avoid a core. Linux may leave two on one for long, with another idle."""
    allowed = os.sched_getaffinity(0)
    for thread in threads:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setaffinity(thread.native_id or 0, allowed - {core} or allowed)


class Helpers:
    """The threads, which start on first use. They serve whoever called last."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._bells: list[threading.Lock] | None = None
        self._callers_core = -1

    def call(self, job: Callable[[], object], count: int | None = None) -> None:
        """Have some of the threads, or all, run a job as soon as they are free."""
        if sys.is_finalizing():  # no other thread can run any more
            return
        self._job = job
        if self._bells is None:
            self._start()
        if this_core and (core := this_core()) != self._callers_core:
            self._callers_core = core
            keep_off(core, self._threads)
        for bell in (self._bells or [])[:count]:
            try:  # noqa: SIM105, since `suppress` takes a microsecond
                bell.release()
            except RuntimeError:  # it is ringing already
                pass

    def _start(self) -> None:
        self._bells = []
        with contextlib.suppress(RuntimeError):  # the process may start no more threads
            for _ in range(cores() - 1):
                bell = threading.Lock()
                thread = threading.Thread(
                    target=self._serve, args=(bell,), name="gradtape", daemon=True
                )
                thread.start()
                self._threads.append(thread)
                self._bells.append(bell)

    def _serve(self, bell: threading.Lock) -> None:
        while bell.acquire():
            self._job()


helpers = Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=helpers.__init__)  # type: ignore[misc]


def for_each(work: Callable[[Any], object], pieces: Sequence[Any]) -> None:
    """Call `work` on each piece: on the first alone, then on all cores if that one took long."""
    start = perf_counter()
    work(pieces[0])
    count = int((perf_counter() - start) * (len(pieces) - 1) / _WORTH_A_HELPER)
    if count and len(pieces) > 2 and not errors_are_wanted():  # a handler expects its own thread
        return _share(work, pieces[1:], min(count, len(pieces) - 2, _MOST_HELPERS))
    for piece in pieces[1:]:
        work(piece)


def _share(work: Callable[[Any], object], pieces: Sequence[Any], count: int) -> None:
    # A copy of the context carries `np.errstate` to whichever thread takes the task.
    pile = deque([partial(contextvars.copy_context().run, work, piece) for piece in pieces])
    left = len(pile)
    reports: SimpleQueue[BaseException | None] = SimpleQueue()
    try:
        helpers.call(partial(_help, pile, reports.put), count)
        while task := _take(pile.popleft):
            task()
            left -= 1
    finally:
        pile.clear()
    for _ in range(left):
        if error := reports.get():
            raise error


def _help(pile: deque[Any], report: Callable[[Any], None]) -> None:
    """Work from the back, so that from one op to the next each core meets the data it wrote."""
    while task := _take(pile.pop):
        error = None
        try:
            task()
        except BaseException as raised:
            error = raised
        del task  # the caller may count the references to its result
        report(error)


def _take(pop: Callable[[], Any]) -> Any:
    try:
        return pop()
    except IndexError:
        return None
