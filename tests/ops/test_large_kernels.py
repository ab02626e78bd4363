"""The routes that only large arrays take agree with plain formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from support import NO_WARNINGS

import gradtape as gt

pytestmark = NO_WARNINGS


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def slope(f, x):
    return gt.grad(lambda x: np.sum(f(x)))(x)


@pytest.mark.parametrize("share", [0, 0.005, 0.5, 0.995, 1])
def test_where_with_rare_and_common_exceptions(share):
    x, mask = normal(200, 100), np.random.default_rng(0).random((200, 100)) < share
    for other in (np.nan, normal(100)):
        assert_array_equal(gt.where(mask, x, other), np.where(mask, x, other))


def test_long_ties_share_evenly():
    x = np.ones((3, 70000))
    x[1, 300:] = 0
    assert_allclose(slope(lambda x: x.max(1), x), x / x.sum(1, keepdims=True))
    assert_array_equal(gt.count_nonzero(x, 1), np.count_nonzero(x, 1), strict=True)


@pytest.mark.parametrize(
    "cuts",
    [
        [slice(2), slice(2, None)],
        [3, slice(3)],
        [slice(None, None, 2), slice(1, None, 2)],
        [slice(2), slice(1, 3)],  # as many elements as a split, but one column twice
        [slice(1), slice(2, None)],
    ],
)
def test_gradients_of_parts_of_an_axis(cuts):
    x, want = normal(5000, 4), np.zeros((5000, 4))
    for cut in cuts:
        want[:, cut] += 2 * x[:, cut]
    assert_array_equal(slope(lambda x: sum(np.sum(x[:, cut] ** 2) for cut in cuts), x), want)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("zeros", [[0], [50, 60]])
def test_running_products_that_underflow_or_meet_zeros(zeros, axis):
    x = (0.8 * normal(600, 3)).astype(np.float32)
    x[zeros, 1] = 0
    # A line for each factor, in which 1 stands in for it. In float64 none of this underflows.
    others = np.where(np.eye(600, dtype=bool)[..., None], 1, x.astype(float)).cumprod(1)
    terms = others * np.tri(600).T[..., None]
    got = slope(lambda x: np.cumprod(x, axis), x.swapaxes(0, axis).copy()).swapaxes(0, axis)
    assert np.all(np.abs(got - terms.sum(1)) <= 1e-5 * np.abs(terms).sum(1) + 2e-45)


def test_products_of_rows_with_zeros():
    x = np.full((4, 300), 1.01)
    x[1:, 7] = x[2:, 9] = 0
    x[3, 0] = np.nan
    got = slope(lambda x: np.prod(x, 1), x)
    assert_allclose(got[:3], [[np.prod(np.delete(row, i)) for i in range(300)] for row in x[:3]])
    assert np.isnan(got[3, 1:]).all()


def test_the_slopes_of_the_gamma_function():
    x = np.linspace(-12.3, 12.4, 20001)
    assert_allclose(slope(special.gammaln, x), special.psi(x), 1e-14)
    assert_allclose(slope(special.psi, x), special.zeta(2, x), 1e-14)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("beyond", [0, 1])
def test_ldexp_up_to_the_ends_of_the_range(dtype, beyond):
    limits, x = np.finfo(dtype), normal(30000).astype(dtype) / 16
    powers = np.resize(np.arange(limits.minexp - beyond, limits.maxexp + beyond), len(x))
    assert_array_equal(gt.ldexp(x, powers), np.ldexp(x, powers), strict=True)
