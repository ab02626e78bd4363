"""Variables: each read is a snapshot, and assignments are checked."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradtape as gt


def test_reads_on_both_sides_of_an_assignment_add_up():
    v = gt.Variable(2.0)
    with gt.GradientTape(persistent=True) as tape:
        before = v * v
        v.assign(10.0)
        after = v * v
    v.assign(0.0)
    assert [tape.gradient(y, v) for y in (before, after, [before, after])] == [4, 20, 24]


def test_a_watched_variable_counts_as_a_target_after_an_assignment():
    v = gt.Variable(2.0)
    with gt.GradientTape() as tape:
        y = v * v
    v.assign(3.0)
    assert tape.gradient([y, v], v) == 5


@pytest.mark.parametrize("read", [gt.array, np.ravel, np.squeeze, np.real, np.sum, operator.pos])
def test_what_was_read_does_not_follow_the_variable(read):
    v = gt.Variable([2.0])
    value = read(v)
    v.assign([3.0])
    assert value.item() == 2


def test_no_gradient_flows_through_state():
    source, state = gt.Variable(2.0), gt.Variable(0.0)
    with gt.GradientTape() as tape:
        y = state.assign(source * 3) * gt.Variable(source)
    assert tape.gradient(y, [source, state]) == [None, 2]


def test_assignments_take_values_as_people_pass_them():
    v, step = gt.Variable(np.zeros(2, np.float32)), np.array([1.0, 2.0])
    v.assign([10, 20]).assign_add(step).assign_sub(1).assign_add(gt.constant(step, np.float32))
    assert_array_equal(v.numpy(), np.float32([11, 23]), strict=True)
    v.assign(step)
    step[:] = 0
    assert v.tolist() == [1, 2]


@pytest.mark.parametrize("method", ["assign", "assign_add", "assign_sub"])
@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.ones(3), ValueError, r"shape \(3,\)"),
        (np.ones((1, 2)), ValueError, r"shape \(1, 2\)"),
        (gt.constant([1, 1], np.float32), ValueError, "float32"),
        ([1j, 1j], ValueError, "complex128"),
        (None, TypeError, "why_none"),
    ],
)
def test_a_bad_assignment_changes_nothing(method, value, error, message):
    v = gt.Variable([1.0, 2.0])
    with pytest.raises(error, match=f"{method} got .*{message}"):
        getattr(v, method)(value)
    assert v.tolist() == [1, 2]


def test_an_integer_variable_takes_any_python_integer_that_fits():
    v = gt.Variable(np.uint8(1))
    assert v.assign(200).assign_add(1) == 201
    with pytest.raises(OverflowError):
        gt.Variable(np.int8(1)).assign(200)
    with pytest.raises(ValueError, match="float64"):
        v.assign(1.5)


@pytest.mark.parametrize("update", [operator.isub, operator.iadd, operator.imul, operator.ilshift])
def test_augmented_assignment_shows_what_to_write(update):
    with pytest.raises(TypeError, match=r"v\.assign_sub\(step\)"):
        update(gt.Variable(1), 1)


def test_only_floats_and_complex_numbers_are_trainable():
    assert [gt.Variable(x).trainable for x in (1.0, 1j, 1, True)] == [True, True, False, False]
    with pytest.raises(TypeError, match="dtype=float"):
        gt.Variable(1, trainable=True)
