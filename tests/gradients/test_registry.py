"""The registry of gradient rules."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import new_op, sum_gradient, watching

import gradtape as gt


def sevenfold(op, grad):
    return grad * 7


def test_a_second_registration_raises_and_the_first_stays():
    with pytest.raises(KeyError, match="override"):
        gt.register_gradient("Sin")(sevenfold)
    assert gt.grad(np.sin)(0.0) == 1


def test_overrides_nest_and_end_with_their_block():
    slope = gt.grad(np.sin)
    with pytest.raises(ZeroDivisionError), gt.registry.override("Sin", sevenfold):
        with gt.registry.override("Sin", None):
            assert slope(0.0) == 0
        assert slope(0.0) == 7
        raise ZeroDivisionError
    assert slope(0.0) == 1
    with pytest.raises(LookupError, match="list_ops"), gt.registry.override("sin", sevenfold):
        pass


def test_an_override_gets_the_values_that_the_usual_rule_would_not_keep():
    x = np.linspace(0, 1, 1000)
    with gt.registry.override("Negative", lambda op, grad: grad * op.inputs[0]):
        assert_array_equal(sum_gradient(np.negative)(x), x)


def test_a_rule_may_be_registered_after_the_forward_pass():
    op = new_op(np.exp)
    with watching(np.zeros(1000)) as (tape, x):
        y = op(x)
    gt.register_gradient(op.op.name)(lambda op, grad: grad * op.outputs[0])
    assert_array_equal(tape.gradient(y, x), np.ones(1000))


def test_list_ops_is_sorted_and_tells_missing_from_not_differentiable():
    op = new_op(np.exp, kind="elementwise")
    name = op.op.name
    assert (name, "elementwise", "missing") in gt.list_ops()
    gt.registry.not_differentiable(name)
    rows = gt.list_ops()
    assert rows == sorted(rows)
    assert (name, "elementwise", "not differentiable") in rows
    assert {("MatMul", "multilinear", "rule"), ("Less", "elementwise", "not differentiable")} < {
        *rows
    }
    assert gt.grad(lambda x: op(x) * x)(0.0) == 1


@pytest.mark.parametrize("saves", ["inputs", "others", (1,), [1], {0: [1], 1: [0]}])
def test_each_way_of_saying_what_a_rule_reads(saves):
    scale = new_op(np.multiply, lambda op, grad: (grad * op.inputs[1], None), saves=saves)
    assert gt.grad(scale)(1.0, np.array(3.0)) == 3


def test_bad_registrations_are_refused():
    for saves in ("input", 0, None):
        with pytest.raises(ValueError, match="saves="):
            gt.register_gradient("Unused", saves=saves)(sevenfold)
    with pytest.raises(TypeError, match="must be a function"):
        gt.register_gradient("Unused")(7)
    with pytest.raises(TypeError, match="name of an op"):
        gt.register_gradient(sevenfold)
    assert "Unused" not in gt.registry
