"""Run a script as several MPI ranks that talk only within this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The usual mpiexec would listen on every network interface.
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
LOOPBACK = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def run_ranks(count, *arguments, folder, **variables):
    """Return the finished job. With a count of None there is no launcher."""
    if count and not LAUNCHER.exists():
        pytest.skip("the mpich package is not installed")
    launcher = [LAUNCHER, "-n", str(count)] if count else []
    inherited = {key: value for key, value in os.environ.items() if "NUM_THREADS" not in key}
    job = subprocess.run(
        [*launcher, sys.executable, *arguments],
        cwd=folder,
        # After MPIEXEC_TIMEOUT seconds the launcher ends a job that hangs.
        env=inherited | LOOPBACK | {"MPIEXEC_TIMEOUT": "120"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    assert "Timeout of" not in job.stdout + job.stderr, f"the job hung:\n{job.stderr}"
    return job


def succeeded(job):
    assert job.returncode == 0, f"{job.stdout}\n{job.stderr}"
    return job
