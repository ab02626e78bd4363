"""Every op sample, forward plus backward, against NumPy and PyTorch: `python -m benchmarks.ops`.

Each sample of the test suite runs as it is, at about 10 elements, and stretched to about 10^6.
An op is over the limit if it takes more than twice PyTorch's time, unless the bare NumPy call
already takes twice as long as PyTorch's forward pass. PyTorch's result must agree to be timed.
"""

import argparse
import functools
import importlib
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import gradtape as gt
from benchmarks.engines.gradtape import Adapter
from benchmarks.measure import median_time, time_calls
from benchmarks.tables import describe_machine, format_ratio, format_time, markdown_table
from benchmarks.workloads import CASES
from gradtape import discarded
from gradtape.ops import nest

LIMIT = 2
SLOW = 0.01  # seconds; a sample stops growing once NumPy alone takes this long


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
        return self.ratio > LIMIT and self.numpy <= LIMIT * self.torch_forward


def load_samples():
    """Return the test suite's samples, by name."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    return importlib.import_module("samples").SAMPLES


def float_results(result):
    """Return those results of a call, in any library, that have a gradient."""
    leaves = [x for x in nest.flatten(result) if hasattr(x, "dtype")]
    return [x for x in leaves if re.search("float|complex", str(x.dtype))]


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


def enlarged(sample, elements):
    """Return a sample's arguments with about this many elements going in or out, and that size.

    They grow in steps, since some results and costs grow much faster than their arguments.
    """
    best, best_size = sample.args, 0
    start, rank = max(x.size for x in sample.args), max(1, *[x.ndim for x in sample.args])
    for stretch in STRETCHES:
        for goal in elements / np.sqrt(10) ** np.arange(8)[::-1]:
            rng = np.random.default_rng(0)
            try:
                shapes = [
                    stretch(i, x.shape, goal / start, rank) for i, x in enumerate(sample.args)
                ]
                args = list(map(stretched, sample.args, shapes, [rng] * len(shapes)))
                results = float_results(sample.expected(*args))
                # A reference may be written for the sample's own shapes only.
                ours = float_results(sample(*map(gt.constant, args)))
                np.testing.assert_equal([x.shape for x in ours], [x.shape for x in results])
            except Exception:  # the sample does not accept this kind of shape
                break
            if not all(np.isfinite(x).all() for x in results):
                break
            size = max(x.size for x in [*args, *results])
            if size > best_size:
                best, best_size = args, size
            is_slow = min(time_calls(functools.partial(sample.expected, *args), 2)) > SLOW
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


def with_float_results(call):
    """Return a call that gives a list of `call`'s float results, searching only if it must."""
    if hasattr(call(), "dtype"):
        return lambda: [call()]
    return lambda: float_results(call())


def torch_steps(sample, args, seeds, expected):
    """Return PyTorch's forward call and its whole step, or None if it cannot match NumPy."""
    import torch
    import torch._numpy
    from torch.nn import functional
    from torch.utils.checkpoint import checkpoint

    native = {
        "relu": torch.relu,
        "sigmoid": torch.sigmoid,
        "softmax": lambda x: torch.softmax(x, 0),
        "log_softmax": lambda x: torch.log_softmax(x, -1),
        "logsumexp": lambda x: torch.logsumexp(x, 1),
        "cross_entropy": functional.cross_entropy,
        "recompute_grad": lambda *x: checkpoint(sample.expected, *x, np=torch, use_reentrant=False),
    }
    inputs = [torch.tensor(x, requires_grad=x.dtype.kind in "fc") for x in args]
    sources, seeds = [inputs[i] for i in sample.floats], list(map(torch.tensor, seeds))

    def through_numpy_layer():
        result = sample.expected(*map(torch._numpy.ndarray, inputs), np=torch._numpy)
        return nest.map_leaves(lambda x: getattr(x, "tensor", x), result)

    def differentiate(forward):
        return torch.autograd.grad(forward(), sources, seeds, allow_unused=True)

    # Most of PyTorch's functions have NumPy's names. Its NumPy layer covers some others.
    for call in (
        lambda: native[sample.name](*inputs),
        lambda: sample.expected(*inputs, np=torch),
        through_numpy_layer,
    ):
        try:
            for got, want in zip(float_results(call()), expected, strict=True):
                got = got.detach().resolve_conj().resolve_neg().numpy()
                np.testing.assert_allclose(got, want, 1e-3, 1e-3 * np.abs(want).max(), strict=True)
            step = functools.partial(differentiate, with_float_results(call))
            step()
        except Exception:
            continue
        return call, step
    return None


def measure(sample, elements, seconds, single):
    """Return a sample's row, or None if it cannot be stretched to that size."""
    args, size = sample.args, max(x.size for x in sample.args)
    if elements:
        print(sample.name, file=sys.stderr)  # all of them together take minutes
        args, size = enlarged(sample, elements)
        if size < elements / 100:
            return None
    if single:
        args = [x.astype({"f": "f4", "c": "c8"}.get(x.dtype.kind, x.dtype)) for x in args]
    expected = float_results(sample.expected(*args))
    rng = np.random.default_rng(0)
    seeds = [rng.uniform(1, 2, x.shape).astype(x.dtype) for x in expected]
    calls = [functools.partial(sample.expected, *args), gradtape_step(sample, args, seeds)]
    calls += torch_steps(sample, args, seeds, expected) or ()
    return Row(sample.name, size, *[median_time(call, seconds) for call in calls])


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
    parser.add_argument("--seconds", type=float, default=0.02, help="time to spend on each figure")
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
