"""The forward ops and updates of a hot loop run as machine code, with the same results."""

import numpy as np
import pytest
from replays import assert_matches, eagerly, hot_runs, whole_numbers, with_gradients
from rough_programs import SMALL, RoughProgram

import gradtape as gt
from gradtape.graph import hot_ops


@pytest.fixture(autouse=True)
def _every_op_is_heavy(monkeypatch):
    monkeypatch.setattr(hot_ops, "_is_heavy", lambda op, values: True)
    with hot_runs():
        yield


def is_compiled(op_name=None):
    forms = hot_ops.hot_ops._forms.items()
    return any(form.kernel and op_name in (None, key[0].name) for key, form in forms)


def heat(f, *args):
    for _ in range(6):
        f(*args)
        gt.grad(np.sin)(1.0)


def check_hot_program(program):
    step = with_gradients(program.function)
    *arrays, _ = program.arguments()
    with np.errstate(all="ignore"):
        heat(program.function, *map(gt.constant, arrays), 2.0)
        for *values, number in [(*arrays, 3.0), program.arguments()]:
            got = step(*map(gt.constant, values), number)
            assert_matches(got, eagerly(step, *values, number), ulps=256, floor=1)


def test_rough_programs():
    for seed in range(4):
        check_hot_program(RoughProgram(seed, SMALL))
    assert is_compiled()


def test_a_loop_in_forward_mode_is_hot_too():
    x = np.linspace(-2, 2, 2**17)
    for _ in range(12):
        _, tangent = gt.jvp(np.sin, (x,), (x,))
    assert is_compiled("Sin")
    np.testing.assert_allclose(tangent, x * np.cos(x), atol=1e-15)


def test_a_bad_label_still_raises():
    logits = gt.constant(np.eye(3))
    heat(gt.nn.cross_entropy, logits, np.arange(3))
    assert is_compiled("CrossEntropy")
    with pytest.raises(ValueError, match="the label 3"):
        gt.nn.cross_entropy(logits, np.arange(1, 4))


def test_an_integer_that_does_not_fit_still_raises():
    x = gt.constant(np.ones(2**14, np.int32))
    heat(lambda: x + 1)
    with pytest.raises(OverflowError):
        x + 2**40


def test_numpy_raises_for_a_user_who_hunts_a_nan():
    x = gt.constant(np.ones(2**14))
    heat(np.log, x)
    assert is_compiled("Log")
    with np.errstate(invalid="raise"), pytest.raises(FloatingPointError):
        np.log(-x)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop"])
def test_training_follows_the_same_path(name):
    def train():
        rng = np.random.default_rng(0)
        weights = [gt.Variable(rng.normal(size=shape) / 4) for shape in [(5, 9), (9, 9), (9, 3)]]
        optimizer = getattr(gt.optim, name)(0.01)
        for n in range(25):
            optimizer.learning_rate = 0.1 / (n + 10)
            with gt.GradientTape() as tape:
                state = np.zeros((4, 9))
                for x in whole_numbers(rng, (5, 4, 5)):
                    state = np.tanh(x @ weights[0] + state @ weights[1])
                loss = gt.nn.cross_entropy(state @ weights[2], rng.integers(3, size=4))
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return weights

    assert_matches(train(), eagerly(train), ulps=1000)
    assert is_compiled()


@pytest.mark.parametrize(
    ("layer", "op_name"),
    [
        (lambda: gt.nn.LayerNorm(4), "ScaleAndShift"),
        (lambda: gt.nn.BatchNorm(4), "Standardize"),
        (lambda: gt.nn.Conv2D(4, 3, 2), "Conv2D"),
        (lambda: gt.nn.LSTM(4, 3), "LSTMCell"),
        (lambda: gt.nn.MultiHeadAttention(4, 2), "Softmax"),
    ],
)
def test_layers_get_hot_with_no_tape(layer, op_name, monkeypatch):
    monkeypatch.setattr(hot_ops, "CALLS", 6)
    monkeypatch.setattr(hot_ops, "_ELEMENTS", 0)
    layer, batches = layer(), np.random.default_rng(0).normal(size=(8, 2, 3, 3, 4))
    layer(batches[0])
    assert not is_compiled()
    for x in batches:
        assert_matches(layer(x), eagerly(layer, x), ulps=64, floor=1)
        np.tanh(gt.constant(x))
    assert is_compiled(op_name)
    assert not is_compiled("Tanh")
