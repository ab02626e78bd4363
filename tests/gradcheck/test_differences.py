"""The error estimates hold, against slopes known from calculus."""

import numpy as np
import pytest

from gradtape.gradcheck.differences import careful_slopes, quick_slope
from gradtape.gradcheck.problem import Function

FAMILIES = {
    "sin": (np.sin, np.cos),
    "log": (np.log, lambda x: 1 / x),
    "rational": (lambda x: x / (1 + x * x), lambda x: (1 - x * x) / (1 + x * x) ** 2),
    "cancelling": (lambda x: np.sqrt(1 + x) - 1, lambda x: 0.5 / np.sqrt(1 + x)),
    "float32": (lambda x: np.sqrt(x.astype(np.float32)), lambda x: 0.5 / np.sqrt(x)),
}


def line_through(f, x):
    function, slots = (
        Function(lambda xs: [np.asarray(f(xs[0]))], [np.array(x)], ["x"]),
        np.array([0]),
    )
    return function.line(slots, function.scale(slots))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_true_slope_is_within_a_small_estimated_error(name):
    f, slope_of = FAMILIES[name]
    for x in 10 ** np.random.default_rng(0).uniform(-12, 4, 40):
        line = line_through(f, x)
        with np.errstate(all="ignore"):
            slope = careful_slopes(line)[0]
        exact = slope_of(x) * line.unit
        assert abs(slope.value - exact) <= slope.error
        assert slope.error <= (1e-2 if name == "float32" else 1e-6) * abs(exact)


def test_a_kink_has_both_slopes():
    with np.errstate(all="ignore"):
        slope = careful_slopes(line_through(lambda x: np.maximum(3 * x, -x) + np.sin(x), 0.0))[0]
    assert [*(slope.value - slope.spread), *(slope.value + slope.spread)] == pytest.approx(
        [0, 4], abs=1e-9
    )


def test_the_quick_estimate_is_sharp_only_for_a_smooth_function():
    assert quick_slope(line_through(np.exp, 0.3)).sharp
    assert not quick_slope(line_through(lambda x: x + abs(x), 0.0)).sharp
    assert not quick_slope(line_through(lambda x: np.sin(1e5 * x), 0.3)).sharp
