"""Functions that have no derivative just work on tracked tensors."""

import numpy as np
import pytest

import gradtape as gt
from gradtape.ops import nest

X = np.array([[0.5, -1.0, 0.0], [np.inf, 0.5, -np.inf], [2.0, np.nan, 1.0]])

CALLS = {
    "argmax": lambda x: (np.argmax(x), x.argmax(1), np.argmax(x, keepdims=True), x[0, 0].argmax()),
    "argmin": lambda x: np.argmin(x, -2, keepdims=True),
    "nanarg": lambda x: (np.nanargmax(x, 1), np.nanargmin(x)),
    "argsort": lambda x: (x.argsort(0), np.argsort(x, None, stable=True)),
    "argpartition": lambda x: np.argpartition(x, [0, -1], axis=0),
    "lexsort": lambda x: np.lexsort(x),
    "searchsorted": lambda x: (
        np.searchsorted([0, 0.5], x, "right"),
        np.searchsorted(x[0], 0.2, sorter=[1, 2, 0]),
    ),
    "digitize": lambda x: np.digitize(x, [1, 0.5, 0], right=True),
    "isin": lambda x: np.isin(x, [0.5, 2], invert=True),
    "nonzero": lambda x: (np.flatnonzero(x), np.argwhere(x), np.argwhere(x[0, 0]), x.nonzero()),
    "any": lambda x: (x.any(), np.any(x, 0, where=[False, True, True]), np.any(x[:0])),
    "all": lambda x: (x.all(1, keepdims=True), np.all(x, where=x != 0), x[0, 0].all()),
    "count_nonzero": lambda x: (np.count_nonzero(x), np.count_nonzero(x, (0,), keepdims=True)),
    "isclose": lambda x: np.isclose(x, x + 1e-3, atol=[0, 1e-2, 0], equal_nan=True),
    "allclose": lambda x: (np.allclose(x, x), np.allclose(x[0], [0.5, -1, 1e-9])),
    "array_equal": lambda x: (np.array_equal(x, X), np.array_equal(x, X, equal_nan=True)),
    "array_equal-shapes": lambda x: (np.array_equal(x, x[0]), np.array_equiv(x, [1, 2])),
    "array_equiv": lambda x: np.array_equiv(x[0], [X[0], X[0]]),
    "isinf": lambda x: (np.isposinf(x), np.isneginf(x)),
    "isreal": lambda x: (np.isreal(x), np.iscomplex(x[0] * 1j)),
    "iscomplexobj": lambda x: (np.iscomplexobj(x), np.isrealobj(x), np.iscomplexobj(x[0] * 1j)),
    "dtypes": lambda x: np.result_type(x.astype("f4"), 1.0) == "f4" and np.can_cast(x, complex),
    "indices_from": lambda x: (np.diag_indices_from(x), np.triu_indices_from(x, 1)),
    "unravel": lambda x: np.unravel_index(np.argsort(x[0]), (2, 2), order="F"),
    "ravel": lambda x: np.ravel_multi_index((np.argsort(x[0]), 3), (3, 2), ["raise", "clip"]),
    "matrix_rank": lambda x: (
        np.linalg.matrix_rank(np.outer(x[0], x[0])),
        np.linalg.matrix_rank(np.diag(x[0]), rtol=[0.1, 0.7]),
        np.linalg.matrix_rank(x[0]),
    ),
    "text": lambda x: np.array2string(x, precision=2),
    "like": lambda x: (np.zeros_like(x, int), np.ones_like(x, bool), np.full_like(x > 0, 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_tracked_tensors_give_what_arrays_give(name):
    with gt.GradientTape():
        got = CALLS[name](gt.Variable(X) + 0)
        got = [x.numpy() if isinstance(x, gt.Tensor) else x for x in nest.flatten(got)]
    for a, b in zip(got, nest.flatten(CALLS[name](X)), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("step", [np.zeros_like, np.empty_like, np.ones_like, np.round, np.fix])
def test_step_functions_have_gradient_zero_not_none(step):
    x = gt.Variable([0.5, np.inf])
    with gt.GradientTape() as tape:
        y = step(x)
    assert tape.gradient(y, x).tolist() == [0, 0]


def test_tracked_tensors_can_be_saved(tmp_path):
    with gt.GradientTape():
        np.savez(tmp_path / "values.npz", x=gt.Variable(X) * 2)
    np.testing.assert_array_equal(np.load(tmp_path / "values.npz")["x"], X * 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda np: np.zeros((2, 1), "f4"),
        lambda np: np.ones(3, dtype=int),
        lambda np: np.eye(2, k=1),
        lambda np: np.arange(1, 7, 2),
        lambda np: np.full(2, 7),
        lambda np: np.asarray([1, 2], "f4"),
        lambda np: np.r_[0:1:3j, 5, [1, 2]],
        lambda np: np.r_[np.ones(2, "f4"), 1.5],
        lambda np: np.r_["0,2", [1, 2], [3, 4]],
        lambda np: np.r_["0,3,-2", [1, 2], [3, 4]],
        lambda np: np.c_[1:3, [[3, 4], [5, 6]]],
        lambda np: np.c_[1, 2.0],
    ],
)
def test_twins_make_tensors_of_what_numpy_makes(make):
    np.testing.assert_array_equal(make(gt).numpy(), make(np), strict=True)
