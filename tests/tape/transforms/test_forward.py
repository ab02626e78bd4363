import concurrent.futures
import math

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close, peak_memory

import gradtape as gt

pytestmark = NO_WARNINGS
X = np.array([1.0, 2.0, 3.0])


def test_any_nest_can_be_queried_any_number_of_times():
    x, v, other = gt.constant(3.0), gt.Variable(X), gt.constant(X)
    with gt.ForwardAccumulator({"x": x, "v": v}, {"x": 1, "v": [1, 0, 0]}) as accumulator:
        y = x * x * v
        assert_close(accumulator.jvp(y), 6 * X + [9, 0, 0])
    for _ in range(2):
        found = accumulator.jvp({"y": y, "primals": (x, v)})
        assert_close(found, {"y": 6 * X + [9, 0, 0], "primals": (1, np.array([1, 0, 0]))})
    assert accumulator.jvp([other, x * x]) == [None, None]
    assert_close(accumulator.jvp(other, "zero"), np.zeros(3))


def test_a_variable_keeps_its_direction_after_an_assignment():
    v = gt.Variable(2.0)
    with gt.ForwardAccumulator(v, 1.0) as accumulator:
        y = v * v
        v.assign(10.0)
        y = y + v * v
    assert accumulator.jvp(y).item() == 24


def test_tangents_have_the_shape_and_dtype_of_their_values():
    x = gt.constant(2.0, np.float32)
    with gt.ForwardAccumulator(x, np.float64(1)) as accumulator:
        results = [x, x * 2.0, x + gt.constant(X), x * 1j, x.astype(np.float16)]
    for result, tangent in zip(results, accumulator.jvp(results), strict=True):
        assert (tangent.shape, tangent.dtype) == (result.shape, result.dtype)


@pytest.mark.parametrize(
    "primals, tangents, error, message",
    [
        (lambda x: [x, x], [X, X], ValueError, "same primal twice"),
        (lambda x: [x], [X, X], ValueError, "same structure"),
        (lambda x: x, 1.0, ValueError, r"shape \(\) where its primal has shape \(3,\)"),
        (lambda x: x, X * 1j, TypeError, "complex"),
        (lambda x: X, X, TypeError, "needs a tensor"),
        (lambda x: x.astype(int), X, TypeError, "no gradient"),
    ],
)
def test_bad_construction(primals, tangents, error, message):
    with pytest.raises(error, match=message):
        gt.ForwardAccumulator(primals(gt.constant(X)), tangents)


def test_entering_again_works_only_after_leaving():
    x = gt.constant(3.0)
    with gt.ForwardAccumulator(x, 1.0) as accumulator:
        y = x * x
        with pytest.raises(ValueError, match="active already"):
            accumulator.__enter__()
    with accumulator:
        z = y * x
    assert accumulator.jvp(z).item() == 27
    with pytest.raises(ValueError, match="'none' or 'zero'"):
        accumulator.jvp(z, "raise")


def test_complex_tangents_are_not_conjugated():
    assert gt.jvp(lambda z: z * z, (3 + 4j,), (1,))[1] == 6 + 8j


def test_only_the_outer_one_differentiates_the_inner():
    x = gt.constant(2.0)
    with gt.ForwardAccumulator(x, 1.0) as outer, gt.ForwardAccumulator(x, 1.0) as inner:
        y = x**3
    assert outer.jvp(inner.jvp(y)).item() == 12
    assert inner.jvp(outer.jvp(y)) is None


@pytest.mark.parametrize("shape", [(), (3,), (20_000,)])
def test_tangents_outlive_tensors_that_an_inner_tape_saved(shape):
    x = gt.constant(np.full(shape, 0.5))
    with gt.ForwardAccumulator(x, np.ones(shape)) as accumulator:
        w = gt.Variable(np.ones(shape))
        early = np.exp(x)
        with gt.GradientTape() as tape:
            y = w * early * np.sin(x)
        del early
        slope = tape.gradient(y, w)
    expected = math.exp(0.5) * (math.sin(0.5) + math.cos(0.5))
    assert_close(accumulator.jvp(slope), np.full(shape, expected))


def test_an_outer_tape_keeps_the_callers_array_as_it_was():
    data = X.copy()

    def f(x):
        tangent = gt.jvp(lambda x: data * x, (x,), (x,))[1]
        data[:] = 0
        return tangent.sum()

    assert_close(gt.grad(f)(X), X)


def test_memory_does_not_grow_with_the_length_of_the_program():
    def f(x):
        for _ in range(300):
            x = np.sin(x)
        return x

    x = np.ones(2000)
    peak = peak_memory(lambda: gt.jvp(f, (x,), (x,)))
    assert peak < 20 * x.nbytes


def test_ways_out():
    with pytest.raises(TypeError, match="ForwardAccumulator is tracking"):
        gt.jvp(math.sin, (1.0,), (1.0,))
    assert gt.jvp(lambda x: x * gt.stop_gradient(x) * x.item(), (3.0,), (1.0,))[1] == 9
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="another thread"):
            gt.jvp(lambda x: pool.submit(np.sin, x).result(), (X,), (X,))


def test_an_overridden_rule_is_followed():
    with gt.registry.override("Round", lambda op, grad: 7 * grad):
        assert_close(gt.jvp(np.round, (X,), (X,))[1], 7 * X)


def test_a_discarded_infinite_tangent_does_not_spoil_a_maximum():
    x = gt.constant([0.0, 4.0])
    with gt.ForwardAccumulator(x, np.ones(2)) as accumulator:
        y = np.max(np.sqrt(x))
    assert accumulator.jvp(y).item() == 0.25


def test_a_second_run_after_a_nan_sees_the_same_draws_and_assigns_nothing():
    calls = gt.Variable(0)

    def f(x):
        calls.assign_add(1)
        return np.sqrt(x) * gt.random.normal()

    value, tangent = gt.jvp(f, (np.array([0.0, 4.0]),), (np.array([0.0, 1.0]),))
    assert_close(tangent, np.array([0, value[1] / 8]))
    assert calls.item() == 1


def test_jvp_takes_nests_lists_and_aux_and_gives_numpy():
    def f(parameters, x):
        return {"y": parameters["w"] * x, "best": np.argmax(x)}, "note"

    value, tangent, aux = gt.jvp(f, ({"w": 2.0}, [1.0, 2.0]), ({"w": 1.0}, [0, 1]), has_aux=True)
    assert (type(value["y"]), type(tangent["y"]), aux) == (np.ndarray, np.ndarray, "note")
    assert_close(tangent, {"y": np.array([1, 4]), "best": 0})
    assert_close(gt.jvp(np.square, X, X)[1], 2 * X * X)
    assert isinstance(gt.jvp(np.square, (gt.constant(X),), (X,))[1], gt.Tensor)
    assert gt.jvp(np.sum, (np.zeros(0),), (np.zeros(0),)) == (0, 0)


def test_the_tangent_of_a_gradient_by_the_base_follows_the_exponent():
    base, exponent = gt.constant(2.0), gt.constant(3.0)
    with gt.ForwardAccumulator([base, exponent], [1.0, 1.0]) as accumulator:
        with gt.GradientTape() as tape:
            tape.watch(base)
            y = base**exponent
        slope = tape.gradient(y, base)
    np.testing.assert_allclose(accumulator.jvp(slope), 12 + 4 + 12 * np.log(2))
