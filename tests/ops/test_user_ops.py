"""Ops and gradient rules from outside the library."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from support import new_op, sum_gradient, watching

import gradtape as gt

X = np.array([0.5, 2.0])


def test_a_new_op_has_every_order_of_derivative():
    @gt.register_op("TestSoftplus")
    def softplus(x):
        assert type(x) is np.ndarray
        return np.logaddexp(0, x)

    @gt.register_gradient("TestSoftplus")
    def softplus_gradient(op, grad):
        (x,) = op.inputs
        return grad / (1 + np.exp(-x))

    slope = scipy.special.expit(X)
    assert_allclose(sum_gradient(lambda x: softplus(x=x))(X), slope)
    assert_allclose(sum_gradient(sum_gradient(softplus))(X), slope * (1 - slope))
    assert type(softplus([1.0])) is gt.Tensor


def test_keywords_are_attrs_and_lists_are_flattened():
    def rule(op, grad):
        return [grad * op.attrs["scale"]] * len(op.inputs)

    total = new_op(lambda parts, last, scale: (sum(parts) + last) * scale, rule)
    assert_array_equal(sum_gradient(lambda x: total([x, X, x], x, scale=2))(X), [6, 6])
    with pytest.raises(TypeError, match="keyword scale"):
        new_op(lambda x, *, scale: x * scale)(X, scale=gt.constant(2.0))


@pytest.mark.parametrize(("fill_zeros", "unused"), [(True, [0, 0]), (False, None)])
def test_an_unused_output_gets_zeros_unless_the_rule_opts_out(fill_zeros, unused):
    def rule(op, first, second):
        assert_array_equal(second, unused)
        return first * 2

    pair = new_op(lambda x: (x * 2, x * 3), rule, fill_zeros=fill_zeros)
    assert_array_equal(sum_gradient(lambda x: pair(x)[0])(X), [2, 2])


def test_kernels_and_rules_cannot_write_to_their_arguments():
    with pytest.raises(ValueError, match="read-only"):
        new_op(lambda x: x.__imul__(2))(gt.constant(X))
    for rule in (lambda op, grad: grad.__imul__(2), lambda op, grad: op.outputs[0].__imul__(grad)):
        with pytest.raises(ValueError, match=r"(?s)read-only.*rule of UserOp"):
            sum_gradient(lambda x, rule=rule: new_op(np.exp, rule)(x) * 2)(X)


def test_kernels_and_rules_may_reuse_a_buffer_of_their_own():
    scratch = np.empty(2)
    square = new_op(
        lambda x: np.multiply(x, x, out=scratch),
        lambda op, grad: np.multiply(2 * op.inputs[0], grad, out=scratch),
    )
    value, gradient = gt.value_and_grad(lambda x: np.sum(square(x) + square(3 * x)))(X)
    assert value == 10 * X @ X
    assert_array_equal(gradient, 20 * X)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda op, grad: (grad, grad), ValueError, "2 values for 1 inputs"),
        (lambda op, grad: grad.sum(), ValueError, r"shape \(\) for input 0"),
        (lambda op, grad: grad * np.ones((3, 1)), ValueError, r"shape \(3, 2\)"),
        (lambda op, grad: grad.astype(int), TypeError, "int64"),
        (lambda op, grad: grad.astype(np.float32), TypeError, "float32"),
        (lambda op, grad: "grad", TypeError, "str"),
    ],
)
@pytest.mark.parametrize("order", [1, 2])
def test_what_a_rule_returns_is_checked_in_the_name_of_its_op(rule, error, message, order):
    op = f = new_op(np.exp, rule)
    for _ in range(order):
        f = sum_gradient(f)
    with pytest.raises(error, match=f"{op.op.name} .*{message}"):
        f(X)


def test_broadcasting_is_undone_only_for_an_elementwise_op():
    def rule(op, grad):
        return grad, grad

    assert sum_gradient(lambda x: new_op(np.add, rule, kind="elementwise")(x, X))(1.0) == 2
    with pytest.raises(ValueError, match='kind="elementwise"'):
        sum_gradient(lambda x: new_op(np.add, rule)(x, X))(1.0)


@pytest.mark.parametrize("read", [np.exp, lambda x: 1 - x, lambda x: x != 0, lambda x: x[0], bool])
def test_reading_a_value_that_was_not_saved_raises(read):
    op = new_op(np.exp, lambda op, grad: grad * read(op.inputs[0]), saves="outputs")
    with pytest.raises(TypeError, match="not saved"):
        sum_gradient(op)(X)


def filled_in(x):
    slopes = np.empty(x.shape)
    slopes[:] = np.cos(x)
    return slopes


@pytest.mark.parametrize(
    "cosine",
    [
        lambda x: np.cos(np.asarray(x)),
        lambda x: np.array([math.cos(each) for each in x]),
        lambda x: np.cos(x.tolist()),
        lambda x: np.array([np.cos(x.item(i)) for i in range(len(x))]),
        filled_in,
    ],
)
def test_a_rule_that_needs_arrays_works_at_first_order_and_then_raises(cosine):
    sine = new_op(np.sin, lambda op, grad: grad * cosine(op.inputs[0]))
    with watching(X, 3.0, persistent=True) as (outer, x, weight):
        slope = sum_gradient(sine)(x)
        weighted = weight * slope
    assert_allclose(slope, np.cos(X))
    assert_allclose(outer.gradient(weighted, weight), np.cos(X).sum())
    with pytest.raises(LookupError, match=f"{sine.op.name}'s gradient rule"):
        outer.gradient(slope, x)


def test_a_rule_may_take_derivatives_of_its_own():
    second = sum_gradient(sum_gradient(lambda x: x**4 / 4))
    cube = new_op(lambda x: x**3, lambda op, grad: grad * second(op.inputs[0]))
    assert_allclose(sum_gradient(cube)(X), 3 * X**2)
    assert_allclose(sum_gradient(sum_gradient(cube))(X), 6 * X)


def test_a_kernel_cannot_hide_a_tracked_tensor_in_its_closure():
    with watching(X) as (_, x), pytest.raises(TypeError, match="tracking"):
        new_op(lambda a: a * x)(x)


def test_bad_definitions_are_refused():
    with pytest.raises(ValueError, match="exists already"):
        gt.register_op("Add", np.add)
    with pytest.raises(ValueError, match="kind='pointwise'"):
        gt.register_op("Unused", np.add, kind="pointwise")
    with pytest.raises(TypeError, match=r'register_op\("Name"\)'):
        gt.register_op(np.add)
    with pytest.raises(TypeError, match="result of UserOp"):
        new_op(lambda x: None)(X)
