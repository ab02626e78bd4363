import numpy as np
import pytest
from support import assert_close

from benchmarks import transforms


@pytest.mark.parametrize("transform", ["jacobian", "hessian", "hvp", "per_example"])
def test_each_transform_is_timed_on_the_same_result_as_in_jax(transform):
    problem = transforms.arrays((3, 3, 3), 3)
    (ours,), theirs = (
        transforms._gradtape(*problem)[transform],
        transforms._jax(*problem)[transform],
    )
    assert_close(list(ours()), list(map(np.asarray, theirs[-1]())), rtol=1e-4)


def test_the_command_prints_a_time_for_each_chosen_workload(capsys):
    transforms.main(["--libraries", "gradtape", "--only", "wide Jacobian, s", "--seconds", "0.01"])
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "Jacobian" in line]
    assert row.split("|")[2].strip().endswith("s")
