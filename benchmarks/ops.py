"""Every op sample, forward plus backward, against NumPy and PyTorch: `python -m benchmarks.ops`.

Each sample of the test suite runs as it is, at about 10 elements, and stretched to about 10^6.
An op is over the limit if it takes more than twice PyTorch's time, unless the bare NumPy call
already takes twice as long as PyTorch's forward pass. PyTorch's result must agree to be timed.
Each figure is the best of a short run. A sample near the limit or over it is timed again at length.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import re
import sys
import warnings
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from unittest import mock

import numpy as np

import gradtape as gt
from benchmarks.engines.gradtape import Adapter
from benchmarks.measure import WARM_UP_CALLS, median_time, time_calls
from benchmarks.tables import describe_machine, format_ratio, format_time, markdown_table
from benchmarks.workloads import CASES
from gradtape import discarded
from gradtape.graph.hot import hot_tapes
from gradtape.ops import nest

LIMIT = 2
SLOW = 0.01  # seconds; a sample stops growing once NumPy takes this long, or PyTorch four times it
DOUBT = 1.15  # the factor by which a short run may be off


class Row(NamedTuple):
    """The times of one sample at one size. PyTorch's are None if it cannot run the sample."""

    name: str
    elements: int
    numpy: float
    gradtape: float
    torch_forward: float | None = None
    torch: float | None = None

    @property
    def ratio(self) -> float:
        """gradtape's time over PyTorch's."""
        return self.gradtape / self.torch if self.torch else 0

    @property
    def over_limit(self) -> bool:
        """Whether gradtape is too slow, and NumPy's kernel is not to blame."""
        return self.exceeds(1)

    def exceeds(self, margin: float) -> bool:
        """Whether it would be over the limit if both comparisons were worse by this factor."""
        return self.ratio * margin > LIMIT and self.numpy <= margin * LIMIT * self.torch_forward


def load_samples():
    """Return the test suite's samples, by name."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    return importlib.import_module("samples").SAMPLES


def is_float(x):
    """Return whether a value, in any library, can have a gradient."""
    return bool(re.search("float|complex", str(getattr(x, "dtype", ""))))


def float_results(result):
    """Return those results of a call that have a gradient."""
    return list(filter(is_float, nest.flatten(result)))


def with_float_results(call):
    """Return a call that gives a list of `call`'s float results, with no search each time."""
    result = call()
    if hasattr(result, "dtype"):
        return lambda: [call()]
    wanted = list(map(is_float, nest.flatten(result)))
    return lambda: list(itertools.compress(nest.flatten(call()), wanted))


# Ways to enlarge a sample. Each gives an argument's new shape from its position, its shape, how
# many times larger it should become, and the highest rank among the arguments.
STRETCHES = [
    lambda i, shape, times, rank: [n if n == 1 else round(n * times ** (1 / rank)) for n in shape],
    lambda i, shape, times, rank: [round(n * times) for n in shape[:1]] + list(shape[1:]),
    lambda i, shape, times, rank: [round(times), *shape],
    lambda i, shape, times, rank: shape if i else [round(shape[0] * times), *shape[1:]],
    lambda i, shape, times, rank: shape if i else [round(times), *shape],
]


def stretched(x, shape, rng):
    """Return values like those of `x` in another shape: its own again, slightly disturbed."""
    if x.shape == tuple(shape):
        return x
    if x.shape == tuple(shape[1:]):  # a stack of copies keeps each matrix's structure
        return np.broadcast_to(x, shape).copy()
    values = rng.choice(x.ravel(), shape)
    return values * rng.uniform(0.95, 1, shape) if x.dtype.kind in "fc" else values


def takes_over(seconds, call, *args):
    """Return a call's result, and whether it takes so long even at a second try."""
    for _ in range(2):
        start = perf_counter()
        result = call(*args)
        if perf_counter() - start <= seconds:
            return result, False
    return result, True


def has_gradient(sample, args, results):
    """Return whether the gradient exists, as that of many spare singular vectors does not."""
    gradients = gradtape_step(sample, args, list(map(np.ones_like, results)))()
    return not any(x is not None and np.isnan(x).any() for x in gradients)


def enlarged(sample, elements, rival=None):
    """Return a sample's arguments with about this many elements going in or out, and that size.

    They grow in steps, since some results and costs grow much faster than their arguments.
    `rival(args)` is PyTorch's forward pass, if it has one.
    """
    best, best_size = sample.args, 0
    start, rank = max(x.size for x in sample.args), max(1, *[x.ndim for x in sample.args])
    for stretch in STRETCHES:
        for step, goal in enumerate(elements / np.sqrt(10) ** np.arange(8)[::-1]):
            rng = np.random.default_rng(0)
            try:
                shapes = [
                    stretch(i, x.shape, goal / start, rank) for i, x in enumerate(sample.args)
                ]
                args = list(map(stretched, sample.args, shapes, [rng] * len(shapes)))
                results, is_slow = takes_over(SLOW, sample.expected, *args)
                results = float_results(results)
                # A reference may be written for the sample's own shapes only.
                ours = float_results(sample(*map(gt.constant, args)))
                np.testing.assert_equal([x.shape for x in ours], [x.shape for x in results])
            except Exception:  # the sample does not accept this kind of shape
                break
            if not all(np.isfinite(x).all() for x in results):
                break
            size = max(x.size for x in [*args, *results])
            if step == 0 and not has_gradient(sample, args, results):
                break
            if size > best_size:
                best, best_size = args, size
            if rival and size <= elements / 2:
                with contextlib.suppress(Exception):  # the final size decides whether it can run
                    is_slow = is_slow or takes_over(4 * SLOW, rival, args)[1]
            if size > elements / 2 or (is_slow and size > elements / 100):
                return args, size
            if is_slow:
                break
    return best, best_size


def gradtape_step(sample, args, seeds):
    """Return a call that runs the sample under a tape and takes its gradient."""
    inputs = [(gt.Variable if x.dtype.kind in "fc" else gt.constant)(x) for x in args]
    sources, seeds = [inputs[i] for i in sample.floats], list(map(gt.constant, seeds))
    forward = with_float_results(functools.partial(sample, *inputs))

    def step():
        with gt.GradientTape() as tape:
            results = forward()
        return tape.gradient(results, sources, seeds)

    return step


def agree(got, want):
    """Return whether a result of PyTorch's is NumPy's, up to the signs that LAPACK leaves open."""
    got = got.numpy(force=True)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return False
    tolerance = 1e-3 * np.abs(want).max()
    return any(np.abs(form(got) - form(want)).max() <= tolerance for form in (np.asarray, np.abs))


def torch_steps(spellings, sample, args, seeds, expected):
    """Return the first of the spellings that matches NumPy, its forward call and its whole step."""
    import torch

    from benchmarks.torch_idioms import computed

    inputs = [torch.tensor(x, requires_grad=x.dtype.kind in "fc") for x in args]
    sources, seeds = [inputs[i] for i in sample.floats], list(map(torch.tensor, seeds))
    has_complex = any(x.dtype.kind == "c" for x in [*args, *expected])

    def differentiate(forward):
        return torch.autograd.grad(forward(), sources, seeds, allow_unused=True)

    for spelling in spellings:
        with contextlib.suppress(Exception):  # PyTorch lacks the function, or its derivative
            forward = with_float_results(functools.partial(spelling, *inputs))
            if all(itertools.starmap(agree, zip(forward(), expected, strict=True))):
                finish = computed if has_complex else lambda call: call
                forward = finish(forward)
                step = finish(functools.partial(differentiate, forward))
                step()
                return spelling, forward, step
    return ()


def best_time(call, seconds):
    """Return the shortest duration of a call in about `seconds`, after warming it up.

    A slow call is not warmed up for long enough to be compiled, which can only count against it.
    """
    estimate = min(time_calls(call, 2))
    if estimate > 4 * seconds:
        return estimate
    if estimate * WARM_UP_CALLS < 4 * seconds:
        estimate = min(time_calls(call, WARM_UP_CALLS))
    return min(time_calls(call, 1 + int(seconds / estimate)))


def timed(name, size, calls, seconds):
    """Return the row of these calls. If it is in doubt, they take turns in three longer runs."""
    row = Row(name, size, *[best_time(call, seconds) for call in calls])
    if not row.exceeds(DOUBT):
        return row
    runs = [[best_time(call, 3 * seconds) for call in calls] for _ in range(3)]
    return Row(name, size, *np.min(runs, 0).tolist())


def measure(sample, elements, seconds, single):
    """Return a sample's row, or None if it cannot be stretched to that size."""
    import torch

    from benchmarks.torch_idioms import spellings

    def problem(args):
        if single:
            args = [x.astype({"f": "f4", "c": "c8"}.get(x.dtype.kind, x.dtype)) for x in args]
        expected = float_results(sample.expected(*args))
        rng = np.random.default_rng(0)
        return args, [rng.uniform(1, 2, x.shape).astype(x.dtype) for x in expected], expected

    args, seeds, expected = problem(sample.args)
    size = max(x.size for x in args)
    rival = torch_steps(spellings(sample), sample, args, seeds, expected)
    if elements:
        print(sample.name, file=sys.stderr)  # all of them together take minutes
        forward = rival and (lambda args: rival[0](*map(torch.as_tensor, args)))
        args, size = enlarged(sample, elements, forward)
        if size < elements / 100:
            return None
        args, seeds, expected = problem(args)
        rival = rival and torch_steps(spellings(sample), sample, args, seeds, expected)
    hot_tapes.clear()  # as if this were the program's only loop
    calls = [functools.partial(sample.expected, *args), gradtape_step(sample, args, seeds)]
    return timed(sample.name, size, [*calls, *rival[1:]], seconds)


def report(rows, worst):
    """Return a summary, and tables of the slowest ops against PyTorch and against NumPy."""
    compared = [row for row in rows if row.torch]
    lines = [f"{len(rows)} samples, of which PyTorch runs {len(compared)}."]
    if compared:
        lines[0] += (
            f" The median takes {format_ratio(np.median([row.ratio for row in compared]))} of its"
            f" time, and {sum(row.over_limit for row in compared)} are over the limit (*)."
        )
    header = ["sample", "elements", "NumPy", "gradtape", "PyTorch", "/ NumPy", "/ PyTorch"]
    for slowness in (lambda row: (row.over_limit, row.ratio), lambda row: row.gradtape / row.numpy):
        cells = [
            [
                row.name + " *" * row.over_limit,
                f"{row.elements:,}",
                *[format_time(t) if t else "-" for t in (row.numpy, row.gradtape, row.torch)],
                format_ratio(row.gradtape / row.numpy),
                format_ratio(row.ratio or None),
            ]
            for row in sorted(rows, key=slowness, reverse=True)[:worst]
        ]
        lines.append(markdown_table(header, cells))
    return "\n\n".join(lines)


@mock.patch.object(gt.config, "hot_tapes", False)  # time the plain sweep, not compiled code
def discard_check(seconds, scale):
    """Return a table of what looking for discarded elements adds to an ordinary backward pass."""
    rows = []
    for case in [case.scaled(scale) for case in CASES if not case.train]:
        problem = case.build(Adapter(compiled=False))
        variables = list(map(gt.Variable, problem.parameters))
        with gt.GradientTape(persistent=True) as tape:
            loss = problem.loss(variables, *map(gt.constant, problem.data))
        backward = functools.partial(tape.gradient, loss, variables)
        with mock.patch.object(discarded, "any_nan", wraps=discarded.any_nan) as check:
            backward()
        alone = median_time(functools.partial(discarded.any_nan, *check.call_args.args), seconds)
        whole = median_time(backward, seconds)
        rows.append([case.label, *map(format_time, (whole, alone)), f"{alone / whole:.1%}"])
    return markdown_table(["workload", "backward pass", "the check", "share"], rows)


def main(argv: list[str] | None = None) -> None:
    """Print the tables."""
    parts = ["small", "large", "check"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--match", default="", help="a regular expression for the samples' names")
    parser.add_argument("--float32", action="store_true", help="use single precision")
    parser.add_argument("--scale", type=float, default=1, help="shrink or grow the large sizes")
    parser.add_argument("--seconds", type=float, default=0.015, help="time to spend on each figure")
    parser.add_argument("--worst", type=int, default=20, help="rows in each table")
    options = parser.parse_args(argv)
    samples = [each for name, each in load_samples().items() if re.search(options.match, name)]
    print(describe_machine(["gradtape", "numpy", "torch"]))

    for part, elements in (("small", None), ("large", 10**6 * options.scale)):
        if part in options.parts:
            with warnings.catch_warnings(action="ignore"):
                rows = [measure(x, elements, options.seconds, options.float32) for x in samples]
            print(f"\n## Forward and backward, {part}\n")
            print(report([row for row in rows if row], options.worst))
            if left_out := [x.name for x, row in zip(samples, rows, strict=True) if not row]:
                print(f"\nThese have fixed shapes: {', '.join(left_out)}.")
    if "check" in options.parts:
        print("\n## The check for discarded elements\n")
        print(discard_check(options.seconds, options.scale))


if __name__ == "__main__":
    main()
