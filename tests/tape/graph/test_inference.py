"""`gt.infer_shapes`, against what the functions really give."""

import numpy as np
import pytest
from samples import SAMPLES
from support import float_leaves, new_op, of_floats

import gradtape as gt
from gradtape import TensorSpec, infer_shapes, nn, optim
from gradtape.graph.trial import Trial
from gradtape.ops import nest


def spec_of(x):
    return TensorSpec(np.shape(x), x.dtype)


def flat(specs):
    return nest.flatten(specs, lambda x: isinstance(x, TensorSpec))


def assert_describes(inferred, real, exactly):
    assert len(flat(inferred)) == len(nest.flatten(real))
    for spec, x in zip(flat(inferred), nest.flatten(real), strict=True):
        if exactly:
            assert spec == (spec_of(x) if hasattr(x, "dtype") else x)
        elif hasattr(x, "dtype"):
            assert spec.dtype in (x.dtype, np.result_type(x.dtype, np.complex64))
            sizes = x.shape if spec.shape is None else spec.shape
            assert all(n in (None, m) for n, m in zip(sizes, x.shape, strict=True))


def narrowed(x):
    return x.astype({"f": np.float32, "c": np.complex64}.get(x.dtype.kind, x.dtype))


@pytest.mark.parametrize("precision", [np.asarray, narrowed], ids=["double", "single"])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES.keys())
def test_every_sample_and_its_gradient(sample, precision, monkeypatch):
    f, xs = of_floats(sample)

    def step(xs):
        with gt.GradientTape() as tape:
            tape.watch(xs)
            ys = float_leaves(f(*xs))
        return ys, tape.gradient(ys, xs, unconnected_gradients="zero")

    xs = [gt.constant(precision(x)) for x in xs]
    questions, choose = [], Trial.choose
    monkeypatch.setattr(Trial, "choose", lambda *a: questions.append(a) or choose(*a))
    inferred = infer_shapes(step, list(map(spec_of, xs)))
    with np.errstate(all="ignore"):
        assert_describes(inferred, step(xs), exactly=not questions)


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES.keys())
def test_every_sample_with_an_unknown_first_axis(sample):
    specs = [TensorSpec((None, *x.shape[1:])[: x.ndim], x.dtype) for x in sample.args]
    real = sample(*map(gt.constant, sample.args))
    assert_describes(infer_shapes(sample, *specs), real, exactly=False)


def shape(f, *shapes):
    return infer_shapes(f, *[x if hasattr(x, "dtype") else TensorSpec(x) for x in shapes]).shape


@pytest.mark.parametrize(
    ("f", "shapes", "want"),
    [
        (np.matmul, [(None, 2), (2, 4)], (None, 4)),
        (np.matmul, [None, None], (None, None)),
        (np.matmul, [(3, 2), None], (3, None)),
        (np.matmul, [(3, None), (784, 5)], (3, 5)),
        (np.add, [(None, 2), (5, 1)], (5, 2)),
        (np.add, [(None, 2), (None, 2)], (None, 2)),
        (np.add, [None, (5, 1)], None),
        (np.reshape, [None, np.array([1, 6])], (1, 6)),
        (np.reshape, [None, np.array([-1, 6])], (None, 6)),
        (np.reshape, [(None,), np.array([-1, 28, 28])], (None, 28, 28)),
        (np.reshape, [None, TensorSpec((2,), int)], (None, None)),
        (np.reshape, [None, TensorSpec((None,), int)], None),
        (gt.full, [np.array([1, 1, 6]), ()], (1, 1, 6)),
        (lambda b: np.zeros(np.shape(b)), [(None, 3)], (None, 3)),
        (lambda x: x.reshape(gt.constant([1, 3]) * 2), [(None,)], (2, 6)),
        (lambda x, w: (x @ w, x)[1], [(3, None), (7, 5)], (3, 7)),
        (lambda x, y: np.concatenate([x, y], 1), [(None, 3), (5, None)], (5, None)),
        (lambda x, y: (np.concatenate([x, y]) @ np.ones(100), x)[1], [(None,)] * 2, (None,)),
        (lambda x: x[:10], [(None, 3)], (None, 3)),
        (lambda x: x[1000:], [(None, 3)], (None, 3)),
        (lambda x: x[::100], [(None, 3)], (None, 3)),
        (lambda x: x[::5000], [(None, 3)], (None, 3)),
        (lambda x: np.diagonal(x, 100), [(None, None)], (None,)),
        (lambda x: np.convolve(x, np.ones(200), "same"), [(None,)], (None,)),
        (lambda x: gt.zeros(len(x) // 1000), [(None, 3)], (None,)),
        (lambda x: x * np.ones(x.shape), [(None,) * 4], (None,) * 4),
        (lambda x: x[500], [(None, 3)], (3,)),
        (lambda x: x[x > 0], [(4, 3)], (None,)),
        (lambda x, i: x[i], [(9, 3), TensorSpec((None, 2), int)], (None, 2, 3)),
        (np.unique, [(4,)], (None,)),
        (np.sum, [None], ()),
        (np.squeeze, [(None, 1, 3)], None),
        (np.linalg.inv, [(None, 7)], (7, 7)),
        (gt.vmap(lambda x: np.outer(x, x)), [(None, 3)], (None, 3, 3)),
        (gt.hessian(lambda x: np.sum(x**3)), [(None,)], (None, None)),
        (gt.grad(lambda w, x: np.sum(np.tanh(x @ w))), [(3, 2), (None, 3)], (3, 2)),
        (gt.function(lambda x: x.T), [(None, 3)], (3, None)),
        (lambda x: x @ x.T, [(10**6, 10**6)], (10**6, 10**6)),
    ],
)
def test_partial_shapes(f, shapes, want):
    assert shape(f, *shapes) == want


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (np.matmul, [(None, 2), (3, 4)]),
        (np.add, [(None, 2), (5, 3)]),
        (lambda x: x.reshape(5), [(None, 2)]),
        (lambda x, y: np.concatenate([x, y]), [(None, 2), (5, 3)]),
        (lambda x: np.broadcast_to(x, (3,)), [(2,)]),
        (np.linalg.det, [(None, 2, 3)]),
    ],
)
def test_known_conflicts(f, shapes):
    with pytest.raises(ValueError, match=r"\d"):
        shape(f, *shapes)


def test_nests_constants_and_dtypes():
    def f(batch, *, scale):
        x = batch["x"] * scale
        return {"y": x, "best": x.argmax(1), "sizes": x.shape, "name": batch["name"]}

    assert infer_shapes(f, {"x": TensorSpec([None, 3], "float32"), "name": "a"}, scale=2.0) == {
        "y": TensorSpec((None, 3), np.float32),
        "best": TensorSpec((None,), np.intp),
        "sizes": (None, 3),
        "name": "a",
    }
    with pytest.raises(ValueError, match="number of results"):
        infer_shapes(list, TensorSpec((None,)))


def test_a_training_step_changes_nothing():
    layers = [nn.Conv2D(1, 4, 3), nn.BatchNorm(4), nn.Dropout(0.5), nn.Flatten()]
    model, optimizer = nn.Sequential(*layers, nn.Dense(4 * 6 * 6, 10)), optim.Adam()

    def train(x, labels):
        with gt.GradientTape() as tape:
            logits = model(x)
            loss = nn.cross_entropy(logits, labels)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return logits, loss

    before = [model.state(), gt.random.get_state(), 0]
    found = infer_shapes(train, TensorSpec((None, 8, 8, 1)), TensorSpec((None,), int))
    assert found == (TensorSpec((None, 10), np.float32), TensorSpec((), np.float32))
    np.testing.assert_equal([model.state(), gt.random.get_state(), optimizer.step.item()], before)
    assert np.isfinite(train(np.ones((2, 8, 8, 1)), np.arange(2))[1].item())


def never(*args, **attrs):
    pytest.fail("A user's kernel ran.")


def test_users_kernels_never_run():
    x = TensorSpec((None, 3), np.float32)
    assert infer_shapes(new_op(never, kind="elementwise"), x, np.float32(1)) == x
    assert infer_shapes(new_op(never, kind="elementwise"), np.ones(2)) == TensorSpec((2,))
    assert infer_shapes(new_op(never), x) == TensorSpec(None, np.float32)
    joined = gt.register_op("Joined", never, shape=lambda parts, n: (len(parts), parts[0][1] * n))
    assert infer_shapes(joined, [x, x], n=2) == TensorSpec((2, 6), np.float32)
    top = gt.register_op("Top", never, shape=lambda a: [a[:1], TensorSpec((None,), int)])
    assert infer_shapes(top, TensorSpec((4, 3))) == (TensorSpec((4,)), TensorSpec((None,), int))


@pytest.mark.parametrize("rule", [lambda op, g: g * op.inputs[0], lambda op, g: np.asarray(g)])
def test_through_users_rules(rule):
    op, x = new_op(never, rule, kind="elementwise"), TensorSpec((None, 3))
    custom = gt.custom_gradient(lambda x: (2 * x, lambda g: g))
    assert infer_shapes(gt.grad(lambda x: np.sum(custom(op(x)))), x) == x


@pytest.mark.parametrize(
    "f", [lambda x: x if x.sum() > 0 else -x, lambda x: x.numpy(), np.asarray, gt.Variable]
)
def test_values_are_refused(f):
    with pytest.raises(TypeError, match="infer_shapes"):
        infer_shapes(f, TensorSpec((None,)))


def test_bad_specs():
    with pytest.raises(ValueError, match="Write None"):
        TensorSpec((-1, 2))
    for arguments in [(3,), ((2.5,),), ((2,), str)]:
        with pytest.raises(TypeError, match="TensorSpec got"):
            TensorSpec(*arguments)
    with pytest.raises(TypeError, match="Give it a function"):
        infer_shapes(TensorSpec(()))
