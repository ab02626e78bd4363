"""How gradtape's costs grow: `python -m benchmarks.scaling`.

Time per op should not rise with the length of a tape, nor time per read with the size of an array,
nor memory with the number of steps. Looking for hot tapes should cost little where none repeat.
"""

import argparse
import gc
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from time import perf_counter

import numpy as np

import gradtape as gt
from benchmarks.measure import memory_in_use
from benchmarks.processes import Host
from benchmarks.tables import describe_machine, format_memory, format_time, markdown_table


def chain(count: int) -> list[float]:
    """Return the seconds per op to record, differentiate and free one long chain."""
    x, factor = gt.Variable(np.ones(3)), 1 + 1 / count

    def program():
        y = x
        for _ in range(count):
            y = y * factor
        return y

    return [seconds / count for seconds in _phases(program, x, factor**count)]


def reads(count: int) -> list[float]:
    """Return the same three times per read, for a loop that adds up `x[i]` over a whole array."""
    x = gt.Variable(np.ones(count))
    phases = _phases(lambda: sum(x[i] for i in range(count)), x, 1)
    return [seconds / count for seconds in phases]


def _phases(program: Callable[[], gt.Tensor], x: gt.Variable, expected: float) -> list[float]:
    start = perf_counter()
    with gt.GradientTape(persistent=True) as tape:  # persistent, so that freeing is timed apart
        y = program()
    recorded = perf_counter()
    gradient = tape.gradient(y, x)
    swept = perf_counter()
    del tape, y
    freed = perf_counter()
    np.testing.assert_allclose(gradient.numpy(), expected)
    return [recorded - start, swept - recorded, freed - swept]


def memory_over_steps(checkpoints: list[int]) -> list[int | None]:
    """Return the resident heap at each checkpoint of a training loop with no cycle collector."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(32, 64)), rng.integers(10, size=32)
    weights = [gt.Variable(rng.normal(0, 0.1, shape)) for shape in ((64, 64), (64, 10))]
    gc.disable()
    sizes = []
    for step in range(1, checkpoints[-1] + 1):
        with gt.GradientTape() as tape:
            loss = gt.nn.cross_entropy(np.tanh(x @ weights[0]) @ weights[1], labels)
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)
        if step in checkpoints:
            sizes.append(memory_in_use())
    return sizes


# For a step's number and a random generator: the rows of its batch, and each layer's activation.
CHANGING_LOOPS = {
    "new ops in each step": lambda step, rng: (8, rng.integers(2, size=24)),
    "new shapes in each step": lambda step, rng: (1 + step, [0] * 24),
    "100 shapes, at random": lambda step, rng: (rng.integers(1, 101), [0] * 24),
    "8 shapes, at random": lambda step, rng: (rng.integers(1, 9), [0] * 24),
}


def changing_loop(name: str, steps: int) -> list[float]:
    """Return the seconds for a loop whose tapes keep changing: with hot tapes, and without."""
    rng, totals = np.random.default_rng(0), {True: 0.0, False: 0.0}
    weights = gt.Variable(rng.normal(0, 0.5, (4, 4)))
    for step in range(steps):
        rows, layers = CHANGING_LOOPS[name](step, rng)
        for is_on in (step % 2 == 0, step % 2 == 1):  # in turns, so that both meet the same noise
            gt.config.hot_tapes, start = is_on, perf_counter()
            with gt.GradientTape() as tape:
                x = np.ones((rows, 4))
                for layer in layers:
                    x = (np.tanh, np.sin)[layer](x @ weights)
            tape.gradient(x, weights)
            totals[is_on] += perf_counter() - start
    return list(totals.values())


def import_times() -> list[float]:
    """Return the median seconds to import NumPy in a new interpreter, and then gradtape."""
    code = (
        "from time import perf_counter as now\n"
        "start = now(); import numpy; middle = now(); import gradtape\n"
        "print(middle - start, now() - middle)"
    )
    with tempfile.TemporaryDirectory() as cache:  # an installed package has its bytecode
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        command = [sys.executable, "-c", code]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(7)]
    return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]


def main(argv: list[str] | None = None) -> None:
    """Print the tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--power", type=int, choices=range(4, 8), default=6, help="tapes reach 10**POWER ops"
    )
    power = parser.parse_args(argv).power
    print(describe_machine(["gradtape", "numpy", "llvmlite"]))

    with Host("gradtape") as host:
        for title, function, counts in (
            ("Time per op of a chain", chain, [10**n for n in range(3, power + 1)]),
            ("Time per read of a loop over `x[i]`", reads, [10**n for n in range(2, power)]),
        ):
            rows = [
                [f"{count:,}", *map(format_time, host.run(function, count, limit=600))]
                for count in counts
            ]
            _section(title, ["count", "record", "gradient", "free"], rows)

        checkpoints = [10**n for n in range(1, power - 1)]
        sizes = host.run(memory_over_steps, checkpoints, limit=600)
        rows = [[f"{n:,}", format_memory(size)] for n, size in zip(checkpoints, sizes, strict=True)]
        _section("Memory while training with the cycle collector off", ["steps", "heap"], rows)

        rows, steps = [], min(2000, 10 ** (power - 2))
        for name in CHANGING_LOOPS:
            hot, cold = host.run(changing_loop, name, steps, limit=600)
            rows.append([name, format_time(hot), format_time(cold), f"{hot / cold - 1:+.1%}"])
        header = ["loop", "hot tapes", "without", "change"]
        _section(f"{steps:,} steps whose tapes keep changing", header, rows)

    numpy, added = map(format_time, import_times())
    _section("Import time", ["module", "time"], [["numpy", numpy], ["gradtape, after it", added]])


def _section(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n### {title}\n\n{markdown_table(header, rows)}", flush=True)


if __name__ == "__main__":
    main()
