"""Machine code for reductions, data movement, products and convolutions, over many shapes."""

import itertools

import numpy as np
import pytest
from replays import (
    assert_matches,
    assert_replays,
    eagerly,
    laid_out,
    replayed,
    whole_numbers,
    with_gradients,
)
from rough_programs import pick

import gradtape as gt
from gradtape.graph.native import runner, tiling

SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5]


def all_axes(ndim):
    return [axes for n in range(ndim + 1) for axes in itertools.combinations(range(ndim), n)]


def check_exactly(f, rng, *forms):
    """Trace on some whole numbers, then replay on others, in other layouts."""
    first, second = ([laid_out(rng, whole_numbers(rng, *form)) for form in forms] for _ in "ab")
    assert_replays(with_gradients(f), *second, traced_on=first)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 1, 19), "f8"),
        ((2, 5, 3), "i4"),
        ((9, 33), "?"),
        ((53, 47, 61), "f4"),
        ((3, 70_001), "f4"),
    ],
)
def test_reductions_over_every_choice_of_axes(shape, dtype):
    def f(x):
        reductions = np.sum, np.max, np.min, np.any, np.all
        return [reduce(x + x, axes) for axes in all_axes(x.ndim) for reduce in reductions]

    rng = np.random.default_rng(0)
    x = whole_numbers(rng, shape, dtype)
    if x.dtype.kind == "f":
        x *= rng.integers(0, 9, shape)
        x.flat[[5, -1]] = np.inf, np.nan
    assert_replays(f, x, traced_on=[np.ones_like(x)])


@pytest.mark.parametrize(("shape", "axis"), [((), ()), ((3, 1), 1), ((3, 2), 0)])
def test_a_sum_is_never_negative_zero(shape, axis):
    assert not np.signbit(replayed(lambda x: np.sum(x, axis), -np.zeros(shape))).any()


def test_padding_keeps_the_sign_of_a_zero():
    assert_replays(lambda x: 1 / np.pad(x, 1), np.array([-0.0, 0.0, 2]))


@pytest.mark.parametrize("shape", [(2_000_003,), (500_001, 3), (3, 500_001), (2, 300_000, 2)])
def test_long_float32_sums_do_not_drift(shape):
    x, axis = np.full(shape, 0.1, np.float32), int(np.argmax(shape))
    got = replayed(lambda x: np.sum(x, axis), x)
    np.testing.assert_allclose(got, x.sum(axis, np.float64), rtol=1e-5)


@pytest.mark.parametrize(("rows", "depth"), [(1, 400_000), (4, 2**18), (4, 1024)])
def test_long_float32_products_do_not_drift(rows, depth):
    a = np.full((rows, depth), 0.1, np.float32)
    np.testing.assert_allclose(replayed(lambda a: a @ a.T, a), depth * 0.01, rtol=3e-5)


def test_kernel_gradient_of_a_large_image_does_not_drift():
    x, kernel = np.full((1, 500, 500, 1), 0.1, np.float32), np.ones((3, 3, 1, 2), np.float32)
    f = gt.grad(lambda kernel, x: np.sum(gt.nn.conv2d(x, kernel)))
    np.testing.assert_allclose(replayed(f, kernel, x), 498 * 498 * 0.1, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_arithmetic_on_special_values(dtype):
    def exact(x, y):
        signed = [x + y, x - y, x * y, x / y, -x, abs(x), np.sign(x), np.sqrt(x), x**2, x**3, x**-1]
        signed += [np.floor(x), np.ceil(x), np.rint(x), np.trunc(x), np.where(x, y, x)]
        tests = [x < y, x <= y, x == y, x != y, np.isinf(x), np.logical_and(x, y), x.astype(bool)]
        return signed, tests, np.maximum(x, y), np.minimum(x, y), np.clip(x, y, 1), gt.nn.relu(x)

    x, y = np.array(list(itertools.product(SPECIALS, repeat=2)), dtype).T
    with np.errstate(all="ignore"):
        got, want = replayed(exact, x, y), exact(x, y)
    assert_matches(got, want)
    for a, b in zip(got[0], want[0], strict=True):
        np.testing.assert_array_equal(np.signbit(a[a == 0]), np.signbit(b[b == 0]))
    assert_replays(lambda x, y: (x**y, x**0.5, x**-0.5, 0.0**y), x[:60], y[:60], ulps=2)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_half_powers_and_logaddexp_over_the_whole_range(dtype):
    def f(x, y):
        powers = [x**n for n in (-4, -2, -1.5, -0.5, 1.5, 2.5)]
        return *powers, np.reciprocal(x), np.logaddexp(x, y), np.logaddexp(0, x)

    limits = np.finfo(dtype)
    values = [*SPECIALS, 3e-7, 7e5, limits.max, -limits.max, limits.tiny / 3]
    x, y = np.array(list(itertools.product(values, repeat=2)), dtype).T
    with np.errstate(all="ignore"):
        for got, want in zip(replayed(f, x, y), f(x, y), strict=True):
            np.testing.assert_allclose(got, want, rtol=4 * limits.eps, atol=limits.tiny / 1e3)


@pytest.mark.parametrize(
    "row", [[-np.inf] * 3, [np.inf, 1, np.inf], [np.nan, 1, np.inf], [-np.inf, 1e4, 0]]
)
def test_log_space_on_special_rows(row):
    def f(x):
        losses = gt.nn.cross_entropy(x, np.array([0, 1]), "none")
        return gt.nn.softmax(x), gt.nn.log_softmax(x), gt.special.logsumexp(x, 1), losses

    assert_replays(f, np.array([row, [1, 2, 3]]), ulps=4)


@pytest.mark.parametrize("shape", [(5, 7), (6, 35), (301, 259)])
def test_moving_data(shape):
    def f(x, y):
        stencil = x[2:, 1:-1] + x[:-2, 1:-1] * y[1:-1, 2:] - x[1:-1, :-2]
        joined = np.concatenate([x * 2, y[:, ::-2], x[:, :1]], 1), np.stack([x, y * x], 2)
        updated = (
            x.at[1::2, 1:].set(y[1::2, :-1]),
            (x * y).at[-1].add(y[0]),
            y.at[2, 3].set(x[0, 0]),
        )
        return stencil, joined, updated, x.T.reshape(-1)[::3], np.pad(y, ((1, 0), (2, 3)))

    check_exactly(f, np.random.default_rng(0), (shape, "f4"), (shape, "f4"))


def check_random_product(rng):
    lengths = [0, 1, 1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 32, 48, 64, 65, 96, 128, 130]
    rows, depth, columns = (pick(rng, lengths) for _ in range(3))
    depth = pick(rng, [depth] * 5 + [1056, 1031, 300])
    batches = pick(rng, [((), ())] * 3 + [((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2,), (2,))])
    a = pick(rng, [(*batches[0], rows, depth)] * 6 + [(depth,)])
    b = pick(rng, [(*batches[1], depth, columns)] * 6 + [(depth,)])
    dtypes = pick(rng, [("f4", "f4"), ("f8", "f8")] * 3 + [("f4", "f8"), ("i4", "f4")])
    check_exactly(lambda a, b: a @ b, rng, (a, dtypes[0]), (b, dtypes[1]))


def check_random_convolution(rng):
    window, stride, dilation = (tuple(rng.integers(1, n, 2).tolist()) for n in (5, 4, 3))
    stride = pick(rng, [stride, 1])
    size = [
        gap * (n - 1) + 1 + pick(rng, [0, 1, 4, 9, 20])
        for gap, n in zip(dilation, window, strict=True)
    ]
    padding = pick(rng, ["valid", "same", 1, ((0, 3), (5, 1))])
    channels, outputs = (pick(rng, [1, 2, 3, 8, 17, 32, 64]) for _ in range(2))
    groups, dtype = pick(rng, [1] * 5 + [2]), pick(rng, ["f4", "f8"])
    check_exactly(
        lambda x, kernel: gt.nn.conv2d(x, kernel, stride, padding, dilation, groups),
        rng,
        ((pick(rng, [1, 2, 5, 6]), *size, channels * groups), dtype),
        ((*window, channels, outputs * groups), dtype),
    )


@pytest.mark.parametrize("seed", range(20))
def test_products(seed):
    check_random_product(np.random.default_rng(seed))


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed):
    check_random_convolution(np.random.default_rng(seed))


@pytest.mark.parametrize(("each", "stride"), [((1, 1), 1), ((1, 1), (2, 3)), ((2, 3), 2)])
def test_convolutions_in_groups(each, stride):
    def f(x, kernel):
        return gt.nn.conv2d(x, kernel, stride, "same", groups=5)

    forms = ((2, 7, 8, 5 * each[0]), "f4"), ((3, 2, each[0], 5 * each[1]), "f4")
    check_exactly(f, np.random.default_rng(0), *forms)


@pytest.mark.parametrize("pool", [gt.nn.max_pool2d, gt.nn.avg_pool2d])
@pytest.mark.parametrize("geometry", [(2,), (3, 2, "same"), ((2, 3), 1)])
def test_pooling(pool, geometry):
    first, second = whole_numbers(np.random.default_rng(0), (2, 3, 9, 8, 5), np.float32)
    step = with_gradients(lambda x: pool(x, *geometry))
    assert_replays(step, second, traced_on=[first], ulps=4)


@pytest.mark.parametrize("seed", range(6))
def test_rows_by_index(seed):
    rng = np.random.default_rng(seed)
    shape = pick(rng, [(7,), (4, 1), (5, 16), (9, 3, 7), (300, 70)])
    index_shape = pick(rng, [(), (1,), (11,), (3, 200)])
    check_exactly(
        lambda x, i: (x[i], x.at[i].add(x[i] * x[0]), x.T[i * 0]),
        rng,
        (shape, pick(rng, ["f4", "f8", "i4"])),
        (index_shape, pick(rng, ["i8", "i4", "i1"])),
    )


INDICES = [
    lambda x, i, j: x[i, :, j],
    lambda x, i, j: x[:, i],
    lambda x, i, j: x[..., j],
    lambda x, i, j: x[1:, i, 0],
    lambda x, i, j: x[i, ..., j, None],
    lambda x, i, j: x[None, 2, ::-2, j],
    lambda x, i, j: x[:, i, ..., j],
]


@pytest.mark.parametrize("index", INDICES)
def test_arrays_anywhere_in_an_index(index):
    rng, step = np.random.default_rng(0), with_gradients(index)
    forms = ((4, 5, 6), "f4"), ((3, 1), "i8"), ((2,), "i4")
    first, second = ([whole_numbers(rng, *form) for form in forms] for _ in "ab")
    compiled = gt.function(step)
    compiled(*first)
    assert_matches(compiled(*second), eagerly(step, *second))
    assert compiled.replays == 1 and not compiled._latest.program._replay.calls_numpy
    with pytest.raises(IndexError):
        compiled(first[0], first[1] * 0 + 5, first[2] * 0 - 7)


def test_many_float32_terms_at_one_index_do_not_drift():
    x, i = np.ones((2, 3), np.float32), np.zeros(300_000, int)
    gradient = replayed(gt.grad(lambda x, i: np.sum(x[:, i] * x[0, 1] * 0.1)), x, i)
    np.testing.assert_allclose(gradient[:, 0], 30_000, rtol=1e-6)


def test_a_reversed_input_is_read_where_it_lies(monkeypatch):
    monkeypatch.delattr(runner, "array_like")  # which makes the copies
    x = whole_numbers(np.random.default_rng(0), (9, 70))[::-1, ::-2]
    assert_replays(lambda x: (x * 2, x[1:, 3], np.sort(x.T), x @ x.T), x)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_step_of_springs_runs_wholly_as_machine_code(dtype):
    def energy(x):
        lengths = np.linalg.norm(x[[0, 1, 1]] - x[[1, 2, 3]], axis=1, keepdims=True)
        return np.var(lengths) + np.sum(x[:, 1])

    x = np.random.default_rng(0).normal(size=(2, 4, 2)).astype(dtype)
    step = gt.function(gt.value_and_grad(energy))
    step(x[0])
    assert_matches(step(x[1]), gt.value_and_grad(energy)(x[1]), ulps=16)
    assert step.replays == 1 and not step._latest.program._replay.calls_numpy


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_compiled_lengths_survive_squares_that_are_out_of_range(dtype):
    limits = np.finfo(dtype)
    units = np.array([1, 0, limits.tiny * 8, limits.max / 8, np.inf, np.nan], dtype)
    x = units[:, None] * np.array([3, -4], dtype)
    lengths = replayed(lambda x: np.linalg.norm(x, axis=1), x, traced_on=[np.ones_like(x)])
    np.testing.assert_allclose(lengths, 5 * units, rtol=2 * limits.eps)


@pytest.mark.parametrize(
    ("shift", "axis"), [(1, 0), (-7, 1), ((2, 1, 1), (1, 0, 1)), (5, 1), (4, None)]
)
def test_rolls(shift, axis):
    check_exactly(lambda x: 2 * np.roll(x, shift, axis), np.random.default_rng(0), ((3, 5), "f8"))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "turned"),
    [(256, 70, 75, True), (13, 2311, 37, True), (409, 1100, 19, False), (1700, 27, 53, False)],
)
def test_products_in_pieces_and_panels(rows, depth, columns, turned):
    def f(a, b):
        a = a.T if turned else a
        return a @ b, (a + 1) @ b[::-1].T.T, [a[i::3] @ (b * 2) for i in range(3)]

    rng = np.random.default_rng(0)
    a = whole_numbers(rng, (depth, rows) if turned else (rows, depth), "f4")
    b = whole_numbers(rng, (depth, columns), "f4")
    assert_replays(f, a, b, traced_on=[a * 0, b * 0])


def test_thin_products_with_a_factor_too_large_for_the_cache(monkeypatch):
    monkeypatch.setattr(tiling, "_UNCACHED_BYTES", 0)
    rng = np.random.default_rng(0)
    thin, large = whole_numbers(rng, (14, 1100), "f4"), whole_numbers(rng, (1100, 90), "f4")
    assert_replays(lambda a, b: (a @ b, b.T @ a.T), thin, large)


def test_the_softmax_family_runs_wholly_as_machine_code():
    def f(x):
        return gt.nn.softmax(x), gt.nn.log_softmax(x, 0), gt.special.logsumexp(x, 1)

    step, x = gt.function(with_gradients(f)), np.random.default_rng(0).normal(size=(3, 5))
    step(x + 1)
    assert_matches(step(x), with_gradients(f)(gt.constant(x)), ulps=16)
    assert step.replays == 1 and not step._latest.program._replay.calls_numpy
