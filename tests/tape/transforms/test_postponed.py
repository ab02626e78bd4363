"""Tangents that were put off are the same as those found at once."""

import numpy as np
import pytest
from support import assert_close, peak_memory

import gradtape as gt
from gradtape.graph.hot import REPEATS
from gradtape.transforms import postponed

X = np.array([0.5, 2.0])


@pytest.fixture(autouse=True)
def every_pass_is_put_off():
    postponed.history.hope = 1000


def test_only_long_passes_that_recur_are_put_off():
    def is_put_off(ops, size):
        x = y = gt.constant(np.ones(size))
        with gt.ForwardAccumulator(x, x) as accumulator:
            for _ in range(ops):
                y = -y
        return accumulator._postponed is not None

    postponed.history.clear()
    assert not any([is_put_off(3, 2) for _ in range(4)])
    assert not any([is_put_off(20, size) for size in range(1, 5)])
    assert [is_put_off(20, 9) for _ in range(4)] == [False, False, True, True]


def test_each_repeat_follows_its_own_primals_directions_and_constants():
    for x, v, c in np.random.default_rng(0).normal(size=(REPEATS + 3, 3, 2)):
        _, found = gt.jvp(lambda x, c=c: np.sin(c * x).sum() * c[0].item(), (x,), (v,))
        assert_close(found, c[0] * np.sum(c * np.cos(c * x) * v))


def test_an_array_that_is_refilled_counts_as_it_was():
    def f(x):
        scales = np.full((100, 2), 3.0)
        y = x * scales
        scales[:] = 0
        return y.sum()

    assert gt.jvp(f, (X,), (X,))[1] == 300 * X.sum()


@pytest.mark.parametrize("ops", range(8))
def test_an_inner_tape_may_read_dead_tensors_from_before_the_room_ran_out(ops, monkeypatch):
    monkeypatch.setattr(postponed, "_ROOM", 600 * ops)
    _, found = gt.jvp(gt.grad(lambda x: np.sin(np.sum(x * x))), (X,), (X,))
    s = X @ X
    assert_close(found, 2 * X * np.cos(s) - 4 * X * s * np.sin(s))


def test_a_later_override_does_not_reach_back():
    x = gt.constant(X)
    with gt.ForwardAccumulator(x, np.ones(2)) as accumulator:
        y = np.sin(x)
        with gt.registry.override("Sin", lambda op, grad: 7 * grad):
            z = np.sin(x)
    assert_close(accumulator.jvp([y, z]), [np.cos(X), np.full(2, 7.0)])


def test_results_may_be_asked_for_one_after_another():
    x = gt.constant(X)
    with gt.ForwardAccumulator(x, np.ones(2)) as accumulator:
        y = x * x
        z = y * x
    for tensor, expected in ((z, 3 * X**2), (y, 2 * X), (z, 3 * X**2)):
        assert_close(accumulator.jvp(tensor), expected)


def test_a_long_program_of_small_ops_keeps_only_what_fits_in_the_room(monkeypatch):
    monkeypatch.setattr(postponed, "_ROOM", 50_000)

    def f(x):
        for _ in range(300):
            x = np.sin(x)
        return x

    x = np.ones(500)
    peak = peak_memory(lambda: gt.jvp(f, (x,), (x,)))
    assert peak < 30 * x.nbytes
