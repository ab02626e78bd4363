"""Values that are computed again, computed in another's place, or written over."""

import numpy as np
import pytest
from replays import assert_replays, whole_numbers, with_gradients

import gradtape as gt


def through_views(x, y):
    z = x + y[0]
    return z[1:, ::2] * z[:-1, ::-2], (z * 2).T + 1, np.sum((x + y).reshape(4, 7, -1)[:, 3], 1)


def stencil_of_a_stencil(x, y):
    inner = (x + 1)[1:-1, 2:] * (y * 2 + 1)[2:, :-2]
    return (inner + 3)[1:, 1:] - inner.T[:-1, :-1].T


def slice_of_a_transpose(x, y):
    return x.T[1:, :-2] * y.T[:-1, 2:], x * y, x[2:, 1:][:-1, 3:] * 2


def joins(x, y):
    rows = [x[i] * y[i] + 1 for i in range(3)]
    turned = (x @ y.T).reshape(4, 7, 28).transpose(1, 0, 2).reshape(7, -1)
    return np.stack(rows) * 2, np.concatenate(rows) - 1, np.stack([rows[0]] * 2, 1), rows[1], turned


def chain_of_products(x, y):
    first = np.abs(x @ y.T)
    second = np.sign(first @ x) * y
    return np.sign(second @ y.T) * first.T + first, np.sort(second, 0) * second


@pytest.mark.parametrize(
    "f", [through_views, stencil_of_a_stencil, slice_of_a_transpose, joins, chain_of_products]
)
def test_values_and_gradients(f):
    first, second = whole_numbers(np.random.default_rng(0), (2, 2, 28, 45))
    assert_replays(with_gradients(f), *second, traced_on=list(first))


def test_a_layer_keeps_one_array_and_an_output_lends_its_room():
    def step(x, w, b):
        with gt.GradientTape() as tape:
            tape.watch([x, w])
            loss = np.sum(np.square(gt.nn.relu(x @ w + b) * 2))
        return tape.gradient(loss, w), x * 2

    rng = np.random.default_rng(0)
    x, w, b = (whole_numbers(rng, shape) for shape in [(1000, 40), (40, 32), (32,)])
    assert_replays(step, x, w, b)
    compiled = gt.function(step)
    compiled(x, w, b)
    assert compiled._latest.program._replay._arena_size < (x @ w).nbytes / 4
