"""The corners of deferring: late questions, failures, and idioms that must stay on the script."""

import sys
import warnings
import weakref
from unittest import mock

import numpy as np
import pytest
import replays
from replays import assert_matches, eagerly, hot_runs

import gradtape as gt
from gradtape import nn
from gradtape.ops.deferred import Deferred

WARM = replays.WARM[True]


@pytest.fixture(autouse=True)
def runs():
    with hot_runs(deferring=True) as runs, mock.patch.object(gt.config, "native", False):
        yield runs


def record(f, x):
    with gt.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape, y


def put_off(f, x):
    """A closed tape and its result, whose ops have not run."""
    for _ in range(WARM + 1):
        tape, y = record(f, x)
        tape.gradient(y, x)
    tape, y = record(f, x)
    assert type(y) is Deferred
    return tape, y


def test_an_accumulator_knows_that_it_missed_a_pass_which_was_put_off():
    x = gt.constant(2.0)
    tape, y = put_off(lambda x: np.sin(x) * x, x)
    with gt.ForwardAccumulator(x, 1.0) as accumulator:
        slope = tape.gradient(y, x)
    with pytest.raises(LookupError, match="missed"):
        accumulator.jvp(slope)


def test_an_override_inside_the_block_gets_the_values_that_it_reads():
    def f(x, is_overridden):
        if not is_overridden:
            return np.exp(x)
        with gt.registry.override("Exp", rule):
            return np.exp(x)

    def rule(op, grad):
        return grad * op.inputs[0]

    x = gt.constant(np.full(5000, 2.0))
    put_off(lambda x: f(x, False), x)
    tape, y = record(lambda x: f(x, True), x)
    with gt.registry.override("Exp", rule):
        assert np.all(tape.gradient(y, x) == 2)


def test_a_printed_tape_shows_its_small_values():
    tape, _y = put_off(lambda x: np.exp(x * 3) + 1, gt.constant(0.5))
    assert "1.5" in str(tape) and "not kept" not in str(tape)


def test_asarray_gives_the_same_tensor():
    _, y = put_off(np.sin, gt.constant(1.0))
    assert gt.asarray(y) is y


def test_a_refused_source_leaves_the_tape_usable():
    x, kept = gt.constant(0.0), []
    tape, y = put_off(lambda x: kept.append(gt.stop_gradient(np.cos(x))) or kept[-1] * x, x)
    with pytest.raises(ValueError, match=r"cannot use sources\[1\]"):
        tape.gradient(y, [x, kept[-1]])
    assert tape.gradient(y, x) == 1


def test_an_int_that_is_too_large_raises_at_its_line():
    x, factors = gt.constant(1.0), [3]
    put_off(lambda x: x * factors[-1], x)
    factors.append(10**400)
    with pytest.raises(OverflowError):
        record(lambda x: x * factors[-1], x)


def test_a_late_watch_that_is_met_while_learning_does_not_spoil_the_script():
    def step(is_late, has_inner=True):
        x, z = gt.constant(2.0), gt.constant(3.0)
        with gt.GradientTape() as outer:
            outer.watch(x)
            h, slope = np.sin(x), None
            if has_inner:
                with gt.GradientTape() as inner:
                    inner.watch([] if is_late else z)
                    y = np.cos(h) * z
                    inner.watch(z)
                slope = inner.gradient(y, z)
        return outer.gradient(h, x), slope

    for arguments in [(True, False)] * WARM + [(True,), (False,), (True,), (False,)]:
        assert_matches(step(*arguments), eagerly(step, *arguments))


def test_a_target_that_came_from_off_the_script_is_not_learnt():
    w = gt.Variable([1.0, 2])
    for is_off_script in [None] * WARM + [True, False]:
        with gt.GradientTape() as tape:
            y = gt.function(np.sin)(w) if is_off_script else gt.constant([5.0, 6])
            z = np.sum(w) if is_off_script is None else np.max(w)
        slope = tape.gradient(z if is_off_script is None else y, w)
        assert (slope is None) == (is_off_script is False)


def test_a_tensor_of_a_subclass_is_an_input():
    class Batch(gt.Tensor):
        pass

    for n in range(WARM + 3):
        x = gt.constant(1.0)
        tape, y = record(lambda x, n=n: np.sin(x) * 0 + x * Batch(1.0 * n), x)
        assert tape.gradient(y, x) == n


def test_a_trainable_variable_can_be_assigned_and_read_again():
    for _ in range(WARM + 2):
        v, w = gt.Variable(2.0), gt.Variable(0.0)
        with gt.GradientTape() as tape:
            w.assign(v * v)
            y = w * v
        assert tape.gradient(y, [v, w]) == [4, 2]


def test_why_none_names_the_cuts_of_this_step_alone(runs):
    for n in range(WARM + 3):
        v, w = gt.Variable(1.0), gt.Variable(2.0)
        with gt.GradientTape() as tape:
            y = np.sin(w) * (v < np.cos(w))
            y = y * (v.item() if n < WARM else gt.stop_gradient(v).item())
        tape.gradient(y, v)
    why = tape.why_none(y, v)
    assert runs and "Less" in why and "stop_gradient" in why and ".item()" not in why


def test_losses_that_nobody_looks_at_do_not_keep_their_inputs():
    put_off(np.sin, gt.constant([1.0]))
    batches, losses = [], []
    for _ in range(4):
        batches.append(weakref.ref((x := gt.constant([2.0]))._value))
        losses.append(record(np.sin, x)[1])
    assert [batch() is None for batch in batches] == [True, True, True, False]
    assert_matches(losses, [np.sin([2.0])] * 4)


def test_a_warning_that_raises_does_not_lock_a_variable_away():
    mean, x = gt.Variable(0.0, trainable=False), gt.constant(1.0)

    def f(x):
        mean.assign(y := np.sqrt(x))
        return y

    put_off(f, x)
    with warnings.catch_warnings(action="error"):
        tape, y = record(f, x := -x)
        with pytest.raises(RuntimeWarning):
            tape.gradient(y, x)
        assert np.isnan(mean.numpy())


@pytest.mark.parametrize(
    "site", ["Operands.describe", "Program.__init__", "HotTapes.replay", "_call"]
)
def test_a_signal_handler_may_read_a_variable_in_the_midst_of_the_work(site):
    def handler(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == site:
            seen.append(mean.item() == pytest.approx(np.sin(n)))

    mean, seen, hook = gt.Variable(0.0, trainable=False), [], sys.getprofile()
    for n in range(WARM + 2):
        with gt.GradientTape() as tape:
            tape.watch(x := gt.constant(1.0 * n))
            mean.assign(y := np.sin(x))
            sys.setprofile(handler)
            y = y * x
        try:
            slope = tape.gradient(y, x)
        finally:
            sys.setprofile(hook)
        assert slope.item() == pytest.approx(np.sin(n) + n * np.cos(n))
    assert seen and all(seen)


def penalty(model, x):
    score = model(x).mean()
    with gt.GradientTape() as inner:  # it watches variables that the outer tape has read
        inner.watch(x)
        y = model(x)
    return score + np.sum(inner.gradient(y, x, np.ones_like(y)) ** 2)


def curvature(model, x):
    with gt.GradientTape(persistent=True) as inner:
        inner.watch(x)
        slope = inner.gradient(model(x), x)
    return np.sum(inner.gradient(slope, x) ** 2), inner


def paused(model, x):
    with gt.GradientTape() as inner:
        inner.watch(x)
        y = model(x)
        with inner.stop_recording():
            weights = np.exp(y * x)
        y = y * weights
    return np.sum(inner.gradient(y, x) ** 2)


def accuracy(model, x):
    logits, labels = model(x), np.array([0, 1, 1])
    hits = np.where(logits.argmax(1).reshape(-1) == labels, 1, 0).astype(np.int32).sum()
    return logits.std() + hits + (np.argsort(logits)[:, 0] == labels).mean()


IDIOMS = {
    "penalty": penalty,
    "persistent inner tape": curvature,
    "stop_recording": paused,
    "accuracy": accuracy,
    "batch norm twice": lambda model, x: np.sum(model(x) * model(x * x)),
    "labels of ones": lambda model, x: nn.binary_cross_entropy(y := model(x), np.ones_like(y)),
}


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS.keys())
def test_common_idioms_run_as_one_program(idiom, runs):
    def step(x):
        gt.random.seed(0)
        model = nn.Sequential(nn.Dense(2, 2, dtype=float), np.tanh, nn.BatchNorm(2, dtype=float))
        with gt.GradientTape() as tape:
            results = idiom(model, x)
        loss = results[0] if type(results) is tuple else results
        was_deferred.append(type(loss) is Deferred)
        return loss, tape.gradient(loss, model.trainable_variables), model.variables

    was_deferred, x = [], gt.constant([[0.1, 0.5], [0.7, -0.2], [0.3, 0.9]])
    for _ in range(WARM + 1):
        results = step(x)
        results[0].item()
    assert was_deferred[-1] and runs == [True]
    assert_matches(results, eagerly(step, x), ulps=1000, floor=1)
