"""Samples of the names that are variants of others, so that every name shows its derivative."""

from samples.arrays import DYNAMIC, KEEP, call
from samples.record import complex_normal, normal, sample

call("reshape-function", normal(2, 3), settings=[-1])
call("atleast_1d", normal())
call("atleast_2d", normal(3))
call("fliplr", normal(2, 3))
call("flipud", normal(2, 3))
for name in ("hsplit", "vsplit", "dsplit"):
    call(name, normal(2, 2, 2), settings=[2])
call("sort_complex", complex_normal(4), not_in_jax="it cannot differentiate a complex sort")
call("nanpercentile", normal(5), q=30)
call("histogram_bin_edges", normal(5), bins=3)
for name in ("unique_all", "unique_counts", "unique_inverse"):
    call(name, normal(4), not_in_jax=DYNAMIC)
for name in ("setdiff1d", "setxor1d"):
    call(name, normal(3), normal(2), not_in_jax=DYNAMIC)

sample("astype-function", lambda np, x: np.astype(x, x.dtype), normal(3))
sample("extract", lambda np, x: np.extract(KEEP, x), normal(3), not_in_jax=DYNAMIC)
sample("intersect1d", lambda np, x: np.intersect1d(x, x[1:]), normal(4), not_in_jax=DYNAMIC)
sample("unique_values", lambda np, x: np.sort(np.unique_values(x)), normal(4), not_in_jax=DYNAMIC)
sample(
    "real_if_close",
    lambda np, x: np.real_if_close(x + 0j),
    normal(3),
    not_in_jax="it lacks the function",
)
sample(
    "histogram2d",
    lambda np, x, weights: np.histogram2d(x[0], x[1], 2, weights=weights),
    normal(2, 5),
    normal(5),
    not_in_jax="it compiles this slowly",
)
sample(
    "histogramdd",
    lambda np, x, weights: np.histogramdd(x, 2, weights=weights),
    normal(5, 2),
    normal(5),
    not_in_jax="it compiles this slowly",
)
