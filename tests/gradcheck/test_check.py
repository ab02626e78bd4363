"""`check_gradient` as people call it."""

import dataclasses
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import scipy.special
from gradient_rules import M, X, Y
from rule_ops import check_rule, op_with_rule
from support import NO_WARNINGS

import gradtape as gt

pytestmark = NO_WARNINGS
bad_sin = op_with_rule(np.sin, lambda g, x: -g * np.cos(x), "BadSin")


def report_on(f, *args, **options):
    return gt.check_gradient(f, *args, raise_on_failure=False, **options)


def test_a_failure_raises_an_assertion_error_that_carries_the_report():
    with pytest.raises(AssertionError, match="sign") as caught:
        gt.check_gradient(bad_sin, X)
    assert isinstance(caught.value, gt.GradientCheckError)
    assert caught.value.report.verdict == "fail"
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value.report)


def test_an_inconclusive_check_raises_too():
    with pytest.raises(gt.GradientCheckError, match="discontinuous"):
        gt.check_gradient(np.floor, 1.0)


def test_nests_are_checked_leaf_by_leaf_and_the_rest_passed_through():
    @dataclasses.dataclass
    class Pair:
        good: np.ndarray
        bad: np.ndarray

    def f(params, index, power, label):
        assert (type(power), label, index.dtype.kind) == (int, "text", "i")
        pair = params["pair"]
        return {"a": pair.good[index] ** power, "b": (bad_sin(pair.bad), np.argmax(pair.good))}

    report = report_on(f, {"pair": Pair(X, Y)}, np.array([1, 1, 4]), 3, "text")
    assert [failure.input for failure in report.failures] == ["params['pair']['bad']"]


@pytest.mark.parametrize(
    "x",
    [
        [0.5, 1, 2],
        [[0.5], [1.5]],
        0.5,
        np.float32(0.5),
        M.T,
        X[::-2],
        np.broadcast_to(X, (2, 6)),
        X.astype(">f8"),
        gt.constant(X),
        pd.Series(X),
    ],
    ids=lambda x: type(x).__name__,
)
def test_input_as_people_pass_it(x):
    assert gt.check_gradient(lambda x: np.sin(x) * 2, x).verdict == "pass"
    assert report_on(bad_sin, x).verdict == "fail"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_variables_are_checked_and_left_as_they_were(dtype):
    given, hidden = gt.Variable(X.astype(dtype)), gt.Variable(Y.astype(dtype), name="hidden")
    calls, scale = gt.Variable(0), gt.Variable(2.0, trainable=False)

    def f(v, sin):
        calls.assign_add(1)
        scale.assign(scale * 2)
        return np.sum(v * given * sin(hidden)) * scale * gt.Variable(3.0)

    before = [(v.id, v.dtype) for v in (given, hidden, calls, scale)]
    assert gt.check_gradient(f, given, np.sin, order=2).verdict == "pass"
    assert [failure.input for failure in report_on(f, given, bad_sin).failures] == ["hidden"]
    assert [(v.id, v.dtype) for v in (given, hidden, calls, scale)] == before
    np.testing.assert_array_equal(hidden, Y.astype(dtype))
    assert (calls.item(), scale.item()) == (0, 2)


def test_variables_are_restored_when_the_function_raises():
    v = gt.Variable(1.0)

    def f(x):
        v.assign(5.0)
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        gt.check_gradient(f, X)
    assert v.item() == 1


MODULE_RNG = np.random.default_rng(3)


def test_every_random_state_is_left_as_it_was():
    class Layer:
        def __init__(self):
            self.rng = np.random.RandomState(2)

        def __call__(self, x):
            return x * self.rng.normal() * MODULE_RNG.normal()

    closed, layer = np.random.default_rng(1), Layer()

    def f(x):
        return layer(x) * closed.normal() * np.random.rand() * random.random() * gt.random.normal()

    def seed():
        np.random.seed(0)
        random.seed(0)
        gt.random.seed(0)
        layer.rng.seed(2)
        closed.bit_generator.state = MODULE_RNG.bit_generator.state = np.random.PCG64(1).state

    seed()
    expected = f(1.0).item()
    seed()
    assert report_on(f, X).verdict == "inconclusive"
    assert f(1.0).item() == expected


def test_an_outer_tape_hears_nothing_of_a_check():
    v = gt.Variable(X)
    with gt.GradientTape() as tape:
        gt.check_gradient(lambda: np.sin(v))
    assert tape.watched_variables() == ()


def test_the_op_at_fault_is_named_with_the_users_line():
    good_exp = op_with_rule(np.exp, lambda g, x: g * np.exp(x))

    def model(x):
        hidden = good_exp(np.tanh(M @ x))
        hidden = hidden + bad_sin(hidden)
        return np.sum(hidden**2)

    (failure,) = report_on(model, X[:4]).failures
    assert (failure.op, failure.cause) == (bad_sin.op.name, "sign")
    line = model.__code__.co_firstlineno + 2
    assert failure.location == f"{__file__}:{line}: hidden = hidden + bad_sin(hidden)"


def test_an_overridden_built_in_rule_is_named():
    with gt.registry.override("Exp", lambda op, g: 2 * g * op.outputs[0]):
        assert report_on(lambda x: np.log1p(np.exp(x)), X).failures[0].op == "Exp"


@pytest.mark.parametrize("cut", [gt.stop_gradient, lambda x: x.numpy()])
def test_a_cut_path_is_no_rules_fault(cut):
    (failure,) = report_on(lambda x: x * cut(x), X).failures
    assert (failure.cause, failure.op) == ("cut path", None)


def test_a_missing_or_raising_rule_fails():
    assert "no gradient rule" in report_on(gt.register_op("Ruleless", np.sin), X).reason
    assert "ZeroDivisionError" in check_rule(np.sin, lambda g, x: 1 / 0, X).reason


def test_a_kernel_that_overwrites_its_input_fails():
    x = X.copy()
    report = check_rule(lambda x: np.sin(x, out=x), lambda g, x: g * np.cos(x), x)
    assert report.failures[0].cause == "mutated argument"
    np.testing.assert_array_equal(x, X)


def test_second_order():
    assert gt.check_gradient(lambda a, b: np.tanh(a @ b), M, M.T, order=2).verdict == "pass"
    assert gt.check_gradient(np.exp, X + 1j * Y, order=3).verdict == "pass"


def test_second_order_catches_a_rule_that_cannot_be_differentiated():
    def rule(g, x):
        return g * scipy.special.expit(np.asarray(x))

    softplus = op_with_rule(lambda x: np.logaddexp(0, x), rule)
    assert report_on(softplus, X).verdict == "pass"
    (failure,) = report_on(lambda x: softplus(x) ** 2, X, order=2).failures
    assert (failure.order, failure.cause, failure.op) == (2, "opaque rule", softplus.op.name)


def test_second_order_catches_a_rule_that_cuts_its_own_gradient():
    sin = op_with_rule(np.sin, lambda g, x: g * np.cos(gt.stop_gradient(x)))
    assert report_on(sin, X).verdict == "pass"
    failure = report_on(sin, X, order=2).failures[0]
    assert (failure.order, failure.op) == (2, sin.op.name)


def custom_sin(factor=1, tangent_factor=1):
    @gt.custom_gradient
    def my_sin(x, *, speed=1):
        slope = speed * np.cos(speed * x)
        return np.sin(speed * x), lambda g: factor * g * slope, lambda t: tangent_factor * t * slope

    return my_sin


def test_custom_gradients_are_judged_and_told_apart():
    good, bad = custom_sin(), custom_sin(factor=-1)

    def model(x):
        hidden = good(x)
        hidden = bad(hidden, speed=2) + x
        return good(hidden)

    assert report_on(good, X, order=2, modes=("reverse", "forward")).verdict == "pass"
    (failure,) = report_on(model, X).failures
    assert (failure.op, failure.cause) == ("my_sin", "sign")
    assert failure.location.endswith("hidden = bad(hidden, speed=2) + x")


def test_a_custom_gradient_of_the_wrong_shape():
    @gt.custom_gradient
    def shift(b):
        return M + b, lambda g: g

    (failure,) = report_on(shift, X[:4]).failures
    assert (failure.op, failure.cause) == ("shift", "missing sum over a broadcast axis")


def test_a_pass_through_is_blamed_when_all_else_is_right():
    assert (
        report_on(lambda x: np.exp(gt.grad_pass_through(np.round)(x)), X).failures[0].op == "round"
    )


@pytest.mark.parametrize("x", [X, X.astype(np.float32), np.linspace(-3, 3, 500)], ids=len)
def test_forward_mode_is_judged_apart_from_reverse(x):
    assert report_on(custom_sin(), x, modes=["forward"]).verdict == "pass"
    bad = custom_sin(tangent_factor=1.001)
    assert report_on(bad, x).verdict == "pass"
    (failure,) = report_on(lambda x: np.exp(bad(x)), x, modes=("reverse", "forward")).failures
    assert (failure.mode, failure.op, failure.cause) == ("forward", "my_sin", "constant factor")


def test_forward_mode_catches_a_wrongly_declared_kind():
    op = op_with_rule(np.sin, lambda g, x: g * np.cos(x), kind="linear")
    assert report_on(op, X).verdict == "pass"
    assert report_on(op, X, modes=["forward"]).verdict == "fail"


def test_a_seed_repeats_its_report():
    assert str(report_on(bad_sin, np.tile(X, 50), seed=5)) == str(
        report_on(bad_sin, np.tile(X, 50), seed=5)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gt.check_gradient(X, X), TypeError, "function itself"),
        (lambda: gt.check_gradient(np.sin, np.arange(3)), ValueError, "no floats among"),
        (lambda: gt.check_gradient(np.argmax, X), TypeError, "no floats in"),
        (lambda: gt.check_gradient(np.sin, X, order=0), ValueError, "order=0"),
        (lambda: gt.check_gradient(np.sin, X, seed=None), ValueError, "seed=None"),
        (lambda: gt.check_gradient(np.sin, X, modes=["sideways"]), ValueError, "Choose from"),
        (lambda: gt.check_gradient(np.sin, np.ma.array(X)), TypeError, "MaskedArray"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
