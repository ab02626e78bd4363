"""The routes that only long stacks of matrices take."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 1, 20, 18), (6, 18, 1)),
        ((6, 1, 18), (5, 1, 18, 20)),
        ((20, 18), (3, 7, 18, 2)),
        ((3, 7, 2, 18), (1, 7, 18, 20)),
        ((7, 1, 5, 2, 3), (9, 1, 3, 4)),
        ((1100, 2, 3), (1100, 3, 2)),
    ],
)
def test_gradients_of_stacks(left, right):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=left), rng.normal(size=right)
    seed = rng.normal(size=(a @ b).shape)
    value, by_both = gt.value_and_grad(lambda a, b: np.sum((a @ b) * seed), (0, 1))(a, b)
    assert_close(value, np.sum((a @ b) * seed), 1e-11)
    for got, x, stack in zip(by_both, (a, b), (seed @ b.mT, a.mT @ seed), strict=True):
        lengths = (1,) * (stack.ndim - x.ndim) + x.shape
        copies = tuple(axis for axis, n in enumerate(lengths) if n != stack.shape[axis])
        assert_close(got, stack.sum(copies).reshape(x.shape), 1e-11)


LONG = np.ones(2**18 + 5, np.float32)


@pytest.mark.parametrize(
    "spread",
    [
        lambda x: np.outer(LONG, x),
        lambda x: np.stack([LONG, LONG], 1) @ x,
        lambda x: np.convolve(LONG, x),
        lambda x: gt.nn.conv1d(LONG[None, :, None], x.reshape(1, 1, 2)),
    ],
)
def test_a_long_product_in_single_precision_does_not_drift(spread):
    slope = gt.function(gt.grad(lambda x: np.sum(spread(x) * 0.1)))
    for _ in range(2):
        assert_close(slope(np.ones(2, np.float32)), np.full(2, 0.1 * len(LONG)), 5e-5)
