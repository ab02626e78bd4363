import tracemalloc

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close

import gradtape as gt
from gradtape.graph.hot import hot_tapes
from gradtape.transforms import tape_jacobian

pytestmark = NO_WARNINGS
rng = np.random.default_rng(0)
X = np.array([1.0, 2.0, 3.0])


def recorded(f, x, **options):
    x = gt.constant(x)
    with gt.GradientTape(**options) as tape:
        tape.watch(x)
        y = f(x)
    return tape, y, x


@pytest.mark.parametrize("out", [(), (1,), (2, 3), (40,), (0,), (2, 0)])
@pytest.mark.parametrize("into", [(), (1,), (3, 2), (40,), (0, 2)])
@pytest.mark.parametrize("chunk", [1, 2**20])
def test_shapes_in_both_modes_and_in_chunks(out, into, chunk, monkeypatch):
    monkeypatch.setattr(tape_jacobian, "_CHUNK_BYTES", chunk)
    weights, x = rng.normal(size=out + into), rng.normal(size=into)

    def f(x):
        return np.sum(weights * np.sin(x), axis=tuple(range(len(out), weights.ndim)))

    assert_close(gt.jacobian(f)(x), weights * np.cos(x))
    curvature = -np.sum(weights * np.sin(x), axis=tuple(range(len(out))))
    assert_close(gt.grad(lambda x: gt.jacobian(f)(x).sum())(x), curvature)


@pytest.mark.parametrize("copies", [1, 9])
def test_nests_intermediates_and_unconnected_sources(copies):
    x, unused = gt.Variable(X), gt.Variable(np.float32(1))
    with gt.GradientTape(persistent=True) as tape:
        y = x * x
        z = np.stack([y * x] * copies)
    found = tape.jacobian({"z": z, "y": y}, [x, y, unused])
    assert_close([block[0] for block in found["z"][:2]], [np.diag(3 * X**2), np.diag(X)])
    assert_close(found["y"][:2], [np.diag(2 * X), np.eye(3)])
    assert found["z"][2] is found["y"][2] is None
    zeros = tape.jacobian(z, unused, "zero")
    assert (zeros.shape, zeros.dtype, zeros.numpy().any()) == ((copies, 3), np.float32, False)
    with pytest.raises(ValueError, match="no gradient"):
        tape.jacobian(z, unused, "raise")


@pytest.mark.parametrize("size", [1, 9])
def test_a_variable_that_was_assigned_between_reads_and_its_dtype(size):
    v = gt.Variable(np.float32([2, 2]))
    with gt.GradientTape() as tape:
        y = v * v
        v.assign([10.0, 10.0])
        y = np.sum(y + v * v) * np.ones(size)
    found = tape.jacobian(y, v)
    assert found.dtype == np.float32
    assert_close(found, np.full((size, 2), 24))


@pytest.mark.parametrize("call", ["jacobian", "batch_jacobian"])
def test_one_call_uses_up_a_tape(call):
    tape, y, x = recorded(np.sin, X)
    getattr(tape, call)(y, x)
    with pytest.raises(RuntimeError, match="used up"):
        tape.gradient(y, x)


def test_a_persistent_tape_differentiates_its_own_jacobian():
    x = gt.Variable(X)
    with gt.GradientTape(persistent=True) as tape:
        tall = tape.jacobian(np.stack([x**3, x**3]), x)
        wide = tape.jacobian((x**3)[:2], x)
    assert_close([tape.gradient(tall, x), tape.gradient(wide, x)], [12 * X, 6 * X * [1, 1, 0]])


def test_complex_entries():
    tape, y, z = recorded(np.square, np.array([3 + 4j]))
    assert_close(tape.jacobian(y, z), np.array([[6 - 8j]]))
    assert_close(gt.jacobian(lambda t: np.exp(1j * t))(X), np.diag(1j * np.exp(1j * X)))


def test_hessian_blocks_and_aux():
    found, aux = gt.hessian(lambda a, x: (a * a * x @ x, "note"), (0, 1), True)(2.0, X)
    assert_close(found, ((28, 8 * X), (8 * X, 8 * np.eye(3))))
    assert aux == "note"
    assert_close(gt.hessian(np.sum)(X), np.zeros((3, 3)))


def test_a_list_of_results_is_one_array_as_in_numpy():
    found = gt.jacobian(lambda x: [x[1], 2.0, x[0] * x[2]])(X)
    assert_close(np.array(found), np.array([[0, 1, 0], [0, 0, 0], [3, 0, 1]]))


def test_a_jvp_that_reads_what_was_not_saved_is_passed_over():
    exp = gt.register_op("ExpSavingInputs", np.exp)
    gt.register_gradient("ExpSavingInputs", saves="inputs", jvp=lambda op, t: t * op.outputs[0])(
        lambda op, grad: grad * np.exp(op.inputs[0])
    )
    assert_close(gt.jacobian(lambda s: exp(s * X))(1.0), X * np.exp(X))


@pytest.mark.parametrize("rows, columns", [(600, 600), (600, 300)])
def test_memory_stays_near_the_size_of_the_result(rows, columns):
    def f(x):  # through a value that is far wider than the Jacobian
        return np.sin(x[:, None] * np.ones(24_000 // columns)).reshape(rows, -1).sum(1)

    tracemalloc.start()
    result = gt.jacobian(f)(np.ones(columns))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + 16 * 2**20 < 8 * 24_000 * columns / 3


def test_a_jacobian_that_cannot_fit_is_refused_at_once():
    with pytest.raises(MemoryError, match="10,000,000 by 10,000,000"):
        gt.jacobian(lambda x: x[::-1])(np.zeros(10**7, np.float32))


@pytest.mark.parametrize("size", [0, 1, 4])
@pytest.mark.parametrize("out, into", [((), ()), ((2,), ()), ((), (3,)), ((2, 5), (3, 2))])
def test_batch_jacobian(size, out, into):
    weights, x = rng.normal(size=out + into), rng.normal(size=(size, *into))
    spread, axes = (size, *[1] * len(out), *into), tuple(range(-len(into), 0))
    tape, y, x = recorded(lambda x: np.sum(weights * np.sin(x).reshape(spread), axes), x)
    assert_close(tape.batch_jacobian(y, x), weights * np.cos(x.numpy()).reshape(spread))


def test_batch_jacobian_checks_shapes_and_honours_the_mode():
    tape, y, x = recorded(lambda x: gt.constant(np.ones((3, 2))), X, persistent=True)
    assert tape.batch_jacobian(y, x) is None
    assert_close(tape.batch_jacobian(y, x, "zero"), np.zeros((3, 2)))
    for target in (y[0], y[0, 0], [y]):
        with pytest.raises(ValueError, match="first axes"):
            tape.batch_jacobian(target, x)


COUPLED = {
    "broadcast": lambda x: x[:, :1] * x[:, 0],
    "concatenate": lambda x: np.concatenate([x[-1:], x[:-1]]),
    "right operand": lambda x: np.ones((len(x), len(x)), x.dtype) @ x,
    "softmax": lambda x: gt.nn.softmax(x, axis=0),
    "transposed": lambda x: (x[:, :1] * np.ones(len(x), x.dtype)).T,
    "mean": lambda x: x - x.mean(0),
    "faint": lambda x: x + 1e4 * np.finfo(x.dtype).eps * x[::-1],
    "one pair": lambda x: x.at[0, 0].add(x[-1, 1]),
    "shifted": lambda x: np.concatenate([x[1:], x[:1]]),
}


@pytest.mark.parametrize("f", COUPLED.values(), ids=COUPLED.keys())
@pytest.mark.parametrize("size", [2, 44, 500])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_coupled_rows_raise(f, size, dtype):
    tape, y, x = recorded(f, rng.normal(size=(size, 2)).astype(dtype))
    with pytest.raises(ValueError, match="other rows"):
        tape.batch_jacobian(y, x)


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 1e-4), (np.float64, 1e-12)])
def test_a_link_that_cancels_is_not_coupling(dtype, rtol):
    def softmax(x):
        weights = np.exp(x - x.max())
        return weights / weights.sum(1, keepdims=True)

    tape, y, x = recorded(softmax, rng.normal(size=(50, 3)).astype(dtype))
    p = y.numpy()
    assert_close(tape.batch_jacobian(y, x), p[:, :, None] * (np.eye(3) - p[:, None]), rtol)


def test_batch_jacobian_can_be_differentiated():
    def f(x):
        tape, y, x = gt.GradientTape(), None, gt.array(x)
        with tape:
            tape.watch(x)
            y = x**3
        return tape.batch_jacobian(y, x).sum()

    assert_close(gt.grad(f)(X), 6 * X)


def test_the_hessian_of_a_vector():
    expected = np.zeros((2, 3, 3))
    expected[0, 0, 0], expected[1, 1, 2], expected[1, 2, 1] = 6 * X[0], 1, 1
    assert_close(gt.hessian(lambda x: np.stack([x[0] ** 3, x[1] * x[2]]))(X), expected)


def safe_root(x, scale):
    with np.errstate(invalid="ignore"):
        return scale * np.where(x > 0, np.sqrt(x), 0)


def root_slopes(x, factor, power):
    return np.diag([factor * each**power if each > 0 else 0 for each in x])


REPEATED = {
    "rows": (lambda x, s: gt.jacobian(safe_root)(x, s), 0.5, -0.5),
    "columns": (
        lambda x, s: gt.jacobian(lambda x: np.stack([safe_root(x, s)] * 2))(x)[1],
        0.5,
        -0.5,
    ),
    "hessian": (lambda x, s: gt.hessian(lambda x: safe_root(x, s).sum())(x), -0.25, -1.5),
    "hvp": (
        lambda x, s: np.diag(gt.hvp(lambda x: safe_root(x, 1).sum(), x, s + 0 * x)),
        -0.25,
        -1.5,
    ),
}


@pytest.mark.parametrize("derivative, factor, power", REPEATED.values(), ids=REPEATED.keys())
def test_a_repeated_call_is_compiled_and_follows_its_values(derivative, factor, power):
    hot_tapes.clear()
    for step in range(14):
        x, scale = rng.uniform(1, 2, 3), 1.0 + step
        x[0] *= -1 if step == 11 else 1  # a discarded NaN, which the program has never seen
        assert_close(derivative(x, scale), root_slopes(x, scale * factor, power))
    assert len(hot_tapes._compiled) == 1


def test_writing_to_a_large_result_of_a_compiled_pass_changes_nothing_else():
    weights = gt.constant(np.ones(20_000))
    for _ in range(12):
        for result in (
            gt.grad(lambda x: np.sum(x * weights))(np.ones(20_000)),
            gt.jacobian(np.positive)(np.ones(120)),
        ):
            assert result.max() == 1
            result[:] = 5
