"""Transforms that repeat until their sweeps are compiled."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape.graph.hot import REPEATS


def quartic(x):
    return np.sum(x**4)


def batch_jacobian(f, x):
    x = gt.Variable(x)
    with gt.GradientTape() as tape:
        y = f(x)
    return tape.batch_jacobian(y, x)


# Each gives, for every row, the matrix with 12 x**2 on its diagonal.
WAYS = {
    "mapped jacobian": gt.vmap(gt.jacobian(lambda x: 4 * x**3)),
    "mapped hessian": gt.vmap(gt.hessian(quartic)),
    "mapped hvp": gt.vmap(lambda x: np.stack([gt.hvp(quartic, (x,), (v,)) for v in np.eye(2)])),
    "batch_jacobian": lambda x: batch_jacobian(lambda x: 4 * x**3, x),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS.keys())
def test_each_repeat_follows_its_own_values(way):
    for x in np.random.default_rng(0).normal(size=(REPEATS + 3, 3, 2)):
        assert_close(way(x), 12 * x[:, :, None] ** 2 * np.eye(2))


def test_rows_that_become_coupled_after_many_repeats_still_raise():
    x = np.arange(6.0).reshape(3, 2)
    for _ in range(REPEATS + 3):
        assert_close(batch_jacobian(lambda x: np.eye(3) @ x, x), np.tile(np.eye(2), (3, 1, 1)))
    with pytest.raises(ValueError, match="other rows"):
        batch_jacobian(lambda x: np.ones((3, 3)) @ x, x)
