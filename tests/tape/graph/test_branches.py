"""Python may look at values inside a compiled function, and branch on them."""

import math

import numpy as np
import pytest
from replays import assert_same_calls

import gradtape as gt

X = np.array([1.0, 2.0, -3.0])
X32 = X.astype(np.float32)


def halved_until_small(x):
    while np.max(x) > 1:
        x = x / 2
    return x


def factor_or_nothing(x):
    try:
        np.linalg.cholesky(np.diag(x))
    except np.linalg.LinAlgError:
        return x * 0
    return x


ON_VALUES = {
    "if": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "truth of a float": lambda x: x * 2 if np.maximum(x[0], 0) else x - 1,
    "while": halved_until_small,
    "max": lambda x: max(x[0], x[1]),
    "mask": lambda x: x[x > 0],
    "size of a mask": lambda x: x * len(x[x > 0]),
    "unique": lambda x: x * np.unique(np.sign(x)).size,
    "index": lambda x: x * [1, 2, 3][np.argmax(x)],
    "count": lambda x: x * int((x > 0).sum()),
    "except": factor_or_nothing,
    "item": lambda x: x * x[0].item(),
    "float": lambda x: x * math.exp(x[0]),
    "math of an item": lambda x: x * math.exp(x[0].item()),
    "array of items": lambda x: np.array([x[0].item(), x.item(1)]),
    "item in a rule": gt.grad(
        lambda x: gt.custom_gradient(lambda y: (y, lambda g: g * y.item()))(x[0])
    ),
    "asarray": lambda x: x * np.asarray(x),
    "no rule": lambda x: x * np.histogram(x, 3, (-9, 9))[0],
    "text": lambda x: f"{x[0]:.2f}",
    "lookup": lambda x: np.arange(5.0)[(x > 0) * 2],
    "nan": gt.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(np.maximum(x, 0)), 0))),
}


@pytest.mark.parametrize("f", ON_VALUES.values(), ids=ON_VALUES)
def test_python_may_look_at_values(f, back_end):
    for arrays in ([abs(X), X, -X, 3 * X], [-abs(X), abs(X)]):
        assert_same_calls(f, [(x,) for x in arrays * 2])


def test_an_item_may_be_returned_or_computed_with(back_end):
    w = gt.Variable(np.float32(1))

    def f(x):
        with gt.GradientTape() as tape:
            loss = np.sum((w * x) ** 2)
            scaled = loss / loss.item()
        large = 2 * w.item() if loss.item() > 1 else 0
        return {"loss": loss.item(), "large": large, "slope": tape.gradient(scaled, w)}

    compiled = assert_same_calls(f, [(X32 * i,) for i in (1, 2, 3, 0.01, 0.02)])
    assert compiled.traces == 2, compiled.explain()
    text = assert_same_calls(lambda x: f"{x.sum().item():.1f}", [(X + i,) for i in range(9)])
    assert "takes a value out of a tensor" in text.explain()


def test_floats_in_give_plain_numbers_out():
    assert assert_same_calls(gt.grad(lambda x: x**3), [(1.0,), (2.0,), (3.0,)]).replays == 1


def test_each_branch_gets_a_graph():
    f = assert_same_calls(ON_VALUES["if"], [(X + 1,), (X - 1,)] * 10)
    assert f.traces == 2
    assert "went another way" in f.explain()


def test_python_may_look_at_constants():
    table = gt.constant(X)
    assert assert_same_calls(lambda x: x * (table * 2).numpy(), [(X,)] * 2).replays == 1
