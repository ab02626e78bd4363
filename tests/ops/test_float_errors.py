"""Compiled code steps aside when `np.errstate` asks for errors."""

import numpy as np
import pytest

import gradtape as gt


def test_a_function_that_was_traced_before_still_raises():
    f = gt.function(np.log)
    f(np.ones(3)), f(np.ones(3))
    assert f.replays == 1
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        f(np.zeros(3))
