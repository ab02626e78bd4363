import pytest
from ranks import LAUNCHER, run_ranks, succeeded
from scripts import ROOT


@pytest.mark.skipif(not LAUNCHER.exists(), reason="the mpich package is not installed")
def test_a_row_is_measured():
    command = ["-m", "benchmarks.distributed", "--steps=1", "--rounds=1", "--engines=gradtape"]
    row = succeeded(run_ranks(None, *command, folder=ROOT)).stdout.splitlines()[-1]
    name, *figures = row.strip("| ").split(" | ")
    assert name == "gradtape"
    assert [float(figure.rstrip("x")) > 0 for figure in figures] == [True] * 4
