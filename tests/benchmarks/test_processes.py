import math
import os
import time

import pytest

from benchmarks.processes import Host, MeasurementFailed


@pytest.fixture(scope="module")
def host():
    with Host("math") as host:
        yield host


def test_each_call_has_a_process_of_its_own(host):
    assert len({os.getpid(), host.run(os.getpid), host.run(os.getpid)}) == 3


@pytest.mark.parametrize(
    ("function", "argument", "limit", "status", "detail"),
    [
        (math.sqrt, -1, 60, "failed", "ValueError"),
        (os._exit, 3, 60, "crashed", "exit code 3"),
        (time.sleep, 600, 0.05, "timeout", "0.05 s"),
    ],
)
def test_a_failure_costs_one_figure_only(host, function, argument, limit, status, detail):
    with pytest.raises(MeasurementFailed, match=detail) as failure:
        host.run(function, argument, limit=limit)
    assert failure.value.status == status
    assert host.run(math.sqrt, 4) == 2


def test_a_library_that_is_not_installed_is_reported():
    with Host("no_such_library") as host, pytest.raises(MeasurementFailed, match="missing"):
        host.run(os.getpid)
