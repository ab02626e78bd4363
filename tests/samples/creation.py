"""Samples of the functions that make tensors, and of those that have no derivative."""

import gradtape as gt
from samples.record import normal, sample

sample("zeros_like", lambda np, x: np.zeros_like(x), normal(2, 3))
sample("zeros_like-shape", lambda np, x: np.zeros_like(x, shape=(4,)), normal(2, 3))
sample("ones_like", lambda np, x: np.ones_like(x) * x, normal(2, 3))
sample("full_like", lambda np, x, fill: np.full_like(x, fill), normal(2, 3), normal(3))
sample("round", lambda np, x: np.round(x, 1) + np.around(x), [-1.32, 0.21, 2.77])
sample("fix", lambda np, x: np.fix(x), [-1.3, 0.2, 2.7], not_in_jax="it has no fix")


def twin(name, function, *args):
    """A sample of a call that does not dispatch, so that `gt` must stand in for `np`."""
    sample(name, lambda np, *args: function(gt, *args), *args, reference=function)


twin("full", lambda np, x: np.full((2, 3), x), normal(3))
twin("array", lambda np, x, y: np.array([x, y * x]), normal(3), normal())
twin("asarray", lambda np, x: np.asarray([[x[0], x[2]], [x[1], x[0]]]), normal(3))
twin("r_", lambda np, x, y: np.r_[x, y, x[:1]], normal(3), normal())
twin("r_-directive", lambda np, x: np.r_["1,2,0", x, 2 * x], normal(3))
twin("c_", lambda np, x, y: np.c_[x, y], normal(3), normal(3, 2))

# Each of these steers a computation, so that the generic tests reach it under every transform.
sample("argmax", lambda np, x: x[np.argmax(x, 0), np.argmin(x[0])], normal(2, 3))
sample(
    "nanargmax", lambda np, x: x * np.nanargmax(x, 1, keepdims=True).astype(x.dtype), normal(2, 3)
)
sample("nanargmin", lambda np, x: x[np.nanargmin(x)], normal(4))
sample("argsort", lambda np, x: x[np.argsort(x)], normal(5))
sample("argpartition", lambda np, x: x[np.argpartition(x, 2)[2]], normal(5))
sample("lexsort", lambda np, x: x[np.lexsort((x, x > 0))], normal(5))
sample(
    "searchsorted", lambda np, a, v: a[np.searchsorted(a, v)] * v, [-9.0, 0.0, 0.5, 9.0], normal(3)
)
sample("digitize", lambda np, x, bins: bins[np.digitize(x, bins)] * x, normal(3), [-1.0, 0.0, 9.0])
sample("isin", lambda np, x, i: x * np.isin(i, i[:1]), normal(3), [2, 0, 2])
sample(
    "any-all", lambda np, x: x * np.any(x > 1, 0) + x * np.all(x < 1, keepdims=True), normal(2, 3)
)
sample("count_nonzero", lambda np, x: x[np.count_nonzero(x[1:] > 0)], normal(4))
sample("isclose", lambda np, x: x * np.isclose(x, 0, atol=0.5), [0.1, -1.0, 0.7])
sample("unravel_index", lambda np, x: x[np.unravel_index(np.argmax(x), x.shape)], normal(2, 3))
