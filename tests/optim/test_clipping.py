"""Clipping keeps a nest's form and direction, at any size of gradient."""

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close

from gradtape.optim import clip_by_global_norm, global_norm

pytestmark = NO_WARNINGS


def test_a_nest_keeps_its_form_its_nones_and_its_dtypes():
    clipped, norm = clip_by_global_norm({"a": np.float32([3, 0]), "b": (None, 4j)}, 1)
    assert norm == 5 and clipped["b"][0] is None and clipped["a"].dtype == np.float32
    assert_close([clipped["a"], clipped["b"][1]], [np.array([0.6, 0]), 0.8j], 1e-7)


@pytest.mark.parametrize("gradient", [np.zeros(2), np.array([0.3, 0.4])])
def test_small_gradients_are_left_alone(gradient):
    assert_close(clip_by_global_norm([gradient], 1.0)[0], [gradient], 0)


@pytest.mark.parametrize("count", [4, 90_000])
@pytest.mark.parametrize("value", [np.float16(6e4), *np.float32([1e-30, 1.1, 1e30])])
def test_squares_neither_overflow_nor_vanish(count, value):
    gradient, true_norm = np.full(count, value), float(value) * count**0.5
    assert_close(global_norm(gradient), true_norm, 1e-5)
    assert_close(clip_by_global_norm(gradient, true_norm / 8)[0], gradient / 8, 1e-5)


def test_the_limit_must_be_positive():
    with pytest.raises(ValueError, match="max_norm=0"):
        clip_by_global_norm([np.ones(2)], 0)
