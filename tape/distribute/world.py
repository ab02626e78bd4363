"""The processes of an MPI job: joining them, keeping them in step, and ending them together."""

import atexit
import contextlib
import functools
import io
import os
import sys
import zlib
from typing import Any

import numpy as np

from gradtape.launcher import is_awaited, watching_siblings

# Launchers tell their processes how many they are, or at least which of them each one is.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_THE_END = "the end of its script"
_give_way = getattr(os, "sched_yield", lambda: None)


def wait(request: Any) -> None:
    """Wait for a collective. MPI's own wait spins, and starves any rank that shares the core."""
    while not request.Test():
        _give_way()


class World:
    """All ranks of the job. It has a communicator of its own, apart from the user's messages."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        self.everyone = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self.everyone.rank, self.everyone.size
        self.host = self.everyone.Split_type(mpi.COMM_TYPE_SHARED)
        _catch_errors()
        self._process = os.getpid()
        atexit.register(self.finish)
        self._share_cores()

    def meet(self, action: str, *numbers: float) -> np.ndarray[Any, Any]:
        """Wait for all ranks, and check that they are about to do the same thing.

        Each may bring up to three numbers. The result has a row of them for each rank.
        """
        mine, rows = np.zeros(4), np.empty((self.size, 4))
        mine[: 1 + len(numbers)] = zlib.crc32(action.encode()), *numbers
        wait(self.everyone.Iallgather(mine, rows))
        if (rows[:, 0] != mine[0]).any():
            actions = self.everyone.allgather(action)
            other = next(i for i, each in enumerate(actions) if each != actions[0])
            raise RuntimeError(
                f"The ranks are out of step: rank 0 is at {actions[0]}, and rank {other} at "
                f"{actions[other]}. All ranks must make the same calls of gt.distribute, in the "
                "same order, with the same shapes and dtypes."
            )
        return rows[:, 1 : 1 + len(numbers)]

    def is_running(self) -> bool:
        """Whether MPI is still there, and this is the rank itself rather than a fork of it."""
        return os.getpid() == self._process and not self.mpi.Is_finalized()

    def finish(self) -> None:
        """A rank that exits early meets the others here, and not in their next collective."""
        if self.is_running():
            try:
                self.meet(_THE_END)
            except RuntimeError as error:
                sys.excepthook(RuntimeError, error, None)

    def _share_cores(self) -> None:
        """Limit each rank's threads to its share of the cores. Lower limits stay as they are."""
        from threadpoolctl import ThreadpoolController

        has_affinity = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        rivals = sum(not cores.isdisjoint(theirs) for theirs in self.host.allgather(cores))
        share = max(1, len(cores) // rivals)
        for library in ThreadpoolController().lib_controllers:
            library.set_num_threads(min(share, library.num_threads))
        for name in _THREAD_LIMITS:  # for compiled loops, and for libraries that load later
            limit = os.environ.get(name) or os.environ.get(_THREAD_LIMITS[0], "")
            os.environ[name] = str(min(share, int(limit) or 1) if limit.isdigit() else share)


def _promised_size() -> int:
    return next((int(os.environ[name]) for name in _SIZES if name in os.environ), 1)


def _was_launched() -> bool:
    return _promised_size() > 1 or any(name in os.environ for name in _RANKS)


@functools.cache
def _catch_errors() -> None:
    """Make an uncaught error end the job, or the others would wait for this rank for ever."""
    usual = sys.excepthook

    def end_job(kind: Any, error: Any, traceback: Any) -> None:
        # In one piece, since other ranks may be writing theirs.
        with contextlib.redirect_stderr(io.StringIO()) as report:
            usual(kind, error, traceback)
        print(report.getvalue(), end="", file=sys.stderr, flush=True)
        with contextlib.suppress(ImportError, RuntimeError):  # it was joining that failed
            if (job := world()) and job.is_running():
                last_words = f"This happened on rank {job.rank} of {job.size}, and ends the job."
                print(last_words, file=sys.stderr, flush=True)
                with contextlib.suppress(OSError, ValueError):
                    sys.stdout.flush()
                job.everyone.Abort(1)

    sys.excepthook = end_job


@functools.cache
def world() -> World | None:
    """The job that this process belongs to, joined on the first call; None if it runs alone."""
    if not _was_launched() and "mpi4py.MPI" not in sys.modules:
        return None
    try:
        import threadpoolctl  # noqa: F401

        with watching_siblings():
            from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            f"gt.distribute was started by an MPI launcher, and needs {error.name} for that. "
            "Install it with: pip install 'gradtape[mpi]'"
        ) from error
    if MPI.COMM_WORLD.size == 1 < (promised := _promised_size()):
        raise RuntimeError(
            f"The launcher started {promised} processes, but each finds itself alone. Use the "
            f"launcher of the MPI that mpi4py runs on, which is {MPI.get_vendor()[0]}."
        )
    return World(MPI) if MPI.COMM_WORLD.size > 1 else None


def rank() -> int:
    """Which process of the job this is, from 0. With no launcher it is 0."""
    return job.rank if (job := world()) else 0


def size() -> int:
    """How many processes the job has. With no launcher it is 1."""
    return job.size if (job := world()) else 1


def _join_to_finish() -> None:
    """A rank that calls `sys.exit` before it has joined must not leave the others waiting."""
    with contextlib.suppress(ImportError, RuntimeError):  # then no other rank can join either
        if is_awaited() and (job := world()):
            job.finish()


if _was_launched():  # a rank may stop before its first collective, while loading its data
    _catch_errors()
    atexit.register(_join_to_finish)
