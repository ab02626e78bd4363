import sys

import numpy as np
import pytest
from rule_ops import op_with_rule

import gradtape as gt
from gradtape.gradcheck import check_op


def test_built_in_ops():
    check_op(np.log, (1e-3, 10), order=2, examples=6)
    check_op(np.divide, (-3, 3), (0.1, 5), examples=10)
    check_op(np.maximum, examples=10)
    check_op(np.max, examples=10)
    check_op(np.floor, examples=10)
    check_op(np.matmul, shapes="(m?,n),(n,k?)->(m?,k?)", dtypes=[complex], examples=4)


def test_one_domain_or_dtype_serves_for_all_inputs():
    check_op(gt.divide, (1, 2), dtypes="float32", examples=2)
    check_op(np.vecdot, (1, 2), shapes="(n),(n)->()", dtypes=float, examples=2)


def smallest_failure(op, *domains, **options):
    with pytest.raises(gt.GradientCheckError) as caught:
        check_op(op, *domains, **options)
    return caught.value.report


def test_a_failure_is_shrunk():
    report = smallest_failure(op_with_rule(np.abs, lambda g, x: g))
    assert report.notes[-1].endswith("[array(-1.)]")


def test_broadcasts_are_drawn():
    add = op_with_rule(lambda a, b: a + b, lambda g, a, b: (g, g))
    assert smallest_failure(add).failures[0].cause == "missing sum over a broadcast axis"


def test_zeros_are_drawn():
    product = op_with_rule(lambda x: np.prod(x), lambda g, x: g * np.prod(x) / x)
    assert smallest_failure(product).failures[0].cause == "not finite"


def test_ties_are_drawn():
    def rule(g, a, b):
        return g * 2 * (a == b) * (a != 0) + g * (a > b), g * (a < b)

    smallest_failure(op_with_rule(lambda a, b: np.maximum(a, b), rule, kind="elementwise"))


def test_empty_inputs_are_drawn():
    double = op_with_rule(lambda x: 2 * x, lambda g, x: 2 * g + 0 * x.max())
    assert "zero-size" in smallest_failure(double).reason


def test_float32_is_drawn():
    def rule(g, x):
        return g * np.exp(x) / (1 + np.exp(x))

    softplus = op_with_rule(lambda x: np.logaddexp(0, x), rule)
    assert "float32" in smallest_failure(softplus, (90, 100)).notes[-1]


def test_a_domain_where_nothing_can_be_told_is_no_pass():
    assert smallest_failure(np.log, (-2, -1), examples=5).verdict == "inconclusive"


def test_bad_calls(monkeypatch):
    with pytest.raises(ValueError, match=r"finite \(low, high\)"):
        check_op(np.sin, (1, 0))
    with pytest.raises(ValueError, match="Give one or 1"):
        check_op(np.sin, (0, 1), (0, 1), shapes="(n)->(n)")
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r"gradtape\[check\]"):
        check_op(np.sin)
