"""Corners of the basic ops, where a short cut could part from NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import NO_WARNINGS

import gradtape as gt

pytestmark = NO_WARNINGS

CORNERS = {
    "divmod": (lambda x: divmod(x, 2)[1] + divmod(7, x)[0], np.array([5.0, -3.0])),
    "clip beyond the dtype": (lambda x: np.clip(x, -5, 300), np.uint8([1, 200])),
    "clip on one side": (lambda x: np.clip(x, -5, 100), np.uint8([1, 200])),
    "max of nothing": (lambda x: np.max(x, 0, initial=1), np.zeros((0, 2), np.int8)),
    "complex infinity": (lambda x: x.sum(1), np.full((300, 2), np.inf, np.complex64)),
    "zero times NaN": (lambda x: x[:, :1] @ x, np.array([[0.0, np.nan]])),
    "count of booleans": (lambda x: x.sum() + x.mean(), np.array([True, False, True])),
    "numbers stay weak": (lambda x: np.where(x > 1, x, 0.0).clip(0, 1.5), np.float32([1, 2])),
}


@pytest.mark.parametrize("name", CORNERS)
def test_value_and_dtype_match_numpy(name):
    f, x = CORNERS[name]
    assert_array_equal(f(gt.constant(x)).numpy(), f(x), strict=True)


def test_broadcast_to_refuses_a_negative_length():
    with pytest.raises(ValueError, match=r"\(-1,\)"):
        np.broadcast_to(gt.constant(1.0), -1)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "softmax", "log_softmax"])
def test_real_activations_refuse_complex_numbers(name):
    with pytest.raises(TypeError, match=f"{name} got complex128"):
        getattr(gt.nn, name)(np.array([1 + 1j]))


def test_float16_logits_may_have_more_classes_than_float16_can_count():
    logits = np.zeros((1, 70_000), np.float16)
    for got, want in [
        (gt.nn.cross_entropy(logits, [3]), np.log(70_000)),
        (gt.special.logsumexp(logits), np.log(70_000)),
        (gt.nn.log_softmax(logits)[0, 0], -np.log(70_000)),
        (gt.nn.softmax(logits)[0, 0], 1 / 70_000),
    ]:
        assert got.dtype == np.float16
        assert_allclose(got, np.float16(want), rtol=1e-3)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: gt.nn.relu(x).sum(), [-1, 0, 1], [0, 0, 1]),
        (np.max, [1, 1, 0], [0.5, 0.5, 0]),
        (lambda x: np.min(x[None], axis=1).sum(), [1, 0, 0], [0, 0.5, 0.5]),
        (np.max, [1, np.nan], [0, 1]),
        (lambda x: np.sum(x**0 + x**0.0), [0], [0]),
        (lambda x: np.where(True, x, x + np.nan).sum(), [1], [1]),
        (gt.special.logsumexp, [-np.inf, 0], [0, 1]),
    ],
)
def test_gradients_at_ties_and_special_values(f, x, expected):
    assert_array_equal(gt.grad(f)(np.array(x, float)), expected)
