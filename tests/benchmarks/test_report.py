import json
from xml.etree import ElementTree

import pytest

from benchmarks import chart, report
from benchmarks.tables import format_time

TIMES = {
    "a": {"torch": 8, "autograd": 9, "jax.jit": 3, "gradtape": 1, "gt.function": 1},
    "b": {"torch": 4, "autograd": 1, "jax.jit": 6, "gradtape": 2, "gt.function": None},
}


def record(case, engine, time):
    figures = {"time": time, "first_call": 1, "warm_up_cost": 0, "memory": 0}
    outcome = figures if time else {"status": "timeout", "detail": "too slow"}
    return {"case": case, "dimensions": {}, "engine": engine, "checked_against": "torch"} | outcome


RECORDS = [record(case, *entry) for case, row in TIMES.items() for entry in row.items()]


def test_eager_meets_the_eager_peers_and_compiled_meets_all():
    grid = report.to_grid(RECORDS)
    assert report.speed_ups(grid, "gradtape") == {"a": 8, "b": 0.5}
    assert report.speed_ups(grid, "gt.function") == {"a": 3}


def test_tables_show_losses_and_failures():
    lines = [" ".join(line.split()) for line in report.render(RECORDS).splitlines()]
    assert {
        "| b | autograd | 1 s | 0.50x |",
        "| **geometric mean** | | | 2.00x |",
        "| **worst** | | | 0.50x |",
        "| b | autograd | 1 s | timeout |",
        "| cases counted | | | 1 of 2 |",
        "- gt.function, timeout: too slow (b)",
    } <= set(lines)


def test_chart_shows_wins_losses_and_gaps(tmp_path):
    results, picture = tmp_path / "run.json", tmp_path / "chart.svg"
    results.write_text(json.dumps({"machine": "An <odd> CPU", "records": RECORDS}))
    chart.draw(results, picture)
    texts = set(ElementTree.parse(picture).getroot().itertext())
    assert {"8.00x", "0.50x", "2.00x", "3.00x", "no result", "An <odd> CPU"} <= texts


@pytest.mark.parametrize(("seconds", "text"), [(1.234e-5, "12.3 µs"), (0.9999, "1 s"), (0, "0 ns")])
def test_times_have_three_digits(seconds, text):
    assert format_time(seconds) == text
