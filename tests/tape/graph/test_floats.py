"""A float that a compiled function reads, and that keeps changing, becomes an input."""

import math
import types

import numpy as np
import pytest

import gradtape as gt

X = np.array([1.0, 2.0])


class Slotted:
    __slots__ = ("scale",)


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize(
    "make", [types.SimpleNamespace, Slotted, lambda: types.ModuleType("settings")]
)
def test_a_float_that_keeps_changing_is_an_input(make, kind, back_end):
    holder = make()
    f = gt.function(lambda x: x * (1 - holder.scale))
    for scale in [*map(kind, range(10)), 3, np.array([2.0, 3.0])]:
        holder.scale = scale
        np.testing.assert_array_equal(f(X), X * (1 - scale))
        assert holder.scale is scale
    assert (f.traces, f.replays) == (5, 7), f.explain()


@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_changing_float_that_python_needs_stays_a_setting(kind):
    f = gt.function(lambda x: x * math.sqrt(scale))
    for scale in map(kind, [1, 4, 9, 16, 16, 16]):
        np.testing.assert_array_equal(f(X), X * math.sqrt(scale))
    assert f.replays == 2, f.explain()


def test_a_learning_rate_that_is_set_in_each_step(back_end):
    w, optimizer = gt.Variable(np.float32(0)), gt.optim.SGD()
    f = gt.function(lambda grad: optimizer.apply_gradients([(grad, w)]))
    for optimizer.learning_rate in map(float, range(10)):
        f(np.float32(2))
    assert (w.item(), f.traces) == (-90, 3), f.explain()
    assert "optimizer.learning_rate keeps changing" in f.explain()


def test_a_run_that_fails_on_the_stand_in_leaves_the_float_in_place():
    settings = {}
    f = gt.function(lambda x: x * len(settings["rate"].hex()))
    for rate in (0.0, 0.5, 1e20, 3.0, 3.0):
        settings["rate"] = rate
        np.testing.assert_array_equal(f(X), X * len(rate.hex()))
        assert settings["rate"] is rate
    assert f.replays == 1, f.explain()
