"""Samples of the ops that the transforms define."""

import gradtape as gt
from samples.record import normal, sample


def block(np, x, w):
    return np.tanh(x @ w), x * x


sample(
    "recompute_grad",
    lambda np, x, w: gt.recompute_grad(block)(np, x, w),
    normal(2, 3),
    normal(3, 2),
    reference=block,
)
