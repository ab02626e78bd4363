"""Hard gradients and random programs, through both back ends and through a hot tape."""

import numpy as np
import pytest
from hard_cases import HARD_CASES
from hypothesis import given
from programs import programs, quick
from replays import WARM, assert_matches, eagerly, hot_runs, replayed, with_gradients
from rough_programs import LARGE, SMALL, RoughProgram
from support import assert_close

import gradtape as gt


@pytest.mark.parametrize("case", HARD_CASES.values(), ids=HARD_CASES.keys())
def test_hard_case(case, back_end):
    case.gradient(case.point)  # which may import SciPy, and no graph can repeat that
    case.check(replayed(case.gradient, case.point))
    for deferring in (False, True):
        with hot_runs(deferring=deferring) as runs:
            for _ in range(WARM[deferring] + 1):
                case.check(case.gradient(case.point))
        assert runs == [True]


@quick(25)
@given(program=programs())
def test_program_replays_on_other_values(program, back_end):
    f = gt.value_and_grad(lambda xs: program.loss(np, *xs))
    nearby = [np.asarray(x * 1.0001) for x in program.args]
    want = eagerly(f, list(map(gt.constant, program.args)))
    assert_close(replayed(f, list(program.args), traced_on=[nearby]), want)
    for deferring in (False, True):
        with hot_runs(deferring=deferring) as runs:
            for _ in range(WARM[deferring]):
                f(nearby)
            assert_close(f(list(program.args)), want)
        assert runs == [True]


def check_rough_program(program):
    step = with_gradients(program.function)
    compiled = gt.function(step)
    # A NaN in a gradient takes another graph, so the same values come twice at the end.
    calls = [program.arguments() for _ in range(4)]
    for arguments in [*calls, calls[-1]]:
        with np.errstate(all="ignore"):
            assert_matches(compiled(*arguments), eagerly(step, *arguments), ulps=256, floor=1)
    assert compiled.replays, compiled.explain()

    with hot_runs() as runs, np.errstate(all="ignore"):
        for *arrays, number in [calls[0], calls[1], calls[1], calls[2]]:
            got = step(*map(gt.constant, arrays), number)
            assert_matches(got, eagerly(step, *arrays, number), ulps=256, floor=1)
    assert runs[:1] == [True] or all(gradient is None for gradient in got[1])

    with hot_runs(deferring=True), np.errstate(all="ignore"):
        for *arrays, number in [calls[0]] * 3 + [calls[1], calls[1], calls[2]]:
            got = step(*map(gt.constant, arrays), number)
            assert_matches(got, eagerly(step, *arrays, number), ulps=256, floor=1)


@pytest.mark.parametrize("seed", range(20))
def test_small_rough_program(seed, back_end):
    check_rough_program(RoughProgram(seed, SMALL))


@pytest.mark.parametrize("seed", range(5))
def test_large_rough_program(seed, back_end):
    check_rough_program(RoughProgram(seed, LARGE, steps=8))
