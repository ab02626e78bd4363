"""Each public feature, by each way of calling it: `python -m benchmarks.interfaces`.

An eager way is compared with the best that eager PyTorch or autograd can do for the same result,
by whichever of their ways is fastest. A compiled way must also beat `jax.jit`. TensorFlow and
`torch.compile` are left out, since they take minutes to start and lead on few workloads.
"""

import argparse
import importlib
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.features import COMPILED, Data
from benchmarks.measure import (
    WARM_UP_CALLS,
    Call,
    disagreement,
    fingerprint,
    median_time,
    time_calls,
)
from benchmarks.processes import Host
from benchmarks.tables import describe_machine, format_ratio, format_time, markdown_table

SIDES = {"small": 8, "large": 400}  # of the matrices
LIBRARIES = ("torch", "autograd", "jax", "gradtape")
_THREADED = 60  # a side from which products use several cores
_DRAWS = 20_000  # enough to know their moments to about 1%


class Timing(NamedTuple):
    """One library's time for one way of calling a feature, and a fingerprint of its result."""

    library: str
    feature: str
    way: str
    seconds: float
    result: list[list[float]]


class Row(NamedTuple):
    """One of gradtape's ways, and the fastest peer that it must beat."""

    size: str
    ours: Timing
    peer: Timing | None

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours."""
        return self.peer.seconds / self.ours.seconds if self.peer else None


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, tuple | list):
        for part in result:
            yield from _arrays(part)
    else:
        yield np.asarray(result.detach() if hasattr(result, "detach") else result)


def result_of(feature: str, call: Call) -> list[list[float]]:
    """Return what must agree between libraries: the first result, or the moments of draws."""
    if not feature.startswith("random"):
        # Libraries divide a layer's weights differently, so only the first kernel is compared.
        arrays = islice(_arrays(call()), 1 if feature.startswith("nn.") else None)
        # A fingerprint reads every element, which for a large result takes longer than timing it.
        return fingerprint(x[:: max(len(x) // 16, 1)] if x.ndim else x for x in arrays)
    draws = [np.array(call(), float)]
    draws += [np.array(call(), float) for _ in range(_DRAWS // draws[0].size)]
    return [[np.mean(draws), np.std(draws)], list(draws[0].shape)]


def measure(library: str, side: int, match: str, seconds: float) -> list[Timing]:
    """Return a library's timings for the features whose names match."""
    module, timings = importlib.import_module(f"benchmarks.features.{library}"), []
    with tempfile.TemporaryDirectory() as folder:
        for feature, way, call in module.calls(Data(side, Path(folder))):
            if re.search(match, feature):
                result = result_of(feature, call)
                if side > _THREADED:
                    # BLAS threads spin for a while after the last row, and after any eager calls
                    # that come before compiled ones.
                    time_calls(call, WARM_UP_CALLS)
                    time.sleep(0.12)
                timings.append(Timing(library, feature, way, median_time(call, seconds), result))
    return timings


def compare(size: str, timings: list[Timing]) -> list[Row]:
    """Return a row for each of gradtape's timings. Raise if any two results differ."""
    firsts: dict[str, Timing] = {}
    for each in timings:
        first = firsts.setdefault(each.feature, each)
        allowed = 0.05 if each.feature.startswith("random") else 1e-3
        if not disagreement(each.result, first.result) < allowed:
            raise ValueError(f"The {size} results of {each[:3]} and {first[:3]} differ.")

    def fastest_peer(ours: Timing) -> Timing | None:
        peers = [x for x in timings if x.feature == ours.feature and x.library != "gradtape"]
        peers = [x for x in peers if ours.way == COMPILED or x.way != COMPILED]
        return min(peers, key=lambda x: x.seconds, default=None)

    return [Row(size, x, fastest_peer(x)) for x in timings if x.library == "gradtape"]


def _table(rows: list[Row]) -> str:
    cells = [
        [
            *(row.ours.feature, row.ours.way, row.size, format_time(row.ours.seconds)),
            *((row.peer.library, format_time(row.peer.seconds)) if row.peer else "--"),
            format_ratio(row.ratio),
        ]
        for row in rows
    ]
    header = ["feature", "way", "size", "gradtape", "fastest peer", "its time", "speed-up"]
    return markdown_table(header, cells)


def _summary(rows: list[Row]) -> str:
    groups: dict[str, list[Any]] = {}
    for row in rows:
        kind = COMPILED if row.ours.way == COMPILED else "eager"
        groups.setdefault(f"{kind}, {row.size}", []).append(row.ratio)
    cells = [
        [
            *(name, str(len(ratios)), str(sum(ratio < 1 for ratio in ratios))),
            *map(format_ratio, (statistics.geometric_mean(ratios), min(ratios))),
        ]
        for name, ratios in groups.items()
    ]
    return markdown_table(["ways", "rows", "losses", "geometric mean", "worst"], cells)


def report(rows: list[Row], worst: int) -> str:
    """Return every row, then the worst gaps and a summary."""
    compared = sorted([row for row in rows if row.peer], key=lambda row: row.ratio)
    parts = [_table(rows)]
    if compared:
        parts += ["## The worst gaps", _table(compared[:worst]), _summary(compared)]
    return "\n\n".join(parts)


def main(argv: list[str] | None = None) -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--sizes", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--match", default="", help="a regular expression for the features' names")
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow every side")
    parser.add_argument("--seconds", type=float, default=0.05, help="time to spend on each figure")
    parser.add_argument(
        "--rounds", type=int, default=1, help="turns for each library, of which the best counts"
    )
    parser.add_argument("--worst", type=int, default=20, help="rows in the table of gaps")
    options = parser.parse_args(argv)
    best: dict[str, dict[tuple[str, ...], Timing]] = {size: {} for size in options.sizes}
    for library in list(options.libraries) * options.rounds:
        with Host(f"benchmarks.features.{library}") as host:
            for size, found in best.items():
                side = max(round(SIDES[size] * options.scale), 2)
                job = measure, library, side, options.match, options.seconds
                for new in host.run(*job, limit=900):
                    found[new[:3]] = min(found.get(new[:3], new), new, key=lambda x: x.seconds)
    rows = [row for size, found in best.items() for row in compare(size, list(found.values()))]
    if not rows:
        parser.error(f"gradtape was timed on no feature that matches {options.match!r}")
    print(f"{describe_machine()}\n\n{report(rows, options.worst)}")


if __name__ == "__main__":
    main()
