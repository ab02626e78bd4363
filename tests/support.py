"""Helpers shared by the tests."""

import contextlib
import itertools
import sys
import tracemalloc

import numpy as np
import pytest

import gradtape as gt
from gradtape.ops import nest

# Any warning fails a test, except what newer NumPy, SciPy and JAX say of their own references.
NO_WARNINGS = pytest.mark.filterwarnings(
    "error",
    r"ignore:numpy\.(fix|isfortran) is deprecated:DeprecationWarning",
    r"ignore:(numpy|jnp)\.dot received arrays:DeprecationWarning",
    "ignore:Input type is incompatible with:DeprecationWarning",
)


def assert_close(got, want, rtol=1e-9):
    """Nests agree in shape, and in value to a fraction of the largest expected entry."""
    got, want = ([np.asarray(x) for x in nest.flatten(each)] for each in (got, want))
    assert [x.shape for x in got] == [x.shape for x in want]
    scale = max((np.abs(x[np.isfinite(x)] * 1.0).max(initial=0) for x in want), default=0)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a * 1.0, b * 1.0, rtol=0, atol=rtol * scale)


def random_like(values, seed=0):
    rng = np.random.default_rng(seed)

    def draw(x):
        noise = rng.normal(size=x.shape)
        return np.asarray(noise + 1j * rng.normal(size=x.shape) if x.dtype.kind == "c" else noise)

    return [draw(x).astype(x.dtype) for x in values]


def float_leaves(result):
    return [x for x in nest.flatten(result) if hasattr(x, "dtype") and x.dtype.kind in "fc"]


def inner(xs, ys, np=np):
    """The real inner product of two lists of arrays."""
    return sum(np.sum(np.real(np.conj(x) * y)) for x, y in zip(xs, ys, strict=True))


def of_floats(sample, function=None):
    """A sample as a function from its float arguments to a list of its float results."""

    def f(*floats):
        args = list(sample.args)
        for position, x in zip(sample.floats, floats, strict=True):
            args[position] = x
        return float_leaves((function or sample)(*args))

    return f, [sample.args[i] for i in sample.floats]


def weighted_gradient(f, weights):
    """The gradient of a weighted sum of f's results, by all of its arguments."""
    return lambda *xs: list(gt.grad(lambda xs: inner(weights, f(*xs)))(xs))


@contextlib.contextmanager
def watching(*values, **settings):
    """`with watching(3.0) as (tape, x):` records on new tensors with these values."""
    tensors = [gt.constant(value) for value in values]
    with gt.GradientTape(**settings) as tape:
        tape.watch(tensors)
        yield tape, *tensors


def sum_gradient(f):
    """The gradient of the sum of f's elements. For an elementwise f, its derivative."""
    return gt.grad(lambda x: np.sum(f(x)))


_op_numbers = itertools.count()


def new_op(kernel, rule=None, *, kind="other", **rule_traits):
    """A user's op, under a name that no other test has."""
    name = f"UserOp{next(_op_numbers)}"
    if rule:
        gt.register_gradient(name, **rule_traits)(rule)
    return gt.register_op(name, kernel, kind=kind)


def press_ctrl_c():
    raise KeyboardInterrupt


def interrupted(work, calls, only=None, event="call", by=press_ctrl_c):
    """Run some work, and interrupt it as one of its calls begins. Tell whether it got that far."""
    count = itertools.count()

    def hook(frame, seen, called):
        if getattr(called, "__name__", None) == "__enter__" and seen == "c_return":
            return  # newer Pythons show this to a profiler, but handle no signal there
        if seen == event and only in (None, frame.f_code.co_name) and next(count) == calls:
            by()

    previous = sys.getprofile()
    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(hook)
            work()
        finally:
            sys.setprofile(previous)
    return next(count) > calls


def peak_memory(call):
    """The most bytes that a call has allocated at once."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Plain:
    """An object with an attribute for a compiled function to read or set."""

    def __init__(self):
        self.scale = 2.0


class Slotted:
    """The same, without a `__dict__`."""

    __slots__ = ("scale",)
    __init__ = Plain.__init__
