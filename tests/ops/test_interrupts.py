"""Ctrl-C, wherever it strikes, leaves no listener open and no update half made."""

import itertools
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import interrupted

import gradtape as gt
from gradtape.ops.listeners import OPEN, current

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("transform", [gt.grad, gt.hessian, lambda f: gt.vmap(gt.grad(f))])
@pytest.mark.parametrize(("where", "event"), [("__exit__", "call"), ("backward", "c_return")])
def test_an_interrupted_exit_leaves_nobody_listening(transform, where, event):
    f, errstate = transform(lambda x: np.sum(x * x)), np.geterr()
    for calls in itertools.count():
        if not interrupted(lambda: f(np.ones(2)), calls, where, event):
            break
        assert not (OPEN or current().active() or current().in_rule)
        assert np.geterr() == errstate
    assert calls


def test_an_optimiser_step_is_all_or_nothing():
    variables, optimizer = [gt.Variable(0.0), gt.Variable(0.0)], gt.optim.SGD(1.0)
    for calls in itertools.count(step=5):
        if not interrupted(lambda: optimizer.apply_gradients((-1.0, x) for x in variables), calls):
            break
        assert variables[0] == variables[1] == optimizer.step
    assert calls > 20


def test_a_step_that_overflows_changes_nothing():
    first, second = gt.Variable(0.0), gt.Variable(1e308)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        gt.optim.SGD(1.0).apply_gradients([(1.0, first), (-1e308, second)])
    assert first == 0


def test_steps_from_several_threads_lose_no_update():
    class Yielding(gt.optim.SGD):
        def update(self, *args):
            result = super().update(*args)
            time.sleep(1e-4)
            return result

    v, optimizer = gt.Variable(0.0), Yielding(1.0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: optimizer.apply_gradients([(-1.0, v)]), range(20)))
    assert v == optimizer.step == 20


def test_an_interrupted_load_is_all_or_nothing(tmp_path):
    a, b, optimizer = gt.Variable(1.0), gt.Variable(1.0), gt.optim.SGD(1.0)
    gt.save(tmp_path / "run", a=a, b=b, optimizer=optimizer)
    a.assign(2.0), b.assign(2.0)
    optimizer.learning_rate = 2.0
    assert interrupted(
        lambda: gt.load(tmp_path / "run", a=a, b=b, optimizer=optimizer), 1, "_as_snapshot"
    )
    assert a == b == optimizer.learning_rate == 2


def test_an_interrupted_replay_holds_no_lock():
    a, b = gt.Variable(0.0), gt.Variable(0.0)
    step = gt.function(lambda: [a.assign_add(1), b.assign_add(1)][:0])
    step()
    for calls in itertools.count():
        if not interrupted(step, calls, event="c_return"):
            break
        assert a == b
        assert not (a._lock._is_owned() or b._lock._is_owned())
    assert step.replays


DYING_TENSOR = """
import _thread, signal, gradtape as gt

signal.signal(signal.SIGINT, signal.default_int_handler)

class Press:
    __del__ = staticmethod(_thread.interrupt_main)

class Faulty:
    def __del__(self):
        raise OSError("still reported")

Faulty()
try:
    both = gt.constant(1.0), gt.constant(2.0), Press()  # a tuple frees its items from the last
    del both
    for _ in range(3):
        pass
except KeyboardInterrupt:
    print("stopped")
"""


def test_an_interrupt_while_a_tensor_is_freed_reaches_the_program():
    job = subprocess.run([sys.executable, "-c", DYING_TENSOR], capture_output=True, text=True)
    assert job.stdout == "stopped\n"
    assert "still reported" in job.stderr and "KeyboardInterrupt" not in job.stderr
