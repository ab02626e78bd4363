"""The transforms inside `gt.function`."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt

w = gt.Variable(np.ones(3))


@gt.custom_gradient
def sevenfold(x):
    return 6 * x, lambda grad: 7 * grad * x


@gt.custom_gradient
def in_numpy(x):
    slope = np.cos(x.numpy())
    return np.sin(x.numpy()), lambda grad: grad * slope


def noisy(x):
    return np.sum(np.sin(x * w) * gt.random.normal(size=3))


STEPS = {
    "recomputed": gt.grad(gt.recompute_grad(noisy)),
    "custom": gt.jacobian(sevenfold),
    "custom in NumPy": gt.jacobian(in_numpy),
    "custom in NumPy, mapped": gt.vmap(gt.grad(in_numpy)),
    "hessian": gt.hessian(noisy),
    "hvp": lambda x: gt.hvp(gt.recompute_grad(noisy), (x,), (x,)),
    "jvp": lambda x: gt.jvp(noisy, (x,), (x,)),
    "per example": gt.vmap(gt.grad(noisy)),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS.keys())
def test_a_compiled_step_follows_arguments_variables_and_draws(step):
    def results(step):
        gt.random.seed(0)
        found = []
        for i in range(4):
            w.assign(np.full(3, 1.0 + i))
            found.append(step(np.arange(3.0) - i))
        return found

    assert_close(results(gt.function(step)), results(step))
