"""What a replay could not repeat keeps a compiled function eager."""

import contextlib
import datetime
import functools
import gc
import io
import itertools
import os
import random
import sys
import threading
import time

import numpy as np
import pytest
from numpy.random import normal
from support import Plain, Slotted

import gradtape as gt
from gradtape.graph import witness

X = np.array([1.0, 2.0])
COUNT = 0


@pytest.fixture(autouse=True)
def _numpy_back_end(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)


def compiled_with_scale():
    compiled = gt.function(np.sin)
    compiled.scale = 2.0
    return compiled


def counting():
    global COUNT
    COUNT += 1
    return COUNT


def counter_in(holder):
    def draw():
        holder.scale += 1
        return holder.scale

    return draw


def appending(items):
    return lambda: items.append(1) or len(items)


def incrementing(array):
    return lambda: np.add(array, 1, out=array)[0]


def drawing_from(generator):
    return lambda: generator.random()


def memoised(cache):
    generator = cache(lambda: np.random.default_rng(0))
    return lambda: generator().random()


def advancing(iterator):
    return lambda: next(iterator)


def ticking(clock):
    def tick():
        first = clock()
        while clock() == first:
            pass
        return clock() % 10**9

    return tick


NEVER_TWICE = {
    "np.random": lambda: np.random.rand(),
    "imported name": lambda: normal(),
    "Generator": drawing_from(np.random.default_rng(0)),
    "RandomState": drawing_from(np.random.RandomState(0)),
    "bound draw": np.random.default_rng(0).normal,
    "cached Generator": memoised(functools.cache),
    "bounded cache": memoised(functools.lru_cache(2)),
    "new Generator": lambda: np.random.default_rng().random(),
    "random": lambda: random.random(),
    "random.gauss": lambda: random.gauss(0, 1),
    "Random": drawing_from(random.Random(0)),
    "partial": functools.partial(random.random),
    "urandom": lambda: int.from_bytes(os.urandom(6)),
    "clock": ticking(time.perf_counter_ns),
    "partial clock": ticking(functools.partial(time.perf_counter_ns)),
    "datetime": ticking(lambda: datetime.datetime.now().microsecond),
    "global counter": counting,
    "attribute counter": counter_in(Plain()),
    "slot counter": counter_in(Slotted()),
    "counter on a compiled function": counter_in(compiled_with_scale()),
    "append": appending([]),
    "array": incrementing(np.zeros(1)),
    "count": advancing(itertools.count()),
    "bound count": itertools.count().__next__,
    "generator": advancing(n for n in range(99)),
    "list iterator": advancing(iter(list(range(99)))),
}


@pytest.mark.parametrize("draw", NEVER_TWICE.values(), ids=NEVER_TWICE)
def test_nothing_is_frozen(draw):
    f = gt.function(lambda x: x[0] * draw())
    assert len({f(X) for _ in range(12)}) == 12
    assert f.replays == 0
    assert f.traces <= 3
    assert "Staying eager" in f.explain()


def test_print_and_files(capsys, tmp_path):
    path, log = tmp_path / "scale.txt", io.StringIO()
    printing = gt.function(lambda x: print("step") or x)
    writing = gt.function(lambda x: log.write("a") * x)
    readers = [lambda: float(path.read_text()), lambda: np.loadtxt(str(path))]
    readers = [gt.function(lambda x, read=read: x * read()) for read in readers]
    for scale in range(5):
        path.write_text(str(scale))
        printing(X), writing(X)
        assert [read(X)[0] for read in readers] == [scale, scale]
    assert (capsys.readouterr().out, log.getvalue()) == ("step\n" * 5, "aaaaa")
    assert "it calls print" in printing.explain()


@pytest.mark.parametrize("lock", [threading.Lock(), threading.RLock()])
def test_a_lock_is_taken_in_each_call(lock):
    @gt.function
    def f(x):
        with lock:
            return x

    f(X), f(X)
    assert f.replays == 0


def test_seeding_inside_is_repeated():
    ours = gt.function(lambda x: gt.random.seed(0) or x * gt.random.normal())
    assert len({ours(X)[0] for _ in range(4)}) == 1
    numpys, draws = gt.function(lambda x: np.random.seed(0) or x), set()
    for i in range(4):
        numpys(X)
        if i:
            numpys(X)
            draws.add(np.random.rand())
    numpys(X)
    assert draws == {np.random.rand()}


def test_generator_with_a_fixed_seed_is_a_constant():
    f = gt.function(lambda x: x * np.random.default_rng(0).normal(size=2))
    for _ in range(4):
        np.testing.assert_array_equal(f(X), X * np.random.default_rng(0).normal(size=2))


def test_an_assignment_that_once_changed_nothing_is_repeated():
    holder, w = Plain(), gt.Variable(1.0)

    @gt.function
    def reset(x):
        holder.scale, w.trainable = 2.0, True
        return x

    for change in (lambda: setattr(holder, "scale", 5.0), lambda: setattr(w, "trainable", False)):
        reset(X), reset(X)
        change()
        reset(X)
        assert (holder.scale, w.trainable) == (2.0, True)


def test_an_object_that_cannot_be_looked_at():
    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            return 2.0

    proxy = Proxy()
    f = gt.function(lambda x: x * proxy.scale)
    np.testing.assert_array_equal([f(X), f(X)], [2 * X] * 2)
    assert "cannot be watched" in f.explain()


def test_an_interrupt_leaves_the_collector_on():
    """It strikes as each function of the witness begins."""

    def interrupt(frame, *_):
        if frame.f_globals is vars(witness) and next(calls) == nth:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    for nth in itertools.count():
        calls = itertools.count()
        sys.settrace(interrupt)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                gt.function(lambda: None)()
        finally:
            sys.settrace(previous)
        assert gc.isenabled() and sys.getprofile() is None
        if next(calls) <= nth:
            break
    assert nth > 2


def test_a_caught_failure_of_an_inner_function_assigns_nothing():
    v = gt.Variable(0.0)

    @gt.function
    def inner():
        v.assign_add(10.0)
        raise KeyError

    @gt.function
    def outer(fails):
        v.assign_add(1.0)
        try:
            inner()
        except KeyError:
            if fails:
                raise

    for _ in range(3):
        outer(False)
    with pytest.raises(KeyError):
        outer(True)
    assert v == 3
