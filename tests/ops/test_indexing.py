"""All of NumPy's indexing, and `.at`, against NumPy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal
from programs import quick
from support import sum_gradient, watching

import gradtape as gt

FORMS = [np.asarray, np.ndarray.tolist, gt.constant, lambda a: np.array(a, order="F")]


@st.composite
def cases(draw):
    """A shape, an index for NumPy, and that index with its arrays as lists or tensors."""
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    common = draw(hnp.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=7))
    entries, axis = [], 0
    while axis < len(shape):
        length = shape[axis]
        kind = draw(st.sampled_from(["array", "slice", "integer", "mask", "new", "skip", "stop"]))
        if kind == "stop":
            break
        if kind == "new":
            entries.append(draw(st.sampled_from([None, None, True, False, np.True_])))
            continue
        used = draw(st.integers(1, len(shape) - axis)) if kind in ("mask", "skip") else 1
        if kind == "array":
            lengths = draw(st.sampled_from([common, common[1:], (1,) * len(common)]))
            dtype = np.dtype(draw(st.sampled_from([np.intp, np.int8, np.uint64])))
            low = -length if dtype.kind == "i" else 0
            entries.append(rng.integers(low, max(length, 1), lengths).astype(dtype))
        elif kind == "mask":
            entries.append(rng.random(shape[axis : axis + used]) < 0.6)
        elif kind == "integer":
            entries.append(
                draw(st.sampled_from([int, np.int64]))(rng.integers(-length, length + 1))
            )
        else:
            entries.append(draw(st.slices(length)) if kind == "slice" else ...)
        axis += used
    form = draw(st.sampled_from(FORMS))
    ours = [form(entry) if type(entry) is np.ndarray else entry for entry in entries]
    theirs = [entry.numpy() if isinstance(entry, gt.Tensor) else entry for entry in ours]
    if len(entries) == 1 and draw(st.booleans()):
        return shape, theirs[0], ours[0]
    return shape, tuple(theirs), tuple(ours)


def numbered(shape):
    return np.arange(1.0, math.prod(shape) + 1).reshape(shape)


@quick(500)
@given(cases())
@pytest.mark.filterwarnings("ignore:Out of bound index:DeprecationWarning")
def test_reading_setting_and_adding_match_numpy(case):
    shape, index, ours = case
    a = numbered(shape)
    try:
        selected = np.asarray(a[index])
    except IndexError:
        t = gt.constant(a)
        for call in (lambda: t[ours], lambda: t.at[ours].set(0), lambda: t.at[ours].add(0)):
            with pytest.raises(IndexError):
                call()
        return

    values = -numbered(selected.shape)
    after_set, scattered = a.copy(), np.zeros(shape)
    after_set[index] = values
    np.add.at(scattered.reshape(-1), selected.astype(int) - 1, values)
    with watching(a, values, persistent=True) as (tape, x, v):
        read, changed, added = x[ours], x.at[ours].set(v), x.at[ours].add(v)
    assert_array_equal(read.numpy(), selected, strict=True)
    assert_array_equal(added.numpy(), a + scattered, strict=True)
    assert_array_equal(changed.numpy(), after_set, strict=True)

    assert_array_equal(tape.gradient(read, x, values), scattered)
    assert_array_equal(tape.gradient(added, v, a), selected)
    by_x, by_v = tape.gradient(changed, [x, v], a)
    assert_array_equal(by_x, np.where(after_set > 0, a, 0))
    assert_array_equal(by_v, np.where(np.isin(values, after_set), selected, 0))


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_last_of_repeated_writes_wins_in_any_memory_layout(order):
    index = np.array([[0, 1], [1, 2]], order=order)
    with watching(np.array([[1.0, 2.0], [3.0, 4.0]], order=order)) as (tape, v):
        changed = gt.constant(np.zeros(3)).at[index].set(v)
    assert changed.tolist() == [1, 3, 4]
    assert tape.gradient(changed, v).tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.int32])
@pytest.mark.parametrize("shape", [(9,), (5000,), (9, 3), (5000, 3)])
@pytest.mark.parametrize("axes", [1, 2])
def test_adding_many_values_matches_numpy(dtype, shape, axes):
    rng = np.random.default_rng(0)
    index = tuple(rng.integers(-3, 3, 100) for _ in shape[:axes])
    expected = np.ones(shape, dtype)
    values = rng.integers(9, size=expected[index].shape).astype(dtype)
    values *= 1 + 2j if dtype is np.complex64 else 1
    t = gt.constant(expected)
    np.add.at(expected, index, values)
    assert_array_equal(t.at[index].add(values).numpy(), expected, strict=True)
    index[0][0] = shape[0]
    with pytest.raises(IndexError):
        t.at[index].add(values)


def test_update_values_broadcast_and_keep_the_dtype():
    t = gt.constant(np.zeros((2, 3), np.float32))
    assert_array_equal(t.at[:, 1:].set([1, 2]).numpy(), np.float32([[0, 1, 2]] * 2), strict=True)
    assert sum_gradient(lambda v: t.at[:, [0, 0, 2]].add(v))(1.0) == 6
    with pytest.raises(ValueError, match="broadcast"):
        t.at[0].set([1, 2])
    with pytest.raises(TypeError, match="cannot hold"):
        gt.constant([1, 2]).at[0].set(0.5)
    with pytest.raises(OverflowError):
        gt.constant([1, 2], np.int8).at[0].set(300)


@pytest.mark.parametrize("index", [1.0, "a", [0.5], gt.constant(1.0), [True], (0, 0), 3, {0}])
def test_a_bad_index_raises_index_error(index):
    with pytest.raises(IndexError):
        gt.constant([1.0, 2.0])[index]


def test_integer_tensors_serve_as_bounds_and_index_arrays():
    one = gt.constant(1)
    assert gt.constant([1.0, 2.0, 3.0])[one : one + 1].tolist() == [2]
    assert np.arange(5)[gt.constant([3, 1])].tolist() == [3, 1]


@pytest.mark.parametrize("rows", [600, 30])  # a row comes a few times, or too often for rounds
def test_adding_many_wide_rows_that_repeat(rows):
    rng = np.random.default_rng(0)
    index, values = rng.integers(-rows, rows, 500), rng.integers(9, size=(500, 40)).astype("f4")
    want = np.ones((rows, 40), "f4")
    got = gt.constant(want).at[index].add(values)
    np.add.at(want, index, values)
    np.testing.assert_array_equal(got.numpy(), want, strict=True)
