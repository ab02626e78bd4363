"""The benchmark over the op samples."""

import pytest
from samples import SAMPLES

from benchmarks import ops


@pytest.mark.parametrize("name", ["sin", "outer", "linalg.solve", "concatenate"])
def test_samples_grow_to_about_the_size_asked_for(name, monkeypatch):
    monkeypatch.setattr(ops, "SLOW", float("inf"))
    args, size = ops.enlarged(SAMPLES[name], 10_000)
    assert 5_000 < size < 100_000
    assert size == max(x.size for x in [*args, SAMPLES[name](*args)])


def test_only_ops_that_numpy_does_not_excuse_are_over_the_limit():
    rows = [
        ops.Row("fast", 10, numpy=1, gradtape=3, torch_forward=1, torch=2),
        ops.Row("excused", 10, numpy=3, gradtape=9, torch_forward=1, torch=2),
        ops.Row("slow", 10, numpy=1, gradtape=5, torch_forward=1, torch=2),
        ops.Row("alone", 10, numpy=1, gradtape=50),
    ]
    summary, against_torch, against_numpy = ops.report(rows, worst=1).split("\n\n")
    assert "PyTorch runs 3" in summary and "1 are over the limit" in summary
    assert "slow *" in against_torch and "alone" in against_numpy


def test_only_a_sample_in_doubt_is_timed_again(monkeypatch):
    monkeypatch.setattr(ops, "best_time", lambda times, seconds: times.pop(0))
    clear = ops.timed("clear", 10, [[1], [2], [1], [2]], 1)
    noisy = ops.timed("noisy", 10, [[1] * 4, [9, 8, 3, 7], [1] * 4, [2] * 4], 1)
    assert (clear.ratio, noisy.ratio) == (1, 1.5)


def test_the_check_for_discarded_elements_is_found_and_timed(monkeypatch):
    monkeypatch.setattr(ops, "CASES", [case for case in ops.CASES if case.name == "mlp"])
    rows = ops.discard_check(seconds=0, scale=0.1).splitlines()[2:]
    assert len(rows) == 2 and all(row.endswith("% |") for row in rows)
