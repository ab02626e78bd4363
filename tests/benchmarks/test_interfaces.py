import pytest

from benchmarks import interfaces
from benchmarks.interfaces import Timing


def timing(library, way, seconds, result=1.0):
    return Timing(library, "grad", way, seconds, [[result]])


def test_only_a_compiled_way_is_compared_with_compiled_peers():
    peers = [timing("torch", "func", 9), timing("torch", "tape", 6), timing("jax", "compiled", 1)]
    ours = [timing("gradtape", "tape", 3), timing("gradtape", "compiled", 2)]
    rows = interfaces.compare("small", peers + ours)
    assert [row.ratio for row in rows] == [2, 0.5]
    gaps = interfaces.report(rows, worst=1).split("## The worst gaps")[1].split("\n\n")[1]
    assert "jax" in gaps and "torch" not in gaps


def test_results_that_differ_are_not_reported_as_times():
    with pytest.raises(ValueError, match="differ"):
        interfaces.compare("small", [timing("torch", "a", 1), timing("gradtape", "b", 1, 1.01)])


def test_the_command_times_each_way_of_the_chosen_features(capsys):
    chosen = ["--match", "^(multiply|load)$", "--sizes", "small", "--scale", "0.5"]
    interfaces.main(["--libraries", "gradtape", *chosen, "--seconds", "0.001"])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "small" in line]
    assert [row[2].strip() for row in rows] == ["operator", "np.*", "gt.*", "gt.*"]
    assert all(row[4].strip().endswith("s") for row in rows)
