"""Forward mode and vmap, for every op sample."""

import numpy as np
import pytest
from samples import SAMPLES
from support import assert_close, inner, of_floats, random_like, weighted_gradient

import gradtape as gt
from gradtape.ops import nest
from gradtape.transforms.postponed import history


@pytest.fixture(params=SAMPLES.values(), ids=SAMPLES.keys())
def sample(request):
    return request.param


def nearby(xs, count=3):
    """A batch of inputs around each of these, near enough to stay in the op's domain."""
    factors = 1 + 1e-3 * np.arange(count)
    return [np.stack([x * factor for factor in factors]) for x in xs]


def looped(f, batches, axes):
    results = [
        f(*[x if axis is None else x[i] for x, axis in zip(batches, axes, strict=True)])
        for i in range(3)
    ]
    return [np.stack(column) for column in zip(*map(nest.flatten, results), strict=True)]


@pytest.mark.parametrize("put_off", [False, True], ids=["at once", "put off"])
def test_forward_is_the_transpose_of_reverse(sample, put_off):
    history.hope = int(put_off)
    f, xs = of_floats(sample)
    u, v = random_like(f(*xs)), random_like(xs, seed=1)
    _, pushed = gt.jvp(f, tuple(xs), tuple(v))
    pulled = weighted_gradient(f, u)(*xs)
    scale = inner(map(np.abs, u), map(np.abs, pushed)) + inner(map(np.abs, v), map(np.abs, pulled))
    assert abs(inner(u, pushed) - inner(pulled, v)) <= 1e-11 * scale + 1e-14


def test_vmap_equals_a_loop(sample):
    f, xs = of_floats(sample)
    gradient = weighted_gradient(f, random_like(f(*xs)))

    def both(*xs):
        return [*f(*map(gt.array, xs)), *gradient(*xs)]

    each_alone = [[0 if i == j else None for j in range(len(xs))] for i in range(len(xs))]
    for axes in [[0] * len(xs), *(each_alone if len(xs) > 1 else [])]:
        batches = [x if axis is None else nearby([x])[0] for x, axis in zip(xs, axes, strict=True)]
        assert_close(gt.vmap(both, tuple(axes))(*batches), looped(both, batches, axes))


def test_vmap_of_forward_mode_equals_a_loop(sample):
    f, xs = of_floats(sample)

    def push(*directions):
        return gt.jvp(f, tuple(xs), directions)[1]

    batches = [
        np.stack(each) for each in zip(*[random_like(xs, seed) for seed in range(3)], strict=True)
    ]
    assert_close(gt.vmap(push)(*batches), looped(push, batches, [0] * len(xs)))
