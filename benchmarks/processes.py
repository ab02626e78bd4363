"""Run each measurement in a fresh process, with a time limit, and import each library only once."""

import contextlib
import importlib
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Self


class MeasurementFailed(Exception):
    """A measurement gave no figure. `status` is a word for a table and `detail` says why."""

    def __init__(self, status: str, detail: str) -> None:
        super().__init__(status, detail)
        self.status, self.detail = status, detail


class Host:
    """A process that imports `modules` and then forks a child for each call.

    No measurement inherits another's caches, buffers or allocator state, and a crash or a slow
    compiler costs that one figure. The modules must run no computation when imported, because
    thread pools do not survive a fork.

        with Host("torch") as host:
            seconds = host.run(time_with_torch, "matmul", limit=30)
    """

    def __init__(self, *modules: str) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._imports = self._pool.submit(_import_all, modules)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def wait(self) -> None:
        """Block until the imports are over, so that they disturb no other host's timing."""
        self._imports.exception()

    def run(self, function: Callable[..., Any], *args: Any, limit: float = 60) -> Any:
        """Return `function(*args)`, or raise `MeasurementFailed`. Everything must pickle."""
        if error := self._imports.exception():
            raise MeasurementFailed("missing", _summarize(error))
        return self._pool.submit(_run_forked, function, args, limit).result()


def _import_all(modules: tuple[str, ...]) -> None:
    for module in modules:
        importlib.import_module(module)


def _run_forked(function: Callable[..., Any], args: tuple[Any, ...], limit: float) -> Any:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(
        target=_answer, args=(sender, function, args)
    )
    child.start()
    os.setpgid(child.pid, child.pid)  # a group, so that a compiler that it starts ends with it
    sender.close()
    try:
        if not receiver.poll(limit):
            raise MeasurementFailed("timeout", f"no result within {limit:g} s")
        outcome = receiver.recv()
    except EOFError:
        child.join()
        raise MeasurementFailed("crashed", f"exit code {child.exitcode}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()
    if isinstance(outcome, MeasurementFailed):
        raise outcome
    return outcome


def _answer(sender: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        sender.send(function(*args))
    except MeasurementFailed as failure:
        sender.send(failure)
    except Exception as error:
        sender.send(MeasurementFailed("failed", _summarize(error)))


def _summarize(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
