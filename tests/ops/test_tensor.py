"""Tensors as values: making, printing, copying, and handing them to other libraries."""

import copy
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from support import NO_WARNINGS, sum_gradient, watching

import gradtape as gt

pytestmark = NO_WARNINGS


@pytest.mark.parametrize("make", [gt.constant, gt.array, gt.Tensor, gt.Variable])
def test_nothing_outside_can_change_a_tensor(make):
    source = np.array([1.0, 2.0])
    t = make(source)
    source[0] = t.numpy()[0] = np.array(t)[0] = 9
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(t)[0] = 9
    with pytest.raises(TypeError, match=r"t\.at\[i\]\.set\(v\)"):
        t[0] = 9
    for write in (lambda: np.add(source, 1, out=t), lambda: np.copyto(t, source)):
        with pytest.raises(TypeError, match="immutable"):
            write()
    assert t.tolist() == [1, 2]


@pytest.mark.parametrize("make", [gt.constant, gt.Tensor, gt.Variable])
def test_only_numbers_make_a_tensor(make):
    for bad in ("1.0", None, [1.0, None], {"a": 1.0}):
        with pytest.raises(TypeError, match="Pass numbers"):
            make(bad)
    with pytest.raises(TypeError, match="Pass numbers"):
        make([1.0], dtype=str)
    with pytest.raises(TypeError, match="shape"):
        make(1.0, shape=())  # and the half-made tensor dies quietly


@pytest.mark.parametrize(
    "value", [[[1, 2]], (1.0, 2), True, 1j, range(3), np.float32(1), np.ones(2, ">f4"), []]
)
def test_values_convert_as_in_numpy(value):
    expected = np.array(value)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert_array_equal(gt.constant(value).numpy(), expected, strict=True)


def test_augmented_assignment_rebinds_the_name():
    t = before = gt.constant(1.0)
    t += 1
    assert (t, before) == (2, 1)


OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"


@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("shape", [(), (2,), (30_000,)])
def test_operators_promote_as_in_numpy(name, shape):
    operate = getattr(operator, name)
    # In early versions of NumPy 2, `a ** 2` on arrays keeps the dtype whatever the type of the 2.
    reference = np.power if name == "pow" else operate
    for dtype in (np.float16, np.float32, np.int8, np.int64):
        a = np.full(shape, 3, dtype)
        for other in (2, 2.0, True, np.float64(2), np.int64(2), np.uint8(2), [2], np.array(2.0)):
            for got, want in [
                (operate(gt.constant(a), other), reference(a, other)),
                (operate(other, gt.Variable(a)), reference(other, a)),
            ]:
                assert type(got) is gt.Tensor
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                assert np.array_equal(got.numpy(), want)


def test_equality_with_other_objects_is_left_to_them():
    t = gt.constant(1.0)
    assert t == pytest.approx(1.0 + 1e-9)
    assert t not in [None, "1", object(), {}]
    assert {t: "by identity"}[t] == "by identity"


def test_a_0d_tensor_cannot_be_iterated():
    with pytest.raises(TypeError, match="0-d"):
        iter(gt.constant(1.0))
    assert_array_equal(gt.grad(lambda x: sum(x) + max(x))(np.array([1.0, 2.0])), [1, 2])


def test_repr_shows_values_shape_and_dtype():
    assert (
        repr(gt.constant([1.5, 2], np.float32)) == "Tensor([1.5, 2. ], shape=(2,), dtype=float32)"
    )
    assert repr(gt.Variable(3)) == "Variable(3, shape=(), dtype=int64)"
    assert "[  0,   1,   2, ..., 497, 498, 499]" in repr(gt.constant(range(500)))
    assert "shape=(0, 3)" in repr(gt.constant(np.ones((0, 3))))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_have_fresh_ids(clone):
    t, v = gt.constant(np.float32([1, 2])), gt.Variable(2.0, trainable=False, name="rate")
    t2, v2 = clone(t), clone(v)
    assert len({t.id, t2.id, v.id, v2.id}) == 4
    assert_array_equal(t2.numpy(), t.numpy(), strict=True)
    v.assign(5.0)
    assert (type(v2), v2.item(), v2.trainable, v2.name) == (gt.Variable, 2, False, "rate")


def test_deepcopy_keeps_tied_variables_tied():
    v = gt.Variable(1.0)
    first, second = copy.deepcopy([v, v])
    assert first is second is not v


def test_matplotlib_draws_tensors():
    x = gt.constant([1.0, 2.0, 3.0])
    axes = Figure().subplots()
    assert_array_equal(axes.plot(x, x * x)[0].get_xydata(), [[1, 1], [2, 4], [3, 9]])
    assert_array_equal(axes.plot([x.sum(), x.max()])[0].get_ydata(), [6, 3])
    assert_array_equal(axes.scatter(x, -x, c=x).get_offsets(), [[1, -1], [2, -2], [3, -3]])
    assert_array_equal(axes.hist(x, bins=2)[0], [1, 2])
    assert [bar.get_height() for bar in axes.bar(x, gt.Variable(x))] == [1, 2, 3]
    assert_array_equal(axes.imshow(x[:, None] * x).get_array(), np.outer([1, 2, 3], [1, 2, 3]))


def test_pandas_takes_tensors():
    t = gt.constant([[1.0, 2.0], [3.0, 4.0]])
    pd.testing.assert_series_equal(pd.Series(t[0]), pd.Series([1.0, 2.0]))
    pd.testing.assert_frame_equal(pd.DataFrame(t), pd.DataFrame(t.numpy()))
    frame = pd.DataFrame({"a": t[0]})
    frame["b"] = t[1]
    pd.testing.assert_frame_equal(frame, pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}))


def test_pandas_operands_keep_the_gradient():
    series, frame = pd.Series([2.0, 3.0]), pd.DataFrame([[2.0, 3.0]])
    for f in (
        lambda x: series * x,
        lambda x: x * series,
        lambda x: np.multiply(series, x),
        lambda x: frame * x,
        lambda x: x @ frame.T,
    ):
        assert_array_equal(sum_gradient(f)(np.ones(2)), [2, 3])
    with watching([1.0, 2.0]) as (_, x), pytest.raises(TypeError, match="tracking"):
        pd.Series(x)
