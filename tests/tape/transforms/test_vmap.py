import itertools
import math

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close

import gradtape as gt
from gradtape.graph.hot import hot_tapes

pytestmark = NO_WARNINGS
rng = np.random.default_rng(0)
A, X = rng.normal(size=(4, 3)), np.array([1.0, 2.0, 3.0])


def test_axes_nests_and_keywords():
    def f(data, scale, *, shift):
        return {"y": data["a"] * data["b"] * scale + shift, "same": scale, "nothing": None}

    mapped = gt.vmap(f, ({"a": -1, "b": None}, None), {"y": 1, "same": None, "nothing": 0})
    found = mapped({"a": A, "b": A[:, 0]}, 2.0, shift=[1.0, 2.0, 3.0])
    assert_close(found["y"], A * A[:, :1] * 2 + X)
    assert (type(found["y"]), found["same"], found["nothing"]) == (np.ndarray, 2.0, None)


def test_a_result_that_does_not_vary_is_repeated():
    assert_close(gt.vmap(lambda x: X)(A), np.stack([X] * 4))


def test_nested_maps_keep_their_axes_apart():
    assert_close(gt.vmap(lambda a: gt.vmap(lambda x: a * x)(X))(A), A[:, None] * X[:, None])
    assert_close(gt.vmap(gt.vmap(np.dot, (None, 0)), (0, None))(A, A[:2]), A @ A[:2].T)


def test_the_function_runs_once_and_sees_one_example():
    seen = []
    gt.vmap(lambda x: seen.append((x.shape, x.ndim, x.size, len(x), repr(x))))(A)
    assert seen == [((3,), 1, 3, 3, "Tensor(<one of 4 examples>, shape=(3,), dtype=float64)")]


def test_python_numbers_stay_weak():
    assert gt.vmap(lambda x: 2.0 * x + 1)(A.astype(np.float32)).dtype == np.float32


def test_per_example_gradients_of_arguments_and_of_variables():
    expected = np.cos(A @ X)[:, None] * A
    assert_close(gt.vmap(gt.grad(lambda w, a: np.sin(a @ w)), (None, 0))(X, A), expected)
    w = gt.Variable(X)

    def gradient(a):
        with gt.GradientTape() as tape:
            y = np.sin(a @ w)
        return tape.gradient(y, w)

    assert_close(gt.vmap(gradient)(A), expected)


slow = gt.register_op("LoopedOuter", lambda x: np.outer(x, x))


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_empty_batches_and_empty_examples(shape):
    def f(x):
        return gt.grad(lambda x: np.tanh(x @ x))(x), slow(x), gt.random.normal(x)

    found = gt.vmap(f)(np.zeros(shape))
    assert [x.shape for x in found] == [shape, (*shape, shape[1]), shape]


INDICES = {
    "one": lambda i, j: i[0],
    "rows": lambda i, j: i,
    "columns": lambda i, j: (slice(None), i),
    "last": lambda i, j: (..., j[0]),
    "pairs": lambda i, j: (i, j),
    "grid": lambda i, j: (i[:, None], j),
    "apart": lambda i, j: (i, slice(1, None), j),
    "after a slice": lambda i, j: (slice(None, None, -1), i, j[1]),
    "with an integer": lambda i, j: (1, None, slice(None), i),
    "with a mask": lambda i, j: (np.array([True, False, True]), i[:2]),
}


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES.keys())
def test_batched_indices_for_reading_setting_and_adding(index):
    def f(x, value, i, j):
        def updated(x, value):
            place = index(gt.array(i), gt.array(j))
            parts = x[place], x.at[place].set(value * x[place]), x.at[place].add(value)
            return sum(np.sum(np.sin(part)) for part in parts), parts

        return gt.grad(updated, (0, 1), has_aux=True)(x, value)

    indices = rng.integers(-3, 3, (2, 2, 4))  # four of three places, so some repeat
    batches = rng.normal(size=(2, 3, 3, 3)), rng.normal(size=2), *indices
    for axes in list(itertools.product([0, None], repeat=4))[:-1]:
        pairs = list(zip(batches, axes, strict=True))
        found = gt.vmap(f, axes)(*[x if axis == 0 else x[0] for x, axis in pairs])
        for n in range(2):
            expected = f(*[x[n if axis == 0 else 0] for x, axis in pairs])
            assert_close([[x[n] for x in side] for side in found], expected)


def test_an_index_out_of_range_does_not_reach_into_the_next_example():
    with pytest.raises(IndexError):
        gt.vmap(lambda x, i: x[i])(A, np.array([3, 0, 0, 0]))


@pytest.mark.parametrize(
    "way_out",
    [
        bool,
        float,
        math.sin,
        np.asarray,
        lambda x: x.item(),
        lambda x: x.numpy(),
        lambda x: f"{x:f}",
    ],
)
def test_every_way_out_raises(way_out):
    with pytest.raises(TypeError, match="inside vmap"):
        gt.vmap(way_out)(X)


def test_other_misuses_inside():
    with pytest.raises(TypeError, match=r"gt\.array\(a\)\[i\]"):
        gt.vmap(lambda i: X[i])(np.arange(3))
    with pytest.raises(TypeError, match="assign it outside"):
        gt.vmap(gt.Variable(0.0).assign)(X)
    with pytest.raises(ValueError, match="shape differs"):
        gt.vmap(lambda x: x[x > 0])(np.array([[1.0, 1.0], [1.0, -1.0]]))


@pytest.mark.parametrize("use", [np.sin, np.sum, np.asarray, lambda x: x + X, gt.grad(np.sum)])
def test_a_leaked_example_raises(use):
    leaked = []
    gt.vmap(leaked.append)(A)
    with pytest.raises((AttributeError, TypeError), match="used outside"):
        use(leaked[0])


@pytest.mark.parametrize(
    "options, args, message",
    [
        ({}, (A, X), r"lengths \[3, 4\]"),
        ({"in_axes": None}, (A, A), "at least one"),
        ({}, (A, 1.0), r"axis 0 for an argument of shape \(\)"),
        ({"in_axes": (0,)}, (A, A), "same structure"),
        ({"out_axes": None}, (A, A), "result that varies"),
        ({"out_axes": 2}, (A, A), "2 in out_axes"),
    ],
)
def test_bad_axes(options, args, message):
    with pytest.raises(ValueError, match=message):
        gt.vmap(np.add, **options)(*args)


@pytest.mark.parametrize("f", [np.trim_zeros, np.unique, np.flatnonzero])
def test_a_shape_that_differs_between_examples_is_refused(f):
    with pytest.raises((ValueError, TypeError), match="vmap"):
        gt.vmap(f)(np.array([[0.0, 0.0, 1.0], [1.0, 2.0, 3.0]]))


def test_repeated_per_example_gradients_are_compiled_and_follow_their_values():
    def f(w, shift, unused, a, row):
        with np.errstate(invalid="ignore"):
            return np.where(a[row] > 0, np.sqrt(a[row]), 0) * np.sin(a @ w) + shift**2

    gradients = gt.vmap(gt.grad(f, (0, 1, 2)), (None, None, None, 0, 0), (0, None, None))
    hot_tapes.clear()
    for step in range(16):
        size = 3 if step == 13 else 4
        w, a, rows = rng.normal(size=3), rng.normal(size=(size, 3)), rng.integers(3, size=size)
        scale = np.sqrt(np.maximum(a[np.arange(size), rows], 0)) * np.cos(a @ w)
        assert_close(gradients(w, float(step), 1.0, a, rows), (scale[:, None] * a, 2 * step, 0))
    assert len(hot_tapes._compiled) == 1
