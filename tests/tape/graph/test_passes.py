"""Work that the passes drop, and the results that must survive it."""

import numpy as np
import pytest
from replays import assert_matches, eagerly, whole_numbers

import gradtape as gt


def compiled_on(f, *args):
    compiled = gt.function(f)
    compiled(*args)
    assert_matches(compiled(*args), eagerly(f, *args))
    assert compiled.replays == 1
    return compiled


@pytest.mark.parametrize("part", [0, 1, 2])
def test_the_gradient_by_one_part_of_a_join_computes_only_that_part(part, back_end):
    def loss(a, b, c):
        joined = np.concatenate([a, b, c], 1)
        return np.sum(joined * joined * np.arange(12.0))

    parts = [whole_numbers(np.random.default_rng(n), (2, n)) for n in (3, 4, 5)]
    operations = compiled_on(gt.grad(loss, part), *parts).operations
    assert max(x.size for op in operations for x in op.outputs) == parts[part].size


@pytest.mark.parametrize(
    "index", [np.s_[::-2], np.s_[..., 2:5], np.s_[1:2, 7:3:-1], np.s_[:, 4::3]]
)
def test_slices_of_broadcasts_and_joins(index, back_end):
    def f(x, row, column):
        shared = np.concatenate([x[:, :4] * column, x[:, 4:]], 1) + row
        return (
            (shared * 2)[index],
            np.where(column > 0, shared, 1)[index],
            (x * row)[index],
            x * row,
        )

    rng = np.random.default_rng(0)
    compiled_on(f, *[whole_numbers(rng, shape) for shape in [(5, 9), (9,), (5, 1)]])


@pytest.mark.parametrize("rows", [3, 200])
def test_slices_of_values_with_zeros_around_them(rows, back_end):
    def f(x):
        gradient = gt.grad(lambda x: np.sum(x[1:] ** 2))(x)
        return gradient[1:, :2] * 2, np.pad(x + 1, 2)[2:, 1:3]

    compiled_on(f, whole_numbers(np.random.default_rng(0), (rows, 4)))


def test_a_product_is_not_computed_just_to_look_for_nan(back_end):
    def f(w, x):
        gradient = gt.grad(lambda w: np.sum(np.where(x[:, :1] < 9, x @ w, 0) ** 2))
        return gt.jvp(gradient, (w,), (w,))[1]

    w, x = whole_numbers(np.random.default_rng(0), (2, 32, 32))
    compiled = compiled_on(f, w, x)
    assert [op.op_name for op in compiled.operations].count("MatMul") == 2
    x[3] = np.inf  # in a row that is discarded
    with np.errstate(all="ignore"):
        got = compiled(w, x)
    assert np.isfinite(got).all()
    assert_matches(got, eagerly(f, w, x))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_nan_among_added_rows_is_found_from_the_rows(value, back_end):
    def f(table, rows, weights):
        return gt.grad(lambda table: np.sum(np.where(weights > 0, table[rows] * weights, 0)))(table)

    table, rows = np.ones((500, 64), np.float32), np.array([7, 7, 9])
    weights = np.ones((3, 64), np.float32)
    compiled = compiled_on(f, table, rows, weights)
    (check,) = [op for op in compiled.operations if op.op_name == "HoldsNaN"]
    assert [x.shape for x in check.inputs] == [weights.shape]
    weights[:2] = value
    with np.errstate(all="ignore"):
        assert_matches(compiled(table, rows, weights), eagerly(f, table, rows, weights))
