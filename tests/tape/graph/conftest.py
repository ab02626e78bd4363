import pytest
from replays import hot_runs

import gradtape as gt
from gradtape.graph.native import runner


@pytest.fixture(params=[False, True], ids=["numpy", "native"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(gt.config, "native", request.param)
    monkeypatch.setattr(runner, "_pays", lambda *_: True)  # even for graphs that suit NumPy better
    return request.param


@pytest.fixture
def runs():
    with hot_runs(deferring=True) as runs:
        yield runs
