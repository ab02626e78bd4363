"""Ending an MPI job when one of its processes fails before it has joined the others.

To MPICH's launchers a process that never spoke to them has simply finished, whatever its exit
status, and the others wait for it for ever. One that says hello and then leaves ends the job.
This is apart from `gradtape.distribute`, which a script may not have reached when it fails.
"""

import atexit
import contextlib
import os
import sys

_HELLO = b"cmd=init pmi_version=1 pmi_subversion=1\n"  # in PMI, the protocol of these launchers
_PROCESS = os.getpid()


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
