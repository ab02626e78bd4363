"""A gradient uses the values of the forward pass, whatever the caller does to its arrays later."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import new_op, sum_gradient, watching

import gradtape as gt

scale = new_op(np.multiply, lambda op, grad: (grad * op.inputs[1], None))
scale_by_setting = new_op(lambda x, *, by: x * by, lambda op, grad: grad * op.attrs["by"])

USES = {
    "factor": (float, lambda x, a: a * x),
    "matrix": (float, lambda x, a: a[None] @ x),
    "exponent": (float, lambda x, a: x**a),
    "bound": (float, lambda x, a: np.clip(x, a, 10)),
    "view": (float, lambda x, a: x * gt.reshape(a, -1)[::-1]),
    "broadcast": (float, lambda x, a: x * gt.broadcast_to(a, (2, len(a)))),
    "unchanged": (float, lambda x, a: x * gt.stop_gradient(a) * gt.real(a) * gt.array(a)),
    "in a list": (float, lambda x, a: x * [a, x]),
    "input of a user's op": (float, scale),
    "attr of a user's op": (float, lambda x, a: scale_by_setting(x, by=a)),
    "condition": (bool, lambda x, a: np.where(a, x, 0)),
    "mask": (bool, lambda x, a: x[a]),
    "where=": (bool, lambda x, a: np.sum(x, where=a)),
    "index": (int, lambda x, a: x[a]),
    "index of set": (int, lambda x, a: x.at[a].set(0)),
    "index of add": (int, lambda x, a: x.at[a].add(x) ** 2),
    "labels": (int, lambda x, a: gt.nn.cross_entropy(x[:, None] * [1, 2, 3], a)),
}


@pytest.mark.parametrize("size", [4, 100, 20_000])
@pytest.mark.parametrize("use", USES)
def test_refilling_an_array_changes_no_gradient(use, size):
    dtype, f = USES[use]
    a, start = (np.arange(size) % 3).astype(dtype), np.linspace(0.5, 1.5, size)
    expected = sum_gradient(lambda x: f(x, a))(start)
    with watching(start) as (tape, x):
        y = f(x, a)
    a[:] = 1
    start[:] = 0
    assert_array_equal(tape.gradient(y, x), expected)


@pytest.mark.parametrize("size", [3, 100, 20_000])
def test_an_array_refilled_between_uses_counts_with_each_of_its_contents(size):
    batch = np.zeros(size)
    with watching(np.ones(size)) as (tape, x):
        total = 0
        for last in (1, 1, 10, 100):
            batch[-1] = last
            total = total + batch @ x
    assert tape.gradient(total, x)[-1] == 112


@pytest.mark.parametrize("size", [20, 200])
def test_records_share_one_copy_of_an_unchanged_array(size):
    matrix = np.full((size, size), np.nan)  # not even equal to itself
    with watching(np.ones(size)) as (tape, h):
        for _ in range(5):
            h = matrix.T @ h
    kept = [op.inputs[0] for op in tape._tape.producers.values() if op.op_name == "MatMul"]
    assert len(kept) == 5
    assert all(copy is kept[0] for copy in kept)
    assert not np.shares_memory(kept[0], matrix)


def test_a_constant_is_kept_with_no_further_copy():
    matrix = gt.constant(np.ones((20, 20)))
    with watching(np.ones(20)) as (tape, x):
        y = matrix @ x
    assert np.shares_memory(tape._tape.producers[y.id].inputs[0], np.asarray(matrix))


@pytest.mark.parametrize("size", [3, 63, 64])
def test_a_refilled_array_changes_no_gradient_on_either_side_of_an_operator(size):
    w, a = gt.Variable(np.ones(size)), np.full(size, 2.0)
    with gt.GradientTape() as tape:
        y = np.multiply(a, w) + w / a
    a[:] = 0
    assert tape.gradient(y, w).tolist() == y.tolist() == [2.5] * size
