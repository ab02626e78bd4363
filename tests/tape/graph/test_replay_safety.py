"""A replay raises what eager mode raises, and never touches memory that is not its own."""

import gc
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from replays import assert_matches, assert_replays, eagerly, laid_out, whole_numbers
from support import interrupted

import gradtape as gt

USES_OF_INDICES = {
    "rows": lambda x, i: x[i],
    "columns": lambda x, i: x[:, i],
    "elements": lambda x, i: x[i, i],
    "add": lambda x, i: x.at[i].add(1.0),
    "set": lambda x, i: x.at[i].set(1.0),
    "take_along_axis": lambda x, i: np.take_along_axis(x, i[:, None], 1),
    "labels": lambda x, i: gt.nn.cross_entropy(x, i),
    "smoothed labels": lambda x, i: gt.nn.cross_entropy(x, i, label_smoothing=0.1),
}
WANTED = {
    "value": lambda f: f,
    "gradient": lambda f: gt.grad(lambda x, i: np.sum(f(x, i))),
    "neither": lambda f: lambda x, i: (f(x, i), x + 1)[1],
}


@pytest.mark.parametrize("wanted", WANTED.values(), ids=WANTED.keys())
@pytest.mark.parametrize("use", USES_OF_INDICES.values(), ids=USES_OF_INDICES.keys())
def test_a_bad_index_raises_as_in_eager_mode(use, wanted, back_end):
    f, x, good = wanted(use), np.eye(3), np.array([2, 0, 2])
    compiled = gt.function(f)
    compiled(x, good[::-1] // 2)
    for bad in (3, -4, 2**32, 2**63 - 1, -(2**63)):
        assert_matches(compiled(x, good), eagerly(f, x, good), ulps=4)
        with pytest.raises((IndexError, ValueError)) as eager:
            eagerly(f, x, np.array([0, bad, 1]))
        with pytest.raises(eager.type) as replay:
            compiled(x, np.array([0, bad, 1]))
        assert str(replay.value) == str(eager.value)
    assert compiled.replays == 5


@pytest.mark.parametrize("size", [5, 1500, 60_000])
def test_inputs_and_earlier_results_are_never_overwritten(size, back_end):
    def f(x, y):
        z = x * y + 1
        return x, z, z[1:], z[::-1], -z * 2 + x, np.exp(x * 0) + y, np.zeros_like(x), z.sum()

    rng, compiled, calls = np.random.default_rng(0), gt.function(f), []
    for _ in range(6):
        x, y = (laid_out(rng, whole_numbers(rng, size)) for _ in "xy")
        before = x.copy(), y.copy()
        calls.append((compiled(x, y), eagerly(f, x, y), compiled(*map(gt.constant, before))))
        assert_matches((x, y), before)
        x[:] = y[:] = np.nan
    for as_arrays, want, as_tensors in calls:
        assert_matches([as_arrays, as_tensors], [want, want])
    assert compiled.replays >= 10


def test_inputs_in_unusual_layouts(back_end):
    def f(x):
        return x * 2, x.sum(0), x @ x.T, np.sort(x[1:], 0), x.reshape(-1)

    values = np.arange(100.0)
    unaligned = np.zeros(161, np.uint8)[1:].view(np.float64).reshape(4, 5)
    unaligned[...] = values[:20].reshape(4, 5)
    record = np.zeros((4, 5), [("flag", "i1"), ("value", "f8")])
    record["value"] = unaligned + 1
    layouts = [
        np.broadcast_to(values[:5], (4, 5)),
        np.lib.stride_tricks.sliding_window_view(values[:8], 5),
        values.reshape(10, 10).T[1:9:2, :5],
        values.reshape(10, 10)[3::-1, :-6:-1],
        unaligned,
        record["value"],
        unaligned.astype(">f8"),
    ]
    for layout in layouts:
        assert_replays(f, layout)
        assert_replays(f, layout, traced_on=[layouts[2].astype(layout.dtype)])
    compiled = gt.function(f)
    for layout in layouts:  # code that was fitted to a broadcast cannot read the others
        assert_matches(compiled(layout), eagerly(f, layout))


def test_no_text_of_a_user_becomes_code(back_end):
    text = "x)\nraise SystemExit # \"'; ret void"
    name = f"{text}{back_end}"
    op = gt.register_op(name, lambda x, **attrs: x * len(attrs[text]))
    compiled = gt.function(lambda x: np.sin(op(x, **{text: text})) * 0 + op(x, **{text: text}))
    compiled(np.ones(2))
    np.testing.assert_array_equal(compiled(np.ones(2)), len(text))
    assert compiled.replays == 1 and "SystemExit" not in compiled.source


def large_step(x):
    return np.sum(x * x + 1, 0), x.T @ x, np.sort(x, 0)[0] * 2


def test_concurrent_calls(back_end):
    inputs = list(whole_numbers(np.random.default_rng(0), (8, 3000, 48)))
    compiled = gt.function(large_step)
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, inputs * 4))
    assert_matches(results, list(map(large_step, inputs)) * 4)
    assert compiled.traces == 1 and compiled.eager_calls == 0


def run_python(code):
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parents[1])])
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", code],
        env={**os.environ, "PYTHONPATH": paths},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_replay():
    run_python("""
import os, signal, numpy as np, gradtape as gt
compiled, x = gt.function(lambda x: np.sum(x * x + 1)), np.ones(500_000)
compiled(x), compiled(x)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(not (compiled(2 * x) == 2_500_000 and compiled.replays == 2))
assert os.waitpid(child, 0)[1] == 0 and compiled(x) == 1_000_000
""")


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize(("vector_bytes", "registers", "at_end"), [(16, 16, False), (64, 32, True)])
def test_other_vector_widths_between_fences(vector_bytes, registers, at_end):
    """LLVM splits or joins the vectors to suit the real processor."""
    run_python(f"""
from gradtape.graph.native import machine
machine.VECTOR_BYTES, machine.REGISTERS = {vector_bytes}, {registers}
import fences, test_compiled_programs as programs, test_kernels as kernels
fences.install(at_end={at_end})
kernels.test_moving_data((6, 35))
kernels.test_reductions_over_every_choice_of_axes((3, 1, 19), "f8")
for seed in range(100, 104):
    kernels.test_products(seed), kernels.test_convolutions(seed), kernels.test_rows_by_index(seed)
    programs.check_rough_program(programs.RoughProgram(seed, programs.SMALL))
""")


@pytest.mark.parametrize("traced_before", [False, True])
def test_a_watched_argument_that_is_also_closed_over_raises(traced_before):
    outside = gt.constant(3.0)

    @gt.function
    def slope(x):
        with gt.GradientTape() as tape:
            tape.watch(x)
            y = x * outside
        return tape.gradient(y, x)

    if traced_before:
        assert slope(gt.constant(1.0)) == slope(gt.constant(2.0)) == 3
        assert slope.replays == 1
    with pytest.raises(ValueError, match="also closes over"):
        slope(outside)


def test_tracing_and_eager_calls_leave_no_cycles():
    v = gt.Variable(1.0)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gt.function(lambda x: v.assign(np.sum(np.sin(x) * v)))(np.ones(3))
        gc.collect()
        kinds = {type(each).__module__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not [kind for kind in kinds if kind.startswith("gradtape")]


def test_a_signal_handler_may_replay_while_a_replay_ends():
    f, found = gt.function(lambda x: [(x * 2).T, (x + 1)[1:]]), []
    ones, zeros = gt.constant(np.ones((3, 4))), gt.constant(np.zeros((3, 4)))
    f(ones)
    for calls in itertools.count():
        if not interrupted(lambda: found.extend(f(ones)), calls, by=lambda: f(zeros)):
            break
    assert f.replays > 10 and all(np.all(x == 2) for x in found)


@pytest.mark.parametrize(
    "use", [lambda x: gt.special.multigammaln(x, 3), lambda x: np.linalg.cholesky(np.diag(x))]
)
def test_an_unused_op_still_refuses_bad_values(use, back_end):
    compiled = gt.function(lambda x: [use(x), x][1] * 2)
    for _ in range(2):
        compiled(np.array([5.0, 6]))
    assert compiled.replays == 1
    with pytest.raises(ValueError):  # of which LinAlgError is one
        compiled(np.array([5.0, -6]))
