"""Optimisers against the papers' formulas, and what they do with bad pairs."""

import copy

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close

import gradtape as gt

pytestmark = NO_WARNINGS


def sgd(rate, momentum=0.0, nesterov=False):
    velocity = 0

    def step(x, g, t):
        nonlocal velocity
        velocity = momentum * velocity - rate * g
        return x + (momentum * velocity - rate * g if nesterov else velocity)

    return step


def rmsprop(rate, rho=0.9, eps=1e-8):
    square = 0

    def step(x, g, t):
        nonlocal square
        square = rho * square + (1 - rho) * abs(g) ** 2
        return x - rate * g / (np.sqrt(square) + eps)

    return step


def adam(rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0):
    m = v = 0

    def step(x, g, t):
        nonlocal m, v
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * abs(g) ** 2
        direction = m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + eps)
        return x - rate * (direction + weight_decay * x)

    return step


CASES = [
    ("SGD", sgd, {}),
    ("SGD", sgd, {"momentum": 0.9}),
    ("SGD", sgd, {"momentum": 0.8, "nesterov": True}),
    ("RMSprop", rmsprop, {"rho": 0.95, "eps": 1e-3}),
    ("Adam", adam, {}),
    ("Adam", adam, {"beta1": 0, "beta2": 0.9, "eps": 0.1}),
    ("AdamW", adam, {"weight_decay": 0.3}),
]


@pytest.mark.parametrize(("name", "reference", "settings"), CASES)
@pytest.mark.parametrize(
    ("shape", "dtype", "rtol"),
    [((), "f8", 1e-12), ((2, 3), "f4", 1e-5), ((3,), "c16", 1e-12), ((170, 200), "f8", 1e-12)],
)
def test_trajectory_of_100_steps(name, reference, settings, shape, dtype, rtol):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, shape) * (1 + 1j if dtype == "c16" else 1)
    variable = gt.Variable(x.T, dtype=dtype)
    optimizer, step = getattr(gt.optim, name)(0.01, **settings), reference(0.01, **settings)
    for t in range(1, 101):
        optimizer.apply_gradients([((variable.numpy().T.copy() * np.sin(t) + 1).T, variable)])
        x = step(x, x * np.sin(t) + 1, t)
    assert variable.dtype == dtype and optimizer.step == 100
    assert_close(variable, x.T, rtol)


def test_float16_variables_keep_their_slots_in_float32():
    variable = gt.Variable([1, 1], dtype=np.float16)
    gt.optim.Adam(0.25).apply_gradients([(np.float16([1e-5, 0]), variable)])
    assert_close(variable, np.array([0.75, 1]), 1e-3)


def test_none_is_skipped_and_a_late_variable_starts_like_a_fresh_one():
    early, late, optimizer = gt.Variable(0.0), gt.Variable(0.0), gt.optim.Adam(0.1, eps=0)
    for _ in range(20):
        optimizer.apply_gradients([(1.0, early), (None, late)])
    assert late == 0 and late not in optimizer.slots
    optimizer.apply_gradients([(None, early), (5.0, late)])
    assert_close([early, late], [-2.0, -0.1])


def test_no_decay():
    decayed, spared = gt.Variable(1.0), gt.Variable(1.0)
    optimizer = gt.optim.AdamW(0.1, weight_decay=0.5, no_decay=[spared])
    optimizer.apply_gradients([(0.0, decayed), (0.0, spared)])
    assert_close([decayed, spared], [0.95, 1.0])


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda good, v: (np.ones(3), v), ValueError, r"pair 1 \(v\), a gradient of shape \(3,\)"),
        (lambda good, v: (1.0, v), ValueError, r"shape \(\) for a variable of shape \(2,\)"),
        (lambda good, v: (np.ones(2) * 1j, v), ValueError, "complex128 gradient"),
        (lambda good, v: ([1, 1], gt.Variable([1, 2])), ValueError, "int64 variable"),
        (lambda good, v: (v, gt.constant([1.0, 2.0])), TypeError, r"\(Variable, Tensor\)"),
        (lambda good, v: v, TypeError, "zip"),
        (lambda good, v: (["a", "b"], v), TypeError, "numbers"),
        (lambda good, v: (1.0, good), ValueError, "second time"),
    ],
)
def test_a_bad_pair_changes_nothing(bad, error, message):
    good, other, optimizer = gt.Variable(1.0), gt.Variable([1.0, 2.0], name="v"), gt.optim.Adam()
    with pytest.raises(error, match=message):
        optimizer.apply_gradients([(1.0, good), bad(good, other)])
    assert good == 1 and other.tolist() == [1, 2] and optimizer.step == 0 and not optimizer.slots


@pytest.mark.parametrize("gradients", [[], [None]])
def test_no_gradient_at_all_raises(gradients):
    with pytest.raises(ValueError, match="why_none"):
        gt.optim.SGD().apply_gradients((grad, gt.Variable(1.0)) for grad in gradients)


def test_the_learning_rate_may_be_replaced_by_a_number_a_variable_or_a_schedule():
    x, optimizer = gt.Variable(np.float32(0)), gt.optim.SGD(1)
    for rate in (1, np.float64(0.5), gt.Variable(0.25, trainable=False), lambda step: step * 10):
        optimizer.learning_rate = rate
        optimizer.apply_gradients([(-1.0, x)])
    assert x == 1 + 0.5 + 0.25 + 30 and x.dtype == np.float32


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"learning_rate": -1}, ValueError),
        ({"learning_rate": np.nan}, ValueError),
        ({"learning_rate": [gt.Variable(1.0)]}, TypeError),
        ({"beta2": 1}, ValueError),
        ({"eps": -1}, ValueError),
        ({"no_decay": ["bias"]}, TypeError),
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match="AdamW got"):
        gt.optim.AdamW(**settings)


def test_a_deep_copy_trains_on_by_itself():
    x, optimizer = gt.Variable(1.0), gt.optim.SGD(1.0, momentum=0.5)
    optimizer.apply_gradients([(1.0, x)])
    twin, twin_optimizer = copy.deepcopy((x, optimizer))
    twin_optimizer.apply_gradients([(0.0, twin)])
    assert x == 0 and twin == -0.5
