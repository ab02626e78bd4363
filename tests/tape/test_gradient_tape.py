"""The life cycle of a GradientTape, and the arguments and results of `gradient`."""

import collections
import contextlib
import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import NO_WARNINGS, new_op, watching

import gradtape as gt

pytestmark = NO_WARNINGS


def test_the_record_survives_an_exception_and_recording_stops():
    with pytest.raises(KeyError), watching(3.0, persistent=True) as (tape, x):
        y = x * x
        raise KeyError
    assert tape.gradient(y, x) == 6
    assert tape.gradient(x * x, x) is None


@pytest.mark.parametrize("bad", [np.ones(2), None, 1.0, gt.constant(1), gt.Variable(1)], ids=repr)
def test_watch_refuses_what_has_no_gradient(bad):
    with pytest.raises(TypeError, match=r"watch got .* at tensors\[1\]\['a'\]"):
        gt.GradientTape().watch([gt.constant(1.0), {"a": bad}])


def test_watch_works_before_entry_while_paused_and_after_exit():
    a, b, c = (gt.constant(value) for value in (2.0, 3.0, 5.0))
    tape = gt.GradientTape()
    tape.watch(a)
    with tape, tape.stop_recording():
        tape.watch(b)
    tape.watch(c)
    with tape:
        y = a * b * c
    assert tape.gradient(y, [a, b, c]) == [15, 10, 6]


@pytest.mark.parametrize("other_is_watched", [False, True])
def test_a_late_watch_does_not_reach_back(other_is_watched):
    x = gt.constant(3.0)
    with watching(1.0) as (tape, one):
        y = x * (one if other_is_watched else 1) * x
        tape.watch(x)
        z = y * x
    assert tape.gradient(z, x) == 9


def test_trainable_variables_are_watched_and_listed_in_order_of_creation():
    first, second, unused = gt.Variable(2.0), gt.Variable(3.0), gt.Variable(1.0)
    frozen, count = gt.Variable(5.0, trainable=False), gt.Variable(7)
    with gt.GradientTape() as tape:
        y = second * first * frozen * count
    assert tape.gradient(y, [first, second, frozen, unused]) == [105, 70, None, None]
    assert list(map(id, tape.watched_variables())) == [id(first), id(second)]


def test_variables_can_be_watched_by_hand():
    frozen, other = gt.Variable(5.0, trainable=False), gt.Variable(3.0)
    with gt.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(frozen)
        y = frozen * other
    assert tape.gradient(y, [frozen, other]) == [3, None]


def test_used_up_and_never_entered_tapes_say_which_they_are():
    with watching(3.0) as (tape, x):
        y = x * x
    tape.gradient(y, x)
    for call in (lambda: tape.gradient(y, x), tape.__enter__, lambda: tape.watch(x)):
        with pytest.raises(RuntimeError, match=r"used up.*persistent=True"):
            call()
    with pytest.raises(RuntimeError, match="never recorded"):
        gt.GradientTape().gradient(y, x)


def test_a_persistent_tape_answers_until_it_is_released():
    with watching(3.0, persistent=True) as (tape, x):
        y = x * x
    assert [tape.gradient(y, x), tape.gradient(y, x)] == [6, 6]
    tape.release()
    with pytest.raises(RuntimeError, match="released"):
        tape.gradient(y, x)


def test_gradient_inside_the_block_ends_the_recording_and_says_so():
    with watching(3.0) as (tape, x):
        slope = tape.gradient(x * x, x)
        later = slope * x
    with pytest.raises(RuntimeError, match="inside its block"):
        tape.gradient(later, x)


def test_a_persistent_tape_records_its_own_gradient_only_inside_the_block():
    with watching(2.0, persistent=True) as (tape, x):
        y = x**4
        second = tape.gradient(tape.gradient(y, x), x)
    assert [second, tape.gradient(second, x)] == [48, 48]
    assert tape.gradient(tape.gradient(y, x), x) is None


def test_entering_again_appends_but_not_while_recording():
    with watching(3.0) as (tape, x):
        y = x * x
        with pytest.raises(ValueError, match="recording already"):
            tape.__enter__()
    with tape:
        z = y * x
    assert tape.gradient(z, x) == 27


def test_stop_recording_pauses_one_tape_and_nests():
    with watching(3.0) as (outer, x), gt.GradientTape() as inner:
        inner.watch(x)
        with inner.stop_recording():
            with inner.stop_recording():
                pass
            y = x * x
        z = y * x
    assert [inner.gradient(z, x), outer.gradient(z, x)] == [9, 27]


def test_stop_recording_needs_the_block():
    tape = gt.GradientTape()
    with pytest.raises(RuntimeError, match="outside"), tape.stop_recording():
        pass
    with tape:
        pass
    with pytest.raises(ValueError, match="outside"), tape.stop_recording():
        pass


def test_reset_drops_records_and_watches_anywhere():
    v = gt.Variable(2.0)
    with watching(3.0, persistent=True) as (tape, x):
        y = v * x
        tape.reset()
        z = y * v
    assert tape.gradient(z, v) == 6
    with pytest.raises(ValueError, match="never watched"):
        tape.gradient(z, x)
    tape.reset()
    assert tape.gradient(z, v) is None


def test_reset_makes_a_used_up_tape_record_again():
    v = gt.Variable(2.0)
    with gt.GradientTape() as tape:
        tape.gradient(v * v, v)
        tape.reset()
        y = v**3
    assert tape.gradient(y, v) == 12


def test_tapes_may_close_in_any_order():
    v = gt.Variable(2.0)
    first, second = gt.GradientTape().__enter__(), gt.GradientTape().__enter__()
    y = v * v
    first.__exit__()
    z = y * v
    second.__exit__()
    assert [first.gradient(z, v), second.gradient(z, v)] == [None, 12]
    assert float(v * v) == 4  # nobody is left listening


def test_nesting_gives_any_order():
    f = np.sin
    for expected in [np.cos(0.3), -np.sin(0.3), -np.cos(0.3), np.sin(0.3), np.cos(0.3)]:
        f = gt.grad(f)
        assert f(0.3) == pytest.approx(expected, rel=1e-14)


def test_nested_gradients_keep_their_variables_apart():
    assert gt.grad(lambda x: x * gt.grad(lambda y: x + y)(x))(3.0) == 1
    assert gt.grad(lambda x: x * gt.grad(lambda y: x * y)(x))(3.0) == 6


@pytest.mark.parametrize("entered_in_time", [False, True])
def test_an_outer_tape_that_missed_the_forward_pass_refuses_a_second_derivative(entered_in_time):
    outer = gt.GradientTape(persistent=True)
    with outer if entered_in_time else contextlib.nullcontext(), watching(1.0) as (inner, x):
        y = np.sin(x) ** 2
    with outer:
        outer.watch(x)
        slope = inner.gradient(y, x)
        penalty, weighted = slope**2, gt.stop_gradient(slope) * x
    with pytest.raises(RuntimeError, match="missed part of the inner forward pass"):
        outer.gradient(penalty, x)
    assert outer.gradient(weighted, x) == pytest.approx(np.sin(2))


def test_the_second_derivative_of_a_linear_function_is_unconnected():
    v = gt.Variable(2.0)
    with gt.GradientTape() as outer:
        with gt.GradientTape() as inner:
            y = 3 * v
        slope = inner.gradient(y, v)
    assert outer.gradient(slope, v) is None


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object


def test_the_result_mirrors_the_sources():
    with watching(2.0, 3.0, persistent=True) as (tape, a, b):
        y = a * b
    got = tape.gradient(y, {"z": [a, (b, a)], "a": Pair(Layer(b), [])})
    assert got == {"z": [3, (2, 3)], "a": Pair(Layer(2), [])}
    assert list(got) == ["z", "a"]
    assert type(got["a"]) is Pair
    assert tape.gradient(y, []) == []


def test_targets_add_up():
    with watching([1.0, 2.0], persistent=True) as (tape, x):
        y = x * x
    assert_array_equal(tape.gradient(y, x), [2, 4])
    assert_array_equal(tape.gradient({"y": [y, y], "x": x}, x), [5, 9])
    assert tape.gradient([], x) is None


def test_an_intermediate_is_a_source_and_lets_the_gradient_through():
    with watching(3.0) as (tape, x):
        y = x * x
        z = y * y
    assert tape.gradient(z, [y, x]) == [18, 108]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.longdouble, np.complex64])
def test_a_gradient_has_the_dtype_of_its_source(dtype):
    with watching(np.ones(2, dtype)) as (tape, x):
        y = x.astype(np.complex128) * 2 + x * np.ones((3, 2))
    assert_array_equal(tape.gradient(y, x).numpy(), np.full(2, 9, dtype), strict=True)


def test_the_three_answers_for_an_unconnected_source():
    with watching(1.0, np.ones((2, 3), np.float32), persistent=True) as (tape, x, unused):
        y = x * x
    assert tape.gradient(y, unused) is None
    zero = tape.gradient(y, unused, unconnected_gradients="zero")
    assert_array_equal(zero.numpy(), np.zeros((2, 3), np.float32), strict=True)
    with pytest.raises(ValueError, match="does not depend on the source"):
        tape.gradient(y, unused, unconnected_gradients="raise")


@pytest.mark.parametrize("mode", ["none", "zero", "raise"])
def test_a_forgotten_watch_raises_in_every_mode(mode):
    with gt.GradientTape() as tape:
        x = gt.constant(1.0)
        y = x * x
    with pytest.raises(ValueError, match=r"tape\.watch"):
        tape.gradient(y, x, unconnected_gradients=mode)


@pytest.mark.parametrize("step", [np.floor, np.ceil, np.round, np.sign, np.zeros_like, round])
def test_step_functions_give_zeros_not_none(step):
    with watching(0.5) as (tape, x):
        y = step(x)
    assert tape.gradient(y, x) == 0


def test_a_bad_call_names_the_place_and_leaves_the_tape_usable():
    with watching([1.0, 2.0]) as (tape, x):
        y = x * x
    for arguments, error, message in [
        ((None, x), TypeError, "None at target"),
        (([y, 1.0], x), TypeError, r"float at target\[1\]"),
        ((y, {"w": np.ones(2)}), TypeError, r"ndarray at sources\['w'\]"),
        ((y, [x, None]), TypeError, r"None at sources\[1\]"),
        ((y.astype(int), x), TypeError, "int64 values at target"),
        ((y, gt.Variable(1)), TypeError, "int64 values at sources"),
        ((y, x, None, "zeros"), ValueError, "unconnected_gradients='zeros'"),
        ((y, x, 1.0), ValueError, r"shape \(\) where its target has shape \(2,\)"),
        ((y, x, np.ones((3, 2))), ValueError, r"shape \(3, 2\)"),
        ((y, x, [1j, 1j]), TypeError, "complex"),
        (([y, y], x, [None]), ValueError, "same structure"),
    ]:
        with pytest.raises(error, match=message):
            tape.gradient(*arguments)
    assert_array_equal(tape.gradient(y, x), [2, 4])


def test_seeds_follow_the_structure_and_dtype_of_the_target():
    with watching(np.float32([1, 2]), persistent=True) as (tape, x):
        y, total = x * x, x.sum()
    assert_array_equal(tape.gradient(y, x, [10, 100]).numpy(), np.float32([20, 400]), strict=True)
    seeds = {"total": 0.5, "y": None}
    assert_array_equal(tape.gradient({"y": y, "total": total}, x, seeds), [2.5, 4.5])


def test_a_seed_is_copied_and_can_be_differentiated():
    seed = np.ones(2)
    with watching([1.0, 2.0]) as (tape, x):
        gradient = tape.gradient(x, x, seed)
    seed[:] = 7
    assert_array_equal(gradient, [1, 1])

    with watching(0.0) as (outer, weight), watching(3.0) as (inner, x):
        slope = inner.gradient(np.where(x > 0, x * x, 0), x, weight)
    assert outer.gradient(slope, weight) == 6


def test_complex_gradients_point_uphill():
    assert gt.grad(abs)(3 + 4j) == pytest.approx(0.6 + 0.8j)
    with watching(3 + 4j, 2.0, persistent=True) as (tape, z, x):
        square, scaled = z * z, x * z
    assert tape.gradient(square, z) == 6 - 8j
    assert_array_equal(tape.gradient(scaled, x).numpy(), np.float64(3), strict=True)


def test_a_missing_rule_matters_only_on_the_path_and_uses_up_the_tape():
    no_rule = new_op(np.exp)
    with watching(1.0, 2.0, persistent=True) as (tape, x, other):
        aside, y = no_rule(x), x * 2 + no_rule(other)
    assert tape.gradient(y, x) == 2
    with watching(1.0) as (tape, x):
        aside = no_rule(x)
    with pytest.raises(LookupError, match=f"{no_rule.op.name}.*register_gradient"):
        tape.gradient(aside, x)
    with pytest.raises(RuntimeError, match="used up"):
        tape.gradient(aside, x)
