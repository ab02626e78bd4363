"""An op that cannot be taken back runs once in each call, with the values that Python gives it."""

import numpy as np
import pytest

import gradtape as gt
from gradtape.graph.stages import Once
from gradtape.ops.dispatch import apply
from gradtape.ops.op import Op


@pytest.fixture
def channel():
    """An op that notes what it is sent and answers with the double, and the notes."""
    sent = []
    kernel = Once(lambda x: sent.append(np.array(x).tolist()) or (np.asarray(2 * x),))
    op = Op("Send", kernel, differentiable=False, stateful=True)
    return (lambda x: apply(op, (x,), {})), sent


def test_branches_before_between_and_after(channel, back_end):
    send, sent = channel
    total = gt.Variable(0.0)

    def step(x, rate):
        noise = gt.random.uniform() / 100
        first = send(x[0] + noise if x[0] > 0 else -x[0] * rate)
        second = send(x[1] if first > 1 else 7.0 * x[1])
        total.assign_add(second * (rate + 1) if second > 0 else first + noise)
        return first, x

    def run(f):
        gt.random.seed(0)
        total.assign(0.0)
        sent.clear()
        rng = np.random.default_rng(0)
        results = [f(rng.normal(size=2), rng.uniform())[0].item() for _ in range(40)]
        return [*results, *sent, total.item()]

    compiled = gt.function(step)
    np.testing.assert_allclose(run(compiled), run(step), rtol=1e-12)
    assert compiled.replays >= 20, compiled.explain()


def test_nothing_is_sent_by_a_call_that_fails_first_and_nothing_is_left_over(channel, back_end):
    send, sent = channel
    compiled = gt.function(lambda x, i, j: (x * send(x[i].sum()))[j].sum())
    x, good, bad = gt.constant([1.0, 2.0]), np.array([0]), np.array([9])
    assert [compiled(x, good, good).item() for _ in range(2)] == [2, 2]
    assert compiled.replays == 1, compiled.explain()
    for indices, count in [((bad, good), 2), ((good, bad), 3)]:
        with pytest.raises(IndexError):
            compiled(x, *indices)
        assert len(sent) == count
    assert compiled(x + 1, good, good).item() == 8
