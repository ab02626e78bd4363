"""Time, peak memory and agreement of a call that takes no arguments."""

import ctypes
import gc
import os
import platform
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

Call = Callable[[], object]

WARM_UP_CALLS = 12  # more than any engine needs to notice a repeat and compile it
CAN_MEASURE_MEMORY = platform.libc_ver()[0] == "glibc" and Path("/proc/self/clear_refs").exists()


def time_calls(call: Call, count: int) -> list[float]:
    """Return the seconds that each of `count` calls takes."""
    durations = []
    for _ in range(count):
        start = perf_counter()
        call()
        durations.append(perf_counter() - start)
    return durations


def median_time(call: Call, seconds: float = 0.2, warm_up: int = WARM_UP_CALLS) -> float:
    """Return the median duration of a warm call, sampled for `seconds` and at least five times.

    Very short calls are timed in batches, so that reading the clock does not count.
    """
    time_calls(call, warm_up)
    deadline = perf_counter() + seconds
    samples = time_calls(call, 1)
    batch = max(1, int(1e-4 / max(samples[0], 1e-7)))
    while len(samples) < 5 or perf_counter() < deadline:
        start = perf_counter()
        for _ in range(batch):
            call()
        samples.append((perf_counter() - start) / batch)
    return statistics.median(samples)


def cpu_time_of_others() -> float:
    """Return a running total of the CPU seconds that other processes use. Zero if not on Linux.

    Engines whose threads spin can lose a factor of 100 on a busy machine, so watch this too.
    """
    statistics_file = Path("/proc/stat")
    if not statistics_file.exists():
        return 0
    user, nice, system = map(int, statistics_file.read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - process_time()


def memory_in_use() -> int | None:
    """Return the bytes of resident heap, after handing freed memory back. None if not on Linux."""
    if not CAN_MEASURE_MEMORY:
        return None
    ctypes.CDLL(None).malloc_trim(0)
    return _memory_status()["RssAnon"]


def peak_growth(call: Call, baseline: int | None) -> int | None:
    """Return how many bytes above `baseline` the resident heap rises during a call.

    Take the baseline with `memory_in_use` before the first call ever. Then the buffers that an
    engine keeps between calls count as well, while the pages of its libraries and the scratch
    space of its compiler do not. Do this after timing: it makes the allocator start afresh.
    """
    if baseline is None:
        return None
    gc.collect()
    memory_in_use()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    call()
    status = _memory_status()
    return max(0, status["VmHWM"] - status["RssFile"] - status["RssShmem"] - baseline)


def _memory_status() -> dict[str, int]:
    rows = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}


def fingerprint(arrays: Iterable[np.ndarray]) -> list[list[float]]:
    """Return eight fixed random projections of each real array.

    Projections preserve distances roughly, so results can be compared between processes, and with
    an earlier run's file, without storing them.
    """
    projections = []
    for array in arrays:
        rng = np.random.default_rng(array.shape)
        values = array.astype(np.float64).ravel()
        projections.append([float(values @ rng.uniform(-1, 1, values.size)) for _ in range(8)])
    return projections


def disagreement(found: list[list[float]], expected: list[list[float]]) -> float:
    """Return the worst relative distance between the arrays behind two fingerprints."""
    if len(found) != len(expected) or not np.isfinite([found, expected]).all():
        return np.inf
    distances = np.linalg.norm(np.subtract(found, expected), axis=1)
    sizes = np.linalg.norm([found, expected], axis=2).max(axis=0)
    return float(np.max(distances / np.where(sizes > 0, sizes, 1)))
