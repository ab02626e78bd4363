"""A debug tape raises for a NaN or infinity that reaches a result, and names where it began."""

from unittest import mock

import numpy as np
import pytest

import gradtape as gt
from gradtape.explain import faults


def gradient(f, value, call="gradient", **options):
    x = gt.Variable(value)
    with gt.GradientTape(debug=True) as tape, np.errstate(all="ignore"):
        y = f(x)
    return getattr(tape, call)(y, x, **options)


def fault(f, value, **options):
    with pytest.raises(FloatingPointError) as caught:
        gradient(f, value, **options)
    return str(caught.value)


def test_a_forward_nan_names_the_op_the_values_and_the_line():
    def f(x):
        shifted = x - 2
        logs = np.log(shifted)
        return np.sum(logs * 3)

    assert fault(f, [5.0, 1.0]).splitlines()[:5] == [
        "Log made NaN in the forward pass, and it reached the target y.",
        f'  File "{__file__}", line {f.__code__.co_firstlineno + 2}',
        "    logs = np.log(shifted)",
        "  #1 logs = Log(shifted)",
        "  logs[1] = nan, from shifted = -1",
    ]


def test_a_backward_infinity_names_the_rule_the_values_and_the_line():
    def f(x):
        length = np.sqrt(x * x)
        return np.sum(length)

    assert fault(f, [3.0, 0.0]).splitlines()[:6] == [
        "The gradient rule of Sqrt made an infinity in the backward pass, and it reached ∇x.",
        f'  File "{__file__}", line {f.__code__.co_firstlineno + 1}',
        "    length = np.sqrt(x * x)",
        "  #1 length = Sqrt(t0)",
        "  ∇t0 += ∇length * 0.5 / length",
        "  ∇t0[1] = inf, from ∇length = 1, t0 = 0, length = 0",
    ]


MASK = np.array([0, -np.inf])

ORIGINS = {
    "an overflow that later turns into NaN": (
        lambda x: np.exp(x) / np.sum(np.exp(x)),
        [1.0, 1000.0],
        "Exp made an infinity",
    ),
    "past an earlier NaN that is discarded": (
        lambda x: np.where(x > 0, np.log(x), np.sqrt(x)),
        [-1.0, 2.0],
        "Sqrt made NaN",
    ),
    "past an element that indexing drops": (
        lambda x: np.stack([np.log(x), np.arccos(x - 1)])[1],
        -1.0,
        "Arccos made NaN",
    ),
    "past a row that a product drops": (
        lambda x: (np.stack([np.log(x), np.sqrt(x)]) @ np.ones(2))[1],
        [-1.0, 1.0],
        "Sqrt made NaN",
    ),
    "past an innocent mask": (
        lambda x: gt.nn.softmax(x + MASK) @ np.log(x),
        [-1.0, 1.0],
        "Log made NaN",
    ),
    "past an infinity that vanished": (
        lambda x: np.sqrt(np.exp(np.log(x)) - 1),
        0.0,
        "Sqrt made NaN",
    ),
    "through stop_gradient": (lambda x: x + gt.stop_gradient(np.log(x)), -1.0, "Log made NaN"),
    "inside a custom gradient": (
        gt.custom_gradient(lambda x: (np.log(x), lambda grad: grad)),
        -1.0,
        "Log made NaN",
    ),
    "a source": (np.sin, [np.nan], "x held NaN before the tape read it"),
    "data": (lambda x: x * MASK, [1.0, 1.0], "MASK held an infinity before the tape read it"),
    "past a later infinite slope that is discarded": (
        lambda x: np.cbrt(x[0]) + np.sqrt(np.maximum(x[1], 0)),
        [0.0, -1.0],
        "The gradient rule of Cbrt made an infinity",
    ),
    "a user's rule": (
        gt.custom_gradient(lambda x: (x + 1, lambda grad: grad * np.nan)),
        1.0,
        "The gradient rule of CustomGradient made NaN",
    ),
    "a sum of gradients": (
        lambda x: x * 1e308 + x * 1e308,
        0.1,
        "Adding up ∇x overflowed at Multiply",
    ),
}


@pytest.mark.parametrize(("f", "value", "said"), ORIGINS.values(), ids=ORIGINS.keys())
def test_the_origin_is_found(f, value, said):
    assert fault(f, value).startswith(said)


def test_an_op_with_no_rule_is_still_traced_through():
    opaque = gt.register_op("FaultsOpaque", lambda x: x + 1)
    assert fault(lambda x: opaque(np.log(x)), -1.0).startswith("Log made NaN")


def test_harmless_infinities_cost_no_probe(monkeypatch):
    def f(x):
        h = np.cbrt(x)
        for _ in range(50):
            h = h + np.sqrt(np.maximum(-1 - h * h, 0))  # an infinite slope, discarded each time
        return h

    probes = mock.Mock(wraps=faults.probe)
    monkeypatch.setattr(faults, "probe", probes)
    assert fault(f, 0.0).startswith("The gradient rule of Cbrt")
    assert probes.call_count == 1


def test_a_bad_seed_is_named():
    assert fault(np.sin, 1.0, output_gradients=np.nan).startswith("output_gradients held NaN")


def test_many_bad_elements_are_counted():
    assert "and 97 more of its 100 elements" in fault(np.log, -np.ones(100))


@pytest.mark.parametrize("call", ["jacobian", "batch_jacobian"])
def test_jacobians_are_checked_too(call):
    assert "rule of Sqrt" in fault(np.sqrt, [[0.0, 1.0]], call=call)
    assert gradient(np.sqrt, [[4.0]], call=call).item() == 0.25


@pytest.mark.parametrize(
    ("f", "want"),
    [
        (lambda x: np.where(x > 0, np.log(x), 0), [0, 0.25]),
        (lambda x: np.sqrt(np.maximum(x, 0)), [0, 0.25]),
        (lambda x: np.log(x)[1], [0, 0.25]),
        (lambda x: np.exp(x + 1 + MASK), [1, 0]),
    ],
)
def test_what_does_not_reach_a_result_does_not_raise(f, want):
    assert gradient(f, [-1.0, 4.0]).tolist() == want


def test_the_tape_can_be_stepped_through_after_it_raised():
    x = gt.Variable(0.0)
    with gt.GradientTape(debug=True) as tape:
        y = np.sqrt(x)
    with pytest.raises(FloatingPointError):
        tape.gradient(y, x)
    assert tape.steps(y, x).gradients.item() == np.inf


def test_a_debug_tape_gives_higher_derivatives_and_works_under_vmap():
    assert gt.grad(gradient_by)(2.0) == 12
    assert gt.vmap(gradient_by)(np.array([1.0, 2.0])).tolist() == [3, 12]


@pytest.mark.parametrize("bad", [np.inf, 1e200])
def test_one_bad_example_under_vmap_raises(bad):
    with pytest.raises(FloatingPointError, match="one by one"), np.errstate(all="ignore"):
        gt.vmap(gradient_by)(np.array([1.0, bad]))


def gradient_by(x):
    with gt.GradientTape(debug=True) as tape:
        tape.watch(x)
        y = x * x * x
    return tape.gradient(y, x)


@pytest.mark.parametrize("wrapped", [lambda f: f, gt.function], ids=["hot", "compiled"])
def test_a_step_that_has_run_many_times_still_raises(wrapped):
    @wrapped
    def step(x):
        with gt.GradientTape(debug=True) as tape:
            tape.watch(x)
            y = np.sqrt(x)
        return tape.gradient(y, x)

    for _ in range(20):
        assert step(gt.constant([4.0])).item() == 0.25
    with pytest.raises(FloatingPointError, match="rule of Sqrt"):
        step(gt.constant([0.0]))


def test_a_parallel_device_has_no_single_value_to_show():
    device, x = gt.distribute.ParallelDevice(["cpu:0", "cpu:1"]), gt.Variable(0.0)
    with gt.GradientTape(debug=True) as tape:
        y = np.sqrt(device.replicate(x))
    with pytest.raises(TypeError, match="Record one example"):
        tape.steps(y, x)
    with pytest.raises(FloatingPointError, match="on a device"):
        tape.gradient(y, x)
