"""A resumed run follows the uninterrupted one, and no failure loses anything."""

import errno
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scripts import ROOT
from support import assert_close

import gradtape as gt
from gradtape import nn
from gradtape.graph.hot import hot_tapes


def new_run(seed, width=4):
    gt.random.seed(seed)
    model = nn.Sequential(
        nn.Dense(3, width), nn.BatchNorm(width), nn.Dropout(0.3), nn.Dense(width, 1)
    )
    rng, epoch = np.random.default_rng(seed), gt.Variable(0)
    return {"model": model, "optimizer": gt.optim.AdamW(0.1), "rng": rng, "epoch": epoch}


def train(steps, model, optimizer, rng, epoch):
    for _ in range(steps):
        x = rng.normal(size=(5, 3))
        with gt.GradientTape() as tape:
            loss = nn.huber(model(x), x[:, :1])
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        optimizer.learning_rate *= 0.9
        epoch.assign_add(1)
    return [model.state(), epoch.item(), optimizer.step.item()]


def snapshot(run):
    optimizer = run["optimizer"]
    return repr(
        [
            train(0, **run),
            optimizer.learning_rate,
            list(optimizer.slots.values()),
            run["rng"].bit_generator.state,
            gt.random.get_state(),
        ]
    )


@pytest.fixture
def path(tmp_path):
    run = new_run(0)
    train(2, **run)
    gt.save(tmp_path / "run.npz", **run)
    return tmp_path / "run.npz"


def assert_refused(path, message, **changes):
    run = new_run(1) | changes
    before = snapshot(run)
    with pytest.raises(ValueError, match=message):
        gt.load(path, **run)
    assert snapshot(run) == before


@pytest.mark.parametrize("before_saving", [0, 3])
@pytest.mark.parametrize("before_loading", [0, 2])
def test_a_resumed_run_follows_the_uninterrupted_one(
    tmp_path, monkeypatch, before_saving, before_loading
):
    monkeypatch.setattr(gt.config, "hot_tapes", False)  # machine code rounds differently
    run, path = new_run(0), str(tmp_path / "new folder" / "étape")
    train(before_saving, **run)
    gt.save(path, **run)
    expected = train(4, **run)
    resumed = new_run(1)
    train(before_loading, **resumed)
    gt.load(path, **dict(reversed(resumed.items())))
    assert_close(train(4, **resumed), expected, 0)


def test_a_hot_run_that_is_resumed_cold_differs_only_by_rounding(tmp_path):
    def run_from(seed):
        run = new_run(seed)
        # Batch normalisation cancels this bias, so its gradient is noise, which Adam would follow.
        run["model"][0].bias.trainable = False
        return run

    run, resumed = run_from(0), run_from(1)
    train(10, **run)
    gt.save(tmp_path / "run.npz", **run)
    expected = train(4, **run)
    assert hot_tapes._compiled
    hot_tapes.clear()
    gt.load(tmp_path / "run.npz", **resumed)
    assert_close(train(4, **resumed), expected, 1e-5)


def test_nests_two_optimisers_and_a_rate_in_a_variable(tmp_path):
    def make(value):
        file = {"a": gt.Variable(value), "b": [gt.Variable(np.float32([value]))]}
        rate = gt.Variable(value, trainable=False)
        optimizers = [gt.optim.SGD(rate, 0.5), gt.optim.RMSprop(gt.optim.cosine_decay(1, 9))]
        return {"file": file, "path": optimizers, "rng": np.random.Generator(np.random.MT19937())}

    def step(file, path, rng):
        path[0].apply_gradients([(rng.normal(), file["a"])])
        path[1].apply_gradients([([1.0], file["b"][0])])
        return file

    saved, loaded = make(0.5), make(2.0)
    step(**saved)
    gt.save(tmp_path / "run", **saved)
    gt.load(tmp_path / "run", **loaded)
    assert_close(step(**loaded), step(**saved), 0)


def test_parts_are_left_out_only_on_request(path):
    model = new_run(1)["model"]
    with pytest.raises(ValueError, match=r"found epoch, optimizer, rng.*epoch=None"):
        gt.load(path, model=model)
    state = gt.random.get_state()
    gt.load(path, model=model, epoch=None, optimizer=None, rng=None, random=None)
    assert np.array_equal(gt.random.get_state(), state)
    with np.load(path, allow_pickle=False) as file:
        assert_close(model[0].kernel, file["model.layers.0.kernel"], 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers.3.bias": None}, r"model\.layers\.3\.bias is missing"),
        ({"optimizer.slots.model.layers.3.bias.mean": None}, r"bias\.mean is missing"),
        ({"model.extra": 1.0}, r"model\.extra is not expected"),
        ({"model.layers.3.bias": np.ones(2)}, r"bias has shape \(2,\), not \(1,\)"),
        ({"model.layers.3.bias": np.array([print])}, "could not read"),
        ({"random": np.ones(99, np.uint64)}, "random has shape"),
        ({"rng": "{}"}, "no state of a PCG64"),
        ({"optimizer.kind": "SGD"}, "found SGD as optimizer, but got AdamW"),
        ({"gradtape-format": 2}, "format 2"),
        ({"gradtape-format": None}, "load_state"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, changes, message):
    with np.load(path) as file:
        entries = dict(file) | changes
    np.savez(path, **{name: value for name, value in entries.items() if value is not None})
    assert_refused(path, message)


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_truncated_file_changes_nothing(path, kept):
    whole = path.read_bytes()
    path.write_bytes(whole[: int(kept * len(whole))])
    assert_refused(path, r"run\.npz: it is truncated")


def test_a_flipped_bit_is_noticed(path):
    with np.load(path) as file:
        kernel = file["model.layers.3.kernel"].tobytes()
    path.write_bytes(path.read_bytes().replace(kernel, bytes([kernel[0] ^ 1]) + kernel[1:]))
    assert_refused(path, "damaged")


def test_a_full_disk_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    old = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        gt.save(path, **new_run(1))
    assert path.read_bytes() == old and list(path.parent.iterdir()) == [path]


def test_dying_while_writing_leaves_the_old_file(path):
    old = path.read_bytes()
    code = (
        "import os, sys, numpy, gradtape as gt\n"
        "numpy.lib.format.write_array = lambda *_, **__: os._exit(9)\n"
        "gt.save(sys.argv[1], x=gt.Variable(1.0))"
    )
    assert subprocess.run([sys.executable, "-c", code, path], cwd=ROOT).returncode == 9
    assert path.read_bytes() == old


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_follows_a_link_and_keeps_permissions(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    gt.save(link, x=gt.Variable(7))
    gt.load(path, x=(x := gt.Variable(0)))
    assert x == 7 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


def test_what_could_not_be_restored_is_not_saved(tmp_path):
    run = new_run(0)
    train(1, **run)
    with pytest.raises(TypeError, match=r"int as more\['epoch'\]"):
        gt.save(tmp_path / "run", more={"epoch": 3})
    with pytest.raises(ValueError, match="trains a variable that was not passed"):
        gt.save(tmp_path / "run", optimizer=run["optimizer"])
    with pytest.raises(TypeError, match="model=model"):
        gt.save(tmp_path / "run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", "CF")
def test_large_weights_load_and_train_on(tmp_path, order):
    values = np.asarray(np.arange(40_000.0).reshape(100, 400), order=order)
    gt.save(tmp_path / "w", w=gt.Variable(values))
    w, single = gt.Variable(0 * values), gt.Variable(np.zeros(values.shape, np.float32))
    for each in (w, single):
        gt.load(tmp_path / "w", w=each)
        optimizer, before = gt.optim.SGD(1.0), each.numpy()
        for _ in range(2):
            optimizer.apply_gradients([(np.ones_like(before), each)])
        assert (before == values).all() and (each == values - 2).all()


def test_a_version_1_file_still_loads():
    # Written after Adam(0.5, eps=0) took one step from ones and zeros, with every gradient 2.
    model, optimizer = nn.Dense(2, 1), gt.optim.Adam()
    gt.load(Path(__file__).with_name("checkpoint_v1.npz"), model=model, optimizer=optimizer)
    assert_close([model.kernel, model.bias], [np.full((2, 1), 0.5), np.array([-0.5])], 1e-6)
    assert optimizer.step == 1 and optimizer.learning_rate == 0.5
    assert_close(
        optimizer.slots[model.bias],
        {"count": 1, "mean": np.array([0.2]), "square": np.array([0.004])},
        1e-6,
    )
    draw = gt.random.random()
    gt.random.seed(7)
    assert draw == gt.random.random()


def test_an_entry_that_claims_a_huge_array_is_damage(tmp_path):
    v, path = gt.Variable(0.0), tmp_path / "run.npz"
    gt.save(path, v=v)
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    with zipfile.ZipFile(path, "a") as archive, archive.open("w.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=r"damaged.*w claims the shape"):
        gt.load(path, v=v, w=v)


def test_a_damaged_directory_cannot_pass_for_an_optimiser_without_slots(path):
    data = bytearray(path.read_bytes())
    first_slot = data.index(b"optimizer.slots", data.index(b"PK\x01\x02"))
    record_before = data.rindex(b"PK\x01\x02", 0, first_slot - 46)
    data[record_before + 33] = 255  # the length of its comment, which now covers all that follows
    path.write_bytes(data)
    assert_refused(path, "damaged")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("epoch", "three", "epoch holds no numbers"),
        ("optimizer.learning_rate", np.nan, "learning rate nan"),
        ("rng", "[" * 10**4, "no state of a PCG64"),
    ],
    ids=["text", "rate", "generator"],
)
def test_a_senseless_entry_is_refused(path, name, value, message):
    np.savez(path, **{**np.load(path), name: value})
    assert_refused(path, message)
