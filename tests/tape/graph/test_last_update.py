"""A compiled step updates a large model in place, and nobody can tell but by its memory."""

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape.optim import optimizers

pytestmark = pytest.mark.usefixtures("back_end")


@pytest.fixture(autouse=True)
def _every_model_is_large(monkeypatch):
    monkeypatch.setattr(optimizers, "_SMALL_MODEL", 0)


def address(variable):
    return variable._value.ctypes.data


AFTERWARDS = {
    "nothing": (lambda w, other, update: None, True),
    "another variable": (lambda w, other, update: other.assign_add(1.0) is None, True),
    "the new weights": (lambda w, other, update: w * 1, False),
    "an average of them": (lambda w, other, update: other.assign(np.mean(w)) is None, False),
    "a constraint": (lambda w, other, update: w.assign(np.clip(w, 0, 1)) is None, False),
    "a second update": (lambda w, other, update: update(), False),
}


@pytest.mark.parametrize(("afterwards", "in_place"), AFTERWARDS.values(), ids=AFTERWARDS.keys())
def test_a_compiled_run_follows_an_eager_one(afterwards, in_place):
    def run(decorate):
        w, other, optimizer = gt.Variable([1.0, -2, 3]), gt.Variable(0.0), gt.optim.Adam(0.1)

        @decorate
        def step(x):
            def update():
                with gt.GradientTape() as tape:
                    loss = np.sum(np.sin(w * x))
                optimizer.apply_gradients([(tape.gradient(loss, w), w)], max_norm=2.0)

            update()
            return afterwards(w, other, update)

        seen, addresses = [], []
        for n in range(7):
            step(gt.constant([1.0, n, 2]))
            seen.append([w.numpy(), other.numpy(), optimizer.step.numpy()])
            addresses.append(address(w))
        return step, seen, addresses

    step, seen, addresses = run(gt.function)
    assert_close(seen, run(lambda f: f)[1], rtol=1e-12)
    assert step.replays == 5, step.explain()
    assert (addresses[-1] == addresses[-2]) == in_place


def test_old_values_and_failed_calls_are_left_alone():
    w, optimizer = gt.Variable([1.0, 2, 3]), gt.optim.SGD(0.5)

    @gt.function
    def step(i):
        before = w.read_value()
        with gt.GradientTape() as tape:
            loss = np.sum(w[i])
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])
        return before

    kept = [step(np.array([0])) for _ in range(4)]
    with pytest.raises(IndexError):
        step(np.array([3]))
    assert step.replays == 3 and [x[0] for x in kept] == [1, 0.5, 0, -0.5]
    assert w.tolist() == [-1, 2, 3] and optimizer.step == 4


def test_an_outer_call_that_fails_takes_the_update_back():
    w, optimizer, log = gt.Variable([1.0, 2], dtype=np.float32), gt.optim.SGD(0.5), []
    step = gt.function(lambda: optimizer.apply_gradients([(w * 1, w)]))

    @gt.function
    def outer():
        log.append(step())  # which keeps this one eager
        assert len(log) <= 5

    step()
    for _ in range(5):
        outer()
    with pytest.raises(AssertionError):
        outer()
    assert step.replays and w.tolist() == [1 / 64, 2 / 64] and w.dtype == np.float32
