"""Segment reductions: empty segments, shapes, dtypes and bad labels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradtape as gt

ALL = [gt.segment_sum, gt.segment_mean, gt.segment_max]


@pytest.mark.parametrize(
    ("f", "want"),
    list(zip(ALL, [[4, 0, 3, 0], [4, 0, 1.5, 0], [4, -np.inf, 2, -np.inf]], strict=True)),
)
def test_unsorted_ids_and_empty_segments(f, want):
    assert_array_equal(f([1.0, 4.0, 2.0], [2, 0, 2], 4), want)
    assert_array_equal(f([1.0, 4.0, 2.0], np.array([2, 0, 2], np.uint8)), want[:3])


@pytest.mark.parametrize("f", ALL)
def test_ids_may_have_several_axes_or_none(f):
    data, ids = np.arange(12.0).reshape(2, 3, 2), np.array([[0, 1, 1], [1, 0, 2]])
    assert_array_equal(f(data, ids), f(data.reshape(6, 2), ids.ravel()))
    assert f(np.zeros((0, 2)), []).shape == (0, 2)
    assert gt.grad(lambda x: np.sum(f(x, [], 3)))(np.zeros((0, 2))).shape == (0, 2)


def test_integers_widen_as_in_numpy():
    data = np.full(300, 100, np.int8)
    results = [f(data, np.zeros(300, int)) for f in ALL]
    assert [x.item() for x in results] == [30_000, 100, 100]
    assert [x.dtype for x in results] == [data.sum().dtype, data.mean().dtype, data.dtype]


@pytest.mark.parametrize("f", ALL)
@pytest.mark.parametrize(
    ("ids", "error", "words"),
    [
        ([0, -1], ValueError, "negative"),
        ([0, 2], ValueError, "not below 2"),
        ([0, 1, 1], ValueError, "one label for each row"),
        ([0.0, 1.0], TypeError, "integers"),
    ],
)
def test_bad_ids(f, ids, error, words):
    with pytest.raises(error, match=f"{f.__name__} got .*{words}"):
        f([1.0, 2.0], ids, 2)
