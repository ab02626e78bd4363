"""Comparing compiled code with eager mode, while making sure that the compiled code really ran."""

import contextlib
import math
from unittest import mock

import numpy as np
from support import assert_close

import gradtape as gt
from gradtape.graph import hot
from gradtape.graph.program import Program
from gradtape.ops import nest


def assert_matches(got, want, ulps=0, floor=0):
    """Nests agree in shape, dtype, NaN and infinity, and to some ulps of their largest entries."""
    for a, b in zip(nest.flatten(got), nest.flatten(want), strict=True):
        assert (a is None) == (b is None)
        if a is None:
            continue
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.dtype.kind in "fc" and ulps:
            scale = float(np.abs(b[np.isfinite(b)]).max(initial=floor))
            np.testing.assert_allclose(
                a, b, rtol=0, atol=ulps * float(np.finfo(b.dtype).eps) * scale
            )
        else:
            np.testing.assert_array_equal(a, b)


def eagerly(f, *args):
    """What `gt.function(f)(*args)` must give."""
    with np.errstate(all="ignore"), mock.patch.object(gt.config, "hot_tapes", False):
        return f(*[gt.constant(x) if isinstance(x, np.ndarray) else x for x in args])


def replayed(f, *args, traced_on=None):
    """The result of replaying a graph of `f`, which was traced on these or other arguments."""
    compiled = gt.function(f)
    with np.errstate(all="ignore"):
        compiled(*(traced_on or args))
        result = compiled(*args)
    assert compiled.replays == 1, compiled.explain()
    return result


def assert_replays(f, *args, traced_on=None, ulps=0):
    assert_matches(replayed(f, *args, traced_on=traced_on), eagerly(f, *args), ulps)


# The tapes before the first compiled run. To defer, two show the loop, and one teaches its script.
WARM = {False: 2, True: 4}


@contextlib.contextmanager
def hot_runs(repeats=None, deferring=False):
    """Tapes get hot sooner. Gives a list, which says of each compiled run whether it held.

    Either the backward pass alone is compiled, or the forward ops are deferred as well.
    """
    runs, run = [], Program.run

    def noted(*args):
        results = run(*args)
        runs.append(results is not None)
        return results

    hot.hot_tapes.clear()
    counts = {
        "REPEATS": repeats or WARM[deferring],
        "SIGHTINGS_TO_DEFER": 2 if deferring else math.inf,
    }
    with mock.patch.object(Program, "run", noted), mock.patch.multiple(hot, _VIEWS=set(), **counts):
        yield runs
    hot.hot_tapes.clear()


def with_gradients(f):
    """A function for the results of `f`, and the gradients of their weighted sum."""

    def step(*args):
        sources = [x for x in args if type(x) is gt.Tensor and x.dtype.kind in "fc"]
        with gt.GradientTape() as tape:
            tape.watch(sources)
            results = nest.flatten(f(*args))
        targets = [y for y in results if isinstance(y, gt.Tensor) and y.dtype.kind in "fc"]
        seeds = [(np.arange(y.size) % 5 - 1).reshape(y.shape).astype(y.dtype) for y in targets]
        return results, tape.gradient(targets, sources, seeds) if targets and sources else []

    return step


def whole_numbers(rng, shape, dtype=np.float64):
    """Small integers, whose sums and products are exact in any order."""
    values = rng.integers(-3, 4, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-3, 4, shape)
    return np.asarray(values > 0 if np.dtype(dtype) == bool else values).astype(dtype)


def laid_out(rng, x):
    """The same values in one of several layouts."""
    if x.ndim == 0:
        return x
    order = rng.permutation(x.ndim) if rng.random() < 0.4 else np.arange(x.ndim)
    steps = rng.choice([1, 1, 1, 1, 2, -1], x.ndim)
    margin = rng.choice([0, 0, 1])
    room = np.ones([x.shape[i] * abs(steps[i]) + margin for i in order], x.dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view = view[tuple(map(slice, x.shape))]
    view[...] = x
    return view


def assert_same_calls(f, calls):
    """Compile `f`, and compare it with `f` on each tuple of arguments."""
    compiled = gt.function(f)
    for args in calls:
        got, want = compiled(*args), f(*args)
        assert nest.structure(got) == nest.structure(want)
        for a, b in zip(nest.flatten(got), nest.flatten(want), strict=True):
            assert (type(a), getattr(a, "dtype", None)) == (type(b), getattr(b, "dtype", None))
            if isinstance(b, str | int | None):
                assert a == b
            else:
                assert_close(a, b, rtol=1e-6)
    return compiled
