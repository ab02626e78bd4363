"""How the sweep adds gradients up."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal
from programs import quick
from support import new_op, sum_gradient, watching

import gradtape as gt
from gradtape import sweep


@quick(100)
@given(
    hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_dims=4),
    st.tuples(*[st.sampled_from([np.float16, np.float32, np.float64, np.complex128])] * 2),
)
def test_broadcasts_and_promotions_are_undone(shapes, dtypes):
    a, b = (
        (np.arange(np.prod(shape)) % 3).reshape(shape).astype(dtype)
        for shape, dtype in zip(shapes.input_shapes, dtypes, strict=True)
    )
    with watching(a, b) as (tape, x, y):
        product = x * y
    assert product.dtype == (a * b).dtype
    for got, own, other in zip(tape.gradient(product, [x, y]), (a, b), (b, a), strict=True):
        places, slopes = np.broadcast_arrays(np.arange(own.size).reshape(own.shape), other.real)
        expected = np.bincount(places.ravel(), slopes.ravel(), own.size).reshape(own.shape)
        assert_array_equal(got.numpy(), expected.astype(own.dtype), strict=True)


def test_adding_in_place_never_touches_a_gradient_that_is_shared():
    seed = gt.constant([1.0, 1.0])
    with watching([1.0, 2.0], [3.0, 4.0]) as (tape, a, b):
        early = a * 10 + a * 100
        middle = a + b + early
        y = middle + middle + middle
    gradients = tape.gradient(y, [middle, early, b, a], seed)
    assert_array_equal([*gradients, seed], np.outer([3, 3, 3, 333, 1], [1, 1]))


USES = 3000  # a float16 total stops growing at 2048
MANY_USES = {
    "one by one": lambda x: sum(x.astype(float) for _ in range(USES)),
    "broadcast": lambda x: x + np.zeros((USES, 2), np.float16),
    "indexed one by one": lambda x: sum(x[:].astype(float) for _ in range(USES)),
    "indexed at once": lambda x: x[np.tile([0, 1], USES)].astype(float),
    "stacked": lambda x: np.stack([x] * USES),
}


@pytest.mark.parametrize("use", MANY_USES)
@pytest.mark.parametrize("nested", [False, True])
def test_a_float16_value_used_thousands_of_times_keeps_its_gradient(use, nested):
    gradient = sum_gradient(MANY_USES[use])
    if nested:
        with watching(np.ones(2, np.float16)) as (_, x):
            got = gradient(x).numpy()
    else:
        got = gradient(np.ones(2, np.float16))
    assert_array_equal(got, np.full(2, USES, np.float16), strict=True)


def test_a_float16_variable_assigned_thousands_of_times_keeps_its_gradient():
    v = gt.Variable(np.float16(1))
    with gt.GradientTape() as tape:
        total = sum(v.assign(1.0).astype(float) for _ in range(USES))
    assert_array_equal(tape.gradient(total, v).numpy(), np.float16(USES), strict=True)


def test_a_loop_of_reads_makes_one_dense_gradient(monkeypatch):
    made, scatter = [], sweep.scatter
    monkeypatch.setattr(sweep, "scatter", lambda *args: made.append(1) or scatter(*args))
    got = gt.grad(lambda x: sum(x[i] * i for i in range(len(x))))(np.ones(500))
    assert_array_equal(got, np.arange(500))
    assert len(made) == 1


def test_rules_run_once_and_only_for_the_inputs_that_lead_to_a_source():
    skipped = []

    def rule(op, grad):
        skipped.append(op.skip_input_indices)
        return grad, grad, grad

    add = new_op(lambda a, b, c: a + b + c, rule)
    with watching(1.0, 2.0, persistent=True) as (tape, a, b):
        total = add(a, b, 5.0)
        y, aside = total * total, add(a, a, a)
    assert tape.gradient(y, [a, b]) == [16, 16]
    assert tape.gradient(y, b) == 16
    assert tape.gradient([y, aside], total) == 16
    assert skipped == [(2,), (0, 2)]


def test_a_tied_embedding_has_one_array_for_its_gradient():
    table, rows = gt.Variable(np.ones((2000, 50))), np.array([3, 3, 5])
    with gt.GradientTape() as tape:
        y = np.sum(table[rows] @ table.T)
    tracemalloc.start()
    gradient = tape.gradient(y, table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * table.nbytes
    assert_array_equal(gradient[:, 0], 3 + 2000 * np.bincount(rows, minlength=2000))


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.reshape(100, 200).reshape(-1)])
@pytest.mark.parametrize("use", [lambda x: np.sum(x * 3), lambda x: np.sum(x[:] * 3)])
def test_a_total_that_shares_its_memory_is_not_added_to_in_place(alias, use):
    a, b = gt.Variable(np.ones(20_000)), gt.Variable(np.ones(20_000))
    with gt.GradientTape() as tape:
        y = use(a) + np.sum((alias(a) + b) * np.full(20_000, 2.0))
    assert [set(each.tolist()) for each in tape.gradient(y, [a, b])] == [{5}, {2}]


@pytest.mark.parametrize("count", [0, 2])
def test_a_sweep_takes_one_seed_for_each_target(count):
    tape, x = gt.Tape(), gt.constant(1.0)
    tape.watch(x)
    with pytest.raises(ValueError, match=f"{count} seeds for 1 targets"):
        tape.backward(tape.plan([x], [x]), [x] * count)
