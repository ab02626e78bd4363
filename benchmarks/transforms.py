"""The transforms against their peers: `python -m benchmarks.transforms`.

Every library runs eagerly, in float32, and shows its best way for each workload: forward or
reverse mode, and vectorised where it can be. Then come the cost of a jvp, and the memory that
recomputation saves.
"""

import argparse
import functools
import importlib
import statistics
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.measure import disagreement, fingerprint, median_time, time_calls
from benchmarks.processes import Host, MeasurementFailed
from benchmarks.tables import (
    describe_machine,
    format_memory,
    format_ratio,
    format_time,
    markdown_table,
)

# A workload is a transform, and the widths of a network of tanh layers. A Jacobian is that of the
# output by the input, and a Hessian that of the loss. The others differentiate the loss by the
# weights, over a batch of the given size.
WORKLOADS = {
    "tall Jacobian, small": ("jacobian", (4, 32, 32, 64), 1),
    "tall Jacobian, large": ("jacobian", (64, 512, 512, 2048), 1),
    "wide Jacobian, small": ("jacobian", (64, 32, 32, 4), 1),
    "wide Jacobian, large": ("jacobian", (2048, 512, 512, 64), 1),
    "Hessian, 200×200": ("hessian", (200, 128, 128, 10), 1),
    "hvp, small": ("hvp", (16, 32, 32, 4), 16),
    "hvp, large": ("hvp", (512, 512, 512, 10), 256),
    "per-example gradients, small": ("per_example", (16, 32, 32, 4), 32),
    "per-example gradients, large": ("per_example", (256, 256, 256, 10), 128),
}
LIBRARIES = ("torch", "jax", "tensorflow", "autograd", "gradtape")


def network(xp, weights, x):
    """Return the output of the layers."""
    for w in weights[:-1]:
        x = xp.tanh(x @ w)
    return x @ weights[-1]


def loss(xp, weights, x):
    """Return the sum of the squared outputs."""
    y = network(xp, weights, x)
    return xp.sum(y * y)


def arrays(widths, batch):
    """Return weights, a direction for each, and a batch of inputs."""
    rng = np.random.default_rng(0)
    shapes = zip(widths, widths[1:], strict=False)  # noqa: RUF007
    weights = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    directions = [rng.standard_normal(w.shape, np.float32) for w in weights]
    return weights, directions, rng.standard_normal((batch, widths[0]), np.float32)


# Each of these gives, for each transform, the calls worth trying. A call returns a list of arrays.


def _gradtape(weights, directions, batch):
    import gradtape as gt

    weights, directions = list(map(gt.constant, weights)), list(map(gt.constant, directions))
    x, batch, f = gt.constant(batch[0]), gt.constant(batch), functools.partial(loss, np)
    return {
        "jacobian": [lambda: [gt.jacobian(lambda x: network(np, weights, x))(x)]],
        "hessian": [lambda: [gt.hessian(f, 1)(weights, x)]],
        "hvp": [lambda: gt.hvp(lambda w: f(w, batch), (weights,), (directions,))],
        "per_example": [lambda: gt.vmap(gt.grad(f), (None, 0))(weights, batch)],
    }


def _functional(lib, xp, convert, finish, weights, directions, batch):
    """`torch.func` and JAX have the same transforms."""
    weights, directions = list(map(convert, weights)), list(map(convert, directions))
    x, batch, f = convert(batch[0]), convert(batch), functools.partial(loss, xp)
    output, gradient = functools.partial(network, xp, weights), lib.grad(lambda w: f(w, batch))
    modes = lib.jacfwd, lib.jacrev
    calls = {
        "jacobian": [lambda mode=mode: [mode(output)(x)] for mode in modes],
        "hessian": [lambda mode=mode: [mode(lib.grad(f, 1), 1)(weights, x)] for mode in modes],
        "hvp": [
            lambda: lib.jvp(gradient, (weights,), (directions,))[1],
            lambda: lib.vjp(gradient, weights)[1](directions)[0],
        ],
        "per_example": [lambda: lib.vmap(lib.grad(f), (None, 0))(weights, batch)],
    }
    return {name: [lambda c=c: finish(c()) for c in each] for name, each in calls.items()}


def _torch(*problem):
    import torch

    return _functional(torch.func, torch, torch.tensor, list, *problem)


def _jax(*problem):
    import jax

    return _functional(jax, jax.numpy, jax.numpy.asarray, jax.block_until_ready, *problem)


def _tensorflow(weights, directions, batch):
    import tensorflow as tf

    xp = argparse.Namespace(tanh=tf.tanh, sum=tf.reduce_sum)
    weights, directions = list(map(tf.constant, weights)), list(map(tf.constant, directions))
    x, batch = tf.constant(batch[:1]), tf.constant(batch)  # its products need matrices

    def taped(method, f, source, *more):
        with tf.GradientTape() as tape:
            tape.watch(source)
            y = f(source)
        return getattr(tape, method)(y, source, *more)

    def jacobian(f):
        return [tf.squeeze(taped("jacobian", f, x))]

    def gradient(weights, batch=batch):
        return taped("gradient", lambda w: loss(xp, w, batch), weights)

    return {
        "jacobian": [lambda: jacobian(lambda x: network(xp, weights, x))],
        "hessian": [
            lambda: jacobian(lambda x: taped("gradient", lambda x: loss(xp, weights, x), x))
        ],
        "hvp": [lambda: taped("gradient", gradient, weights, directions)],
        "per_example": [lambda: tf.vectorized_map(lambda x: gradient(weights, x[None]), batch)],
    }


def _autograd(weights, directions, batch):
    import autograd
    import autograd.numpy as xp

    x, f = batch[0], functools.partial(loss, xp)
    output = functools.partial(network, xp, weights)

    def columns():
        push = autograd.make_jvp(output)(x)
        return [np.stack([push(each)[1] for each in np.eye(x.size, dtype=x.dtype)], 1)]

    def per_example():
        gradients = [autograd.grad(f)(weights, each) for each in batch]
        return list(map(np.stack, zip(*gradients, strict=True)))

    is_tall = weights[-1].shape[1] > x.size
    return {
        "jacobian": [columns if is_tall else lambda: [autograd.jacobian(output)(x)]],
        "hessian": [lambda: [autograd.hessian(f, 1)(weights, x)]],
        "hvp": [lambda: autograd.make_hvp(f)(weights, batch)[0](directions)],
        "per_example": [per_example],
    }


def measure(library: str, workload: str, seconds: float) -> tuple[float, Any]:
    """Return the time of a library's best way, and a fingerprint of its result."""
    transform, widths, batch = WORKLOADS[workload]
    calls = globals()[f"_{library}"](*arrays(widths, batch))[transform]
    trials = [min(time_calls(call, 3)) for call in calls]
    best = calls[np.argmin(trials)]
    time = median_time(best, seconds, warm_up=12 if min(trials) < 0.05 else 2)
    return time, fingerprint(np.asarray(x)[-8:] for x in best())


def jvp_cost(widths: tuple[int, ...], size: int) -> list[float]:
    """Return the time of a forward pass and of a jvp by the input, both on tensors."""
    gt = importlib.import_module("gradtape")
    weights, _, x = arrays(widths, size)
    weights, x = list(map(gt.constant, weights)), gt.constant(x)
    f = functools.partial(loss, np, weights)
    return [median_time(call) for call in (lambda: f(x), lambda: gt.jvp(f, (x,), (x,)))]


def recomputation(recompute: bool) -> tuple[int, float]:
    """Return the peak bytes and the time of a gradient through 64 layers in 8 blocks."""
    gt = importlib.import_module("gradtape")
    weights, _, x = arrays((64,) * 65, 2048)
    weights = list(map(gt.Variable, weights))

    def block(h, start):
        for w in weights[start : start + 8]:
            h = np.tanh(h @ w)
        return h

    def step(block=gt.recompute_grad(block) if recompute else block):  # noqa: B008
        with gt.GradientTape() as tape:
            h = functools.reduce(block, range(0, 64, 8), x)
        return tape.gradient(h, weights)

    tracemalloc.start()
    time_calls(step, 4)  # so that the buffers kept between steps count too
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, median_time(step, warm_up=2)


def _compare(libraries: list[str], workloads: list[str], seconds: float) -> str:
    cells: dict[str, dict[str, float | str]] = {workload: {} for workload in workloads}
    expected: dict[str, Any] = {}
    for library in libraries:
        with Host(library) as host:
            for workload in workloads:
                try:
                    time, found = host.run(measure, library, workload, seconds)
                    agrees = disagreement(found, expected.setdefault(workload, found)) < 1e-3
                    cells[workload][library] = time if agrees else "differs"
                except MeasurementFailed as failure:
                    cells[workload][library] = failure.status
    ratios = {workload: _speed_up(row) for workload, row in cells.items()}
    rows = [
        [name, *map(_cell, row.values()), format_ratio(ratios[name])] for name, row in cells.items()
    ]
    mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else None
    rows.append(["geometric mean", *[""] * len(libraries), format_ratio(mean)])
    return markdown_table(["workload", *libraries, "over the fastest peer"], rows)


def _cell(outcome: float | str) -> str:
    return outcome if isinstance(outcome, str) else format_time(outcome)


def _speed_up(row: dict[str, Any]) -> float | None:
    times = {library: time for library, time in row.items() if not isinstance(time, str)}
    ours = times.pop("gradtape", None)
    return min(times.values()) / ours if ours and times else None


def _costs(run: Callable[..., Any]) -> str:
    rows = []
    for label, widths, size in [
        ("small, 3 layers", (16, 32, 32, 4), 16),
        ("small, 64 layers", (32,) * 65, 16),
        ("large, 3 layers", (512, 512, 512, 10), 256),
    ]:
        forward, both = run(jvp_cost, widths, size)
        rows.append([label, format_time(forward), format_time(both), f"{both / forward:.1f}"])
    jvp = markdown_table(["network", "forward pass", "jvp", "passes"], rows)
    plain, recomputed = run(recomputation, False), run(recomputation, True)
    rows = [
        [label, format_memory(peak), format_ratio(plain[0] / peak), format_time(time)]
        for label, (peak, time) in (("plain", plain), ("recompute_grad, 8 blocks", recomputed))
    ]
    return f"{jvp}\n\n{markdown_table(['64 layers', 'peak memory', 'saving', 'time'], rows)}"


def main(argv: list[str] | None = None) -> None:
    """Print the three tables."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transforms", description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--only", default="", help="run the workloads whose name has this text")
    parser.add_argument("--seconds", type=float, default=0.2, help="time spent on each figure")
    options = parser.parse_args(argv)
    workloads = [name for name in WORKLOADS if options.only in name]
    if not workloads:
        parser.error(f"no workload has {options.only!r} in its name")
    print(f"{describe_machine()}\n\n{_compare(options.libraries, workloads, options.seconds)}")
    if not options.only:
        with Host("gradtape") as host:
            print(f"\n{_costs(host.run)}")


if __name__ == "__main__":
    main()
