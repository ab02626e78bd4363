import pytest

import gradtape as gt
from gradtape.graph.hot import hot_tapes


@pytest.fixture(params=[False, True], ids=["numpy", "native"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(gt.config, "native", request.param)
    hot_tapes.clear()
    yield request.param
    hot_tapes.clear()
