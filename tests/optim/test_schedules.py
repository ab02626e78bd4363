"""Schedules at steps where their values are known."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape import optim


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_decay(5, 4, final=1), [5, 4, 3, 2, 1, 1]),
        (optim.cosine_decay(5, 3, final=1), [5, 4, 2, 1, 1, 1]),
        (optim.exponential_decay(32, 2, 0.25), [32, 16, 8, 4, 2, 1]),
        (optim.exponential_decay(32, 2, 0.25, staircase=True), [32, 32, 8, 8, 2, 2]),
        (optim.piecewise_constant([1, 4], [3, 0.1, 2]), [3, 0.1, 0.1, 0.1, 2, 2]),
        (optim.warmup(3, 6), [2, 4, 6, 6, 6, 6]),
        (optim.warmup(2, optim.linear_decay(4, 2)), [2, 4, 4, 2, 0, 0]),
        (optim.warmup(0, optim.linear_decay(5, 5)), [5, 4, 3, 2, 1, 0]),
    ],
)
def test_rates_on_numbers_on_arrays_and_in_an_optimiser(schedule, rates):
    assert_close([schedule(step) for step in range(6)], rates)
    assert_close(schedule(np.arange(6)), np.array(rates))
    x, optimizer = gt.Variable(np.zeros(6)), optim.SGD(schedule)
    for row in np.eye(6):
        optimizer.apply_gradients([(-row, x)])
    assert_close(x, np.array(rates))


@pytest.mark.parametrize(
    "make",
    [
        lambda: optim.cosine_decay(1, 0),
        lambda: optim.warmup(-1, 1),
        lambda: optim.piecewise_constant([1], [1]),
        lambda: optim.piecewise_constant([2, 1], [1, 2, 3]),
    ],
)
def test_bad_settings(make):
    with pytest.raises(ValueError, match="Give"):
        make()
