"""Samples of the solvers, determinants, decompositions and matrix functions."""

import jax.scipy.linalg
import numpy
import scipy.linalg

import gradtape as gt
from samples.products import calling
from samples.record import complex_normal, normal, sample

ONE_TRIANGLE = "it averages the two triangles"
PHASES = "it ignores how LAPACK fixes the phases of the vectors"


def regular(*shape, draw=normal):
    """Matrices that are far from singular, and positive definite whichever triangle is read."""
    return lambda rng: 0.4 * draw(*shape)(rng) + numpy.diag(numpy.arange(shape[-1]) + 3.0)


def linalg_sample(name, *args, settings=(), keywords=None, **traits):
    function = calling(f"linalg.{name.split('-')[0]}", *settings, **(keywords or {}))
    sample(f"linalg.{name}", function, *args, **traits)


linalg_sample("matrix_transpose", normal(2, 3, 2))
linalg_sample("diagonal", normal(2, 3, 4), keywords={"offset": 1})
linalg_sample("trace", normal(2, 3, 3))
linalg_sample("solve", regular(2, 3, 3), normal(3))
linalg_sample("solve-shared", regular(3, 3, draw=complex_normal), complex_normal(2, 3, 2))
linalg_sample("solve-broadcast", regular(2, 1, 2, 2), complex_normal(3, 2, 1))
linalg_sample("inv", regular(2, 3, 3, draw=complex_normal))
linalg_sample("det", complex_normal(2, 3, 3))
linalg_sample("det-4", normal(4, 4))
linalg_sample("det-7", regular(7, 7, draw=complex_normal))
linalg_sample("slogdet", regular(2, 3, 3))
linalg_sample("slogdet-complex", regular(3, 3, draw=complex_normal))
linalg_sample("tensorinv", lambda rng: regular(6, 6)(rng).reshape(2, 3, 6))
linalg_sample(
    "tensorsolve", lambda rng: regular(4, 4)(rng).reshape(4, 2, 2), normal(2, 2), settings=[(0,)]
)
for n in (-2, 5):
    linalg_sample(f"matrix_power-{n}", regular(2, 2, 2), settings=[n])
linalg_sample("cond", regular(2, 3, 3))
linalg_sample("cond-1", regular(3, 3), settings=[1])

linalg_sample("cholesky", regular(2, 3, 3), not_in_jax=ONE_TRIANGLE)
linalg_sample(
    "cholesky-upper",
    regular(3, 3, draw=complex_normal),
    keywords={"upper": True},
    not_in_jax=ONE_TRIANGLE,
)
sample("linalg.cholesky-symmetric", lambda np, a: np.linalg.cholesky(a + a.T), regular(3, 3))
linalg_sample("qr", complex_normal(2, 4, 2))
linalg_sample("qr-wide", complex_normal(2, 3), settings=["r"], not_in_jax="it needs a tall matrix")
linalg_sample("qr-complete", normal(3, 2), settings=["complete"], not_in_jax="it has no rule")
sample("linalg.eigh-symmetric", lambda np, a: np.linalg.eigh(a + a.mT), regular(2, 3, 3))
for side in "LU":
    linalg_sample(
        f"eigh-{side}", regular(3, 3, draw=complex_normal), settings=[side], not_in_jax=PHASES
    )
linalg_sample("eigvalsh", regular(2, 3, 3), not_in_jax=ONE_TRIANGLE)
linalg_sample("eigvals", regular(2, 3, 3, draw=complex_normal))
for name, a in [
    ("real", [[1, 0.5, 0.2], [0.3, 3, -1], [0.4, 0.1, -2]]),
    ("pair", [[1, -2, 0.2], [1.3, 0.5, -1], [0.4, 0.1, -2]]),
    ("complex", regular(2, 3, 3, draw=complex_normal)),
]:
    linalg_sample(f"eig-{name}", a, not_in_jax="it has no rule for the vectors")
linalg_sample("svd", normal(2, 4, 2), settings=[False])
linalg_sample("svd-full", normal(2, 3), not_in_jax="it has no rule for the spare vector")
for shape in [(3, 3), (4, 3), (2, 3), (2, 6)]:
    linalg_sample(f"svd-{shape}", complex_normal(*shape), settings=[False], not_in_jax=PHASES)
linalg_sample(
    "svd-hermitian",
    regular(3, 3, draw=complex_normal),
    keywords={"hermitian": True},
    not_in_jax=ONE_TRIANGLE,
)
linalg_sample("svdvals", complex_normal(2, 2, 3))

linalg_sample("pinv", complex_normal(2, 4, 2))
linalg_sample("pinv-wide", normal(2, 3))
linalg_sample("pinv-hermitian", regular(2, 2), settings=[None, True], not_in_jax=ONE_TRIANGLE)
linalg_sample(
    "pinv-truncated",
    lambda rng: 0.1 * complex_normal(4, 3)(rng) + numpy.eye(4, 3) * [1, 3, 4],
    settings=[0.5],
    not_in_jax="it takes the values that are cut off for zeros",
)
sample(
    "linalg.pinv-low-rank", lambda np, u, v: np.linalg.pinv(u @ v, 1e-5), normal(4, 2), normal(2, 3)
)
linalg_sample("lstsq", complex_normal(5, 2), complex_normal(5, 2))
sample("linalg.lstsq-wide", lambda np, a, b: np.linalg.lstsq(a, b)[0], normal(2, 4), normal(2))


def scipy_sample(name, call, *args):
    def reference(np, *args):
        return call(scipy.linalg if np is numpy else jax.scipy.linalg, *args)

    sample(f"linalg.{name}", lambda np, *args: call(gt.linalg, *args), *args, reference=reference)


def solve_each_triangle(linalg, a, b):
    if linalg is scipy.linalg:  # whose older versions take no stacks
        return numpy.stack(list(map(linalg.solve_triangular, a, b)))
    return linalg.solve_triangular(a, b)


scipy_sample(
    "solve_triangular",
    solve_each_triangle,
    *(regular(2, 3, 3), normal(2, 3, 2)),
)
scipy_sample(
    "solve_triangular-options",
    lambda linalg, a, b: linalg.solve_triangular(a, b, "C", lower=True, unit_diagonal=True),
    *(complex_normal(3, 3), complex_normal(3)),
)
scipy_sample(
    "cho_solve",
    lambda linalg, c, b: linalg.cho_solve((c, False), b),
    *(regular(3, 3), normal(3)),
)
scipy_sample("expm", lambda linalg, a: linalg.expm(a), complex_normal(2, 3, 3))
