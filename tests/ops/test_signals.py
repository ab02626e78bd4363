"""Fourier transforms, convolutions and polynomials, over every small length."""

import itertools

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close, inner, random_like

import gradtape as gt

pytestmark = NO_WARNINGS


def assert_linear_map_is_right(f, shape, dtype):
    """The value is NumPy's, and the gradient is the transpose of NumPy's own function."""
    x, other = random_like([np.empty(shape, dtype)] * 2)
    assert_close(f(gt.constant(x)), f(x))
    weights = random_like([f(x)], seed=1)
    gradient = gt.grad(lambda x: inner(weights, [f(x)]))(x)
    assert inner([gradient], [other]) == pytest.approx(inner(weights, [f(other)]))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_transforms_of_every_length(name):
    dtype = float if name in ("rfft", "ihfft") else complex
    for length, n, norm in itertools.product((2, 3, 4), (None, 1, 2, 3, 4, 7), (None, "forward")):
        transform = lambda x, n=n, norm=norm: getattr(np.fft, name)(x, n, 0, norm)  # noqa: E731
        assert_linear_map_is_right(transform, (length, 2), dtype)


@pytest.mark.parametrize("name", ["fftn", "irfftn"])
@pytest.mark.parametrize(("s", "axes"), [((-1, 3), (1, 0)), (None, (0, 1)), ((4, 2), (1, 1))])
def test_choices_of_axes(name, s, axes):
    assert_linear_map_is_right(lambda x: getattr(np.fft, name)(x, s, axes), (3, 4), complex)


@pytest.mark.parametrize("dtype", "?iefdF")
@pytest.mark.parametrize("name", ["fft", "irfft"])
def test_large_transforms_have_numpy_dtypes(name, dtype):
    x = (np.arange(2**17).reshape(-1, 16) % 3).astype(dtype)
    got, expected = getattr(gt.fft, name)(x), getattr(np.fft, name)(x)
    assert got.dtype == expected.dtype
    assert_close(got, expected)


def test_samples_that_a_transform_cuts_off_are_discarded():
    gradient = gt.grad(lambda x: np.fft.rfft(np.sqrt(x), 2)[0].real)
    assert_close(gradient(np.array([1.0, 4.0, 0.0])), np.array([0.5, 0.25, 0]))


@pytest.mark.parametrize("f", [np.convolve, np.correlate])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions_of_every_length(f, mode):
    for n, m in itertools.product((1, 2, 3, 4, 9), repeat=2):
        (fixed,) = random_like([np.empty(m, complex)], seed=2)
        assert_linear_map_is_right(lambda x, v=fixed: f(x, v, mode), n, complex)
        assert_linear_map_is_right(lambda x, a=fixed: f(a, x, mode), n, complex)


def test_an_infinite_tap_spoils_only_the_entries_that_it_meets():
    signals, taps = np.ones((2, 4)), np.array([1, np.inf, 2])
    got = gt.vmap(lambda x: np.convolve(x, taps))(signals)
    assert got.tolist() == [[1, np.inf, np.inf, np.inf, np.inf, 2]] * 2


def test_a_zero_coefficient_keeps_its_gradient():
    gradient = gt.grad(lambda p: np.polyval(np.polymul(p, [1.0, 1.0]), 2.0))
    assert_close(gradient(np.zeros(2)), np.array([6.0, 3.0]))
    # The roots of a x**2 + b x + c add up to -b / a, and multiply to c / a.
    p = np.array([2.0, -6.0, 0.0])
    assert_close(gt.grad(lambda p: np.roots(p).sum())(p), np.array([-1.5, -0.5, 0]))
    assert_close(gt.grad(lambda p: np.roots(p)[0] * np.roots(p)[1])(p), np.array([0, 0, 0.5]))


def test_polynomials_match_numpy():
    x = np.linspace(0, 1, 9)
    for name, *args in [
        ("polyval", [1, 2, 3], 2),
        ("polyval", [], x),
        ("polyadd", 1, [1, 2]),
        ("polymul", [0, 0, 1, 0], [0, 3, 4]),
        ("polymul", [0, 0], [3, 4]),
        ("polydiv", [1, 2], [1, 2, 3]),
        ("polydiv", [1, 2], 2),
        ("polyder", [1, 2], 3),
        ("polyint", [3, 2], 2, 5),
        ("poly", [1 + 1j, 2, 1 - 1j]),
        ("roots", [0, 1, -3, 2, 0]),
        ("roots", [3]),
        ("polyfit", x, np.sin(x), 2, None, True),
        ("polyfit", x, np.stack([x**3, x**4], 1), 2, None, False, None, "unscaled"),
        ("vander", [1, 2, 3], 2, True),
        ("vander", x, 0),
    ]:
        got, expected = getattr(gt, name)(*args), getattr(np, name)(*args)
        assert_close(got, expected)
        assert isinstance(got, tuple) or got.dtype == expected.dtype


def test_an_ill_conditioned_fit_is_as_close_as_numpy_gets():
    x = np.linspace(0, 1, 50)
    assert_close(gt.polyval(gt.polyfit(x, np.exp(x), 13), x), np.exp(x), 1e-13)
    with pytest.warns(np.exceptions.RankWarning):
        gt.polyfit(x[:2], x[:2], 3)
