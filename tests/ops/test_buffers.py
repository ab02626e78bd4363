"""The pool of large buffers, and the kernels that only run on large arrays."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_close, random_like, sum_gradient

import gradtape as gt
from gradtape.ops import buffers, dispatch

SIZE = buffers.LARGE // 8 + 11


def address(array):
    return array.ctypes.data


@pytest.fixture
def pooled():
    """A buffer of a size that has recurred, so that the pool keeps it."""
    for _ in range(3):
        buffers.end_round()
        buffers.empty((SIZE,), float)
    return lambda: buffers.empty((SIZE,), float)


def test_a_buffer_is_reused_once_it_is_dropped(pooled):
    first = pooled()
    assert not first.base.flags.owndata
    where = address(first)
    del first
    assert address(pooled()) == where


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[5:][::2],
        lambda a: a.reshape(1, -1).T,
        lambda a: a.view(np.int64),
        lambda a: a.view(np.recarray),
        lambda a: np.broadcast_to(a, (2, SIZE)),
        lambda a: np.lib.stride_tricks.sliding_window_view(a, 3),
        lambda a: np.from_dlpack(a),
        lambda a: np.frombuffer(a),
        memoryview,
    ],
)
def test_a_surviving_view_is_never_overwritten(pooled, view):
    buffer = pooled()
    buffer[:] = 0
    survivor = view(buffer)
    del buffer
    for _ in range(20):
        pooled()[:] = 1
        buffers.end_round()
    assert not np.asarray(survivor).any()


def test_a_size_that_stops_recurring_is_given_back(pooled):
    assert SIZE * 8 in buffers._shelves
    for _ in range(20):
        buffers.end_round()
    assert SIZE * 8 not in buffers._shelves


def test_a_loop_with_no_tape_reuses_buffers_but_a_small_model_leaves_them_alone():
    model, x = gt.nn.Sequential(np.sin), gt.constant(np.ones(SIZE + 3))
    for _ in range(4):
        model(x)
    assert buffers._shelves[x.nbytes].returned
    for _ in range(40):
        model(x[:2])
    assert buffers._shelves[x.nbytes].returned


def test_results_of_earlier_steps_stay_as_they_were():
    v, kept = gt.Variable(np.ones(SIZE)), []
    for _ in range(6):
        with gt.GradientTape() as tape:
            y = v * v
        kept.append((np.asarray(y)[-3:], tape.gradient(y, v)[-3:], np.asarray(v)[-3:]))
        v.assign_add(1)
    for step, values in enumerate(kept, start=1):
        assert_array_equal(values, np.outer([step**2, 2 * step, step], [1, 1, 1]))


LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[::-1, ::2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}
FUNCTIONS = {
    "arithmetic": lambda x: np.tanh(x * 2 - x[0]) / (1 + x[:, :1] ** 2) + 1.5 ** (-x),
    "selection": lambda x: np.where(x > 0, x, 0) * np.clip(x, -1, 1) + np.maximum(x, x[0] + 1),
    "products": lambda x: (x @ x[:7].T @ x[:7]) + x[:, :1] @ x[:1] + x @ x[0] @ x,
    "batched product": lambda x: np.stack([x, -x]) @ x[:3].T,
    "shapes": lambda x: np.concatenate([x, x * x], axis=1).T.reshape(-1, 2) * [1, 2],
    "reductions": lambda x: x.mean(0) * x.sum(1)[:, None] + x.reshape(-1, 10).max(1).mean(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_large_kernels_agree_with_numpy_and_with_the_small_ones(name, layout, monkeypatch):
    def f(x):
        return FUNCTIONS[name](LAYOUTS[layout](x))

    (x,) = random_like([np.empty((300, 120))])
    assert_close(f(gt.constant(x)), f(x), 1e-12)
    narrow = f(gt.constant(x, np.float32))
    assert narrow.dtype == f(x.astype(np.float32)).dtype
    assert_close(narrow, f(x), 1e-5)
    gradients = [sum_gradient(f)(x) for _ in range(3)]  # the pool is in use by the last
    for module in (dispatch, buffers):
        monkeypatch.setattr(module, "LARGE", np.inf)
    assert_close(gradients, [sum_gradient(f)(x)] * 3, 1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_large_selection_keeps_every_bit_and_clears_nan(dtype):
    x = np.tile(np.array([np.nan, np.inf, -0.0, -1.5], dtype), 15_000)
    mask = np.arange(x.size) % 3 == 0
    assert np.where(mask, gt.constant(x), 0).numpy().tobytes() == np.where(mask, x, 0).tobytes()


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (1, 2), (0, 2)])
@pytest.mark.parametrize("shape", [(700, 3, 2), (2, 700, 3), (3, 2, 700), (20, 20, 20)])
def test_each_route_of_a_sum_is_accurate(axis, shape):
    x = np.random.default_rng(0).random(shape, np.float32)
    for array in (x, x.T):
        exact = array.sum(axis, float, keepdims=True)
        assert_close(gt.constant(array).sum(axis, keepdims=True), exact, 1e-6)
