"""`gt.function` gives what eager mode gives, and replays the steps that people write."""

import collections
import copy
import dataclasses
import functools
import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from replays import assert_same_calls
from support import assert_close, new_op, peak_memory

import gradtape as gt
from gradtape import nn, optim
from gradtape.graph import function, step

X = np.array([1.0, 2.0, -3.0])
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Params:
    weights: np.ndarray
    rate: float = 0.5


OPTIMIZERS = {
    "sgd": lambda: optim.SGD(0.1),
    "momentum": lambda: optim.SGD(optim.piecewise_constant([3], [0.1, 0.01]), momentum=0.9),
    "rmsprop": lambda: optim.RMSprop(lambda step: 0.01 / (1 + step), eps=1e-3),
    "adamw": lambda: optim.AdamW(optim.warmup(2, optim.cosine_decay(0.01, 20)), eps=1e-3),
}


def training_run(make_optimizer, wrap):
    gt.random.seed(0)
    layers = [nn.Dense(3, 4, dtype=float), nn.BatchNorm(4, dtype=float), np.tanh, nn.Dropout(0.25)]
    model, optimizer = nn.Sequential(*layers, nn.Dense(4, 2, dtype=float)), make_optimizer()

    @wrap
    def train(x, labels):
        with gt.GradientTape() as tape:
            loss = nn.cross_entropy(model(x), labels)
        variables = model.trainable_variables
        gradients, norm = optim.clip_by_global_norm(tape.gradient(loss, variables), 1.0)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return {"loss": loss.item(), "norm": norm}

    predict, rng, seen = wrap(model), np.random.default_rng(0), []
    for epoch in range(4):
        for _ in range(5):
            seen.append(train(rng.normal(size=(6, 3)), rng.integers(2, size=6)))
        seen.append(predict(X[None], training=False))
        model.eval()
        seen.append(predict(X[None]))
        model.train()
        if epoch == 1:
            optimizer.learning_rate = 0.02
        if epoch == 2:
            layers[0].kernel.trainable = False
    return train, predict, [seen, model.state(), gt.random.normal()]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_training(make_optimizer, monkeypatch):
    monkeypatch.setattr(gt.config, "native", make_optimizer is OPTIMIZERS["adamw"])
    train, predict, got = training_run(make_optimizer, gt.function)
    assert_close(got, training_run(make_optimizer, lambda f: f)[2])
    assert train.replays >= 15, train.explain()
    assert predict.replays >= 3, predict.explain()


def test_dataclass_trainer_and_copies():
    @dataclasses.dataclass
    class Trainer:
        model: nn.Module
        history: list

        @gt.function
        def loss(self, x):
            return np.sum(self.model(x))

    trainer = Trainer(nn.Dense(3, 1), [])
    for _ in range(5):
        trainer.history.append(trainer.loss(X).item())
    assert trainer.loss.replays == 4, trainer.loss.explain()

    layer = nn.Dense(3, 1)
    layer.fast = gt.function(layer.forward)
    layer.fast(X)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        twin.bias.assign_add(1.0)
        assert_close(twin.fast(X), layer(X) + 1, rtol=1e-6)
    assert pickle.loads(pickle.dumps(doubled)) is doubled


@gt.function
def doubled(x):
    return 2 * x


def test_floating_point_errors_that_are_asked_for():
    f = gt.function(np.errstate(invalid="raise")(lambda x: np.sqrt(x)))
    f(abs(X)), f(abs(X))
    with pytest.raises(FloatingPointError):
        f(X)


@pytest.mark.parametrize("warm_calls", [0, 3])
@pytest.mark.parametrize("stays_eager", [False, True])
@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_a_failed_call_leaves_variables_unchanged(error, stays_eager, warm_calls, back_end):
    def check(i):
        if i > 2:
            raise error
        return i

    v, checked = gt.Variable(X), new_op(check)

    @gt.function
    def f(i):
        v.assign_add(np.random.rand() * 0 + 1 if stays_eager else 1)
        return v[checked(i)]

    for _ in range(warm_calls):
        f(np.array(0))
    with pytest.raises(error):
        f(np.array(7))
    with pytest.raises(error), gt.GradientTape():
        f(np.array(7))
    assert_close(v, X + warm_calls)
    assert f(np.array(0)).item() == warm_calls + 2


def test_an_interrupt_while_compiling_leaves_variables_unchanged(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    v = gt.Variable(0.0)
    monkeypatch.setattr(step, "program_for", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gt.function(lambda: v.assign_add(1.0))()
    assert v.item() == 0


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("wrap", [np.asarray, gt.constant])
def test_results_are_never_overwritten(size, wrap, back_end):
    f = gt.function(lambda x: (x, x[::-1], np.exp(x) + 1, np.ones(2)))
    batch, kept = np.empty(size), []
    for i in range(4):
        batch[:] = i
        kept.append(f(wrap(batch)))
        assert kept[-1][3][0] == 1
        kept[-1][3][0] = 7
    for i, results in enumerate(kept):
        assert_close([x[0] for x in results[:3]], [i, i, math.exp(i) + 1])


@pytest.mark.parametrize("keep", [lambda y: y[1:], np.asarray, np.from_dlpack, gt.Variable])
def test_a_result_that_lives_on_in_another_form_is_not_overwritten(keep, back_end):
    f = gt.function(lambda x: (x + 1, x + 2))
    kept = [keep(f(gt.constant([i, i]))[i % 2]) for i in range(8)]
    assert [int(x[0]) for x in kept] == [i + 1 + i % 2 for i in range(8)]


def test_a_very_deep_result():
    f = gt.function(lambda x: functools.reduce(lambda rest, _: [rest], range(210), x + 1))
    assert repr(f(np.float64(1))) == repr(f(np.float64(1)))
    assert f.replays == 1


def test_returned_nests(back_end):
    def f(x):
        return {"b": Pair(x, [x * 2, None]), "a": Params(x.sum()), "c": ("text", 3, [])}

    compiled = assert_same_calls(f, [(X,), (-X,), (gt.constant(X),), (gt.constant(-X),)])
    compiled(X)["c"][2].append(1)
    assert compiled(X)["c"][2] == []
    assert list(compiled(X)) == ["b", "a", "c"]


def test_a_dict_keyed_by_variables(back_end):
    a, b = gt.Variable(1.0), gt.Variable(2.0)

    @gt.function
    def gradients():
        with gt.GradientTape() as tape:
            y = a * 10 + b * 20
        return tape.gradient(y, {a: a, b: b})

    for value in (1.0, 3.0):
        a.assign(value)
        assert_close([gradients()[a], gradients()[b]], [10, 20])
    assert gradients.replays == 3, gradients.explain()


def test_objects_are_made_anew_in_each_call():
    @dataclasses.dataclass
    class Report:
        x: np.ndarray

        def __post_init__(self):
            self.total = self.x.sum()

    report, closure = gt.function(Report), gt.function(lambda x: lambda: x)
    for x in (X, X, X + 1):
        assert_close([report(x).total, closure(x)()], [x.sum(), x])
    assert "returns an object of type Report" in report.explain()


def test_the_cache_is_bounded_and_keeps_what_is_used(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)
    f = gt.function(lambda x: x.sum())
    for n in range(200):
        assert (f(np.ones(n + 4)), f(X)) == (n + 4, 0)
    assert len(f._versions) == function._SIGNATURES
    assert f.replays == 199
    assert f.traces <= 9
    assert len(f.explain().splitlines()) < 25
    for _ in range(20):
        f(np.ones(2))
    assert f.replays > 205


def test_a_value_that_keeps_changing_is_not_compiled_each_time(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)
    box = [0]
    f = gt.function(lambda x: x * box[0])
    for i in range(300):
        box[0] = i // 2
        assert_close(f(X), X * box[0])
    assert f.traces <= 10
    assert re.search(r"Staying eager .* box\[0\] changed", f.explain())


@pytest.mark.parametrize("rates", [[1.0], [1.0, 2.0, 3.0]])
def test_threads(rates, back_end):
    total = gt.Variable(0.0)

    @gt.function
    def f(x, rate):
        total.assign_add(rate)
        return np.sin(x).sum()

    def work(i):
        x = np.full(2000, float(i))
        return f(x, rates[i % len(rates)]) - np.sin(x).sum()

    with ThreadPoolExecutor(4) as pool:
        assert max(map(abs, pool.map(work, range(300)))) < 1e-8
    assert total.item() == 300 * np.mean(rates)

    # Threads may keep disturbing each other's traces. Once there is a graph, they all replay it.
    f = gt.function(f.__wrapped__)
    list(map(work, range(3)))
    before = f.replays
    with ThreadPoolExecutor(4) as pool:
        assert max(map(abs, pool.map(work, range(297)))) < 1e-8
    assert (total.item(), f.replays - before) == (600 * np.mean(rates), 297)


@pytest.mark.parametrize("run", [1, 2])
def test_another_thread_assigns_during_a_trace(run):
    total, runs = gt.Variable(0.0), []

    def interrupt(x):
        runs.append(x)
        if len(runs) == run:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(total.assign_add, 100.0).result()
        return x

    op = new_op(interrupt)
    f = gt.function(lambda x: op(total.assign_add(1.0) * x).item())
    f(1.0)
    assert total.item() == 101


def test_transforms_see_through_a_compiled_function(back_end):
    w = gt.Variable(2.0)
    f = gt.function(lambda x: np.sum(w * x**3))
    f(X), f(X)
    assert_close(gt.grad(f)(X), 6 * X**2)
    assert_close(gt.hessian(f)(X), np.diag(12 * X))
    assert_close(gt.vmap(f)(X), 2 * X**3)
    with gt.GradientTape() as tape:
        y = f(X)
    assert_close(tape.gradient(y, w), np.sum(X**3))
    outer = gt.function(lambda x: gt.grad(f)(x) + f(x))
    for x in (X, -X):
        assert_close(outer(x), 6 * x**2 + 2 * np.sum(x**3))
    assert outer.replays == 1, outer.explain()


def test_an_overridden_rule_applies():
    f = gt.function(gt.grad(lambda x: np.sum(np.sin(x))))
    f(X), f(X)
    with gt.registry.override("Sin", lambda op, grad: grad):
        assert_close(f(X), np.ones(3))
    assert_close(f(X), np.cos(X))


def test_random_draws_follow_the_eager_stream(back_end):
    def draw(x, scale):
        gt.random.normal(size=2)  # unused, but it moves the stream on
        noisy = gt.recompute_grad(lambda x: nn.dropout(x, 0.5) * gt.random.normal(0, scale, 3))
        return gt.value_and_grad(lambda x: np.sum(noisy(x) ** 2))(x) if x[0] > 0 else x

    runs = []
    for f in (draw, compiled := gt.function(draw)):
        gt.random.seed(1)
        runs.append([f(gt.constant(X * (-1) ** (i // 3)), 1.0 + i) for i in range(12)])
    assert_close(*runs)
    assert compiled.replays == 9, compiled.explain()


def test_names_of_ops_and_attrs_stay_text(back_end):
    text = f"x)\nraise SystemExit  # {back_end} '\" lambda"
    op = gt.register_op(text, lambda x, **attrs: x * len(attrs[text]))
    f = gt.function(lambda x: op(x, **{text: text}) + 1)
    for _ in range(2):
        assert_close(f(X), X * len(text) + 1)
    assert f.replays == 1
    assert "raise " not in f.source
    assert [op.op_name for op in f.operations] == [text, "Add"]


def test_errors():
    with pytest.raises(TypeError, match="Give it a function"):
        gt.function(3)
    with pytest.raises(RuntimeError, match="no graph yet"):
        gt.function(np.sin).source  # noqa: B018


def test_explain_says_why_a_call_under_a_tape_was_not_compiled():
    square = gt.function(lambda x: x * x)
    assert [gt.grad(square)(x) for x in (1.0, 2.0)] == [2, 4]
    assert square.explain().count("Put gt.function outermost") == 1


def test_a_named_tuples_constructor_runs_once():
    class Halved(collections.namedtuple("Halved", "value")):
        def __new__(cls, value):
            return super().__new__(cls, value / 2)

    f = gt.function(lambda x: Halved(x))
    assert [f(gt.constant(8.0)).value.item() for _ in range(3)] == [4] * 3


def test_a_long_chain_of_modest_arrays_is_not_all_kept(back_end):
    def chain(x):
        for _ in range(50):
            x = np.sin(x)
        return x

    compiled, x = gt.function(chain), gt.constant(np.ones(2000))
    compiled(x), compiled(x)
    peak = peak_memory(lambda: compiled(x))
    assert compiled.replays == 2 and peak < 5 * x.nbytes
