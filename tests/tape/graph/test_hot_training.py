"""What a hot loop compiles besides its backward pass: heavy forward ops, and the optimiser."""

import copy

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape.graph.native.runner import Runner

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(24, 3)), RNG.integers(4, size=24)


def trainer(looks=False):
    w, optimizer = gt.Variable(np.cos(np.arange(12.0)).reshape(3, 4)), gt.optim.Adam(0.05)

    def step(labels=LABELS):
        with gt.GradientTape() as tape:
            loss = gt.nn.cross_entropy(gt.nn.sigmoid(X @ w), labels)
            assert not looks or loss.item() > 0
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    return w, optimizer, step


def trajectory(looks):
    w, optimizer, step = trainer(looks)
    seen = []
    for number in range(20):
        optimizer.learning_rate = 0.05 / (1 + number)
        optimizer.beta1 = 0.9 if number < 16 else 0.5
        step()
        seen.append(w.numpy())
    return seen


# A loop that reads its loss in the block has code for the backward pass, the sigmoid and the loss.
@pytest.mark.parametrize(("looks", "programs"), [(False, 1), (True, 3)])
def test_a_hot_loop_follows_a_cold_one(looks, programs, monkeypatch):
    runners, call = set(), Runner.__call__
    monkeypatch.setattr(Runner, "__call__", lambda self, x: runners.add(self) or call(self, x))
    hot = trajectory(looks)
    assert len(runners) >= programs
    monkeypatch.setattr(gt.config, "hot_tapes", False)
    runners.clear()
    assert_close(hot, trajectory(looks), rtol=1e-12)
    assert not runners


def test_after_a_hot_loop_errors_copies_and_compiled_steps_are_as_before():
    _, optimizer, step = trainer()
    for _ in range(14):
        step()
    with pytest.raises(ValueError, match="label 4"):
        step(LABELS + 1)
    assert copy.deepcopy(optimizer).step.item() == 14
    compiled = gt.function(step)
    for _ in range(3):
        compiled()
    assert compiled.replays == 2, compiled.explain()
