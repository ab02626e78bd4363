"""The choice between running alone and with the workers, on a clock that the test moves."""

import pytest

from gradtape.graph.native import sharing


@pytest.mark.parametrize("unit", [1e-4, 1e-2])
def test_a_short_program_follows_whichever_way_is_faster(unit, monkeypatch):
    now, cost_shared, chooser = [0], [1], sharing.Sharing()
    monkeypatch.setattr(sharing, "perf_counter", lambda: now[0])

    def work(job):
        now[0] += unit * (cost_shared[0] if job else 2)
        return bool(job)

    shares = []
    for _ in range(16 + 32 + 64 + 128):
        chooser.run(work)
    for cost_shared[0] in (1, 3, 1):
        shares.append(sum(chooser.run(work) for _ in range(256)))
    assert shares == ([252, 4, 252] if unit < 1e-3 else [256] * 3)
