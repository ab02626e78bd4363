"""Run a Python script as a user would: in its own process, from a folder outside the project."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_script(script, *arguments, folder):
    """Return the finished process, or fail the test with everything that it printed."""
    result = subprocess.run(
        [sys.executable, script, *arguments],
        cwd=folder,
        env=os.environ | {"MPLBACKEND": "Agg", "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 0, f"{script} failed:\n{result.stdout}\n{result.stderr}"
    return result
