"""Samples of the functions that join, rearrange, select and summarise arrays."""

import numpy as np

import gradtape as gt
from samples.record import complex_normal, normal, sample, uniform


def call(label, *args, settings=(), not_in_jax=None, **keywords):
    """A sample of the NumPy function that the label starts with."""
    name = label.partition("-")[0]
    sample(
        label,
        lambda np, *arrays: getattr(np, name)(*arrays, *settings, **keywords),
        *args,
        not_in_jax=not_in_jax,
    )


ROWS = np.array([2, 0, 2, -1])
KEEP = np.array([True, False, True])
DYNAMIC = "the shape of the result depends on the values"

call("prod", normal(2, 3, 2), axis=(-1, 0))
call("prod-zero", [[1.5, 0.0, -2.0], [0.0, 0.5, 0.0]], axis=1)
call("prod-complex", complex_normal(5))
call("cumprod", normal(5, 2), axis=0)
call("cumprod-zero", [1.5, -0.5, 0.0, 2.0, 0.7, 0.0, 1.2])
call("cumprod-complex", complex_normal(2, 3))
call("cumsum", normal(2, 3), axis=-1)
call("cumulative_sum", normal(2, 3), axis=0, include_initial=True)
call("cumulative_prod", normal(4), include_initial=True)

call("var", normal(2, 3, 2), axis=(0, -1), ddof=1)
call("var-complex", complex_normal(4))
call("var-where", normal(2, 3), axis=1, where=KEEP)
call("std", normal(2, 3), axis=1, keepdims=True)
call("std-complex", complex_normal(4))
call("ptp", normal(2, 3), axis=1)
sample("average", lambda np, x, w: np.average(x, 0, w, True), normal(3, 2), uniform(1, 2, 3))
call("cov", normal(2, 4), normal(4))
call("cov-complex", complex_normal(4, 2), rowvar=False)
sample(
    "cov-weights",
    lambda np, x, w: np.cov(x, fweights=np.array([1, 2, 1, 3]), aweights=w),
    normal(2, 4),
    uniform(1, 2, 4),
)
call("corrcoef", normal(3, 5))

call("diag", normal(3), k=-1)
call("diagflat", normal(2, 2), k=1)
call("diagonal", normal(3, 2, 4), offset=1, axis1=-1, axis2=0)
call("trace", normal(4, 2))
call("tril", normal(2, 3, 4), k=1)
call("triu", normal(3, 2))

call("copy", normal(3))
call("flip", normal(2, 3), axis=-1)
call("rot90", normal(2, 3), k=3)
call("rollaxis", normal(2, 3, 2), axis=2)
call("roll", normal(3, 4), shift=(1, -6), axis=(0, 1))
call("tile", normal(2, 3), reps=2)
call("repeat", normal(2, 3), repeats=2, axis=0)
call("repeat-counts", normal(3), repeats=np.array([2, 0, 1]))
call("resize", normal(2, 2), new_shape=(3, 3))
call("broadcast_arrays", normal(2, 1), normal(3))
call("meshgrid", normal(2), normal(3))

call("atleast_3d", normal(3), normal())
for name in ("hstack", "vstack", "dstack", "column_stack"):
    sample(name, lambda np, x, y, name=name: getattr(np, name)([x, y]), normal(3), normal(3))
sample("block", lambda np, x, y: np.block([[x, x], [y]]), normal(2, 2), normal(4))
call("append", normal(2, 2), normal(3))
call("split", normal(2, 4), settings=[2], axis=1)
call("array_split", normal(5), settings=[3])
call("unstack", normal(2, 3), axis=1)
call("delete", normal(2, 4), settings=[np.array([0, -1])], axis=1)
sample("insert", lambda np, x, v: np.insert(x, ROWS, v, 0), normal(3, 2), normal(4, 1))

call("take", normal(2, 3), ROWS, axis=1)
call("take_along_axis", normal(2, 3), ROWS.reshape(2, 2), axis=1)
sample("compress", lambda np, x: np.compress(KEEP, x, 1), normal(2, 3), not_in_jax=DYNAMIC)
sample("choose", lambda np, x, y: np.choose(ROWS, [x, y], mode="wrap"), normal(4), normal(2, 1))
sample(
    "select", lambda np, x, y: np.select([x > 0.5, x < -0.5], [x, y], y * y), normal(6), normal()
)
sample("piecewise", lambda np, x: np.piecewise(x, [x > 0], [np.sin, np.exp]), [0.5, -1.0, 2.0])
call("trim_zeros", [0.5, -1.0, 2.0], not_in_jax=DYNAMIC)

call("sort", normal(4, 2), axis=0)
sample("partition", lambda np, x: np.partition(x, 2)[:, 2], normal(2, 5))
call("unique", normal(2, 3), not_in_jax=DYNAMIC)
call("union1d", normal(2), normal(3), not_in_jax=DYNAMIC)

WIDTHS = ((1, 2), (5, 0))
call("pad", normal(2, 3), pad_width=WIDTHS)
sample("pad-value", lambda np, x, v: np.pad(x, WIDTHS, constant_values=v), normal(2, 3), normal(2))
for mode in ("edge", "wrap", "reflect", "symmetric", "mean", "maximum"):
    call(f"pad-{mode}", normal(2, 3), pad_width=WIDTHS, mode=mode)
call("pad-odd", normal(3), pad_width=2, mode="reflect", reflect_type="odd")
for mode in ("linear_ramp", "median"):
    call(f"pad-{mode}", normal(2, 3), pad_width=WIDTHS, mode=mode)

call("median", normal(3, 4), axis=1)
call("quantile", normal(2, 5), [0.3, 0.85], axis=1)
call("percentile", normal(6), q=40, method="hazen", not_in_jax="it lacks this method")

HOLES = np.array([[0.0, np.nan, 0.0, 0.0], [np.nan, 0.0, 0.0, np.nan]])


def with_holes(name, *settings):
    return lambda np, x: getattr(np, name)(x + HOLES.astype(x.dtype), *settings, axis=1)


for name in ["sum", "prod", "cumsum", "cumprod", "mean", "var", "std", "max", "min", "median"]:
    sample(f"nan{name}", with_holes(f"nan{name}"), normal(2, 4))
sample("nanquantile", with_holes("nanquantile", 0.3), normal(2, 4))

GRID = [0.1, 0.5, 1.25, 2.0]
call("linspace", normal(2), normal(), num=4, axis=-1)
call("logspace", normal(), normal(), num=3, endpoint=False)
call("geomspace", uniform(1, 2), uniform(3, 4, 2), num=4)
call("diff", normal(2, 4), n=2)
call("ediff1d", normal(2, 2), normal(2))
call("gradient", normal(3, 4))
call("gradient-coordinates", normal(4), GRID, edge_order=2, not_in_jax="it lacks edge_order")
call("trapezoid", normal(4, 2), GRID, axis=0)
call("interp", [-1.0, 0.3, 0.4, 1.5, 3.0], GRID, normal(4))
call("interp-period", [-1.2, 0.3, 5.0], GRID, normal(4), period=2.5)

IDS = np.array([2, 0, 2, 1, 2])
sample("bincount", lambda np, w: np.bincount(IDS, w), normal(5), not_in_jax=DYNAMIC)
sample("histogram", lambda np, x, w: np.histogram(x, 3, weights=w), normal(6), normal(6))
for name, start in {"sum": {}, "mean": {}, "max": {"initial": -np.inf}}.items():
    sample(
        f"segment_{name}",
        lambda np, x, ids, name=name: getattr(gt, f"segment_{name}")(x, ids, 3),
        normal(5, 2),
        IDS,
        reference=lambda np, x, ids, name=name, start=start: np.stack(
            [getattr(x, name)(0, where=ids[:, None] == i, **start) for i in range(3)]
        ),
    )

sample(
    "sliding_window_view",
    lambda np, x: np.lib.stride_tricks.sliding_window_view(x, (3, 2)) ** 2,
    normal(4, 5),
    not_in_jax="it has no such function",
)
sample("apply_along_axis", lambda np, x: np.apply_along_axis(np.diag, 0, x), normal(2, 3))
sample("apply_over_axes", lambda np, x: np.apply_over_axes(np.prod, x, (0, 2)), normal(2, 3, 2))

sample("outer-of-ufunc", lambda np, x, y: np.subtract.outer(x, y), normal(2), normal(2, 3))
sample("reduce", lambda np, x: np.logaddexp.reduce(x, 1), normal(2, 5))
sample("accumulate", lambda np, x: np.maximum.accumulate(x), normal(6, 2))
sample(
    "reduceat",
    lambda np, x: np.add.reduceat(x, np.array([0, 3, 1])),
    normal(5),
    not_in_jax="its loop has no reverse mode",
)
