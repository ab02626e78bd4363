"""Every op sample, through both back ends and through a hot tape."""

import pytest
from replays import WARM, hot_runs
from samples import SAMPLES
from support import assert_close, of_floats, random_like

import gradtape as gt
from gradtape.ops import nest


@pytest.fixture(params=SAMPLES.values(), ids=SAMPLES.keys())
def sample(request):
    return request.param


def step_of(sample):
    f, xs = of_floats(sample)

    def step(xs, seeds):
        with gt.GradientTape() as tape:
            tape.watch(xs)
            ys = f(*xs)
        return ys, tape.gradient(ys, xs, seeds, "zero")

    def inputs(number):
        moved = [gt.constant(x * (1 + 1e-4 * number)) for x in xs]
        return moved, list(map(gt.constant, random_like(f(*xs), number)))

    return step, inputs


def assert_same(got, want):
    assert [x.dtype for x in nest.flatten(got)] == [x.dtype for x in nest.flatten(want)]
    for part, expected in zip(got, want, strict=True):
        assert_close(part, expected, rtol=1e-11)


def test_compiled_step_equals_eager(sample, back_end):
    step, inputs = step_of(sample)
    compiled = gt.function(step)
    compiled(*inputs(0))
    assert_same(compiled(*inputs(1)), step(*inputs(1)))
    assert compiled.replays == 1, compiled.explain()


@pytest.mark.parametrize("deferring", [False, True], ids=["backward", "deferring"])
def test_hot_tape_equals_cold(sample, back_end, deferring):
    step, inputs = step_of(sample)
    with hot_runs(deferring=deferring) as runs:
        want = step(*inputs(2))
        for _ in range(WARM[deferring] - 1):
            step(*inputs(1))
        assert_same(step(*inputs(2)), want)
    assert runs == [True]
