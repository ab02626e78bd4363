"""A float that a compiled function reads, and that keeps changing, becomes an input."""

import itertools
import math
import sys
import types

import numpy as np
import pytest
from support import interrupted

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


@pytest.mark.parametrize("kind", [float, np.float32])
def test_a_learning_rate_that_is_set_in_each_step(back_end, kind):
    w, optimizer = gt.Variable(np.float32(0)), gt.optim.SGD()
    f = gt.function(lambda grad: optimizer.apply_gradients([(grad, w)]))
    for optimizer.learning_rate in map(kind, range(10)):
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


@pytest.mark.parametrize("kind", [float, np.float64])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, rate: x + (rate * x if isinstance(rate, float) else 0),
        lambda x, rate: x + (rate * x if type(rate) in (float, np.float64) else 0),
        lambda x, rate: x * (min(rate, 0.1) if type(rate) in (float, np.float64) else rate),
        lambda x, rate: x * (rate if isinstance(rate, gt.Tensor) else min(rate, 0.1)),
        lambda x, rate: x + rate * (1 + (type(rate) in (float, np.float64))),
        lambda x, rate: x * {0.5: 10.0}.get(rate, 1.0),
    ],
)
def test_python_cannot_tell_the_stand_in_to_any_effect(use, kind):
    f = gt.function(lambda x: use(x, rate))
    for rate in map(kind, [1e-5, 2e-5, 3e-5, 4e-5, 0.5]):
        np.testing.assert_array_equal(f(X), use(X, rate))


def test_an_argument_or_an_item_cannot_be_told_from_its_stand_in_either():
    def capped(number):
        return min(number, 5.0) if type(number) is float else number

    hook = sys.gettrace()
    of_argument = gt.function(lambda x, rate: x * capped(rate))
    of_item = gt.function(lambda x: x * (1.0 if type(n := x[0].item()) is float and n > 5 else n))
    for rate in (1.0, 2.0, 3.0, 9.0):
        np.testing.assert_array_equal(of_argument(X, rate), X * capped(rate))
        np.testing.assert_array_equal(of_item(X * rate), X * rate * (1 if rate > 5 else rate))
    assert sys.gettrace() is hook


def test_a_debugger_sees_every_line_of_a_trace():
    def f(x):
        n = x[0].item()
        scale = 1.0 if type(n) is float and n > 5 else n
        return x * scale

    def debugger(frame, event, _):
        if frame.f_code is f.__code__:
            heard.append(event)
            return debugger

    heard, compiled, hook = [], gt.function(f), sys.gettrace()
    sys.settrace(debugger)
    try:
        results = [compiled(X * rate) for rate in (1.0, 2.0, 9.0)]
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(hook)
    np.testing.assert_array_equal(results[-1], X * 9)
    assert heard and heard == ["call", "line", "line", "line", "return"] * heard.count("call")


@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_stand_in_is_not_left_where_the_function_stores_it(kind):
    state = types.SimpleNamespace(last=None)

    @gt.function
    def f(x):
        state.last = state.rate
        return x * state.rate

    for state.rate in map(kind, range(5)):
        for _ in range(3):
            f(X)
            assert state.last is state.rate


def test_ctrl_c_leaves_no_stand_in(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)
    state = types.SimpleNamespace()
    for calls in itertools.count():
        f = gt.function(lambda: gt.constant(X) * state.rate)
        for state.rate in (1.0, 2.0):
            f()
        state.rate = 3.0
        if not interrupted(f, calls, only="again"):
            break
        assert type(state.rate) is float
    assert "keeps changing" in f.explain()
