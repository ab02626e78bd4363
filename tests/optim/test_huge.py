"""A model so large that its variables are updated one at a time."""

import numpy as np
from support import assert_close

import gradtape as gt
from gradtape.optim import optimizers


def trained():
    variables, optimizer = [gt.Variable(np.ones(n)) for n in (2, 3)], gt.optim.Adam(0.1)
    for _ in range(3):
        optimizer.apply_gradients([(np.sin(v * np.arange(v.size)), v) for v in variables])
    return [*variables, optimizer.step]


def test_it_follows_the_same_path(monkeypatch):
    expected = trained()
    monkeypatch.setattr(optimizers, "_HUGE_MODEL", 0)
    assert_close(trained(), expected, rtol=0)
