"""The whole command, at tiny sizes, with JAX as the peer."""

import json

import pytest

from benchmarks import scaling
from benchmarks.__main__ import main

TINY = ["--sizes", "small", "--scale", "0.3", "--seconds", "0.001"]
WORKLOADS = ["integrator", "mlp", "rnn", "pinn", "mixture", "stencil"]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmarks") / "run.json"
    main([*TINY, "-e", "jax.jit", "gradtape", "-w", *WORKLOADS, "--json", str(path)])
    return path


def test_every_workload_agrees_with_jax(saved):
    ours = [record for record in read(saved)["records"] if record["engine"] == "gradtape"]
    outcomes = [record.get("detail") or record["checked_against"] for record in ours]
    assert outcomes == ["jax.jit"] * len(WORKLOADS)


def test_earlier_figures_are_marked_and_kept(saved, tmp_path, capsys):
    merged = tmp_path / "merged.json"
    arguments = ["-e", "gradtape-no-llvm", "-w", "mlp", "--against", str(saved)]
    assert main([*TINY, *arguments, "--json", str(merged)]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| mlp"))
    assert ["†" in cell for cell in row.split("|")[2:-1]] == [True, True, False]
    assert len(read(merged)["records"]) == len(read(saved)["records"]) + 1


def test_a_result_that_disagrees_is_not_timed(saved, tmp_path, capsys):
    run, spoiled = read(saved), tmp_path / "spoiled.json"
    gradient = run["records"][0]["fingerprint"][0]
    gradient[:] = [1.0001 * value for value in gradient]
    spoiled.write_text(json.dumps(run))
    assert main([*TINY, "-e", "gradtape", "-w", "integrator", "--against", str(spoiled)]) == 1
    assert "gradtape, disagrees: differs from jax.jit" in capsys.readouterr().out


def test_a_run_at_another_scale_is_refused(saved):
    with pytest.raises(SystemExit, match="measured at --scale"):
        main(["--against", str(saved), "--json", str(saved)])


def test_figures_for_other_dimensions_are_not_compared(saved, tmp_path, capsys):
    relabelled = tmp_path / "relabelled.json"
    relabelled.write_text(json.dumps(read(saved) | {"scale": 0.2}))
    main([*TINY, "--scale", "0.2", "-e", "gradtape", "-w", "mlp", "--against", str(relabelled)])
    output = capsys.readouterr().out
    assert "jax.jit" not in output
    assert "gradtape is unchecked" in output


def test_scaling_prints_its_five_tables(capsys):
    scaling.main(["--power", "4"])
    assert capsys.readouterr().out.count("###") == 5
