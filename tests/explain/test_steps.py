"""`tape.steps` tells the real backward pass, and ends in the same gradients."""

import re

import numpy as np
import pytest
from hypothesis import given
from programs import programs, quick
from samples import SAMPLES
from support import assert_close, of_floats, random_like

import gradtape as gt
from gradtape.explain import formulas
from gradtape.explain.kinks import KINKS
from gradtape.ops.op import OPS


def recorded(f, *values, debug=True):
    x, *others = xs = [gt.Variable(value) for value in values]
    with gt.GradientTape(debug=debug) as tape, np.errstate(all="ignore"):
        y = f(x, *others)
    return tape, y, xs


def last_totals(steps, sources):
    """What a reader of the steps ends up with for each source."""
    totals = {each.input.id: each.total for step in steps for each in step.contributions}
    return [totals.get(source.id, np.zeros(source.shape)) for source in sources]


def test_a_pass_that_a_student_can_check_by_hand():
    a, b = gt.Variable(2.0), gt.Variable(-3.0)
    with gt.GradientTape(debug=True) as tape:
        c = a * b
        np.exp(c)
        d = c + a
    assert str(tape.steps(d, [a, b])).splitlines() == [
        "Start from ∇d = 1",
        "#2 d = Add(c, a), with ∇d = 1",
        "    ∇c += ∇d = 1",
        "    ∇a += ∇d = 1",
        "#1 t1 = Exp(c): skipped, since no gradient comes back to it from the target",
        "#0 c = Multiply(a, b), with ∇c = 1; saved a, b",
        "    ∇a += ∇c * b = 1 * (-3) = -3; ∇a is now 1 + (-3) = -2",
        "    ∇b += ∇c * a = 1 * 2 = 2",
        "End with ∇a = -2",
        "End with ∇b = 2",
    ]


def test_steps_is_an_iterator_that_leaves_the_tape_usable():
    tape, y, (x,) = recorded(lambda x: np.sin(x) * 3, 0.0, debug=False)
    steps = tape.steps(y, {"x": x})
    assert next(steps).operation.op_name == "Multiply"
    assert [step.upstream for step in steps] == [3]
    assert next(steps, None) is None
    assert steps.gradients["x"].item() == tape.gradient(y, x).item() == 3


def test_broadcast_axes_are_summed():
    tape, y, (_, b) = recorded(
        lambda x, b: x * b, np.arange(12.0).reshape(2, 3, 2), np.ones((3, 1))
    )
    (step,) = tape.steps(y, b)
    (to_b,) = step.contributions
    assert to_b.raw.shape == (2, 3, 2)
    assert to_b.summed_axes == (0, 2)
    assert to_b.value.tolist() == [[14], [22], [30]]
    assert " was broadcast, so sum over axes 0, 2: [[14], [22], [30]]" in str(step)
    assert [x.name for x in step.saved] == ["x"]  # only b's gradient is wanted, which reads x


def test_running_totals_are_not_overwritten_by_later_steps():
    tape, y, (x,) = recorded(lambda x: x[0] + 2 * x + 3 * x + 4 * x, [1.0, 1.0])
    to_x = [
        each for step in tape.steps(y, x) for each in step.contributions if each.input.id == x.id
    ]
    assert [each.total.tolist() for each in to_x] == [[4, 4], [7, 7], [9, 9], [11, 9]]
    assert to_x[1].before.tolist() == [4, 4]
    assert to_x[0].before is None


def test_each_reason_for_skipping():
    frozen = gt.register_op("StepsFrozen", lambda x: x)
    gt.registry.not_differentiable("StepsFrozen")
    tape, y, (x, _) = recorded(lambda x, z: frozen(np.sin(x)) + np.cos(z), 1.0, 2.0)
    assert {step.operation.op_name: step.skipped for step in tape.steps(y, x)} == {
        "Add": None,
        "Cos": "it does not depend on a source",
        "StepsFrozen": "it is declared not differentiable",
        "Sin": "no gradient comes back to it from the target",
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("debug", [False, True])
def test_discarded_elements_are_cleared_as_in_the_gradient(debug):
    tape, y, xs = recorded(lambda x: np.where(x > 0, np.log(x), 0), [0.0, 2.0], debug=debug)
    steps = list(tape.steps(y, xs))
    assert steps[-1].contributions[0].cleared == 1
    assert "1 discarded element set to 0" in str(steps[-1])
    assert last_totals(steps, xs)[0].tolist() == tape.gradient(y, xs)[0].tolist() == [0, 0.5]


def test_an_arithmetic_zero_still_gives_nan():
    tape, y, xs = recorded(lambda x: np.cos(np.sqrt(x)), 0.0)
    assert np.isnan(last_totals(tape.steps(y, xs), xs))


def test_a_variable_that_was_assigned_between_reads():
    def twice(v):
        first = v * v
        v.assign(10.0)
        return first + v * v

    tape, y, (v,) = recorded(twice, 2.0)
    assert tape.steps(y, v).gradients.item() == 24


def test_steps_inside_an_outer_tape_record_nothing():
    x = gt.Variable(1.0)
    with gt.GradientTape(debug=True) as outer, gt.GradientTape() as inner:
        y = np.sin(x)
        str(inner.steps(y, x))
    assert len(outer.operations) == 1


def test_the_rule_source_is_the_formula_or_the_users_function():
    @gt.custom_gradient
    def doubled(x):
        def halve(grad):
            return grad / 2

        return 2 * x, halve

    tape, y, xs = recorded(lambda x: doubled(np.log(x)) @ x, [1.0, 2.0])
    sources = {step.operation.op_name: step.rule_source for step in tape.steps(y, xs)}
    assert sources["Log"] == 'derivative("Log", lambda grad, x: grad / x)'
    assert sources["CustomGradient"] == "def halve(grad):\n    return grad / 2"
    assert "def matmul_gradient" in sources["MatMul"]


def test_a_rule_that_runs_its_own_tape_adds_no_steps():
    tape, y, xs = recorded(gt.recompute_grad(lambda x: np.sin(x) * x), [1.0, 2.0])
    steps = list(tape.steps(y, xs))
    assert len(steps) == len(tape.operations)
    assert_close(last_totals(steps, xs), [np.sin([1, 2]) + np.cos([1, 2]) * [1, 2]])


def test_bad_arguments_are_refused_by_name():
    tape, y, (x,) = recorded(np.sin, [1.0, 2.0])
    with pytest.raises(TypeError, match="steps got a ndarray at sources"):
        tape.steps(y, np.ones(2))
    with pytest.raises(ValueError, match="output_gradients has shape"):
        tape.steps(y, x, output_gradients=np.ones(3))


ON_A_KINK = {
    "Absolute": (abs, 0.0),
    "Fabs": (np.fabs, 0.0),
    "CopySign": (lambda x: np.copysign(x, -1), 0.0),
    "Relu": (lambda x: gt.nn.relu(x), 0.0),
    "Hypot": (lambda x: np.hypot(x, 0), 0.0),
    "Arctan2": (lambda x: np.arctan2(x, 0), 0.0),
    "Norm": (lambda x: np.linalg.norm(x[:, None], axis=1), 0.0),
    "Maximum": (lambda x: np.maximum(x, 0.1), 0.1),
    "Minimum": (lambda x: np.minimum(x, 2), 2.0),
    "Fmax": (lambda x: np.fmax(x, 2), 2.0),
    "Fmin": (lambda x: np.fmin(x, 2), 2.0),
    "Max": (lambda x: np.max(np.stack([x, x * 0 + 1], 1), 1), 1.0),
    "Min": (lambda x: np.min(np.stack([x, x * 0 + 1], 1), 1), 1.0),
    "Clip": (lambda x: np.clip(x, 0, 1), 1.0),
    "Sign": (np.sign, 0.0),
    "Heaviside": (lambda x: np.heaviside(x, 0.5), 0.0),
    "Floor": (np.floor, 2.0),
    "Ceil": (np.ceil, 0.0),
    "Trunc": (np.trunc, -1.0),
    "Fraction": (lambda x: np.modf(x)[0], 3.0),
    "Rint": (np.rint, 2.5),
    "Round": (lambda x: np.round(x, 1), 0.25),
    "Remainder": (lambda x: x % 2, 4.0),
    "FloorDivide": (lambda x: x // 2, 4.0),
    "Fmod": (lambda x: np.fmod(x, 2), 4.0),
}


@pytest.mark.parametrize("op_name", KINKS)
def test_a_kink_is_marked_only_exactly_on_it(op_name):
    def kink_at(value):
        tape, y, xs = recorded(f, np.float32([0.37, value]))
        return next(step.kink for step in tape.steps(y, xs) if step.operation.op_name == op_name)

    assert op_name in OPS
    f, on = ON_A_KINK[op_name]
    assert re.match(r"(1 element|2 elements) \(first at \[1\b.* exactly on", kink_at(on))
    assert kink_at(on + 1e-3) is None


def evaluated(step, contribution):
    """The value of the formula that a step prints, or None if it prints words instead."""
    record = step.operation
    rule = gt.registry.lookup(record.op_name)
    expression = formulas.formula(record, rule, contribution.position)
    if expression is None:
        return None
    row = getattr(rule.backward, "formulas", [])
    scope = {"np": np}
    for formula in filter(None, row):
        scope |= formula.__globals__ | {formula.__name__: formula}
        cells = [cell.cell_contents for cell in formula.__closure__ or ()]
        scope |= dict(zip(formula.__code__.co_freevars, cells, strict=True))
    arrays = [x.array.item() if x.is_literal else x.array for x in record.inputs]
    scope |= dict(zip("xyz", arrays, strict=False), out=record.outputs[0].array, grad=step.upstream)
    return eval(expression, scope)


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES.keys())
def test_every_op_steps_to_its_gradient_by_the_formulas_shown(sample):
    f, values = of_floats(sample)
    tape, ys, xs = recorded(lambda *xs: [gt.array(y) for y in f(*xs)], *values)
    seeds = random_like(ys)
    steps = tape.steps(ys, xs, seeds)
    assert str(tape) and str(steps)
    want = gt.vjp(f, *values)[1](seeds)
    assert_close(last_totals(steps.all, xs), list(want), rtol=1e-6)
    for step in steps:
        for each in step.contributions:
            if (value := evaluated(step, each)) is not None:
                assert_close(value, each.value if each.raw is None else each.raw, rtol=1e-6)


@quick(25)
@given(programs())
def test_random_programs_end_in_exactly_the_tapes_gradient(program):
    tape, y, xs = recorded(lambda *xs: gt.array(program.loss(np, *xs)), *program.args, debug=False)
    steps = tape.steps(y, xs)
    want = tape.gradient(y, xs)
    for got, gradient, total in zip(steps.gradients, want, last_totals(steps, xs), strict=True):
        assert (got is None) == (gradient is None)
        if gradient is not None:
            np.testing.assert_array_equal(got, gradient)
            np.testing.assert_allclose(total, gradient, atol=1e-12)
