"""Discarded elements contribute nothing at any order; zeros from arithmetic hide nothing."""

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from programs import programs, quick
from samples import SAMPLES
from support import (
    NO_WARNINGS,
    assert_close,
    inner,
    new_op,
    of_floats,
    random_like,
    sum_gradient,
    watching,
)

import gradtape as gt

pytestmark = NO_WARNINGS


def quietly(f):
    """Hide the warnings of the forward pass. Those of the backward pass fail the test."""
    return np.errstate(all="ignore")(f)


# Each is singular at 0, and comes with its first three derivatives at 4.
SINGULAR = {
    "log": (np.log, [1 / 4, -1 / 16, 1 / 32]),
    "sqrt": (np.sqrt, [1 / 4, -1 / 32, 3 / 256]),
    "reciprocal": (lambda x: 1 / x, [-1 / 16, 1 / 32, -3 / 128]),
    "from the second order on": (lambda x: x**1.5, [3, 3 / 8, -3 / 64]),
    "from the third order on": (lambda x: x**2.5, [20, 15 / 2, 15 / 16]),
}
# Each keeps only the second of two elements.
KEEP = np.array([False, True])
DISCARDS = {
    "where": lambda y: np.where(KEEP, y, 0),
    "where, other branch": lambda y: np.where(~KEEP, 0, y),
    "integer": lambda y: y[1],
    "slice": lambda y: y[1:],
    "mask": lambda y: y[KEEP],
    "array": lambda y: y[[1]],
    "set": lambda y: y.at[0].set(0),
    "overwritten": lambda y: gt.zeros(1).at[[0, 0]].set(y),
    "maximum": lambda y: np.maximum(np.where(y > 99, -y, y), [50, -50]),
    "minimum": lambda y: np.minimum(np.abs(y), [-1, 50]),
    "clip": lambda y: np.clip(y, [50, -50], 50),
    "sum(where=)": lambda y: np.sum(y, where=KEEP),
    "nansum": lambda y: np.nansum(y + np.where(KEEP, 0, np.nan)),
    "after arithmetic": lambda y: (y * 2 - y)[1],
    "after reshaping": lambda y: np.concatenate([y, y]).reshape(2, 2).T[1, 0],
    "after a sum": lambda y: np.stack([y, y]).mean(axis=0)[1],
    "after a product": lambda y: (y[:, None] @ np.full((1, 2), 0.5))[1],
}


@pytest.mark.parametrize("singular", SINGULAR)
@pytest.mark.parametrize("discard", DISCARDS)
def test_a_discarded_element_has_derivative_zero_at_every_order(singular, discard):
    function, derivatives = SINGULAR[singular]
    f = quietly(lambda x: DISCARDS[discard](function(x)))
    for expected in derivatives:
        f = sum_gradient(f)
        assert_allclose(f(np.array([0.0, 4.0])), [0, expected], rtol=1e-14)


@pytest.mark.parametrize("singular", SINGULAR)
def test_a_zero_in_the_seed_discards(singular):
    function, derivatives = SINGULAR[singular]

    def first(x):
        with gt.GradientTape() as tape:
            tape.watch(x)
            y = quietly(function)(x)
        return tape.gradient(y, x, [0, 1])

    assert_allclose(first(gt.constant([0.0, 4.0])), [0, derivatives[0]])
    assert_allclose(sum_gradient(first)(np.array([0.0, 4.0])), [0, derivatives[1]])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: 0 * np.sqrt(x),
        lambda x: np.cos(np.sqrt(x)),
        lambda x: np.cbrt(x) ** 3,
        lambda x: np.sqrt(x) ** 2,
        lambda x: np.sqrt(x) * [False, False],
        lambda x: np.where(x >= 0, np.cos(np.sqrt(x)), 0),
        lambda x: np.sqrt(x)[0] + np.cos(np.sqrt(x))[1],
        lambda x: np.sqrt(x) @ np.zeros((2, 3)),
        lambda x: np.sqrt(np.zeros((1, 1)) @ x[None]),
        lambda x: np.sqrt(x[:, None] @ np.zeros((1, 1))),
    ],
)
def test_a_zero_from_arithmetic_gives_nan(f):
    assert np.isnan(sum_gradient(f)(np.zeros(2))[1])


def test_an_element_that_is_kept_elsewhere_keeps_its_slope():
    def f(x):
        root = np.sqrt(x)
        return np.where(x > 0, root, 0).sum() + root[0]

    assert_array_equal(gt.grad(f)(np.array([0.0, 0.0, 4.0])), [np.inf, 0, 0.25])


def test_a_broadcast_parameter_gets_only_what_was_kept():
    data = np.array([1.0, np.nan, np.inf, 2.0])
    f = quietly(lambda w: np.where(np.isfinite(data), (w * data) ** 2, 0))
    assert sum_gradient(f)(3.0) == 30
    assert sum_gradient(sum_gradient(f))(3.0) == 10


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "head",
    [
        np.tanh,
        lambda y: gt.nn.softmax(y)[:, 0],
        lambda y: gt.nn.log_softmax(y)[:, 0],
        lambda y: gt.special.logsumexp(y, axis=1),
        lambda y: np.max(y, axis=1) ** 2,
    ],
)
def test_a_discarded_row_of_data_does_not_spoil_the_weights(bad, head):
    rng = np.random.default_rng(0)
    data, w = rng.normal(size=(4, 3)), rng.normal(size=(3, 2))
    data[0, 1] = bad
    masked, clean = quietly(lambda w: head(data @ w)[1:]), lambda w: head(data[1:] @ w)
    for _ in range(2):
        masked, clean = (sum_gradient(lambda w, f=f: f(w) ** 2) for f in (masked, clean))
        assert_close(masked(w), clean(w))
    assert not np.isfinite(sum_gradient(quietly(lambda w: head(data @ w)))(w)).all()


def test_rows_masked_with_minus_infinity():
    mask = np.array([[True, True, False], [False, False, False]])
    f = lambda x: gt.special.logsumexp(np.where(mask, x, -np.inf), axis=1)  # noqa: E731
    assert_array_equal(sum_gradient(f)(np.zeros((2, 3))), [[0.5, 0.5, 0], [0, 0, 0]])


def test_an_imaginary_part_that_counts_is_not_discarded():
    def f(x):
        spectrum = np.fft.fft(np.exp(x))
        return np.abs(spectrum[1]) + np.where(False, np.log(x[0]), 0)

    x = np.array([0.0, 1.0, 2.0, 3.0])
    expected = gt.grad(lambda x: np.abs(np.fft.fft(np.exp(x))[1]))(x)
    assert np.all(expected != 0)
    assert_close(gt.grad(quietly(f))(x), expected)


def test_the_imaginary_part_of_a_real_value_is_discarded():
    assert gt.grad(lambda x: np.sqrt(x.imag) + x)(2.0) == 1


def test_a_users_elementwise_op_discards_too():
    root = new_op(np.sqrt, lambda op, grad: grad / (2 * op.outputs[0]), kind="elementwise")
    assert_array_equal(sum_gradient(lambda x: root(x)[1])(np.array([0.0, 4.0])), [0, 0.25])


@pytest.mark.parametrize("first_is_used", [False, True])
def test_each_output_of_a_users_op_counts(first_is_used):
    both = new_op(lambda x: (2 * x, 3 * x), lambda op, a, b: 2 * a + 3 * b, kind="elementwise")
    with watching([1.0, 1.0, 0.0]) as (tape, x):
        root = np.sqrt(x)
        double, triple = both(root)
        y = (double[0] if first_is_used else 2 * root[0]) + triple[1]
    assert_array_equal(tape.gradient(y, x), [1, 1.5, 0])


@quick(100)
@given(programs())
def test_discarding_changes_no_other_gradient(program):
    def with_a_discarded_nan(xs):
        return program.loss(np, *xs) + np.where(False, np.sqrt(xs[0] * 0), 0).sum()

    expected = gt.grad(lambda xs: program.loss(np, *xs))(program.args)
    assert_close([gt.grad(with_a_discarded_nan)(program.args), 1], [expected, 1], rtol=1e-13)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_search_for_discarded_elements_clears_nothing_that_counts(name):
    f, xs = of_floats(SAMPLES[name])
    weights = random_like(f(*xs))

    def some_results(xs):
        ys = f(*[np.sin(x) * 0 + x for x in xs])  # ops before, whose gradients could be cleared
        return inner(*[[x.reshape(-1)[1::3] for x in each] for each in (weights, ys)])

    def with_a_discarded_nan(xs):
        return some_results(xs) + np.where(False, np.sqrt(np.abs(xs[0]) * 0), 0).sum()

    assert_close(gt.grad(with_a_discarded_nan)(xs), gt.grad(some_results)(xs), rtol=1e-13)


def test_a_discarded_factor_of_a_running_product_has_no_second_derivative():
    found = gt.hessian(lambda x: np.cumprod(np.sqrt(x))[1])(np.array([1.0, 1, 0]))
    assert found.tolist() == [[-0.25, 0.25, 0], [0.25, -0.25, 0], [0, 0, 0]]


MIXING = np.array([[0.2, 0.4], [0.6, 0.8]])


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize(
    "mix", [lambda h: h @ MIXING, gt.nn.softmax, gt.recompute_grad(lambda h: h @ MIXING)]
)
@pytest.mark.parametrize(("start", "bad"), [(np.log, 1e-320), (np.tanh, np.inf)])
def test_a_discarded_row_that_spoils_only_the_second_order(start, bad, mix, seeded):
    def penalty(w, rows, kept):
        with watching(rows) as (tape, x):
            y = np.sin(mix(start(x @ w)))
            y, seed = (y, kept * np.ones(y.shape)) if seeded else (np.where(kept, y, 0), None)
        return np.sum(tape.gradient(y, x, seed))

    slope, rows = gt.grad(penalty), np.array([[bad, bad], [2, 3]])
    assert_close(slope(MIXING, rows, KEEP[:, None]), slope(MIXING, rows[1:], True))


@pytest.mark.parametrize(
    ("f", "bad"),
    [
        (lambda x: np.prod(x, (1, 2)), [[1e200, 1e200], [1e200, 1e200]]),
        (gt.linalg.expm, [[800.0, 800], [800, 800]]),
        (lambda x: gt.nn.attention(x, x, x), [[np.inf, 1], [2, 3]]),
    ],
)
def test_a_discarded_example_has_no_second_derivative(f, bad):
    def second(kept, x):
        return sum_gradient(sum_gradient(quietly(lambda x: np.sin(f(x)[kept]))))(np.array(x))

    assert_close(list(second(1, [bad, MIXING])), [0 * MIXING, second(0, [MIXING])[0]])
