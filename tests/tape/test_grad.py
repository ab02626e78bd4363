"""`grad` and `value_and_grad`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradtape as gt


def test_plain_numpy_in_gives_plain_numpy_out():
    value, gradient = gt.value_and_grad(np.sum)(np.ones(2, np.float32))
    assert (type(value), type(gradient)) == (np.float32, np.ndarray)
    gradient[0] = 5  # it is the caller's own
    assert_array_equal(gradient, np.float32([5, 1]), strict=True)
    assert type(gt.grad(np.sin)(gt.Variable(0.0))) is gt.Tensor


def test_argnums_nests_keywords_and_aux():
    def f(a, p, *, scale):
        return scale * a * p["b"][0], {"a": a, "note": "text"}

    gradient, aux = gt.grad(f, (1, 0), has_aux=True)(2.0, {"b": (3.0,), "c": 1.0}, scale=10)
    assert gradient == ({"b": (20,), "c": 0}, 30)
    assert aux == {"a": 2, "note": "text"}


def test_a_tensor_passed_twice_or_closed_over_counts_once():
    t = gt.constant(3.0)
    assert gt.grad(lambda x, y: x * y * t)(t, t) == 9


def test_python_control_flow_may_return_a_constant():
    slope = gt.grad(lambda x: x * x if x > 0 else 0)
    assert [slope(3.0), slope(-3.0)] == [6, 0]


@pytest.mark.parametrize(
    ("f", "x", "message"),
    [
        (np.sin, 1, "int64 values in args"),
        (np.sin, np.ones(1), "real scalar"),
        (np.sin, 1j, "real scalar"),
        (lambda x: x > 0, 1.0, "real scalar"),
        (lambda x: None, 1.0, "NoneType"),
        (lambda x: (x, x), 1.0, "has_aux"),
    ],
)
def test_bad_arguments_and_results_are_refused(f, x, message):
    with pytest.raises(TypeError, match=message):
        gt.grad(f)(x)
