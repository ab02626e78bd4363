"""Ending an MPI job when one of its processes fails before it has joined the others.

To MPICH's launchers a process that never spoke to them has simply finished, whatever its exit
status, and the others wait for it for ever. One that says hello and then leaves ends the job.
This is apart from `gradtape.distribute`, which a script may not have reached when it fails.
A process that never got as far as this module is missed by those on its host, as they join.
"""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator

_HELLO = b"cmd=init pmi_version=1 pmi_subversion=1\n"  # in PMI, the protocol of these launchers
_ABORT = b"cmd=abort exitcode=1\n"
_PROCESS = os.getpid()
# By the name of the process that starts a host's ranks, the variable that says how many they are.
_PARENTS = {"mpiexec.gforker": "PMI_SIZE", "hydra_pmi_proxy": "MPI_LOCALNRANKS"}
_PATIENCE = 2  # seconds, in which a launcher that is still at work starts another rank


def is_awaited() -> bool:
    """Whether MPICH's launcher started this very process, and it has not joined the job yet."""
    try:
        # A rank's children inherit the variable. Their own sockets are not inheritable.
        is_connected = os.get_inheritable(int(os.environ["PMI_FD"]))
    except (KeyError, OSError):
        return False
    return is_connected and os.getpid() == _PROCESS and "mpi4py.MPI" not in sys.modules


def end_job_on_error() -> None:
    """Make sure that the launcher, if there is one, hears of an uncaught error."""
    if is_awaited():
        atexit.register(_say_hello_if_failed)


def _say_hello_if_failed() -> None:
    if is_awaited() and hasattr(sys, "last_traceback"):  # Python sets it for an uncaught error
        import socket

        with contextlib.suppress(OSError):
            launcher = socket.socket(fileno=int(os.environ["PMI_FD"]))
            launcher.sendall(_HELLO)
            launcher.recv(1024)


@contextlib.contextmanager
def watching_siblings() -> Iterator[None]:
    """A block in which the job is ended if a rank on this host has gone. It needs Linux.

    MPI holds the interpreter's lock while it waits for the others, so a process must keep watch.
    """
    import subprocess

    try:
        with open(f"/proc/{os.getppid()}/comm", encoding="utf-8") as name:
            count = os.environ[_PARENTS[name.read().strip()]]
        line = os.environ["PMI_FD"]
        command = [sys.executable, "-I", "-S", __file__, str(os.getppid()), line, count]
        watch: contextlib.AbstractContextManager[object]
        watch = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[int(line)])
    except (KeyError, OSError):
        watch = contextlib.nullcontext()
    with watch:  # whose end closes the pipe
        yield


def _keep_watch(launcher: int, line: int, count: int) -> None:
    import select
    import socket

    before = None
    while not select.select([sys.stdin], [], [], _PATIENCE if before else 0)[0]:
        with open(f"/proc/{launcher}/task/{launcher}/children", encoding="utf-8") as children:
            now = children.read().split()
        if len(now) < count and now == before:
            print(
                f"Only {len(now)} of this host's {count} ranks are left. One stopped before it "
                "joined the job, and that ends the job.",
                file=sys.stderr,
                flush=True,
            )
            socket.socket(fileno=line).sendall(_ABORT)
            return
        before = now


if __name__ == "__main__":
    with contextlib.suppress(OSError):
        _keep_watch(*map(int, sys.argv[1:]))
