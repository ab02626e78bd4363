"""Large elementwise kernels, which run block by block on several threads."""

import multiprocessing
import os
import sys
import threading
import warnings

import numpy as np
import pytest
from scipy import special

import gradtape as gt
from gradtape.ops import threads
from gradtape.ops.blocks import blockwise, filled, pooled

RNG = np.random.default_rng(0)
WIDE = RNG.uniform(0.5, 2, (201, 403))
OPERANDS = {
    "compact": (WIDE, WIDE + 1),
    "number": (WIDE.astype(np.float32), 1.5),
    "transposed": (WIDE.T, WIDE.T[::-1]),
    "row": (WIDE, WIDE[0]),
    "column": (WIDE[:, :1], WIDE),
    "outer": (WIDE[:, :1], WIDE[0]),
    "few rows": (WIDE.reshape(3, 1, -1), WIDE[:2, :1]),
    "short axes": (RNG.uniform(1, 2, (5,) * 7), WIDE[:5, :5, None]),
    "empty": (WIDE, np.ones((0, 1, 1))),
}


@pytest.fixture(autouse=True)
def always_share(monkeypatch):
    monkeypatch.setattr(threads, "_WORTH_A_HELPER", 1e-9)


def on_a_helper(work):
    """Run three pieces, of which the caller's second waits until a helper has tried the third."""
    if threads.cores() == 1:
        pytest.skip("one core has no helpers")
    tried = threading.Event()

    def last():
        try:
            work()
        finally:
            tried.set()

    threads.for_each(lambda piece: piece(), [lambda: None, lambda: tried.wait(10), last])


@pytest.mark.parametrize("name", OPERANDS)
def test_blocks_cover_the_result(name):
    x, y = OPERANDS[name]
    np.testing.assert_array_equal(pooled(np.hypot)(x, y), np.hypot(x, y), strict=True)
    np.testing.assert_array_equal(blockwise(lambda x, y: x * y + x)(x, y), x * y + x, strict=True)


def test_a_helper_works_under_the_callers_errstate():
    seen = []
    with np.errstate(divide="ignore"):
        on_a_helper(lambda: seen.append((threading.current_thread().name, np.geterr()["divide"])))
    assert seen == [("gradtape", "ignore")]


def test_a_helpers_error_reaches_the_caller():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="divide by zero"):
            on_a_helper(lambda: np.log(np.zeros(1)))


def test_errors_that_were_asked_for_are_raised_from_any_block():
    x = gt.constant(np.append(WIDE, 0))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        np.log(x)
    with special.errstate(singular="raise"), pytest.raises(special.SpecialFunctionError):
        special.k0(x)


def test_no_helper_holds_on_to_the_result():
    alone = np.empty(1)
    for _ in range(5):
        result = pooled(np.arctan)(WIDE)
        assert sys.getrefcount(result) == sys.getrefcount(alone)


def test_callers_in_several_threads_each_get_their_own_result():
    results = {}

    def work(n):
        results[n] = [pooled(np.hypot)(WIDE, n) for _ in range(3)]

    callers = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, callers))
    for n in range(4):
        np.testing.assert_array_equal(results[n], [np.hypot(WIDE, n)] * 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_helpers_of_its_own():
    def check():
        names = []
        on_a_helper(lambda: names.append(threading.current_thread().name))
        assert names == ["gradtape"]

    check()
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_large_casts_and_zeros_cover_every_block():
    x = np.arange(2**19 + 3, dtype=np.float32)
    assert np.array_equal(gt.constant(x).astype(complex), x)
    stale = np.ones(x.shape, complex)
    assert not filled(stale, 0).any()


def test_a_large_kernel_runs_while_python_exits(monkeypatch):
    monkeypatch.setattr(sys, "is_finalizing", lambda: True)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("it would never return"))
    monkeypatch.setitem(sys.modules, "queue", None)  # nothing can be imported by then
    monkeypatch.setattr(threads, "helpers", threads.Helpers())
    np.testing.assert_array_equal(pooled(np.hypot)(WIDE, 1), np.hypot(WIDE, 1))


def test_helpers_need_no_permission_to_choose_their_cores(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse, raising=False)
    monkeypatch.setattr(threads.helpers, "_callers_core", -1)
    np.testing.assert_array_equal(pooled(np.hypot)(WIDE, 1), np.hypot(WIDE, 1))
