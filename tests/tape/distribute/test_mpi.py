"""Real ranks, on loopback. Starting a job is slow, so job.py checks many things in each."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from ranks import run_ranks, succeeded
from scripts import ROOT

import gradtape as gt
from gradtape import distribute

JOB = Path(__file__).with_name("job.py")
TWO_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2"}  # MPICH then treats this machine as two


@pytest.mark.parametrize(("count", "variables"), [(None, {}), (2, {}), (4, TWO_HOSTS)])
def test_the_same_script_passes_on_any_number_of_ranks(count, variables, tmp_path):
    job = succeeded(run_ranks(count, JOB, "checks", folder=tmp_path, **variables))
    assert job.stdout.count(f"of {count or 1} passed") == (count or 1)


def test_a_killed_job_resumes_exactly(tmp_path):
    assert run_ranks(2, JOB, "killed", folder=tmp_path).returncode != 0
    job = succeeded(run_ranks(2, JOB, "resumed", folder=tmp_path))
    assert job.stdout.count("resumed at 4") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken-0.npz", "whole-0.npz"]
    with np.load(tmp_path / "broken-0.npz") as resumed, np.load(tmp_path / "whole-0.npz") as whole:
        assert whole["optimizer.step"] == 8
        np.testing.assert_equal(dict(resumed), dict(whole))


@pytest.mark.parametrize(
    ("how", "message"),
    [("raises", "the message of rank 1"), ("exits", "rank 1 at the end of its script")],
)
def test_a_rank_that_stops_ends_the_job(how, message, tmp_path):
    job = run_ranks(2, JOB, how, folder=tmp_path)
    assert job.returncode != 0
    assert message in job.stderr
    assert "and ends the job" in job.stderr


@pytest.mark.parametrize(
    ("imported", "stop", "message"),
    [
        ("sys", "sys.exit()", "Only 1 of this host's 2 ranks"),
        ("gradtape", "raise OSError('no data')", "no data"),
        ("gradtape.distribute", "raise OSError('no data')", "no data\nThis happened on rank 1"),
        ("gradtape.distribute", "raise SystemExit", "rank 1 at the end of its script"),
    ],
)
def test_a_rank_that_stops_before_joining_ends_the_job(imported, stop, message, tmp_path):
    code = (
        f"import os, {imported}\n"
        f"if os.environ['PMI_RANK'] == '1': {stop}\n"
        "import gradtape; gradtape.distribute.average(1.0)"
    )
    job = run_ranks(2, "-c", code, folder=tmp_path)
    assert job.returncode != 0
    assert message in job.stderr


@pytest.mark.parametrize(
    ("hidden", "message"), [("mpi4py", "gradtape[mpi]"), ("nothing", "each finds itself alone")]
)
def test_ranks_never_train_alone_unawares(hidden, message, tmp_path):
    code = f"import sys, gradtape as gt; sys.modules['{hidden}'] = None; gt.distribute.size()"
    job = run_ranks(1, "-c", code, folder=tmp_path, OMPI_COMM_WORLD_SIZE="2")
    assert message in job.stderr


def test_shards_cover_the_batch(monkeypatch):
    collectives, parts = sys.modules["gradtape.distribute.collectives"], []
    monkeypatch.setattr(collectives, "_uneven", False)
    monkeypatch.setattr(collectives, "size", lambda: 4)
    for rank in range(4):
        monkeypatch.setattr(collectives, "rank", lambda rank=rank: rank)
        parts.append(distribute.shard({"x": gt.constant(range(6)), "y": [5, 4, 3, 2, 1, 0]}))
    assert [part["x"].tolist() for part in parts] == [[0, 1], [2, 3], [4], [5]]
    assert [part["y"] for part in parts] == [[5, 4], [3, 2], [1], [0]]
    assert distribute.shard((list("abcd"), [Path(x) for x in "abcd"])) == (["d"], [Path("d")])


def test_bad_calls(tmp_path):
    w = gt.Variable(1.0)
    with distribute.DistributedGradientTape() as tape:
        y = w * 2
        with pytest.raises(TypeError, match="no gradient can cross"):
            distribute.average(y)
    saving = gt.function(lambda: distribute.save(tmp_path / "run.npz", w=w))
    for call, error, message in [
        (lambda: distribute.shard((np.ones(3), np.ones(2))), ValueError, "same length"),
        (lambda: distribute.shard(1.0), ValueError, "first axis"),
        (lambda: distribute.average(1.0, examples=np.ones(3)), TypeError, "one count"),
        (lambda: distribute.broadcast_variables([np.ones(2)]), ValueError, "0 variables"),
        (lambda: distribute.broadcast_variables(w, root=1), ValueError, "below 1"),
        (lambda: distribute.DistributedGradientTape(True), TypeError, "by keyword"),
        (lambda: tape.gradient(y, gt.Variable(1.0), None, "raise"), ValueError, "on any rank"),
        (saving, RuntimeError, "outside"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_checkpoints_work_with_no_launcher(tmp_path):
    w, path = gt.Variable(1.0), tmp_path / "run.npz"
    assert distribute.resume(path, w=w) is False
    distribute.save(path, w=w)
    w.assign(2.0)
    assert distribute.resume(path, w=w) is True
    assert w.item() == 1


def test_the_example_learns_the_same_on_one_rank_and_on_two(tmp_path_factory):
    def figures(count):
        job = run_ranks(
            count, ROOT / "examples/distributed.py", folder=tmp_path_factory.mktemp("run")
        )
        return [float(x) for x in re.findall(r"\d+\.\d+", succeeded(job).stdout)]

    *losses, accuracy = figures(2)
    assert accuracy > 95
    np.testing.assert_allclose(losses, figures(None)[:-1], atol=2e-4)
