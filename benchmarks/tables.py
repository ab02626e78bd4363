"""Markdown tables, figures with their units, and a description of the machine."""

import contextlib
import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

PACKAGES = ("gradtape", "numpy", "llvmlite", "torch", "tensorflow", "jax", "autograd")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table that also lines up in a terminal: labels on the left, then figures."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *(":".rjust(width, "-") for width in widths[1:])])
    padded = (
        [label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for label, *cells in lines
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in padded)


def format_time(seconds: float) -> str:
    """Return a duration to three digits, in the unit that suits it."""
    for unit, size in (("ns", 1e-9), ("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"


def format_memory(size: int | None) -> str:
    """Return a number of bytes in mebibytes."""
    return "n/a" if size is None else f"{size / 2**20:.1f} MiB"


def format_ratio(ratio: float | None) -> str:
    """Return a speed-up, or a dash where there is none to give."""
    return "-" if ratio is None else f"{ratio:.2f}x"


def describe_machine(packages: Iterable[str] = PACKAGES) -> str:
    """Return the hardware, and the versions of those `packages` that are installed."""
    processor, cores = platform.processor(), os.cpu_count()
    if platform.system() == "Linux":
        cores = len(os.sched_getaffinity(0))
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = model[1]
    versions = [f"Python {platform.python_version()}"]
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    limits = [f"{key}={value}" for key, value in os.environ.items() if key.endswith("_NUM_THREADS")]
    hardware = [processor, f"{cores} cores", f"{platform.system()} {platform.machine()}", *limits]
    return f"{', '.join(hardware)}; {', '.join(versions)}"
