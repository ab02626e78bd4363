"""A hot loop that puts its forward ops off cannot be told from one that does not."""

import contextvars
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import replays
from replays import assert_matches, eagerly
from support import new_op

import gradtape as gt
from gradtape import nn
from gradtape.graph import hot, script
from gradtape.ops.deferred import Deferred

pytestmark = pytest.mark.usefixtures("back_end")
WARM = replays.WARM[True]


def taped(f, *values, **keywords):
    """The result, the gradients, and whether the result was still to be computed at the end."""
    xs = [gt.constant(value) for value in values]
    with gt.GradientTape() as tape:
        tape.watch(xs)
        y = f(*xs)
    was_deferred = type(y) is Deferred
    return y, tape.gradient(y, xs, **keywords), was_deferred


def check(step, *args):
    assert_matches(step(*args), eagerly(step, *args), ulps=16)


def test_both_passes_run_as_one_program(runs):
    for n in range(1, WARM + 5):
        data = np.arange(3.0) + n
        y, (slope,), was_deferred = taped(lambda x, d=data, n=n: (x * d * (n / 2) + n) ** 2, data)
        assert was_deferred == (n >= WARM) and type(y) is gt.Tensor
        np.testing.assert_allclose(y, (data * data * n / 2 + n) ** 2)
        np.testing.assert_allclose(slope, (data * data * n / 2 + n) * data * n)
    assert runs == [True] * 4


def thread(f, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *args).result()


def paused(tape, h):
    with tape.stop_recording():
        return h * 2


def inner_slope(h, **settings):
    with gt.GradientTape(**settings) as inner:
        inner.watch(h)
        y = np.sin(h)
    return inner.gradient(y, h)


def raising_errors(h):
    with np.errstate(all="raise"):
        return np.exp(h)


def caught(h):
    with pytest.raises(IndexError):
        h[np.array([5])] * 2.5
    return h * 3.5


@gt.custom_gradient
def doubled_slope(x):
    return x + 0, lambda grad: 2 * grad


users_op = new_op(np.sinh, lambda op, grad: grad * np.cosh(op.inputs[0]))
compiled_sine = gt.function(np.sin)
DETOURS = {
    "item": lambda tape, h: h * h[0].item(),
    "branch": lambda tape, h: h * 2 if h.sum() > 1 else h,
    "repr": lambda tape, h: h * len(repr(h)[:7].replace("Tensor(", "ab")),
    "mask": lambda tape, h: h[h > 0.7].sum(),
    "computed index": lambda tape, h: h[np.argmax(h)],
    "another op": lambda tape, h: np.cos(h),
    "another shape": lambda tape, h: h * np.ones((2, 1)),
    "flag as index": lambda tape, h: h[True],
    "linalg": lambda tape, h: np.linalg.inv(np.diag(h)),
    "loop": lambda tape, h: sum(h),
    "print": lambda tape, h: h * len(tape.operations),
    "pause": paused,
    "stop_gradient": lambda tape, h: h * gt.stop_gradient(h),
    "user's op": lambda tape, h: users_op(h),
    "custom gradient": lambda tape, h: doubled_slope(h),
    "recompute": lambda tape, h: gt.recompute_grad(np.sin)(h),
    "pass through": lambda tape, h: gt.grad_pass_through(np.round)(h),
    "vmap": lambda tape, h: gt.vmap(np.sin)(h),
    "closure in vmap": lambda tape, h: gt.vmap(lambda row: row * h)(np.eye(3)),
    "jvp": lambda tape, h: gt.jvp(np.sin, (h,), (h,))[1],
    "vjp": lambda tape, h: gt.vjp(np.sin, h)[1](h)[0],
    "grad": lambda tape, h: gt.grad(lambda x: np.sum(x**3))(h),
    "hessian": lambda tape, h: gt.hessian(lambda x: np.sum(x**4))(h),
    "inner tape": lambda tape, h: inner_slope(h),
    "persistent inner tape": lambda tape, h: inner_slope(h, persistent=True),
    "debug tape": lambda tape, h: inner_slope(h, debug=True),
    "function": lambda tape, h: compiled_sine(h),
    "variable": lambda tape, h: h * gt.Variable(h),
    "device": lambda tape, h: np.sin(h.to("cpu:1")).to("cpu:0"),
    "errstate": lambda tape, h: raising_errors(h),
    "caught error": lambda tape, h: caught(h),
    "read in a thread": lambda tape, h: h * thread(h.numpy),
    "shared context": lambda tape, h: thread(contextvars.copy_context().run, np.sin, h),
}


@pytest.mark.parametrize("detour", DETOURS.values(), ids=DETOURS.keys())
def test_a_loop_may_leave_its_script_once_or_for_good(detour, runs):
    def step(x, turn):
        w = gt.Variable([2.0, 3, 4])
        with gt.GradientTape() as tape:
            tape.watch(x)
            h = np.sin(x * w)
            y = h * turn(tape, h)
        return h, y, tape.gradient(y, [x, w, h])

    def usual(tape, h):
        return h[1]

    rng = np.random.default_rng(0)
    for turn in [usual] * (WARM + 1) + [detour, usual] + [detour] * 4:
        check(step, gt.constant(rng.uniform(0.1, 0.5, 3)), turn)
    assert runs[:2] == [True, True]


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x, i: np.sin(x)[np.array([i])], IndexError),
        (lambda x, i: np.sin(x).at[np.array([i])].set(0.0), IndexError),
        (lambda x, i: np.sin(x).at[np.array([i])].add(x[0]), IndexError),
        (lambda x, i: np.take(np.sin(x), [i]), IndexError),
        (lambda x, i: nn.cross_entropy(np.sin(x), i), ValueError),
        (lambda x, i: np.linalg.cholesky(np.diag(np.sin(x) - i)), np.linalg.LinAlgError),
        (lambda x, i: np.average(np.sin(x), weights=[3 - i, 0, 0]), ZeroDivisionError),
        (lambda x, i: gt.special.multigammaln(x - i, 2), ValueError),
        (lambda x, i: x * np.ravel_multi_index([(x * i).astype(int)], [2]), ValueError),
        (lambda x, i: x * x.astype(int) ** (x - i).astype(int), ValueError),
        (lambda x, i: x * (x.astype(np.int8) + 100 * i), OverflowError),
    ],
)
def test_an_error_comes_from_the_line_that_caused_it(f, error, runs):
    for i in [0] * (WARM + 2) + [3, 0]:
        with gt.GradientTape() as tape:
            tape.watch(x := gt.constant([1.0, 1, 1]))
            try:
                y = f(x, i)
            except error:
                y = x * 7
        assert np.all(tape.gradient(y, x) == 7) == bool(i)


def test_a_late_watch_does_not_reach_back(runs):
    for late in [False] * (WARM + 1) + [True] * (WARM + 1) + [False]:
        x, y = gt.constant(2.0), gt.constant(3.0)
        with gt.GradientTape() as tape:
            tape.watch([x] if late else [x, y])
            z = x * y
            tape.watch(y)
            z = z * y
        assert tape.gradient(z, y) == (6 if late else 12)


def test_what_the_outer_tape_watches_is_part_of_the_script(runs):
    for trainable in [True] * (WARM + 1) + [False] * (WARM + 1) + [True]:
        v, w = gt.Variable(2.0), gt.Variable(3.0, trainable=trainable)
        with gt.GradientTape() as tape:
            y = v * w
        assert tape.gradient(y, [v, w]) == [3, 2 if trainable else None]


def test_arrays_and_variables_count_as_they_were_at_the_op(runs):
    for n in range(1, WARM + 3):
        w, data = gt.Variable(np.full(200, 1.0 * n)), np.full(200, 2.0)
        with gt.GradientTape() as tape:
            y = w * data
            data += 1
            w.assign(np.full(200, 5.0))
            y = y + w * data
            data[:] = np.nan
        assert np.all(tape.gradient(y, w) == 5) and np.all(y == 2 * n + 15)
    assert runs == [True] * 2


def test_a_variable_can_take_a_deferred_value(runs):
    w, mean = gt.Variable(2.0), gt.Variable(0.0, trainable=False)
    for n in range(1, WARM + 3):
        with gt.GradientTape() as tape:
            y = w * w
            mean.assign_add(y)
        assert tape.gradient(y, w) == 4 and mean == 4 * n
    assert runs == [True] * 2


def test_two_tapes_and_a_gradient_of_a_gradient_make_one_program(runs):
    def step(x):
        v, w = gt.Variable([1.0, 2]), gt.Variable([3.0, 4])
        with gt.GradientTape() as first, gt.GradientTape() as second:
            fake = np.tanh(x * v)
            score = np.sum(inner_slope(fake * w) ** 2)
            other = -score
        return first.gradient(score, v), second.gradient(other, w), fake

    for n in range(WARM + 2):
        check(step, gt.constant([0.1, 0.2 * n]))
    assert runs == [True] * 2


def test_comparisons_with_a_plain_tensor_on_the_left_keep_to_the_script(runs):
    def f(x):
        h = np.sin(x) + 0.5
        return h * (x > h) + 2 * h * (x <= h) + h * (x == h) + 4 * h * (h < x)

    for n in range(WARM + 2):
        check(lambda x: taped(f, x)[:2], np.array([0.1 * n, 3]))
    assert runs == [True] * 2


def test_seeds_are_inputs(runs):
    for n in range(WARM + 2):
        _, (slope,), _ = taped(np.square, [1.0, 2], output_gradients=np.array([n, 1.0]))
        assert slope.tolist() == [2 * n, 4]
    assert runs == [True] * 2


def test_a_used_up_tape_still_explains_itself(runs):
    for _ in range(WARM + 2):
        v, x, never = gt.Variable(1.0), gt.constant(2.0), gt.constant(3.0)
        with gt.GradientTape() as tape:
            tape.watch(x)
            h = np.sin(v)
            y = h * gt.stop_gradient(x * x) * never
        assert tape.gradient(y, x) is None
        assert "gt.stop_gradient" in tape.why_none(y, x) and "never" in tape.why_none(y, never)
        assert tape.why_none(y, v) is None and tape.why_none(y, h) is None
        assert tape.watched_variables() == (v,)
        with pytest.raises(RuntimeError, match="used up"):
            tape.gradient(y, x)
    assert runs == [True] * 2


def test_a_source_that_is_not_tracked_is_refused(runs):
    for n in range(WARM + 2):
        with gt.GradientTape() as tape:
            tape.watch(x := gt.constant(2.0))
            cut = gt.stop_gradient(np.sin(x))
            y = cut * x
        if n <= WARM:
            tape.gradient(y, x)
    with pytest.raises(ValueError, match="never watched"):
        tape.gradient(y, cut)


def test_escapes_are_still_refused(runs):
    def f(x, leave):
        h = np.sin(x)
        leave(x, h)
        return h

    closing_over = gt.custom_gradient
    for leave, error in [
        (lambda x, h: np.asarray(h), TypeError),
        (lambda x, h: np.asarray(x), TypeError),
        (lambda x, h: gt.constant(h), TypeError),
        (lambda x, h: thread(np.asarray, h), TypeError),
        (lambda x, h: closing_over(lambda u: (u * h, lambda grad: grad))(x), ValueError),
    ]:
        hot.hot_tapes.clear()
        for _ in range(WARM):
            *_, was_deferred = taped(lambda x: f(x, lambda x, h: None), 1.0)
        assert was_deferred
        with pytest.raises(error):
            taped(lambda x, leave=leave: f(x, leave), 1.0)
    with pytest.raises(RuntimeError, match="another thread"):
        taped(lambda x: thread(np.cos, np.sin(x)) * x, 1.0)


def test_a_result_can_be_used_after_the_block_and_without_a_gradient(runs):
    uses = [compiled_sine, gt.vmap(np.sin), gt.Variable, gt.grad(np.sum), np.from_dlpack]
    for use in uses:
        hot.hot_tapes.clear()
        for n in range(WARM + 1):
            with gt.GradientTape() as tape:
                tape.watch(x := gt.constant([1.0, n]))
                y = x * x
            if n < WARM:
                tape.gradient(y, x)
        del tape
        assert type(y) is Deferred
        assert_matches(use(y), use(gt.constant([1.0, WARM**2])), ulps=2)


def test_a_nan_that_appears_gives_its_warning(runs):
    for _ in range(WARM + 1):
        taped(np.sqrt, [1.0, 4])
    with pytest.warns(RuntimeWarning, match="sqrt"):
        _, (slope,), _ = taped(np.sqrt, [1.0, -4])
    assert runs == [True, False] and slope[0] == 0.5 and np.isnan(slope[1])


def test_a_silenced_warning_stays_silent(runs):
    def f(x):
        with np.errstate(all="ignore"):
            return np.where(x > 0, np.log(x), 0)

    for value in [2.0] * (WARM + 1) + [0.0]:
        assert taped(f, value)[1][0] == (0.5 if value else 0)


@pytest.mark.parametrize("asks", [True, False])
def test_nothing_is_kept_alive_even_without_the_collector(asks, runs):
    values, losses = [], []
    gc.disable()
    try:
        for n in range(WARM + 3):
            with gt.GradientTape() as tape:
                tape.watch(x := gt.constant(np.ones(5)))
                y = np.sum(np.sin(x) * x)
            if asks or n < WARM:
                tape.gradient(y, x)
                losses.append(y)
            values.append(weakref.ref(x._value))
        del tape, x, y
        assert [value() for value in values] == [None] * len(values)
    finally:
        gc.enable()


def test_a_loop_that_needs_its_values_stops_deferring_and_compiles_its_backward_pass(runs):
    seen = []

    def f(x):
        h = np.sin(x)
        seen.append(type(h) is Deferred)
        return h * h.item()

    for _ in range(40):
        taped(f, 1.0)
    assert 0 < sum(seen) <= 5 and len(runs) >= 35


def test_scripts_stay_bounded(runs, monkeypatch):
    def count(step):
        return 1 + sum(map(count, step.after))

    monkeypatch.setattr(script, "_STEPS", 20)
    for size, _ in itertools.product(range(1, 12), range(3)):
        check(lambda x: taped(lambda x: np.sin(x) * x, x)[:2], np.ones(size))
    (site,) = hot.hot_tapes.sites.values()
    assert count(site.start) <= 21
