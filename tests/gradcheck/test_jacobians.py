import numpy as np
import pytest
from gradient_rules import M, X
from numpy.testing import assert_allclose
from rule_ops import op_with_rule

from gradtape.gradcheck import compute_gradient, numerical_gradient


def test_numerical_gradient_is_of_the_sum_of_the_first_output():
    def f(a, power, b):
        return a**power * np.sin(b), 5 * b

    assert_allclose(numerical_gradient(f, [M, 2, X[:4]], 0), 2 * M * np.sin(X[:4]), rtol=1e-9)
    assert_allclose(
        numerical_gradient(f, [M, 2, X[:4]], 2), (M**2).sum(0) * np.cos(X[:4]), rtol=1e-9
    )


def test_numerical_gradient_works_in_float64_at_any_scale():
    x = np.array([1e-20, 1.0, 1e5], np.float32)
    gradient = numerical_gradient(np.log, [x], 0)
    assert gradient.dtype == np.float64
    assert_allclose(gradient, 1 / x.astype(float), rtol=1e-8)


def test_numerical_gradient_of_complex_numbers_kinks_and_jumps():
    assert_allclose(numerical_gradient(lambda z: z * z, [3 + 4j]), 6 - 8j)
    assert_allclose(numerical_gradient(lambda x: np.maximum(x, 0), [[0.0, 1.0]]), [0.5, 1])
    assert_allclose(numerical_gradient(np.floor, [[0.5, 1.0]]), [0, np.nan])


def test_numerical_gradient_needs_no_rule():
    assert_allclose(numerical_gradient(lambda x: np.cos(x.numpy()), (X,)), -np.sin(X), rtol=1e-9)


def test_jacobians_have_a_row_for_each_output_and_a_column_for_each_input():
    analytic, numeric = compute_gradient(lambda a, n, x: n * (a @ x), [M, 2, X[:4]])
    for jacobians in (analytic, numeric):
        assert_allclose(jacobians[0], 2 * np.kron(np.eye(3), X[:4]), atol=1e-9)
        assert jacobians[1].shape == (3, 0)
        assert_allclose(jacobians[2], 2 * M, atol=1e-9)


def test_complex_elements_take_two_adjacent_slots():
    for (jacobian,) in compute_gradient(lambda z: z * z, [np.array([3 + 4j])]):
        assert_allclose(jacobian, [[6, -8], [8, 6]])


def test_the_analytic_jacobian_is_the_rules_own():
    (analytic,), (numeric,) = compute_gradient(op_with_rule(np.sin, lambda g, x: g), [X])
    assert_allclose(analytic, np.eye(6))
    assert_allclose(numeric, np.diag(np.cos(X)), atol=1e-9)


def test_bad_calls():
    with pytest.raises(ValueError, match=r"such as \[x\]"):
        compute_gradient(np.sin, X)
    with pytest.raises(IndexError, match="input_index=1"):
        numerical_gradient(np.sin, [X], 1)
    with pytest.raises(TypeError, match="Integers have no gradient"):
        numerical_gradient(np.power, [X, 2], 1)
