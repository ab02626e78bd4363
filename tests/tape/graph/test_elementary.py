"""The vector forms of exp, log, sin and their kin, against the C library in a wider type."""

import numpy as np
import pytest
from replays import replayed

from gradtape.ops.elementwise import sech_squared


def slope_of_tanh(x):
    if isinstance(x, np.ndarray):
        return (1 / np.cosh(x)) ** 2
    return sech_squared(x)


MOST_ULPS = {
    np.exp: 2,
    np.expm1: 3,
    np.log: 2,
    np.log1p: 2,
    np.sin: 2,
    np.cos: 2,
    np.tanh: 4,
    np.cosh: 5,
    slope_of_tanh: 5,
}


def arguments(dtype, count):
    """Every magnitude, the ranges in common use, and the places where a method changes."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_bits = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    common = [rng.uniform(0, top, count) for top in (1, 4, 25, 110, 750, 1e4, 1e8)]
    turns = np.pi / 2 * np.concatenate([np.arange(7000), rng.integers(0, 6e7, count)])
    edges = [1, 20, 21, 50, 1e4, 1e8, np.sqrt(2), np.sqrt(0.5), info.tiny, np.log(info.max)]
    edges += [np.log(info.max) + np.log(2), np.log(info.tiny), np.log(info.smallest_subnormal)]
    near = np.outer(np.array(edges, float), 1 + info.eps * np.arange(-50.0, 50)).ravel()
    specials = [0, np.inf, np.nan, info.max, info.smallest_subnormal]
    x = np.concatenate([*common, turns, near, specials]).astype(dtype)
    return np.concatenate([any_bits, x, -x])


def errors_in_ulps(f, x):
    got = replayed(lambda x: f(x), x)
    with np.errstate(all="ignore"):
        exact = f(x.astype(np.float64 if x.dtype == np.float32 else np.longdouble))
        rounded = exact.astype(x.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(got[exact == 0]), np.signbit(exact[exact == 0]))
        ulp = 2 * np.spacing(np.abs(rounded) / 2)  # the largest number has no successor
        return np.where(finite, np.abs(got - exact) / ulp, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", MOST_ULPS, ids=lambda f: f.__name__)
def test_accuracy_over_the_whole_range(f, dtype):
    x = arguments(dtype, 5000)
    errors = errors_in_ulps(f, x)
    assert errors.max() <= MOST_ULPS[f], x[errors.argmax()]
