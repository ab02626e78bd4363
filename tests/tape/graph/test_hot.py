"""Hot tapes give what cold ones give, however the tapes of a loop differ."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from replays import assert_matches, eagerly, hot_runs
from support import new_op, watching

import gradtape as gt
from gradtape.graph import hot

pytestmark = pytest.mark.usefixtures("back_end")


def gradient_of(f, seed=None, pick=slice(None)):
    def step(*xs):
        with watching(*xs) as (tape, *xs):
            y = f(*xs)
        return tape.gradient(y, xs[pick], seed)

    return step


def check(step, *args):
    assert_matches(step(*args), eagerly(step, *args), ulps=16)


def late_watch(x, y):
    x, y = gt.constant(x), gt.constant(y)
    with gt.GradientTape() as tape:
        tape.watch(x)
        z = x * y
        tape.watch(y)
        z = z * y
    return tape.gradient(z, [x, y])


def overridden(x, y):
    with gt.registry.override("Sin", lambda op, grad: 3 * grad):
        return gradient_of(lambda x, y: np.sin(x) * y)(x, y)


def times(factor):
    return gradient_of(lambda x, y: np.sin(x * factor) * y)


stretch = new_op(lambda x, by: x * by, lambda op, grad: grad * np.copysign(2, op.attrs["by"]))
A, B = gt.constant([1.0, 2, 3]), gt.constant([4.0, 5, 7])
ALIKE = {
    "axis": [gradient_of(lambda x, y, a=a: np.sum(x, a) * y[0]) for a in (0, 1)],
    "index": [gradient_of(lambda x, y, i=i: x[i] * y) for i in (0, 1, True, slice(0, 1))],
    "index array": [gradient_of(lambda x, y, i=i: x[i] * y[0]) for i in ([0, 0], [1, 2], [1])],
    "mask": [gradient_of(lambda x, y, n=n: np.sum(x[x > n]) * y) for n in (0, 1.2, 9)],
    "exponent": [
        gradient_of(lambda x, y, p=p: x**p * y) for p in (2, 3, 2.0, 0.5, 0, A, A[:1], B[0])
    ],
    "base": [gradient_of(lambda x, y, b=b: b**x * y) for b in (2, 3.0, 0.0)],
    "cast": [gradient_of(lambda x, y, t=t: x.astype(t) ** 2 * y) for t in ("f4", "f2", "c16")],
    "scalar": [times(n) for n in (2, 2.5, True, 1.0, 0.0, np.float32(0.1), 0.1, 2j, 10**20)],
    "number, then arrays": [
        times(n) for n in (2.0, np.ones(3), np.ones((2, 1, 1)), np.ones(1, "c8"))
    ],
    "same tensors": [
        gradient_of(lambda x, y, i=i, j=j: (x, y)[i] * np.sin((x, y)[j]))
        for i, j in itertools.product(range(2), repeat=2)
    ],
    "same constants": [gradient_of(lambda x, y, c=c: x * A + y * c) for c in (A, B)],
    "sources": [
        gradient_of(lambda x, y: x * np.sin(y), pick=part)
        for part in (slice(1), slice(1, 2), slice(None), slice(None, None, -1))
    ],
    "seeds": [
        gradient_of(lambda x, y: x * y, seed) for seed in (None, np.ones((3, 3)), np.eye(3), None)
    ],
    "watch": [gradient_of(lambda x, y: x * y * y), late_watch],
    "override": [gradient_of(lambda x, y: np.sin(x) * y), overridden],
    "user's attr": [
        gradient_of(lambda x, y, n=n: stretch(x, by=n) * y) for n in (1, -1, 0.0, -0.0)
    ],
}


@pytest.mark.parametrize("steps", ALIKE.values(), ids=ALIKE.keys())
def test_tapes_that_differ_slightly_are_not_confused(steps):
    rng = np.random.default_rng(0)
    with hot_runs() as runs, np.errstate(all="ignore"):
        for step in [*steps, *steps[::-1]]:
            for _ in range(4):
                check(step, *rng.uniform(0.5, 2, (2, 3, 3)))
    assert any(runs)


def test_shapes_and_dtypes_are_not_confused():
    rng, step = np.random.default_rng(0), gradient_of(lambda x, y: np.sin(x * y))
    with hot_runs() as runs:
        for shape, dtype in itertools.product([(3, 3), (3,), (3, 1), ()], ["f8", "f4"]):
            for _ in range(3):
                check(step, rng.normal(size=(3, 3)), rng.normal(size=shape).astype(dtype))
    assert runs == [True] * 8


def test_values_and_numbers_are_inputs():
    with hot_runs() as runs:
        for n in range(8):
            data, rows = np.arange(3.0) + n, np.array([n % 3, 0])
            with watching(np.ones(3)) as (tape, x):
                y = np.sum(x * data) * float(n) + np.sum(x[rows]) / (n + 1)
            want = data * n + np.bincount(rows, minlength=3) / (n + 1)
            np.testing.assert_allclose(tape.gradient(y, x), want)
    assert runs == [True] * 6


@pytest.mark.parametrize("size", [3, 50_000])
def test_a_users_rule_is_called_every_time_and_may_keep_its_arguments(size):
    seen = []
    op = new_op(lambda x: x + 0, lambda op, grad: seen.append(grad) or grad * len(seen))
    with hot_runs() as runs:
        for n in range(1, 7):
            step = gradient_of(lambda x, n=n: op(x * 2) * n * x)
            np.testing.assert_array_equal(step(np.ones(size))[0], 2 * n * n + 2 * n)
    assert runs == [True] * 4
    assert [grad[0] for grad in seen] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("size", [3, 50_000])
def test_each_call_of_a_custom_gradient_brings_its_own_rule_and_is_then_let_go(size):
    seen, rules = [], []

    @gt.custom_gradient
    def with_slope(x, slope):
        def rule(upstream):
            seen.append(upstream)
            return upstream * slope * x

        rules.append(weakref.ref(rule))
        return x + 0, rule

    with hot_runs() as runs:
        for n in range(1, 7):
            step = gradient_of(lambda x, n=n: with_slope(2 * x, n) * n + with_slope(x, 10 * n) * 7)
            np.testing.assert_array_equal(step(np.full(size, 3.0))[0], 12 * n * n + 210 * n)
    assert runs == [True] * 4
    assert [x[0] for x in seen] == [x for n in range(1, 7) for x in (7, n)]
    gc.collect()
    assert not any(rule() for rule in rules)


def test_a_users_rule_may_give_none_now_and_then():
    op = new_op(lambda x: x + 0, lambda op, grad: grad if op.inputs[0] > 0 else None)
    with hot_runs() as runs:
        for x in [1.0] * 3 + [-1.0, 1.0] + [-1.0] * 12 + [1.0]:
            check(gradient_of(op), x)
    assert any(runs)


def test_an_error_in_a_users_rule_reaches_the_caller():
    op = new_op(lambda x: x + 0, lambda op, grad: grad / int(op.inputs[0]) + 1 / int(op.inputs[0]))
    with hot_runs() as runs:
        for _ in range(3):
            gradient_of(op)(1.0)
        with pytest.raises(ZeroDivisionError):
            gradient_of(op)(0.0)
    assert runs == [True, False]


def test_a_rule_may_use_a_tape_of_its_own():
    op = new_op(np.sin, lambda op, grad: grad * gradient_of(np.sin)(op.inputs[0])[0])
    with hot_runs() as runs:
        for x in range(6):
            np.testing.assert_allclose(gradient_of(op)(float(x))[0], np.cos(x))
    assert runs and all(runs)


def test_nan_and_discarded_elements_come_and_go():
    step = gradient_of(lambda x: np.where(x > 0, np.sqrt(x), 0) + np.sqrt(x + 5))
    clean, discarded, spoilt = [1.0, 4], [1.0, -1], [-1.0, -6]
    with hot_runs() as runs, np.errstate(all="ignore"):
        for x in [clean] * 3 + [discarded, clean, spoilt] + [discarded] * 12 + [spoilt, clean]:
            check(step, np.array(x))
    assert runs[:4] == [True, False, True, False]
    assert runs[-3:] == [True, True, False]  # it was compiled again, with the NaN


def test_unconnected_sources_are_treated_as_before():
    def run(policy):
        with watching(1.0, 2.0) as (tape, x, y):
            z = np.sin(x) * gt.stop_gradient(y)
        return tape.gradient(z, [x, y], unconnected_gradients=policy)[1], tape.why_none(z, y)

    with hot_runs() as runs:
        cold = run("none")
        assert cold[0] is None and "stop_gradient" in cold[1].replace("StopG", "stop_g")
        assert [run("none") for _ in range(3)] == [cold] * 3
        assert run("zero")[0] == 0
    assert runs == [True] * 3


def test_a_variable_that_changes_under_the_tape():
    with hot_runs() as runs:
        for n in range(1, 5):
            w = gt.Variable(float(n))
            with gt.GradientTape() as tape:
                y = w * w
                w.assign(10.0)
                y = y + w * w
            assert tape.gradient(y, w) == 2 * n + 20
    assert runs == [True] * 2


def test_a_tensor_that_dies_while_the_tape_is_compiled(monkeypatch):
    def step(x, data):
        with watching(x) as (tape, x):
            unused.append(x * (data + 1))
            y = x * data
        return tape.gradient(y, x)

    unused, recognise = [], hot.HotTapes._recognise
    with hot_runs() as runs:
        # As if the garbage collector ran just then.
        monkeypatch.setattr(
            hot.HotTapes, "_recognise", lambda *a: (recognise(*a), unused.clear())[0]
        )
        for n in range(5):
            np.testing.assert_array_equal(step(np.ones(2), np.full(2, float(n))), n)
    assert any(runs)


@pytest.mark.parametrize("size", [3, 2000, 50_000])
def test_gradients_are_never_overwritten(size):
    step = gradient_of(lambda x, y: (x * y + x).reshape(-1, 1))
    with hot_runs() as runs:
        kept = [step(np.full(size, float(n)), np.full(size, -float(n))) for n in range(8)]
    for n, (by_x, by_y) in enumerate(kept):
        assert np.all(by_x == 1 - n) and np.all(by_y == n)
    assert runs == [True] * 6


def test_no_value_is_kept_alive():
    with hot_runs() as runs:
        values = []
        for _ in range(4):
            with watching(np.ones(5)) as (tape, x):
                y = np.sin(x) * x
            tape.gradient(y, x)
            values.append(weakref.ref(x._value))
        del tape, x, y
        gc.collect()
        assert runs == [True] * 2 and not any(value() is not None for value in values)


def test_caches_stay_bounded_while_shapes_and_lengths_keep_changing():
    def chain(x, length):
        for _ in range(length):
            x = -x
        return x

    def census():
        gc.collect()
        return [
            sum(type(x) is kind for x in gc.get_objects()) for kind in (hot.Structure, hot.Outline)
        ]

    with hot_runs():
        for size in range(1, 40):
            for _ in range(2):
                gradient_of(np.negative)(np.ones(size))
        assert len(hot.hot_tapes._compiled) == hot._PROGRAMS
        assert census()[0] <= hot._FORMS
    with hot_runs(repeats=8):
        for length in range(1, 80):
            for _ in range(2):
                gradient_of(lambda x, length=length: chain(x, length))(1.0)
        assert census()[1] == hot._OUTLINES


def test_threads_share_a_compiled_pass():
    def work(n):
        (got,) = gradient_of(lambda x: x * x * float(n))(np.full(150_000, float(n)))
        return bool(np.all(got == 2 * n * n))

    with hot_runs() as runs, ThreadPoolExecutor(4) as pool:
        assert all(map(work, range(2))) and all(pool.map(work, range(40)))
    assert runs == [True] * 40


def test_the_switch_depends_on_a_count_and_can_be_turned_off(monkeypatch):
    step = gradient_of(np.sin)
    with hot_runs(hot.REPEATS) as runs:
        for _ in range(hot.REPEATS + 1):
            step(1.0)
        assert runs == [True]
        monkeypatch.setattr(gt.config, "hot_tapes", False)
        step(1.0)
        assert runs == [True]


def test_a_step_is_still_compiled_after_an_eager_loop_got_hot():
    w, optimizer = gt.Variable([1.0, 2.0]), gt.optim.SGD(0.25)

    def step():
        with gt.GradientTape() as tape:
            loss = np.sum(w * w)
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])

    compiled = gt.function(step)
    with hot_runs():
        for each in [step] * 4 + [compiled] * 2:
            each()
    assert compiled.replays == 1, compiled.explain()
    assert w.tolist() == [1 / 64, 2 / 64]


def test_a_complex_factor_may_change_from_step_to_step():
    v = gt.Variable(np.ones(3, np.complex64))
    for step in range(12):
        factor = 1j + step / 12
        with gt.GradientTape() as tape:
            y = np.exp(v * factor)
        expected = np.conj(factor * np.exp(factor))
        np.testing.assert_allclose(tape.gradient(y, v), np.full(3, expected), rtol=1e-6)
