"""Array functions at zeros, ties, NaN, the ends of the range, and over long or empty axes."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from support import NO_WARNINGS

import gradtape as gt

pytestmark = NO_WARNINGS
NAN, INF = np.nan, np.inf


def slope(f, x, order=1):
    """The gradient of sum(f(x)), or for a higher order of the sum of the order below."""

    def total(x):
        with np.errstate(all="ignore"):
            return np.sum(f(x) if order == 1 else slope(f, x, order - 1))

    return gt.grad(total)(x if isinstance(x, gt.Tensor) else np.asarray(x))


def exact_slope(x, lengths, order):
    """`slope` of the sum of the products of the first elements, in rational arithmetic."""
    x, result = list(map(Fraction, x)), [0] * len(x)
    for length in lengths:
        for left_out in itertools.permutations(range(length), order):
            result[left_out[0]] += math.prod(x[i] for i in range(length) if i not in left_out)
    return [float(each) for each in result]


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("zeros", [(), (0,), (2,), (4,), (1, 2), (0, 4), (0, 2, 3)])
def test_products_are_exact_at_zeros(zeros, order):
    x = np.array([1.5, -2.0, 0.25, 3.0, -0.5])
    x[list(zeros)] = 0
    for product in (np.prod, np.nanprod, np.multiply.reduce, lambda x: np.cumprod(x)[-1]):
        assert_allclose(slope(product, x, order), exact_slope(x, [5], order), rtol=1e-14)
    for running in (np.cumprod, np.nancumprod, np.multiply.accumulate, np.cumulative_prod):
        assert_allclose(slope(running, x, order), exact_slope(x, range(6), order), rtol=1e-14)


@pytest.mark.parametrize(
    "x",
    [
        [1e-200, 1e-150, 3.0],
        [1e-160, 1e-160, 1e100],
        [1e200, 1e150, 1e-100],
        [1e-200, 0.0, 1e-150, 1e100],
        np.array([1e-30, 1e-30, 1e30, 1e30], np.float32),
        np.array([1e-35, 1.0, 1e25, 1e25, 1e-30], np.float32),
    ],
)
def test_products_that_leave_the_range(x):
    x = np.asarray(x)
    with np.errstate(over="ignore"):
        try:
            want = np.array(exact_slope(x.tolist(), [len(x)], 1), x.dtype)
        except OverflowError:
            want = np.array([1e50, 1e100, INF])
    for product in (np.prod, lambda x: np.cumprod(x)[-1]):
        assert_allclose(slope(product, x), want, rtol=1e-6)


@pytest.mark.parametrize("revives", [False, True])
def test_long_products_that_die_away(revives):
    exponents = np.repeat([-10, 10 if revives else -10], 150)  # down to 2**-1500, and perhaps back
    x, total = 2.0**exponents, exponents.cumsum()
    with np.errstate(under="ignore"):
        assert_array_equal(slope(np.prod, x), 2.0 ** (total[-1] - exponents))
        want = [np.sum(2.0 ** (total[i:] - exponents[i])) for i in range(len(x))]
    assert_allclose(slope(np.cumprod, x), want, rtol=1e-14, atol=1e-322)


def test_second_order_of_products_that_underflow():
    x = [1e-200, 1e-150, 3.0, 2.0]
    assert_allclose(slope(np.prod, x, 2), exact_slope(x, [4], 2), rtol=1e-14)
    assert_allclose(slope(np.cumprod, x, 2), exact_slope(x, range(5), 2), rtol=1e-14)


ORDERED = {
    "sort": lambda x: np.sort(x)[2],
    "partition": lambda x: np.partition(x, 2)[2],
    "median": np.median,
    "nanmedian": np.nanmedian,
    "quantile": lambda x: np.quantile(x, 0.4),
    "nanpercentile": lambda x: np.nanpercentile(x, 60),
    "nanmax": lambda x: np.nanmax(x[x < 3]),
    "unique": lambda x: np.unique(x)[1],
    "running-maximum": lambda x: np.maximum.accumulate(x)[3],
    "segment_max": lambda x: gt.segment_max(x, [0, 0, 0, 0, 1, 0])[0],
    "pad": lambda x: np.pad(x, 1, "median")[0],
}


@pytest.mark.parametrize("f", ORDERED.values(), ids=ORDERED)
def test_tied_elements_get_one_share_between_them(f):
    x = np.array([2.0, -1.0, 2.0, 2.0, 5.0, 2.0])
    for gradient, total in [(slope(f, x), 1), (slope(lambda x: f(x) ** 3, x, 2), 12)]:
        assert np.all(gradient >= 0)
        assert_allclose([gradient[x == 2].sum(), gradient.sum()], total)


def test_segment_max_splits_ties_evenly_and_follows_nan():
    x = [4.0, 1.0, 4.0, NAN, 7.0]
    assert_array_equal(slope(lambda x: gt.segment_max(x, [0, 0, 0, 2, 2]), x), [0.5, 0, 0.5, 1, 0])


def test_a_nan_takes_no_share_of_an_infinite_extreme():
    x = np.array([[-INF, NAN], [NAN, NAN]])
    assert_array_equal(slope(lambda x: np.nanmax(x, 1), x), [[1, 0], [0, 0]])
    assert_array_equal(slope(lambda x: np.nanmin(x, 1), -x), [[1, 0], [0, 0]])


SKIPPING = "sum prod cumsum cumprod mean var std max min median"


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", [*SKIPPING.split(), "quantile", "percentile"])
def test_nan_functions_leave_out_a_nan_and_its_slope(name, order):
    def result(prefix, x):
        y = getattr(np, prefix + name)(np.sqrt(x), *[0.3] * (name not in SKIPPING))
        return (y[-1] if y.ndim else y) ** 3

    got = slope(lambda x: result("nan", x), [-1.0, 4.0, 1.0, NAN, 9.0], order)
    want = slope(lambda x: result("", x), [4.0, 1.0, 9.0], order)
    assert_allclose(got[[1, 2, 4]], want, rtol=1e-12)
    assert_array_equal(got[[0, 3]], 0)


BY_ROW = {
    **{name: getattr(np, name) for name in [*SKIPPING.split(), "sort", "ptp", "average", "diff"]},
    **{f"nan{name}": getattr(np, f"nan{name}") for name in SKIPPING.split()},
    "quantile": lambda x, axis: np.quantile(x, 0.3, axis),
    "trapezoid": np.trapezoid,
    "gradient": np.gradient,
    "logaddexp": np.logaddexp.accumulate,
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("f", BY_ROW.values(), ids=BY_ROW)
def test_a_discarded_row_may_hold_anything(f, order):
    x = np.array([[NAN, NAN, NAN], [1.5, -2.0, 0.5], [INF, 0.0, 1.0]])
    want = np.zeros_like(x)
    want[1] = slope(lambda x: f(x, axis=0) ** 3, x[1], order)
    assert_allclose(slope(lambda x: f(x, axis=-1)[1] ** 3, x, order), want, rtol=1e-12, atol=0)


DROPPING_THE_LAST = {
    "cumsum": lambda x: np.cumsum(x)[1],
    "cumprod": lambda x: np.cumprod(x)[:2],
    "tril": lambda x: np.tril(x)[1],
    "diag": lambda x: np.diag(x)[:2],
    "delete": lambda x: np.delete(x, 2),
    "roll": lambda x: np.roll(x, 1)[1:],
    "flip": lambda x: np.flip(x)[1:],
    "repeat": lambda x: np.repeat(x, [1, 2, 0]),
    "choose": lambda x: np.choose([0, 0, 1], [x, 1.0]),
    "select": lambda x: np.select([np.arange(3) < 2], [x]),
    "pad": lambda x: np.pad(x, (1, 0), "reflect", reflect_type="odd")[:3],
    "windows": lambda x: sliding_window_view(x, 2)[0],
    "segment_sum": lambda x: gt.segment_sum(x, [0, 0, 1])[0],
    "segment_mean": lambda x: gt.segment_mean(x, [0, 0, 1])[0],
    "segment_max": lambda x: gt.segment_max(x, [0, 0, 1])[0],
    "histogram": lambda x: np.histogram([0, 1, 5], [0, 1, 2], weights=x)[0],
    "interp": lambda x: np.interp([-1, 0.5], [0, 1, 2], x),
    "prod": lambda x: np.prod(x, where=[True, True, False]),
    "var": lambda x: np.var(x, where=[True, True, False]),
    "std": lambda x: np.std(x, where=[True, True, False]),
}


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("last", [-1.0, 0.0, INF])
@pytest.mark.parametrize("f", DROPPING_THE_LAST.values(), ids=DROPPING_THE_LAST)
def test_a_discarded_element_may_hold_anything(f, last, order):
    got, want = (slope(lambda x: f(np.log(x)) ** 3, [2.0, 5.0, z], order) for z in (last, 3.0))
    assert_allclose(got, want, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("length", [1, 3, 7, 1001])
@pytest.mark.parametrize("f", [np.std, np.nanstd, np.var, np.nanvar])
def test_the_spread_of_a_constant_has_gradient_zero(f, length, dtype):
    x = np.array([[0.1], [1 / 3], [-777.7], [0.0]], dtype).repeat(length, 1)
    assert_array_equal(slope(lambda x: f(x, 1), x), 0)
    assert_array_equal(slope(lambda x: f(x, 0), x.T.copy()), 0)


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [(1e200, "float64"), (1e-200, "float64"), (1e30, "float32"), (1e-30, "float32"), (1e3, "e")],
)
def test_spreads_at_any_scale(scale, dtype):
    x = np.array([1.0, -2.0, 4.0, 0.5])
    scaled, rtol = (x * scale).astype(dtype), 50 * np.finfo(dtype).eps
    deviations = x - x.mean()
    for std, var in [(np.std, np.var), (np.nanstd, np.nanvar)]:
        assert_allclose(slope(std, scaled), deviations / (4 * x.std()), rtol)
        assert_allclose(slope(var, scaled), deviations / 2 * scale, rtol)
    correlation = lambda x: np.corrcoef(x, [1, 2, 3, 4])[0, 1]  # noqa: E731
    assert_allclose(slope(correlation, scaled), slope(correlation, x) / scale, rtol)


def test_a_perfect_correlation_keeps_its_curvature():
    x, direction = np.array([0.1, 0.2, 0.7, 1.3]), np.array([1.0, -1.0, 0.0, 2.0])

    def along(t):
        return np.corrcoef(x + t * direction, 3 * x)[0, 1]

    want = (along(1e-4) - 2 * along(0) + along(-1e-4)) / 1e-8
    assert_allclose(slope(along, 0.0, 2), want, rtol=1e-5)


LONG = 40_000
FAN_OUTS = {
    "cumsum": lambda x: np.cumsum(np.pad(x, (0, LONG - 1))),
    "cumsum-rows": lambda x: np.cumsum(np.pad(x[None], ((0, LONG - 1), (0, 2))), 0)[:, 0],
    "cumprod": lambda x: np.cumprod(np.pad(x, (0, LONG - 1), constant_values=1)),
    "cumprod-zero": lambda x: np.cumprod(np.pad(x - 1, (0, LONG - 1), constant_values=1)),
    "tile": lambda x: np.tile(x, LONG),
    "repeat": lambda x: np.repeat(np.append(x, x), [LONG, 0]),
    "take": lambda x: np.take(x, np.zeros(LONG, int)),
    "take_along_axis": lambda x: np.take_along_axis(x[None], np.zeros((1, LONG), int), 1),
    "pad-edge": lambda x: np.pad(x, (0, LONG - 1), "edge"),
    "pad-wrap": lambda x: np.pad(np.append(x, x), (0, LONG - 2), "wrap"),
    "resize": lambda x: np.resize(x, LONG),
    "windows": lambda x: sliding_window_view(np.tile(x, 399), 200),
    "linspace": lambda x: np.linspace(x, x, LONG),
    "running-maximum": lambda x: np.maximum.accumulate(np.pad(x, (0, LONG - 1))),
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("f", FAN_OUTS.values(), ids=FAN_OUTS)
def test_long_sums_in_rules_do_not_drift(f, dtype):
    tenth = np.array(0.1, dtype)
    gradient = slope(lambda x: f(x) * tenth, np.ones(1, dtype))
    assert_allclose(gradient, LONG * float(tenth), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_long_means_do_not_overflow_or_drift(dtype):
    x, ids = np.full((100_000, 2), 3, dtype), np.zeros(100_000, int)
    means = [
        lambda x: np.nanmean(x, 0),
        lambda x: np.average(x, 0, np.ones(len(x), dtype)),
        lambda x: gt.segment_mean(x, ids)[0],
    ]
    for mean in means:
        assert_allclose(mean(gt.constant(x)), [3, 3], rtol=2 * np.finfo(dtype).eps)
        assert_allclose(slope(mean, x), np.full_like(x, 1e-5), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("f", BY_ROW.values(), ids=BY_ROW)
def test_no_rows_at_all(f, order):
    gradient = slope(
        lambda x: np.sum(f(x[:0], axis=-1) ** 2) + np.sum(x**2), np.ones((2, 3)), order
    )
    assert_array_equal(gradient, np.full((2, 3), 2))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "f",
    [np.prod, np.cumprod, np.nansum, np.sort, np.unique, np.diag, np.flip, np.diff, np.trapezoid],
)
def test_rows_with_no_elements(f, order):
    gradient = slope(lambda x: np.sum(f(x[:0]) ** 2) + np.sum(x**2), np.ones(2), order)
    assert_array_equal(gradient, [2, 2])


def test_interp_has_the_slope_of_its_line_at_both_ends():
    gradient = slope(lambda x: np.interp(x, [0, 1, 2], [0, 3, 8]), [-1.0, 0.0, 1.0, 2.0, INF])
    assert_array_equal(gradient, [0, 3, 5, 5, 0])


def test_interp_is_level_towards_an_infinite_point():
    x, table = [-INF, -5.0, 0.5, 7.0, INF], ([-INF, 0, 1, INF], [9.0, 1, 3, 8])
    assert_array_equal(np.interp(gt.constant(x), *table), np.interp(x, *table))
    assert_array_equal(slope(lambda x: np.interp(x, *table), x), [0, 0, 2, 0, 0])
    assert_array_equal(slope(lambda fp: np.interp(x, table[0], fp), table[1]), [1, 1.5, 1.5, 1])


def test_interp_weighs_its_neighbours_even_if_one_is_infinite():
    gradient = slope(lambda fp: np.interp([0.25, 2.0], [0, 1, 2], fp), [1.0, INF, 2.0])
    assert_array_equal(gradient, [0.75, 0.25, 1])


@pytest.mark.parametrize("name", ["fill", "partition", "put", "resize", "sort"])
def test_methods_that_work_in_place_name_their_rewrite(name):
    with pytest.raises(TypeError, match=f"t.{name}.*immutable. Write t = "):
        getattr(gt.constant([2.0, 1.0]), name)()


def test_a_quantile_never_picks_an_element_of_weight_zero():
    x = gt.constant([1.0, 2.0, 3.0, 4.0])
    found = np.quantile(x, [0, 1], method="inverted_cdf", weights=[0, 1, 2, 0])
    assert found.tolist() == [2.0, 3.0]
