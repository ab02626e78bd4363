"""Whatever a compiled function reads is watched, so that no replay is stale."""

import abc
import collections
import contextlib
import copy
import dataclasses
import functools
import io
import logging
import operator
import os
import pathlib
import sys
import types
import typing

import numpy as np
import pytest
from support import Plain, Slotted, new_op

import gradtape as gt

X = np.array([1.0, 2.0])
SCALE = 2.0
LOGGER = logging.getLogger("trainer")


def assert_follows(f, change):
    """The compiled function replays, notices the change, and then replays again."""
    compiled, results = gt.function(f), []
    for act in (lambda: None, change):
        act()
        want, before = f(X), compiled.replays
        for _ in range(2):
            np.testing.assert_array_equal(compiled(X), want)
        assert compiled.replays == before + 1, compiled.explain()
        results.append(want)
    assert not np.array_equal(*results)


@dataclasses.dataclass
class Data:
    scale: float = 2.0


class Abstract(Plain, abc.ABC, typing.Generic[typing.TypeVar("T")]):
    pass


class Computed:
    _half = 1.0
    scale = property(lambda self: 2 * self._half, lambda self, x: setattr(self, "_half", x / 2))


class Forwarding:
    def __init__(self):
        vars(self)["table"] = {"scale": 2.0}

    def __getattr__(self, name):
        try:
            return self.table[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self.table[name] = value


def with_scale(thing):
    thing.scale = 2.0
    return thing


HOLDERS = {
    "object": Plain,
    "slots": Slotted,
    "dataclass": Data,
    "abstract": Abstract,
    "property": Computed,
    "getattr": Forwarding,
    "namespace": lambda: types.SimpleNamespace(scale=2.0),
    "class": lambda: type("Settings", (), {"scale": 2.0}),
    "instance of class": lambda: type("Settings", (), {"scale": 2.0})(),
    "subclass": lambda: type("Sub", (type("Base", (), {"scale": 2.0}),), {}),
    "module": lambda: with_scale(types.ModuleType("settings")),
    "function": lambda: with_scale(lambda: None),
    "compiled function": lambda: with_scale(gt.function(lambda: None)),
    "layer": lambda: with_scale(gt.nn.Module()),
    "dict subclass": lambda: with_scale(type("Table", (dict,), {})()),
}
NAME = "scale"
GETTER = operator.attrgetter(NAME)
READERS = {
    "dot": lambda holder: holder.scale,
    "getattr": lambda holder: getattr(holder, NAME),
    "attrgetter": lambda holder: operator.attrgetter(NAME)(holder),
    "ready attrgetter": lambda holder: GETTER(holder),
}


@pytest.fixture(autouse=True)
def _numpy_back_end(monkeypatch):
    monkeypatch.setattr(gt.config, "native", False)


def test_getattr_may_reach_a_module_that_imports_path():
    settings = types.ModuleType("settings")
    settings.Path, settings.scale = pathlib.Path, 2.0
    assert_follows(lambda x: x * getattr(settings, NAME), lambda: setattr(settings, NAME, 3.0))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_attributes(make, read):
    holder = make()
    assert_follows(lambda x: x * read(holder), lambda: setattr(holder, "scale", 3.0))


@pytest.mark.parametrize("make", HOLDERS.values(), ids=HOLDERS)
def test_attributes_of_arguments(make):
    holder, f = make(), gt.function(lambda x, holder: x * holder.scale)
    for scale in (2.0, 2.0, 3.0, 3.0):
        holder.scale = scale
        np.testing.assert_array_equal(f(X, holder), X * scale)
    assert f.replays == 2, f.explain()


@pytest.mark.parametrize("make", [Plain, HOLDERS["class"], HOLDERS["module"]])
def test_attribute_that_appears(make):
    holder = make()
    assert_follows(lambda x: x * getattr(holder, "gain", 1), lambda: setattr(holder, "gain", 3))


@pytest.mark.parametrize(
    "box",
    [
        [2.0],
        {0: 2.0},
        np.array([2.0]),
        np.full(100_000, 2.0),
        bytearray([2]),
        collections.deque([2.0]),
        collections.OrderedDict({0: 2.0}),
        collections.defaultdict(float, {0: 2.0}),
        collections.UserDict({0: 2.0}),
        collections.ChainMap({0: 2.0}),
    ],
    ids=lambda box: type(box).__name__,
)
def test_containers_changed_in_place(box):
    nested = {"a": [(box,)]}
    assert_follows(lambda x: x * nested["a"][0][0][0], lambda: operator.setitem(box, 0, 3))


def test_lengths_keys_and_order():
    items, names, table, flags = [1.0], {"a"}, {"a": 1.0, "b": 2.0}, dict.fromkeys("a")
    assert_follows(lambda x: x * sum(items), lambda: items.append(1.0))
    assert_follows(lambda x: x * ("b" in names), lambda: names.add("b"))
    assert_follows(lambda x: x * list(table.values()), lambda: table.update(a=table.pop("a")))
    assert_follows(lambda x: x * ("b" in flags), lambda: flags.update(b=flags.pop("a")))


def test_closure_and_global(monkeypatch):
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    assert_follows(lambda x: x * scale, change)
    helper = lambda x: np.stack([each * SCALE for each in x])  # noqa: E731
    assert_follows(lambda x: helper(x), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_sign_of_zero_and_rebound_tensor():
    box = [0.0, gt.constant(2.0)]
    assert_follows(lambda x: np.copysign(x, box[0]), lambda: operator.setitem(box, 0, -0.0))
    assert_follows(lambda x: x * box[1], lambda: operator.setitem(box, 1, gt.constant(3.0)))


def test_a_view_sees_writes_to_its_base():
    base = np.ones((2, 2))
    column = base[:, 0]
    assert_follows(lambda x: x * column, lambda: base.fill(3))


def decorated(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args)

    return wrapper


class Scaler:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self, x):
        return x * self.weights

    __rmul__ = __call__
    __array_ufunc__ = None


@contextlib.contextmanager
def lending(weights):
    yield weights


def in_block(weights):
    def f(x):
        with lending(weights) as lent:
            return x * lent

    return f


ROUTES = {
    "default": lambda w: lambda x, w=w: x * w,
    "keyword default": lambda w: lambda x, *, w=w: x * w,
    "partial": lambda w: functools.partial(np.multiply, w),
    "partial keyword": lambda w: functools.partial(lambda x, w: x * w, w=w),
    "decorator": lambda w: decorated(lambda x: x * w),
    "errstate": lambda w: np.errstate(all="ignore")(lambda x: x * w),
    "callable": Scaler,
    "method": lambda w: Scaler(w).__call__,
    "array method": lambda w: w.__mul__,
    "context manager": in_block,
    "grad": lambda w: gt.grad(lambda x: np.sum(x * w)),
    "vmap": lambda w: gt.vmap(lambda x: x * w),
    "jacobian": lambda w: gt.jacobian(lambda x: x * w),
    "hessian": lambda w: gt.hessian(lambda x: np.sum(x**2 * w)),
    "jvp": lambda w: lambda x: gt.jvp(lambda x: x * w, (x,), (x,))[1],
    "compiled": lambda w: gt.function(lambda x: x * w),
    "recompute": lambda w: gt.grad(lambda x: np.sum(gt.recompute_grad(lambda x: x * w)(x))),
    "custom": lambda w: gt.grad(
        lambda x: np.sum(gt.custom_gradient(lambda x: (x, lambda g: g * w))(x))
    ),
    "copy": lambda w: (lambda holder: lambda x: x * copy.copy(holder).scale)(Data(w)),
    "nest": lambda w: (lambda holder: lambda x: x * gt.flatten(holder)[0])(Data(w)),
    "poly1d": lambda w: (lambda p: lambda x: x * p(2.0))(np.poly1d(w)),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_routes_to_an_array(route):
    weights = np.array([2.0, 3.0])
    assert_follows(route(weights), lambda: weights.fill(5))


class ScalingRule:
    scale = 2.0

    def __call__(self, op, grad):
        return grad * self.scale


@pytest.mark.parametrize(
    "as_rule",
    [
        lambda rule: rule,
        lambda rule: lambda op, grad: grad * rule.scale,
        lambda rule: lambda op, grad, rule=rule: grad * rule.scale,
        lambda rule: functools.partial(ScalingRule.__call__, rule),
    ],
)
def test_state_of_a_registered_rule(as_rule):
    rule = ScalingRule()
    op = new_op(lambda x: x + 0, as_rule(rule))
    assert_follows(gt.grad(lambda x: np.sum(op(x))), lambda: setattr(rule, "scale", 3.0))


def test_kernels_and_opaque_rules_run_in_every_replay():
    box = [2.0]
    op = new_op(lambda x: x * box[0], lambda op, grad: np.asarray(grad * op.inputs[0]) * box[0])
    f = gt.function(gt.value_and_grad(lambda x: np.sum(op(x))))
    for box[0] in (2.0, 2.0, 3.0):
        value, gradient = f(X)
        assert value == 3 * box[0]
        np.testing.assert_array_equal(gradient, X * box[0])
    assert f.replays, f.explain()


def test_function_redefined_as_a_notebook_does():
    notebook = {"__name__": "__main__"}
    exec("def helper(x): return x * 2\ndef step(x): return helper(x)", notebook)
    assert_follows(notebook["step"], lambda: exec("def helper(x): return x * 3", notebook))
    reloaded = (lambda x: x * 4).__code__
    assert_follows(notebook["step"], lambda: setattr(notebook["helper"], "__code__", reloaded))


def test_method_replaced_on_the_class_or_the_instance():
    kind = type("Model", (), {"apply": lambda self, x: x * 2})
    model = kind()
    assert_follows(lambda x: model.apply(x), lambda: setattr(kind, "apply", lambda _, x: x * 3))
    assert_follows(lambda x: model.apply(x), lambda: setattr(model, "apply", lambda x: x * 4))


def test_module_imported_inside(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("scale = 2.0")
    monkeypatch.syspath_prepend(tmp_path)

    @gt.function
    def f(x):
        import late_settings

        return x * late_settings.scale

    try:
        for _ in range(3):
            f(X)
        sys.modules["late_settings"].scale = 3.0
        np.testing.assert_array_equal(f(X), X * 3)
        assert f.replays == 1, f.explain()
    finally:
        del sys.modules["late_settings"]


def test_environment(monkeypatch):
    monkeypatch.setenv("STEP_SCALE", "2")
    assert_follows(
        lambda x: x * float(os.environ["STEP_SCALE"]), lambda: monkeypatch.setenv("STEP_SCALE", "3")
    )


def test_state_that_the_step_does_not_name_may_change():
    class Trainer(gt.nn.Module):
        def __init__(self):
            self.layer, self.history, self.epoch = gt.nn.Dense(2, 1), [], 0
            self.log, self.batches = io.StringIO(), iter(range(9))

        @gt.function
        def step(self, x):
            assert x.shape == (2,)
            LOGGER.debug("a step")
            with gt.GradientTape() as tape:
                loss = np.sum(self.layer(x))
            return tape.gradient(loss, self.trainable_variables)

    trainer = Trainer()
    for trainer.epoch in range(8):
        trainer.history.append(float(len(trainer.step(X))))
    assert trainer.step.replays >= 6, trainer.step.explain()
    trainer.history.append(gt.Variable(1.0))
    assert len(trainer.step(X)) == 3


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(2)])
def test_a_memoised_table(cache):
    table = cache(lambda n: {"ones": np.ones(n)})
    assert_follows(lambda x: x * table(2)["ones"], lambda: table(2)["ones"].fill(3))


def test_a_whole_data_set_is_not_copied():
    data = np.broadcast_to(1.0, (10**6, 10**6))
    f = gt.function(lambda x: x * data[0, :2])
    np.testing.assert_array_equal(f(X), X)
    assert "wrap it in gt.constant" in f.explain()


def test_a_tape_from_outside_keeps_it_eager():
    w = gt.Variable(3.0)
    with gt.GradientTape(persistent=True) as tape:
        y = w * w
    f = gt.function(lambda: tape.gradient(y, w))
    assert [f().item(), f().item()] == [6, 6]
    assert "cannot be watched" in f.explain()


def test_an_outer_profile_hook_comes_back():
    def hook(*_):
        pass

    sys.setprofile(hook)
    try:
        gt.function(np.sin)(X)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
