from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special, stats
from support import NO_WARNINGS, assert_close, new_op

import gradtape as gt

pytestmark = NO_WARNINGS
N = 4000
LOGITS = np.array([0.0, 1.0, -np.inf, 2.0])


@pytest.fixture(autouse=True)
def seeded():
    gt.random.seed(0)


def at_once(draw):
    return draw(N).numpy()


def mapped(draw):
    return gt.vmap(lambda _: draw(None))(np.zeros(N))


def one_by_one(draw):
    return np.array([draw(None).item() for _ in range(N // 4)])


SAMPLERS = pytest.mark.parametrize("sampled", [at_once, mapped, one_by_one])


@SAMPLERS
@pytest.mark.parametrize(
    "draw, law",
    [
        (lambda size: gt.random.normal(2, 3, size), stats.norm(2, 3)),
        (lambda size: gt.random.standard_normal(size, np.float32), stats.norm()),
        (lambda size: gt.random.uniform(-1, 3, size), stats.uniform(-1, 4)),
        (gt.random.random, stats.uniform()),
    ],
)
def test_continuous_draws_follow_their_law_independently(sampled, draw, law):
    values = sampled(draw)
    assert stats.kstest(values, law.cdf).pvalue > 1e-3
    assert stats.pearsonr(values[1:], values[:-1]).pvalue > 1e-3


@SAMPLERS
@pytest.mark.parametrize(
    "draw, chances",
    [
        (lambda size: gt.random.integers(3, size=size), [1 / 3] * 3),
        (lambda size: gt.random.integers(1, 2, size, endpoint=True), [0, 0.5, 0.5]),
        (lambda size: gt.random.bernoulli(0.2, size), [0.8, 0.2]),
        (lambda size: gt.random.categorical(LOGITS, size), special.softmax(LOGITS)),
    ],
)
def test_discrete_draws_follow_their_law(sampled, draw, chances):
    counts, chances = np.bincount(sampled(draw)), np.array(chances)
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], chances[chances > 0] * counts.sum()).pvalue > 1e-3


def test_every_permutation_is_equally_likely():
    _, counts = np.unique(mapped(lambda _: gt.random.permutation(3)), axis=0, return_counts=True)
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-3


def test_a_permutation_moves_whole_slices_and_their_gradients():
    x = np.arange(12.0).reshape(2, 6)
    shuffled, pullback = gt.vjp(lambda x: gt.random.permutation(x, axis=-1), x)
    assert (shuffled[1] == shuffled[0] + 6).all() and (shuffled != x).any()
    assert_close(pullback(shuffled), (x,))


def test_a_seed_or_a_state_repeats_the_stream():
    first, state, second = gt.random.normal(), gt.random.get_state(), gt.random.normal()
    gt.random.set_state(state.tolist())
    assert gt.random.normal() == second != first
    gt.random.seed(0)
    assert gt.random.normal() == first
    gt.random.seed(1)
    assert gt.random.normal() != first


def test_shapes_and_dtypes_follow_the_parameters():
    for draw, shape, dtype in [
        (gt.random.normal(np.zeros((2, 1), np.float32), [1.0]), (2, 1), np.float64),
        (gt.random.normal(np.zeros(3, np.float32), 2.0, (2, 3)), (2, 3), np.float32),
        (gt.random.uniform(np.arange(3), 5, dtype=np.float16), (3,), np.float16),
        (gt.random.integers([1, 2], [[5], [6]], dtype=np.uint8), (2, 2), np.uint8),
        (gt.random.bernoulli([0.1, 0.9]), (2,), bool),
        (gt.random.categorical(np.zeros((5, 2)), axis=0), (2,), np.intp),
        (gt.random.normal(size=(0, 2)), (0, 2), np.float64),
    ]:
        assert (type(draw), draw.shape, draw.dtype) == (gt.Tensor, shape, dtype)


def test_gradients_flow_to_the_parameters():
    value, (by_loc, by_scale) = gt.value_and_grad(gt.random.normal, (0, 1))(1.0, 2.0)
    assert_close([by_loc, by_scale], [1, (value - 1) / 2])
    value, (by_low, by_high) = gt.value_and_grad(gt.random.uniform, (0, 1))(1.0, 3.0)
    assert_close([by_low, by_high], [(3 - value) / 2, (value - 1) / 2])


def test_nested_maps_draw_for_each_example_within_its_own_bounds():
    def draws(low):
        return gt.vmap(lambda step: gt.random.integers(low + step, low + step + 5, 30))(steps)

    lows, steps = np.array([0, 100, 200]), np.array([0, 10])
    found = gt.vmap(draws)(lows) - (lows[:, None] + steps)[..., None]
    assert set(found.ravel()) == set(range(5))
    assert len(np.unique(found.reshape(6, 30), axis=0)) == 6


def test_all_rows_of_a_jacobian_share_one_draw():
    def f(x):
        y = x * gt.random.normal(size=3)
        return y, y

    jacobian, y = gt.jacobian(f, has_aux=True)(np.ones(3))
    assert_close(jacobian, np.diag(y))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: gt.random.normal(np.zeros((2, 3)), size=3), ValueError, "size=3"),
        (lambda: gt.random.normal(dtype=int), TypeError, "Use a float"),
        (lambda: gt.random.integers(3, 3), ValueError, "low >= high"),
        (lambda: gt.random.set_state([1, 2]), ValueError, "get_state"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "draw, law",
    [
        (lambda scale, size: gt.random.exponential(scale, size), stats.expon(0, 3)),
        (lambda scale, size: gt.random.gumbel(2, scale, size), stats.gumbel_r(2, 3)),
        (lambda scale, size: gt.random.laplace(2, scale, size), stats.laplace(2, 3)),
        (lambda scale, size: gt.random.logistic(2, scale, size), stats.logistic(2, 3)),
        (lambda scale, size: gt.random.lognormal(0, scale / 6, size), stats.lognorm(0.5)),
    ],
)
def test_derived_laws_and_the_gradients_of_their_scales(draw, law):
    def total(scale):
        gt.random.seed(0)
        return np.sum(draw(scale, 5))

    assert stats.kstest(draw(3.0, N).numpy(), law.cdf).pvalue > 1e-3
    assert draw(np.float32([1, 2]), None).dtype == np.float32
    assert_close(gt.grad(total)(3.0), (total(3 + 1e-5) - total(3 - 1e-5)) / 2e-5, 1e-7)


def test_multivariate_normal_has_its_mean_and_covariance():
    mean, cov = [1.0, -2.0], [[2.0, 1.2], [1.2, 1.0]]
    values = gt.random.multivariate_normal(mean, cov, N).numpy()
    assert np.allclose(values.mean(0), mean, atol=0.1)
    assert np.allclose(np.cov(values.T), cov, atol=0.15)
    assert gt.random.multivariate_normal(mean, cov).shape == (2,)
    with pytest.raises(ValueError, match="square matrix of its length"):
        gt.random.multivariate_normal([0.0], cov)


def test_choice_follows_its_probabilities_with_and_without_replacement():
    p = np.array([0.0, 0.2, 0.3, 0.5, 0.0])
    counts = np.bincount(gt.random.choice(5, N, p=p).numpy(), minlength=5)
    assert counts[0] == counts[4] == 0 and stats.chisquare(counts[1:4], N * p[1:4]).pvalue > 1e-3
    pairs = gt.vmap(lambda _: gt.random.choice(5, 2, replace=False, p=p))(np.zeros(1000))
    assert np.all(pairs[:, 0] != pairs[:, 1]) and set(pairs.ravel()) == {1, 2, 3}
    three_then_two = np.all(pairs == [3, 2], axis=1).sum()
    assert stats.binomtest(three_then_two, 1000, 0.5 * 0.3 / 0.5).pvalue > 1e-3
    assert sorted(gt.random.choice([7, 8, 9], 3, replace=False).tolist()) == [7, 8, 9]
    assert gt.random.choice(np.eye(3), (4, 2)).shape == (4, 2, 3)
    for bad in ({"size": 4, "replace": False, "p": p}, {"p": p - 0.1}, {"p": p[1:]}):
        with pytest.raises(ValueError, match="choice"):
            gt.random.choice(5, **bad)


def test_many_single_precision_normals_follow_the_law_and_are_independent():
    draws = gt.random.standard_normal((3, 33_333), np.float32).numpy().ravel()
    assert draws.dtype == np.float32
    assert stats.kstest(draws, "norm").pvalue > 1e-3
    assert 3.8 < abs(draws).max() < 5.5
    # They are made in pairs, half the array apart, whose squared lengths are then exponential.
    lengths = draws[:49_999] ** 2 + draws[50_000:] ** 2
    assert stats.kstest(lengths, stats.expon(scale=2).cdf).pvalue > 1e-3


@pytest.mark.parametrize("p", [0.0, 0.001, 0.5, 0.9, 0.999, 1.0])
def test_a_large_mask_has_its_exact_probability(p):
    mask = gt.random.bernoulli(p, (1000, 1001)).numpy()
    assert mask.dtype == bool
    assert stats.binomtest(int(mask.sum()), mask.size, p).pvalue > 1e-3


def test_small_draws_of_any_law_and_size_share_no_numbers():
    sizes = [1, 7, 500, 513] * 20
    found = np.concatenate([gt.random.random(size).numpy() for size in sizes])
    assert len(np.unique(found)) == len(found)
    pairs = [
        [gt.random.random(100, x).numpy() for x in (np.float64, np.float32)] for _ in range(40)
    ]
    doubles, singles = (np.swapaxes(pairs, 0, 1) * 2**24).astype(int)
    assert np.isin(doubles, singles).mean() < 0.002  # by chance, 4000 in 2**24


def test_threads_share_the_stream_and_repeat_no_draw():
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda _: [gt.random.random(9).numpy() for _ in range(200)], range(4))
        assert len(np.unique(list(parts))) == 4 * 200 * 9


@pytest.mark.parametrize("size", [(), (3,), (70, 70)])
def test_the_stream_is_the_same_however_a_function_runs(size):
    def draws(x, p):
        gt.random.normal(size=size)  # unused, but it has its places
        each = gt.vmap(lambda _: gt.random.random(size))(x)
        masks = gt.random.bernoulli(0.3, size), gt.random.bernoulli(p, size)
        return x * 2, each, *masks, gt.random.integers(9, size=size), gt.random.normal(size=size)

    def run(f):
        gt.random.seed(3)
        return [[np.asarray(y).tolist() for y in f(np.ones(2), p / 8)] for p in range(1, 6)]

    def taped(x, p):
        with gt.GradientTape():
            return gt.recompute_grad(lambda: draws(x, p))()

    compiled = gt.function(draws)
    assert run(draws) == run(compiled) == run(taped)
    assert compiled.replays >= 2, compiled.explain()


def test_a_replay_keeps_the_order_of_a_kernels_own_draws():
    noisy = new_op(lambda x: x + gt.random.random().item())

    def f(x):
        return noisy(x), gt.random.random(2) * x

    found = []
    for each in (f, gt.function(f)):
        gt.random.seed(0)
        found.append([np.asarray(each(np.ones(2))).tolist() for _ in range(3)])
    assert found[0] == found[1]


def test_a_failed_replay_does_not_hand_out_another_threads_draws_again():
    seen = []

    def draw_elsewhere(x):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: gt.random.standard_normal().item()).result())
        return x

    elsewhere = new_op(draw_elsewhere)

    @gt.function
    def f(x):
        y = elsewhere(x) + 0 * gt.random.standard_normal()
        return y if y > 0 else -y

    assert [f(gt.constant(x)) for x in (1.0, 2.0, -3.0)] == [1, 2, 3]
    assert f.replays == 1 and len(set(seen)) == len(seen) == 4


def test_half_precision_draws_stay_below_one():
    gt.random.seed(0)
    draws = gt.random.random(50_000, np.float16)
    assert draws.dtype == np.float16 and draws.min() == 0 and draws.max() == 1 - 2**-11
