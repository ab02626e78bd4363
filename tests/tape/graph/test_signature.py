"""The arguments of a compiled function: which choose a graph, and which are its inputs."""

import dataclasses
import json
import math

import numpy as np
import pytest
from replays import assert_same_calls
from support import assert_close

import gradtape as gt

X = np.array([1.0, 2.0, -3.0])


@dataclasses.dataclass
class Params:
    weights: np.ndarray
    rate: float = 0.5


def test_shapes_dtypes_and_settings_choose_the_graph(back_end):
    arrays = [X, X[:2], X.astype(np.float32), X[::-1], gt.constant(X)]
    calls = [(x, flag) for x in arrays for flag in (True, None)] * 4
    f = assert_same_calls(lambda x, flag: x * 2 if flag else x + 1, calls)
    assert f.traces == 8, f.explain()
    assert_same_calls(lambda x, n: x.astype(int) * n, [(X, n) for n in (1, True, 1.0)])
    assert assert_same_calls(lambda x, i: x[i], [(X, slice(n)) for n in (1, 2, 1)]).replays == 1


def test_the_order_of_a_dict_matters():
    calls = [({"a": X, "b": -X},), ({"b": -X, "a": X},)] * 2
    assert assert_same_calls(lambda d: np.concatenate(list(d.values())), calls).replays == 2


def test_dataclass_arguments():
    kind = dataclasses.make_dataclass("Scaled", [], bases=(Params,), namespace={"gain": 1.0})
    f = gt.function(lambda p: p.weights * p.rate * p.gain)
    for i in range(6):
        kind.gain = 1.0 + (i > 3)
        assert_close(f(kind(X + i, 0.1 * i)), (X + i) * 0.1 * i * kind.gain)
    assert f.replays == 3, f.explain()
    params = kind(X)
    for params.gain in (3.0, 3.0, 4.0):
        assert_close(f(params), X * 0.5 * params.gain)


def test_changes_to_containers_reach_the_caller():
    @gt.function
    def update(table, items, params):
        table["w"] = table["w"] + 1
        items.append(len(items))
        params.weights = params.weights * 2

    table, items, params = {"w": X, "b": X}, [X], Params(X)
    for _ in range(5):
        update(table, items, params)
    assert_close([table["w"], params.weights], [X + 5, X * 32])
    assert items[0] is table["b"] is X
    assert items[1:] == [1, 2, 3, 4, 5]


def test_an_array_argument_cannot_be_changed_in_place():
    @gt.function
    def update(w):
        w -= 1

    with pytest.raises(TypeError, match="x = x - step"):
        update(X.copy())

    def accumulate(x):
        total = x * 2
        total += x
        return total

    assert_same_calls(accumulate, [(X,), (-X,)])


X32 = X.astype(np.float32)
OF_A_FLOAT = {
    "product": lambda x, r: x * r,
    "arithmetic": lambda x, r: (x * (1 - r) ** 2 / -r, +r % 1 + r**0.5),
    "where": lambda x, r: np.where(x > r, x, r),
    "clip": lambda x, r: np.clip(x, -r, r) + np.maximum(x, r),
    "full": lambda x, r: np.full_like(x, r) * np.sqrt(r),
    "power": lambda x, r: abs(x) ** r,
    "comparison": lambda x, r: (x * ((r > 0) * 0.5) * min(r, 5.0), r == 7),
    "isinstance": lambda x, r: x * r if isinstance(r, float) else x,
    "gradient": lambda x, r: gt.grad(lambda x: np.sum(r * x**2))(x),
    "by the float": lambda x, r: gt.grad(lambda r: np.sum(r**2 * x))(r),
}


@pytest.mark.parametrize("f", OF_A_FLOAT.values(), ids=OF_A_FLOAT)
def test_a_changing_float_is_an_input(f, back_end):
    compiled = assert_same_calls(f, [(X32, 0.1 * i) for i in range(1, 9)])
    assert compiled.traces == 2, compiled.explain()


def test_a_changing_float_can_be_assigned():
    v = gt.Variable(np.float32(0))
    f = gt.function(lambda rate: v.assign_add(rate * gt.random.bernoulli(1.0).astype(v.dtype)))
    g = gt.function(lambda rate: v.assign_add(rate))
    for i in range(6):
        f(float(i)), g(float(i))
    assert (v.item(), f.traces, g.traces) == (30, 2, 2), g.explain()


@pytest.mark.parametrize(
    "f",
    [
        lambda x, t: x / (1 - 0.9**t),
        lambda x, t: (x * t, t + 1),
        lambda x, t: x[t % 3],
        lambda x, t: x * [1, 2][t % 2] if t % 5 else -x,
    ],
)
def test_a_counter_is_an_input(f, back_end):
    compiled = assert_same_calls(f, [(X32, t) for t in range(1, 30)])
    assert compiled.replays >= 23, compiled.explain()


NEED_THE_VALUE = {
    "math": lambda x, n: x * math.sqrt(n),
    "text": lambda x, n: (x, f"{n} {n:.1f} {n!r}", json.dumps(n)),
    "type": lambda x, n: x * (type(n) in (int, float)),
    "key": lambda x, n: x * {n: 2}[n + 0] * round(n / 3),
    "size": lambda x, n: np.tile(x, int(n)),
    "roll": lambda x, n: np.roll(x, int(n)),
    "method": lambda x, n: x * n.as_integer_ratio()[0],
    "powers": lambda x, n: (x, 2 ** (20 - n), 20**n, (25 - n) ** 0.5),
    "huge": lambda x, n: x * 1e-30 * (n * 10**16),
}


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("f", NEED_THE_VALUE.values(), ids=NEED_THE_VALUE)
def test_numbers_stay_numbers(f, kind, back_end):
    numbers = [*range(1, 7), 15, 19, 21, 30, *[1000] * (f is NEED_THE_VALUE["huge"])]
    assert_same_calls(f, [(X, kind(n)) for n in numbers])


def test_a_number_that_python_needs_is_not_compiled_again_and_again():
    f = assert_same_calls(NEED_THE_VALUE["math"], [(X, 0.5 * i) for i in range(50)])
    assert f.traces == 2, f.explain()
    assert "Python needs the value" in f.explain()


def test_a_stand_in_that_changes_an_update_is_not_used():
    v = gt.Variable(0.0)
    f = gt.function(lambda n: v.assign_add(n if type(n) is float else 0.0))
    for i in range(6):
        f(float(i))
    assert v.item() == 15


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda x, n: x.astype(np.int8) + n, OverflowError),
        (lambda x, n: np.tile(x, 3)[n], IndexError),
        (lambda x, n: x * (1 / (n - 300)), ZeroDivisionError),
    ],
)
def test_a_number_out_of_range_raises_as_in_eager_mode(f, error, back_end):
    compiled = assert_same_calls(f, [(X, n) for n in range(7)])
    assert compiled.replays == 3
    with pytest.raises(error):
        compiled(X, 300)


def test_only_real_numbers_are_logged():
    log = []

    @gt.function
    def f(x, i, rate):
        if i % 10 == 9:
            log.append((i, rate))
        return x * rate

    for i in range(40):
        assert_close(f(X, i, i / 2), X * i / 2)
    assert json.dumps(log) == "[[9, 4.5], [19, 9.5], [29, 14.5], [39, 19.5]]"
    assert f.replays >= 20, f.explain()
