"""`tape.operations`, `print(tape)`, and the names and lines that a debug tape finds."""

import dataclasses
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import gradtape as gt


def equations(tape):
    return [record.equation for record in tape.operations]


def test_a_debug_tape_names_values_and_knows_their_lines():
    w = gt.Variable([1.0, 2.0])
    data = np.array([3.0, 4.0])
    with gt.GradientTape(debug=True) as tape:
        scaled = w * data
        loss = np.sum(scaled - 1)
    assert equations(tape) == [
        "scaled = Multiply(w, data)",
        "t1 = Subtract(scaled, 1)",
        "loss = Sum(t1, axis=(0,))",
    ]
    first, _, last = tape.operations
    assert (first.number, first.op_name, first.line.text) == (0, "Multiply", "scaled = w * data")
    assert first.line.path == __file__
    assert last.line.number == first.line.number + 1
    assert last.outputs[0].array == loss.numpy() == 9


def test_print_shows_shapes_and_small_values():
    a, big = gt.Variable([1.0, 2.5]), gt.Variable(np.arange(40.0).reshape(20, 2))
    with gt.GradientTape() as tape:
        y = a * big
    rows = [" ".join(line.split()) for line in str(tape).splitlines()]
    assert rows == [
        "GradientTape with 1 record",
        "a (watched) float64[2] [1, 2.5]",
        "big (watched) float64[20, 2] 0 to 39",
        f"#0 y = Multiply(a, big) float64[20, 2] 0 to {y.numpy().max()}",
    ]


def test_only_a_debug_tape_keeps_dead_branches_and_unread_values():
    x = gt.Variable(np.ones(100))
    with gt.GradientTape() as plain, gt.GradientTape(debug=True) as debug:
        np.exp(x)
        y = np.sum(x + 1)
    assert equations(plain) == ["t0 = Add(x, 1)", "y = Sum(t0, axis=(0,))"]
    assert plain.operations[0].outputs[0].array is None
    assert "(not kept)" in str(plain)
    assert [record.op_name for record in debug.operations] == ["Exp", "Add", "Sum"]
    assert debug.operations[1].outputs[0].array.sum() == y.item()


def test_names_come_from_containers_and_from_the_variable():
    @dataclasses.dataclass
    class Model:
        layers: list

    model = Model([{"w": gt.Variable(2.0)}])
    other = gt.Variable(3.0, name="bias")
    with gt.GradientTape(debug=True) as tape:
        model.layers[0]["w"] + other
    assert equations(tape) == ["t0 = Add(model.layers[0]['w'], bias)"]


def test_looking_for_names_runs_none_of_the_users_code():
    class Proxy:
        __dict__ = __class__ = property(lambda self: 1 / 0)

    proxy, x = Proxy(), gt.Variable(1.0)
    with gt.GradientTape(debug=True) as tape:
        np.sin(x)
    assert proxy and equations(tape) == ["t0 = Sin(x)"]


def test_a_name_that_is_bound_again_is_numbered():
    h = gt.Variable(1.0)
    with gt.GradientTape(debug=True) as tape:
        for _ in range(2):
            h = np.sin(h)
    assert equations(tape) == ["h'2 = Sin(h)", "h'3 = Sin(h'2)"]


def test_names_inside_a_function_are_found_and_the_callers_win():
    def layer(inputs):
        hidden = np.exp(inputs)
        return hidden * hidden

    x = gt.Variable(1.0)
    with gt.GradientTape(debug=True) as tape:
        layer(x)
    assert equations(tape) == ["hidden = Exp(x)", "t1 = Multiply(hidden, hidden)"]


def test_a_refilled_array_shows_the_values_that_the_op_saw():
    x, data = gt.Variable([1.0, 1.0]), np.zeros(2)
    with gt.GradientTape(debug=True) as tape:
        x + data
        data[:] = 5
        x + data
    shown = [repr(record.inputs[1]) for record in tape.operations]
    assert shown == ["data = [0, 0]", "data'2 = [5, 5]"]
    with pytest.raises(ValueError, match="read-only"):
        tape.operations[0].inputs[0].array[0] = 2


def test_an_inner_backward_pass_is_ordinary_records():
    x = gt.Variable(0.5)
    with gt.GradientTape(debug=True) as outer:
        with gt.GradientTape() as inner:
            y = np.sin(x)
        slope = inner.gradient(y, x)
    assert equations(outer) == ["y = Sin(x)", "t1 = Cos(x)", "slope = Multiply(1, t1)"]
    assert outer.operations[1].line.text == "slope = inner.gradient(y, x)"
    assert outer.steps(slope, x).gradients.item() == -np.sin(0.5)


def test_a_used_up_tape_says_so_unless_it_is_a_debug_tape():
    x = gt.Variable(2.0)
    with gt.GradientTape() as plain, gt.GradientTape(debug=True) as debug:
        y = x * x
    plain.gradient(y, x), debug.gradient(y, x)
    assert "used up" in str(plain)
    for look in (lambda: plain.operations, plain.to_dot, lambda: plain.steps(y, x)):
        with pytest.raises(RuntimeError, match="used up"):
            look()
    assert debug.steps(y, x).gradients.item() == 4
    with pytest.raises(RuntimeError, match="used up"):
        debug.gradient(y, x)


def test_release_frees_what_a_debug_tape_kept():
    x = gt.Variable(np.ones(3))
    with gt.GradientTape(debug=True) as tape:
        np.exp(x)
    kept = weakref.ref(tape.operations[0].outputs[0].array.base)
    gc.collect()
    assert kept() is not None
    tape.release()
    assert kept() is None


def test_under_vmap_a_tape_lists_the_shapes_of_one_example():
    def f(x):
        with gt.GradientTape(debug=True) as tape:
            tape.watch(x)
            y = np.sin(x)
        assert "#0  y = Sin(x)   float64[2]  (not kept)" in str(tape)
        return y

    gt.vmap(f)(np.ones((3, 2)))


def test_an_empty_tape_prints():
    assert str(gt.GradientTape()) == "GradientTape with 0 records"


def test_an_ordinary_gradient_does_not_load_the_package():
    code = "import sys, gradtape as gt; gt.grad(abs)(1.0); print('gradtape.explain' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
