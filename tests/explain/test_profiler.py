"""`gt.profile()`, with a clock that the ops themselves advance."""

import numpy as np
import pytest

import gradtape as gt
from gradtape.explain import profiler

clock = [0.0]


@gt.register_op("ProfiledOp")
def slow(x):
    clock[0] += 2
    return x


@gt.register_gradient("ProfiledOp", saves="none")
def slow_gradient(op, grad):
    clock[0] += 5
    return grad * 1


@pytest.fixture(autouse=True)
def made_up_time(monkeypatch):
    monkeypatch.setattr(profiler, "perf_counter", lambda: clock[0])


def test_time_goes_to_the_op_and_the_pass_that_spent_it():
    with gt.profile() as p:
        for _ in range(30):
            gt.grad(lambda x: np.sin(slow(x)))(1.0)
    assert p.ops["ProfiledOp"] == profiler.OpCost(30, 60, 150, 0)
    assert p.ops["Sin"] == profiler.OpCost(30, 0, 0, 30 * 8)
    header, first, *_, total = (line.split() for line in str(p).splitlines())
    assert header[:2] == ["op", "calls"]
    assert first == ["ProfiledOp", "30", "60000.000", "150000.000", "100%", "0"]
    assert total[-1] == "240"


def test_saved_bytes_count_what_rules_read_and_each_array_once():
    x = gt.Variable(np.ones(1000))
    with gt.profile() as p:
        with gt.GradientTape() as tape:
            grown = np.exp(x + 1)  # Add keeps nothing, and Exp its result
            y = np.sum(np.sin(grown.reshape(10, 100)))  # Sin keeps a view of the same memory
        tape.gradient(y, x)
    assert {name: cost.saved_bytes for name, cost in p.ops.items() if cost.saved_bytes} == {
        "Exp": 8000
    }


def test_results_and_their_types_are_unchanged():
    def second(x):
        return gt.grad(gt.grad(lambda x: np.where(x > 0, x**3, 0)))(x)

    with gt.profile():
        inside = second(2.0)
    assert inside == 12
    assert type(inside) is type(second(2.0))


def test_nothing_is_counted_after_the_block_even_if_it_failed():
    with pytest.raises(ZeroDivisionError), gt.profile() as p:
        1 / 0  # noqa: B018
    gt.grad(np.sin)(1.0)
    assert p.ops == {}
    assert str(p).splitlines()[-1].split()[:2] == ["total", "0"]


def test_a_compiled_function_is_profiled_op_by_op():
    step = gt.function(gt.grad(np.sin))
    for _ in range(3):
        step(np.array(1.0))
    with gt.profile() as p:
        inside = step(np.array(1.0))
    assert type(inside) is type(step(np.array(1.0)))
    assert (p.ops["Sin"].calls, p.ops["Sin"].saved_bytes) == (1, 8)
