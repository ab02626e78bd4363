"""A loop that looks at its results before `gradient` still runs both passes as one program."""

import gc
import weakref

import numpy as np
import pytest
import replays
from replays import assert_matches, eagerly
from support import interrupted

import gradtape as gt
from gradtape.ops.deferred import Deferred

pytestmark = pytest.mark.usefixtures("back_end")
WARM = replays.WARM[True]


def recorded(n, inside=lambda loss: None):
    x = gt.Variable([1.0, n])
    with gt.GradientTape() as tape:
        squares = x * x
        loss = squares.sum()
        inside(loss)
    return tape, x, squares, loss


LOOKS = {
    "item": lambda squares, loss: loss.item(),
    "float": lambda squares, loss: float(loss),
    "format": lambda squares, loss: float(f"{loss:.1f}"),
    "repr": lambda squares, loss: float(repr(loss).removeprefix("Tensor(").split(",")[0]),
    "ops": lambda squares, loss: (0 + -loss * -1).item() if np.isfinite(loss) else None,
    "two results": lambda squares, loss: 2 * float(np.sum(squares)) - float(loss),
    "variable": lambda squares, loss: gt.Variable(0.0).assign_add(loss).item(),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS.keys())
def test_one_run_serves_the_look_and_the_gradient(look, runs):
    for n in range(1, WARM + 4):
        tape, x, squares, loss = recorded(n)
        assert look(squares, loss) == 1 + n * n
        assert tape.gradient(loss, x).tolist() == [2, 2 * n]
        assert type(loss) is gt.Tensor and loss == 1 + n * n
    assert runs == [True] * 3


def test_the_block_may_end_with_a_condition(runs):
    verdicts = []
    for n in range(WARM + 3):
        tape, x, _, loss = recorded(n, lambda loss: verdicts.append(bool(loss > 20)))
        assert tape.gradient(loss, x).tolist() == [2, 2 * n]
    assert verdicts == [1 + n * n > 20 for n in range(WARM + 3)]
    assert runs == [True] * 3


ENDINGS = {
    "another target": lambda tape, x, squares, loss: tape.gradient(squares, x),
    "a seed": lambda tape, x, squares, loss: tape.gradient(loss, x, loss.item()),
    "another source": lambda tape, x, squares, loss: tape.gradient(loss, squares),
    "an assignment": lambda tape, x, squares, loss: tape.gradient(loss, x.assign([5.0, 6])),
    "a jacobian": lambda tape, x, squares, loss: tape.jacobian(squares, x),
    "nothing": lambda tape, x, squares, loss: squares,
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS.keys())
def test_a_loop_may_end_otherwise_than_was_guessed(ending, runs):
    def step(n, ending):
        tape, x, squares, loss = recorded(n)
        return loss.item(), ending(tape, x, squares, loss), loss

    for n in range(WARM + 1):
        step(n, lambda tape, x, squares, loss: tape.gradient(loss, x))
    assert runs == [True]
    for n in range(WARM + 1):
        assert_matches(step(n, ending), eagerly(step, n, ending))


def test_a_value_that_was_seen_never_changes(runs):
    values = np.random.default_rng(0).normal(size=(WARM + 6, 99))
    for n, row in enumerate(values):
        x = gt.Variable(row)
        with gt.GradientTape() as tape:
            y = np.tanh(np.exp(x) * x + x)
        seen = y.numpy()
        tape.gradient(y, x if n <= WARM else [x, x])
        np.testing.assert_array_equal(y, seen)


def test_each_of_two_gradients_may_be_applied_before_the_next_is_asked_for(runs):
    def train():
        a, b, optimizer = gt.Variable(1.0), gt.Variable(2.0), gt.optim.SGD(0.125)
        for _ in range(WARM + 3):
            with gt.GradientTape() as first, gt.GradientTape() as second:
                gain = a * b
                loss = -gain
            optimizer.apply_gradients([(first.gradient(gain, a), a)])
            was_deferred.append(type(loss) is Deferred)
            optimizer.apply_gradients([(second.gradient(loss, b), b)])
        return a, b

    was_deferred = []
    found = train()
    assert was_deferred[-1]
    assert_matches(found, eagerly(train), ulps=4)


def test_an_interrupted_look_leaves_the_step_whole(runs):
    for n in range(30):
        tape, x, _, loss = recorded(n)
        interrupted(loss.item, n)
        assert (loss.item(), tape.gradient(loss, x).tolist()) == (1 + n * n, [2, 2 * n])


def test_a_step_that_is_skipped_keeps_nothing_alive(runs):
    gc.disable()
    try:
        for n in range(WARM + 2):
            tape, x, squares, loss = recorded(n)
            if loss.item() <= 1 + WARM**2:
                tape.gradient(loss, x)
        value = weakref.ref(x._value)
        del tape, x, squares, loss
        assert value() is None
    finally:
        gc.enable()
