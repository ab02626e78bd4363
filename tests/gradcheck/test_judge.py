"""Verdicts: never fooled, never a false alarm, and undecided only where differences are."""

import itertools
import tracemalloc

import gradient_rules
import harder_gradient_rules
import numpy as np
import pytest
from gradient_rules import SIGNED, M, X, normal
from rule_ops import check_case, check_rule
from support import NO_WARNINGS

pytestmark = NO_WARNINGS
CASES = gradient_rules.CASES + gradient_rules.CONTRACT_CASES + harder_gradient_rules.CASES


def relu(x):
    return np.maximum(x, 0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_hard_case(case):
    report = check_case(case)
    assert report.verdict == ("pass" if case["correct"] else "fail"), report


@pytest.mark.parametrize(
    ("at_zero", "verdict"),
    [(0, "pass"), (0.3, "pass"), (1, "pass"), (1.01, "fail"), (-0.01, "fail")],
)
def test_any_slope_between_the_sides_of_a_kink_passes(at_zero, verdict):
    x = np.array([-1.0, 0.0, 2.0])
    report = check_rule(relu, lambda g, x: g * np.where(x == 0, at_zero, x > 0), x)
    assert report.verdict == verdict
    assert verdict == "fail" or report.notes[0].startswith("x[1]: on a kink")


@pytest.mark.parametrize("summed", [False, True])
def test_a_crowd_of_kinks_hides_no_fault(summed):
    x = relu(normal(0, 2000))
    forward = (lambda x: relu(x).sum()) if summed else relu
    report = check_rule(forward, lambda g, x: g * (x > 0), x)
    assert report.verdict == "pass"
    assert any("kink" in note for note in report.notes)
    for where in (np.flatnonzero(x > 0)[400], np.flatnonzero(x == 0)[400]):
        slopes = np.where(np.arange(x.size) == where, 1.01, x > 0)
        report = check_rule(forward, lambda g, x, slopes=slopes: g * slopes, x)
        assert report.failures[0].element == (where,)


def test_an_infinite_slope_must_be_reported_as_one():
    x = np.array([0.0, 4.0])
    report = check_rule(np.sqrt, lambda g, x: g * 0.5 / np.sqrt(x), x)
    assert report.verdict == "pass"
    assert "infinite" in report.notes[0]
    report = check_rule(np.sqrt, lambda g, x: g * np.where(x > 0, 0.5 / np.sqrt(x), 0), x)
    assert report.failures[0].cause == "infinite slope"


NOISE = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("forward", "x", "reason"),
    [
        (np.floor, np.array([0.5, 1.0]), "discontinuous"),
        (np.sign, np.where(np.arange(500) == 7, 0.0, normal(0, 500)), "discontinuous"),
        (lambda x: x + 1e-3 * NOISE.normal(size=x.shape), X, "random"),
        (lambda x: x * (NOISE.random(x.shape) > 0.05), X, "random"),
        (lambda x: x + 0.1 * (x * 1e17 % 1e3) / 1e3, X, "noise"),
        (lambda x: 1e16 + x, X, "noise"),
        (np.log, SIGNED, "not finite"),
    ],
)
def test_inconclusive_with_the_reason(forward, x, reason):
    slope = {np.floor: 0, np.sign: 0, np.log: 1 / SIGNED}.get(forward, 1)
    report = check_rule(forward, lambda g, x: g * slope, x)
    assert report.verdict == "inconclusive"
    assert reason in report.reason


def test_a_discontinuity_does_not_excuse_the_other_elements():
    assert check_rule(np.floor, lambda g, x: g, np.array([1.0, 1.5])).verdict == "fail"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_slight_random_noise_is_seen_through(factor, verdict):
    def forward(x):
        return np.sin(x) + 1e-11 * NOISE.normal(size=x.shape)

    assert check_rule(forward, lambda g, x: factor * g * np.cos(x), X).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_masked_logits_are_left_out(factor, verdict):
    x = np.array([0.3, -np.inf, 1.0])
    assert check_rule(np.exp, lambda g, x: factor * g * np.exp(x), x).verdict == verdict


def test_a_rule_that_gives_two_answers():
    calls = itertools.count()
    report = check_rule(np.sin, lambda g, x: g * np.cos(x) * (1 + 1e-4 * (next(calls) % 2)), X)
    assert report.failures[0].cause == "two answers"


def test_a_kernel_that_insists_on_float32():
    def forward(x):
        if x.dtype != np.float32:
            raise TypeError("float32 only")
        return np.sin(x)

    x = X.astype(np.float32)
    assert check_rule(forward, lambda g, x: g * np.cos(x), x).verdict == "pass"
    assert check_rule(forward, lambda g, x: 1.01 * g * np.cos(x), x).verdict == "fail"


def test_empty_inputs_still_have_their_shapes_checked():
    assert check_rule(np.sin, lambda g, x: g * np.cos(x), M[:0]).verdict == "pass"
    assert check_rule(np.sin, lambda g, x: g.T, M[:0]).verdict == "fail"


def test_one_wrong_element_in_100_000_is_found_in_few_calls_and_linear_memory():
    x, calls = normal(0, 100_000), itertools.count()
    slopes = np.cos(x)
    slopes[61_803] *= 1.001

    def forward(x):
        next(calls)
        return np.sin(x)

    tracemalloc.start()
    try:
        report = check_rule(forward, lambda g, x: g * slopes, x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert report.failures[0].element == (61_803,)
    assert next(calls) < 2000
    assert peak < 250 * x.nbytes
