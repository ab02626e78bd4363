"""Every way to get the first and second derivatives of a function from one vector to another.

Each takes `(f, x)` and gives a plain array: a Jacobian, or the Hessian of the sum of `f`.
"""

import numpy as np
import pytest

import gradtape as gt


def basis(x):
    return np.eye(x.size, dtype=x.dtype)


def by_tape(f, x):
    x = gt.constant(x)
    with gt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
    return np.array([tape.gradient(y, x, seed, "zero").numpy() for seed in basis(y)])


def by_vmapped_pullback(f, x):
    y, pullback = gt.vjp(f, x)
    return gt.vmap(pullback)(basis(y))[0]


def by_rows(f, x):
    padded = np.concatenate([x, np.ones(50)])  # so wide that reverse mode is chosen
    return gt.jacobian(lambda z: f(z[: x.size]))(padded)[:, : x.size]


def by_columns(f, x):
    return gt.jacobian(lambda x: np.stack([f(x)] * 50))(x)[0]


def by_jvp(f, x):
    return np.array([gt.jvp(f, (x,), (direction,))[1] for direction in basis(x)]).T


def by_vmapped_jvp(f, x):
    return gt.vmap(lambda direction: gt.jvp(f, (x,), (direction,))[1], out_axes=1)(basis(x))


def mapped(f):
    """The same function, computed as one example of a batch."""
    return lambda x: gt.vmap(f)(np.stack([x, x]))[1]


def inside_vmap(f, x):
    return gt.vmap(gt.jacobian(f))(np.stack([x, x]))[1]


def under_a_tape(f, x):
    x = gt.constant(x)
    with gt.GradientTape() as tape:
        tape.watch(x)
        return gt.jacobian(f)(x).numpy()


def under_an_accumulator(f, x):
    x = gt.constant(x)
    with gt.ForwardAccumulator(x, np.ones(x.shape)):
        return gt.jacobian(f)(x).numpy()


REVERSE = {
    "tape": by_tape,
    "vmapped pullback": by_vmapped_pullback,
    "rows": by_rows,
    "columns": by_columns,  # falls back on rows where it must
    "tape around vmap": lambda f, x: by_tape(mapped(f), x),
    "rows around vmap": lambda f, x: by_rows(mapped(f), x),
    "inside vmap": inside_vmap,
    "under a tape": under_a_tape,
    "under an accumulator": under_an_accumulator,
    "recomputed": lambda f, x: by_tape(gt.recompute_grad(f), x),
    "recomputed rows": lambda f, x: by_rows(gt.recompute_grad(f), x),
    "recomputed inside vmap": lambda f, x: inside_vmap(gt.recompute_grad(f), x),
    "vmap of recomputed": lambda f, x: by_tape(mapped(gt.recompute_grad(f)), x),
    "recomputed vmap": lambda f, x: by_tape(gt.recompute_grad(mapped(f)), x),
}
FORWARD = {
    "jvp": by_jvp,
    "vmapped jvp": by_vmapped_jvp,
    "jvp around vmap": lambda f, x: by_jvp(mapped(f), x),
    "recomputed jvp": lambda f, x: by_jvp(gt.recompute_grad(f), x),
}


def total(f):
    return lambda x: np.sum(f(x))


def slopes_by_jvp(f):
    return lambda x: np.stack([gt.jvp(total(f), (x,), (each,))[1] for each in basis(x)])


SECOND = {
    "hessian": lambda f, x: gt.hessian(total(f))(x),
    "hvp": lambda f, x: np.array([gt.hvp(total(f), (x,), (each,)) for each in basis(x)]),
    "reverse over reverse": lambda f, x: by_tape(gt.grad(total(f)), x),
    "forward over reverse": lambda f, x: by_jvp(gt.grad(total(f)), x),
    "columns over reverse": lambda f, x: by_columns(gt.grad(total(f)), x),
    "reverse over forward": lambda f, x: by_tape(slopes_by_jvp(f), x),
    "forward over forward": lambda f, x: by_jvp(slopes_by_jvp(f), x),
    "hessian around vmap": lambda f, x: gt.hessian(total(mapped(f)))(x),
    "vmap in between": lambda f, x: by_tape(mapped(gt.grad(total(f))), x),
    "hessian inside vmap": lambda f, x: gt.vmap(gt.hessian(total(f)))(np.stack([x, x]))[1],
    "recomputed hessian": lambda f, x: gt.hessian(total(gt.recompute_grad(f)))(x),
    "recomputed gradient": lambda f, x: by_tape(gt.recompute_grad(gt.grad(total(f))), x),
    "forward over recomputed": lambda f, x: by_jvp(gt.grad(total(gt.recompute_grad(f))), x),
    "reverse over recomputed forward": lambda f, x: by_tape(slopes_by_jvp(gt.recompute_grad(f)), x),
}


def each(*tables):
    """Run a test once for each `way` in these tables."""
    ways = {name: way for table in tables for name, way in table.items()}
    return pytest.mark.parametrize("way", ways.values(), ids=ways.keys())
