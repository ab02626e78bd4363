import pytest

from gradtape.graph.hot import hot_tapes
from gradtape.transforms.postponed import history


@pytest.fixture(autouse=True)
def no_tape_is_hot_yet():
    """What one test has made hot must not decide which code the next one runs."""
    hot_tapes.clear()
    history.clear()
