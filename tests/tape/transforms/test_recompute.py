import tracemalloc

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close

import gradtape as gt

pytestmark = NO_WARNINGS
X = np.linspace(1, 2, 40)


def dropout(x):
    return np.where(gt.random.bernoulli(0.5, x.shape), x * x, 0) * gt.random.uniform(1, 2)


def test_the_body_runs_once_more_and_unused_inputs_get_zeros():
    runs = []

    @gt.recompute_grad
    def f(x, unused, rows, *, power):
        runs.append(1)
        return {"y": x[rows] ** power, "best": np.argmax(x)}

    x, unused = gt.Variable([1.0, 2.0]), gt.Variable(5.0)
    with gt.GradientTape() as tape:
        y = f(x, unused, np.array([1, 1]), power=3)["y"]
    assert len(runs) == 1
    assert_close(tape.gradient(y, [x, unused]), [np.array([0, 24]), 0])
    assert len(runs) == 2


def nested(f):
    return gt.recompute_grad(lambda x: dropout(gt.recompute_grad(f)(dropout(x))))


@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: gt.grad(lambda x: f(x).sum())(X),
        lambda f: gt.jacobian(f)(X),
        lambda f: gt.jvp(f, (X,), (X,)),
        lambda f: gt.hvp(lambda x: f(x).sum(), (X,), (X,)),
        lambda f: gt.vmap(gt.grad(lambda x: f(x).sum()))(X.reshape(2, 20)),
        lambda f: gt.grad(lambda x: gt.vmap(f)(x).sum())(X.reshape(2, 20)),
    ],
)
def test_random_draws_are_replayed_and_the_stream_moves_on_once(derivative):
    results = []
    for f in (nested(dropout), lambda x: dropout(dropout(dropout(x)))):
        gt.random.seed(3)
        results.append([derivative(f), gt.random.normal()])
    assert_close(*results)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_variables_keep_their_forward_values(depth):
    w, x = gt.Variable(2.0), gt.Variable(3.0)

    def f(x):
        return w * w * x

    for _ in range(depth):
        f = gt.recompute_grad(f)
    with gt.GradientTape() as outer:
        with gt.GradientTape() as tape:
            y = f(x)
        w.assign(10.0)
        by_w, by_x = tape.gradient(y, [w, x])
    assert_close([by_w, by_x, outer.gradient(by_w, w)], [12, 4, 6])
    assert w.item() == 10


def test_a_tape_inside_the_body_sees_the_forward_values_too():
    w = gt.Variable(2.0)

    @gt.recompute_grad
    def slope(x):
        with gt.GradientTape() as inner:
            y = x * w**3
        return inner.gradient(y, w)

    with gt.GradientTape() as tape:
        y = slope(np.array(5.0))
    w.assign(10.0)
    assert_close([y, tape.gradient(y, w)], [60, 60])


def test_forward_mode_by_a_variable():
    w = gt.Variable(2.0)
    with gt.ForwardAccumulator(w, 1.0) as accumulator:
        y = gt.recompute_grad(lambda x: w**3 * x)(X)
    assert_close(accumulator.jvp(y), 12 * X)


def test_assignments_happen_once():
    count = gt.Variable(1.0, trainable=False)

    @gt.recompute_grad
    def f(x):
        before = count * x
        return before + count.assign_add(1.0) * x

    assert gt.grad(f)(1.0) == 3
    assert count.item() == 2


@pytest.mark.parametrize("transform", [lambda f: f, gt.vmap])
def test_a_result_that_differs_raises(transform):
    rng = np.random.default_rng(0)

    def noisy(x):
        return np.sum(x * rng.normal())

    with pytest.raises(RuntimeError, match=r"noisy ran again .* gt\.random"):
        transform(gt.grad(gt.recompute_grad(noisy)))(X)


def test_complex_values_and_nan_results():
    z = X + 1j
    assert_close(gt.grad(lambda z: gt.recompute_grad(np.square)(z).imag.sum())(z), 2j * z.conj())
    assert_close(gt.grad(lambda x: gt.recompute_grad(lambda x: x + np.nan)(x).sum())(X), X**0)


def test_a_loop_of_equal_steps_gets_each_steps_own_gradient():
    cube = gt.recompute_grad(lambda x: x**3)
    for x in X:
        assert_close(gt.grad(lambda x: np.sin(cube(x)))(x), 3 * x**2 * np.cos(x**3))


def test_eight_blocks_of_eight_layers_take_a_third_of_the_memory():
    rng = np.random.default_rng(0)
    weights = [gt.Variable(rng.normal(0, 0.5, (4, 4))) for _ in range(64)]
    x = gt.constant(rng.normal(size=(2500, 4)))

    def block(h, start):
        for w in weights[start : start + 8]:
            h = np.tanh(h @ w)
        return h

    def measured(block):
        tracemalloc.start()
        with gt.GradientTape() as tape:
            h = x
            for start in range(0, 64, 8):
                h = block(h, start)
        gradients = tape.gradient(h, weights)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return gradients, peak

    (expected, plain), (found, recomputed) = measured(block), measured(gt.recompute_grad(block))
    assert_close(found, expected)
    assert plain > 3 * recomputed


def test_a_compiled_function_inside_is_seen_to_read_its_variable():
    w = gt.Variable(3.0)
    scaled = gt.function(lambda x: x * w)
    for _ in range(3):
        scaled(gt.constant(2.0))
    assert scaled.replays
    with gt.GradientTape() as tape:
        y = gt.recompute_grad(scaled)(gt.constant(2.0))
    assert tape.gradient(y, w) == 2
