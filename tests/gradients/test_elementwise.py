"""Elementwise rules at kinks, in tails, and where their textbook formulas overflow or cancel."""

import math

import numpy as np
import pytest
from scipy import special

import gradtape as gt

INF, NAN, PI, E = math.inf, math.nan, math.pi, math.e
TINY = math.exp(-50)


def derivative(f, *point, by, dtype=float):
    """The derivative of `f` by each of the arguments listed in `by`, in turn."""
    for position in by:
        f = gt.grad(f, position)
    with np.errstate(all="ignore"):  # for the forward pass
        return f(*[np.array(x, dtype) for x in point])


# function, point, first derivative, second derivative: from series or closed forms.
ONE_INPUT = [
    (np.tanh, 25, 4 * TINY, -8 * TINY),
    (np.expm1, -50, TINY, TINY),
    (special.expit, 50, TINY, -TINY),
    (special.log_expit, 50, TINY, -TINY),
    (lambda x: np.logaddexp(0, x), 50, 1, TINY),
    (lambda x: np.logaddexp2(0, x), 70, 1, math.log(2) * 2.0**-70),
    (lambda x: np.tan(1j * x).imag, 25, 4 * TINY, -8 * TINY),
    (lambda x: np.tanh(x + 1j).real, 800, 0, 0),
    (np.arcsin, 1e-20, 1, 1e-20),
    (np.arccos, 1e-20, -1, -1e-20),
    (np.arctanh, 1e-20, 1, 2e-20),
    (
        np.arctanh,
        1 - 2.0**-20,
        1 / (2.0**-19 - 2.0**-40),
        (2 - 2.0**-19) / (2.0**-19 - 2.0**-40) ** 2,
    ),
    (np.arctan, 1e12, 1e-24, -2e-36),
    (np.arcsinh, -1e17, 1e-17, 1e-34),
    (np.arccosh, 1e17, 1e-17, -1e-34),
    (lambda x: np.hypot(x, 1e-10), 1, 1, 1e-20),
    (lambda x: np.abs(x + 1e-10j), 1, 1, 1e-20),
    (lambda x: np.abs(x * (1 + 2j)) ** 2, 0, 0, 10),
    (lambda x: np.cos(np.fabs(x)), 0, 0, -1),
    (lambda x: np.hypot(x, 2 * x) ** 2, 0, 0, 10),
    (lambda x: np.hypot(x, 0) ** 2, 0, 0, 2),
    (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))), 0, 0.5, 0.25),
    (np.abs, 0, 0, 0),
    (np.arctan, INF, 0, 0),
    (special.ndtr, -INF, 0, 0),
    (special.log_ndtr, INF, 0, 0),
    (lambda x: special.gammainc(2, x), INF, 0, 0),
    (np.sinc, 0, 0, -(PI**2) / 3),
    (np.sinc, 1e-12, -(PI**2) / 3e12, -(PI**2) / 3),
    (np.sinc, 1000, 1e-3, -2e-6),
    (np.i0, 0, 0, 0.5),
    (np.i0, -30, -special.i1(30), special.i0(30) - special.i1(30) / 30),
    (lambda x: x ** np.array(0.0), 1e-30, 0, 0),
    (lambda x: x ** np.array(1, np.uint8), 0, 1, 0),
    (lambda x: 0.0**x, 2, 0, 0),
    (special.erfcx, 1e8, -1e-16 / PI**0.5, 2e-24 / PI**0.5),
    (special.log_ndtr, -1e8, 1e8, -1),
    (special.log_ndtr, 12, math.exp(-72) / (2 * PI) ** 0.5, -12 * math.exp(-72) / (2 * PI) ** 0.5),
    (special.rgamma, 0, 1, 2 * np.euler_gamma),
    (special.rgamma, -2, 2, 4 * np.euler_gamma - 6),
    (special.i0e, 1e12, -0.5e-18 / (2 * PI) ** 0.5, 0.75e-30 / (2 * PI) ** 0.5),
    (special.j1, 0, 0.5, 0),
    (lambda x: special.betaln(x, 1), 1e12, -1e-12, 1e-24),
    (lambda x: special.gammainc(2, x), 0, 0, 1),
    (lambda x: special.betainc(1, 2, x), 1, 0, -2),
    (lambda x: special.xlogy(0, x), 0, 0, 0),
    (lambda x: special.xlog1py(0, x), -1, 0, 0),
    (lambda x: gt.special.softmax(np.stack([x, 0 * x]))[0], 50, TINY, -TINY),
    (lambda x: gt.special.log_softmax(np.stack([x, 0 * x]))[0], 50, TINY, -TINY),
    (lambda x: gt.special.logsumexp(np.stack([x, 0 * x])), 50, 1, TINY),
    (lambda x: gt.nn.cross_entropy(np.stack([x, 0 * x])[None], [0]), 50, -TINY, TINY),
]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize(("f", "x", "first", "second"), ONE_INPUT)
def test_first_and_second_derivatives_keep_their_digits(f, x, first, second, dtype, rtol):
    got = [derivative(f, x, by=by, dtype=dtype) for by in ([0], [0, 0])]
    np.testing.assert_allclose(got, [first, second], rtol)


# function, point, and the derivative by each argument.
POINTS = [
    (np.arcsinh, [-1e300], [1e-300]),
    (np.arccosh, [1e300], [1e-300]),
    (np.log10, [1e307], [1e-307 / math.log(10)]),
    (np.hypot, [1.5e308, 1.5e308], [0.5**0.5, 0.5**0.5]),
    (np.hypot, [3e-310, 0], [1, 0]),
    (np.hypot, [-INF, 0], [-1, 0]),
    (np.arctan2, [3e-200, 4e-200], [1.6e199, -1.2e199]),
    (np.arctan2, [3e200, 4e200], [1.6e-201, -1.2e-201]),
    (np.logaddexp, [1e300, 1e300], [0.5, 0.5]),
    (np.logaddexp, [-INF, 0], [0, 1]),
    (np.logaddexp, [-INF, -INF], [0, 0]),
    (np.logaddexp2, [INF, INF], [0.5, 0.5]),
    (lambda *x: gt.special.logsumexp(x), [INF, 0, INF], [0.5, 0, 0.5]),
    (lambda *x: gt.special.logsumexp(x), [-INF, -INF], [0, 0]),
    (lambda *x: gt.special.logsumexp(x, b=[1, 2]), [-INF, -INF], [0, 0]),
    (lambda *x: gt.special.logsumexp(x, b=[0, 2]), [1e4, 1], [0, 1]),
    (lambda *b: gt.special.logsumexp([2, 1], b=b), [0, 1], [E, 1]),
    (special.rel_entr, [1e-200, 1e200], [1 - 400 * math.log(10), 0]),
    (np.fmod, [1, 0.1], [1, -9]),
    # The conventions at kinks.
    (np.abs, [0], [0]),
    (np.fabs, [0], [0]),
    (np.sign, [0], [0]),
    (np.round, [0.5], [0]),
    (np.sqrt, [0], [INF]),
    (lambda x: 0 * np.sqrt(x), [0], [NAN]),
    (lambda x: np.cbrt(x) ** 3, [0], [NAN]),
    (np.maximum, [1, 1], [0.5, 0.5]),
    (np.minimum, [NAN, 1], [1, 0]),
    (np.maximum, [1, NAN], [0, 1]),
    (np.fmin, [1, 1], [0.5, 0.5]),
    (np.fmax, [NAN, 1], [0, 1]),
    (lambda x: np.fmax(np.sqrt(x), 0), [-1], [0]),
    (lambda x: np.nan_to_num(np.log(x)), [0], [0]),
    (np.clip, [1, 1, 2], [1, 0, 0]),
    (np.clip, [2, 1, 2], [1, 0, 0]),
    (np.power, [0, 0], [0, 0]),
    (np.power, [0, 2], [0, 0]),
    (np.power, [0, 0.5], [INF, 0]),
    (np.power, [0, -1], [-INF, NAN]),
    (np.power, [-2, 2], [-4, NAN]),
    (np.hypot, [0, 0], [0, 0]),
    (np.arctan2, [0, 0], [0, 0]),
    (lambda x, y: np.angle(x + 1j * y), [0, 0], [0, 0]),
    (lambda x, y: np.abs(x + 1j * y), [0, 0], [0, 0]),
]


@pytest.mark.parametrize(("f", "point", "expected"), POINTS)
def test_derivatives_at_special_points(f, point, expected):
    got = [derivative(f, *point, by=[position]) for position in range(len(point))]
    np.testing.assert_allclose(got, expected, rtol=1e-12)


@pytest.mark.parametrize("by", [[0, 1], [1, 0]])
@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (np.power, [2, 0], 0.5),
        (np.power, [0, 2], 0),
        (np.power, [0, 1], -INF),
        (special.xlogy, [0, 4], 0.25),
        (np.hypot, [3e-200, 4e-200], -0.096e200),
    ],
)
def test_guards_leave_mixed_derivatives_right(f, point, expected, by):
    np.testing.assert_allclose(derivative(f, *point, by=by), expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (np.sinc, 1e-6, PI**4 / 5e6),
        (np.arcsin, 0, 1),
        (np.arctan, 0, -2),
        (lambda x: gt.special.logsumexp(np.stack([x, 0 * x])), math.log(3), -3 / 32),
        (lambda x: gt.special.log_softmax(np.stack([x, 0 * x]))[0], math.log(3), 3 / 32),
    ],
)
def test_third_derivatives(f, x, expected):
    np.testing.assert_allclose(derivative(f, x, by=[0, 0, 0]), expected, rtol=1e-10)


@pytest.mark.parametrize(
    "f", [np.arcsin, np.arccos, np.arccosh, np.arctanh, np.sqrt, np.log, lambda z: z**0.3]
)
@pytest.mark.parametrize("x", [-2.0, 2.0])
def test_on_a_branch_cut_the_slope_belongs_to_the_value(f, x):
    def part(x):
        return f(x.astype(complex)).imag

    difference = (part(np.array(x + 1e-6)) - part(np.array(x - 1e-6))) / 2e-6
    np.testing.assert_allclose(derivative(part, x, by=[0]), difference, atol=1e-8)


def test_a_tiny_exponent_brings_back_a_power_that_overflows():
    np.testing.assert_allclose(derivative(lambda x: x**x, 1e-300, by=[0, 0]), 1e300, rtol=1e-12)


def test_a_large_broadcast_gradient_is_searched_for_nan_too():
    x = gt.Variable(np.zeros((2, 20_000)))
    with gt.GradientTape() as tape:
        root = np.sqrt(x.sum(1) + np.array([4, 0]))[0]
    assert np.array_equal(tape.gradient(root, x), np.broadcast_to([[0.25], [0]], x.shape))
