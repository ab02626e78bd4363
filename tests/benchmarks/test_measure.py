import numpy as np
import pytest

from benchmarks import measure


def distance(found, expected):
    return measure.disagreement(measure.fingerprint(found), measure.fingerprint(expected))


def test_fingerprints_estimate_the_relative_distance_of_the_worst_array():
    large, small, noise = np.random.default_rng(0).normal(size=(3, 30, 30))
    large, small, noise = 1e6 * large, 1e-9 * small, 1e-9 * noise
    assert distance([large, small], [np.asfortranarray(large), small]) == 0
    assert 0.003 < distance([large, small + 0.01 * noise], [large, small]) < 0.03


@pytest.mark.parametrize(
    "spoil",
    [lambda x: [x.T], lambda x: [-x], lambda x: [0 * x], lambda x: [np.nan * x], lambda x: []],
    ids=["transposed", "negated", "zero", "nan", "missing"],
)
def test_a_wrong_gradient_disagrees(spoil):
    x = np.random.default_rng(0).normal(size=(5, 5))
    assert distance(spoil(x), [x]) > 0.5


def test_median_time_leaves_out_warm_up_and_outliers(monkeypatch):
    now, durations = [0.0], iter([100.0] * measure.WARM_UP_CALLS + [2, 2, 50, 2, 1])

    def call():
        now[0] += next(durations)

    monkeypatch.setattr(measure, "perf_counter", lambda: now[0])
    assert measure.median_time(call) == 2


@pytest.mark.skipif(not measure.CAN_MEASURE_MEMORY, reason="needs Linux with glibc")
def test_peak_growth_counts_temporaries_and_kept_buffers_but_no_earlier_peak():
    mebibyte = 2**20
    baseline = measure.memory_in_use()
    np.ones(200 * mebibyte, np.uint8)
    kept = np.ones(40 * mebibyte, np.uint8)
    growth = measure.peak_growth(lambda: kept.copy(), baseline)
    assert growth / mebibyte == pytest.approx(80, abs=15)
