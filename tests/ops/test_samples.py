"""The tests that every op sample goes through."""

import jax
import numpy as np
import pytest
from samples import SAMPLES
from support import NO_WARNINGS, assert_close, inner, of_floats, random_like, weighted_gradient

import gradtape as gt
from gradtape import tape
from gradtape.ops import nest
from gradtape.ops.op import OPS

jax.config.update("jax_enable_x64", True)
pytestmark = NO_WARNINGS


@pytest.fixture(params=SAMPLES.values(), ids=SAMPLES.keys())
def sample(request):
    return request.param


def gradient_of(sample):
    f, xs = of_floats(sample)
    weights = random_like(f(*xs))
    return weighted_gradient(f, weights), xs, weights


def slope_along(f, xs, directions, step=1e-5):
    """A five-point difference of a scalar function."""

    def at(t):
        return f(*[x + t * step * d for x, d in zip(xs, directions, strict=True)])

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def assert_is_gradient(gradient, f, xs):
    directions = random_like(xs, seed=1)
    scale = inner(map(np.abs, gradient), map(np.abs, directions)) + abs(f(*xs))
    assert abs(inner(gradient, directions) - slope_along(f, xs, directions)) <= 1e-8 * scale


def narrowed(x):
    return x.astype({"f": np.float32, "c": np.complex64}.get(x.dtype.kind, x.dtype))


@pytest.mark.parametrize(("convert", "rtol"), [(np.asarray, 1e-12), (narrowed, 1e-4)])
def test_value_and_dtype_match_numpy(sample, convert, rtol):
    args = list(map(convert, sample.args))
    got, want = sample(*map(gt.constant, args)), sample.expected(*args)
    assert_close(got, want, rtol)
    assert [x.dtype for x in nest.flatten(got)] == [np.asarray(x).dtype for x in nest.flatten(want)]


def test_gradient_matches_differences(sample):
    gt.check_gradient(sample, *sample.args)


@pytest.mark.parametrize("name", [name for name, each in SAMPLES.items() if not each.not_in_jax])
def test_gradient_matches_jax(name):
    sample = SAMPLES[name]
    gradient, xs, weights = gradient_of(sample)
    f, _ = of_floats(sample, lambda *args: sample.expected(*args, np=jax.numpy))
    expected = jax.jit(jax.grad(lambda xs: inner(weights, f(*xs), jax.numpy)))(xs)
    # JAX's complex gradients are the conjugates of ours.
    assert_close(gradient(*xs), [np.conj(x) for x in expected])


def test_second_order_matches_differences(sample):
    # Squaring makes the upstream depend on the input, so even a linear op's rule is differentiated.
    f, xs = of_floats(sample)
    first = weighted_gradient(lambda *xs: [y * y for y in f(*xs)], random_like(f(*xs)))
    weights = random_like(xs, seed=2)
    second = weighted_gradient(first, weights)
    assert_is_gradient(second(*xs), lambda *xs: inner(weights, first(*xs)), xs)


def test_float32_gradient(sample):
    gradient, xs, _ = gradient_of(sample)
    narrow = list(map(narrowed, xs))
    got = gradient(*narrow)
    assert [x.dtype for x in got] == [x.dtype for x in narrow]
    assert_close(got, gradient(*xs), rtol=1e-3)


def test_rules_read_only_what_they_save_and_write_nothing(sample, monkeypatch):
    gradient, xs, weights = gradient_of(sample)
    expected = gradient(*xs)
    monkeypatch.setattr(tape, "SMALL", 0)  # small values are otherwise kept, wanted or not
    monkeypatch.setattr(tape, "SPARE", -1)
    f, _ = of_floats(sample)
    for position in range(len(xs)):
        tensors, seeds = list(map(gt.constant, xs)), list(map(gt.constant, weights))
        with gt.GradientTape() as recording:
            recording.watch(tensors[position])
            results = f(*tensors)
        got = recording.gradient(results, tensors[position], seeds, "zero")
        assert_close([got, expected], [expected[position], expected])
        assert_close([tensors, seeds], [xs, weights], rtol=0)


def test_every_op_has_a_sample(monkeypatch):
    seen = set()
    lookup = gt.registry.lookup
    monkeypatch.setattr(gt.registry, "lookup", lambda name: seen.add(name) or lookup(name))
    for sample in SAMPLES.values():
        gradient, xs, _ = gradient_of(sample)
        weighted_gradient(gradient, xs)(*xs)  # some ops appear only in other ops' rules
    gt.constant(1.0).to("cpu:1")  # the ops of devices are defined on first use
    rules = gt.registry.table()
    users = {name for name, op in OPS.items() if op.foreign}
    built_in = {name for name, op in OPS.items() if op.differentiable} - users
    assert built_in - rules.keys() == set()
    # A graph cannot hold these two. Every sample goes through them in the tests of devices.
    assert built_in - seen == {"EnterDevice", "LeaveDevice"}
