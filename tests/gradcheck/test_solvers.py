"""Exact rules around functions that stop at a tolerance. The rules come from closed forms."""

import sys

import numpy as np
import pytest
from gradient_rules import X, normal
from rule_ops import check_rule
from scipy.integrate import odeint, solve_ivp
from scipy.optimize import brentq
from scipy.sparse.linalg import cg, lsqr

from gradtape.gradcheck.solvers import tightened

RIGHT_AND_WRONG = pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])


def check_cg(size, factor):
    rotation = np.linalg.qr(normal(1, size, size))[0]
    a = rotation * np.linspace(1, 2, size) @ rotation.T
    inverse = np.linalg.inv(a)
    return check_rule(lambda b: cg(a, b)[0], lambda g, b: factor * inverse @ g, normal(2, size))


def decay(rate, start=(1.0, 1.0), **tolerances):
    return solve_ivp(lambda t, y: -rate * y, (0, 2), start, **tolerances).y[:, -1]


def check_decay(factor, **tolerances):
    return check_rule(
        lambda rate: decay(rate, **tolerances),
        lambda g, rate: factor * g * -2 * np.exp(-2 * rate),
        np.array([0.7, 2.0]),
    )


@pytest.mark.parametrize("size", [12, 48])
def test_cg_at_its_default_tolerance(size):
    right, wrong = check_cg(size, 1), check_cg(size, 1.001)
    assert right and "a solver stops" in right.notes[0]
    assert not wrong and "cg stops at rtol=1e-05" in str(wrong)


@RIGHT_AND_WRONG
def test_a_solver_too_loose_to_judge_by_is_tightened(factor, verdict):
    hook = sys.gettrace()
    report = check_decay(factor)
    assert report.verdict == verdict
    assert "solve_ivp stops at rtol=0.001" in report.notes[-1]
    assert sys.gettrace() is hook


def test_least_squares_at_its_default_tolerance():
    scales = np.array([1, 1e-7])  # so it stops before it has found the second unknown
    solve = lambda b: lsqr(np.diag(scales), b)[0]  # noqa: E731
    report = check_rule(solve, lambda g, b: g / scales, np.array([1.0, 1e-7]))
    assert report and "lsqr stops at" in report.notes[-1]


@pytest.mark.parametrize(("factor", "cause"), [(-1, "sign"), (2, "constant factor")])
def test_a_loose_solver_excuses_no_real_mistake(factor, cause):
    assert check_decay(factor).failures[0].cause == cause


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.00001, "fail")])
def test_a_tight_solver_earns_no_wide_allowance(factor, verdict):
    assert check_decay(factor, method="DOP853", rtol=1e-9, atol=1e-12).verdict == verdict


def test_a_rule_that_runs_a_solver_counts_as_linear():
    rate = np.array([0.2])
    assert check_rule(lambda y: decay(rate, y), lambda g, y: decay(rate, g), np.ones(1))


def test_a_tolerance_that_is_no_solvers_excuses_nothing():
    def forward(x, tol=1e-3):
        assert np.allclose(x, x, rtol=tol)
        return np.sin(x)

    assert check_rule(forward, lambda g, x: 1.00001 * g * np.cos(x), X).verdict == "fail"


@RIGHT_AND_WRONG
def test_a_solver_that_states_no_tolerance_shows_by_its_jumps(factor, verdict):
    def grown(start):
        return odeint(lambda y, t: y * (1 - y), start, [0, 3])[-1]

    def rule(g, start):
        return factor * g * np.exp(3) / (1 + start * np.expm1(3)) ** 2

    report = check_rule(grown, rule, np.array([0.6, 0.9]))
    assert report.verdict == verdict
    assert verdict == "fail" or "a solver stops" in report.notes[0]


@RIGHT_AND_WRONG
def test_a_root_finder(factor, verdict):
    def root(a):
        return np.array([brentq(lambda y, v=v: y**3 + y - v, -50, 50, xtol=1e-6) for v in a])

    a = np.random.default_rng(0).normal(size=4)
    report = check_rule(root, lambda g, a: factor * g / (3 * root(a) ** 2 + 1), a)
    assert report.verdict == verdict


def test_a_coverage_tool_hears_a_return_for_each_call():
    def count(frame, event, _):
        if event in frames:
            frames[event].append(frame)
        return count

    frames, hook = {"call": [], "return": []}, sys.gettrace()
    sys.settrace(count)
    try:
        tightened(lambda: brentq(np.sin, 3, 4))
    finally:
        sys.settrace(hook)
    assert frames["call"] and frames["call"] == frames["return"][::-1]
