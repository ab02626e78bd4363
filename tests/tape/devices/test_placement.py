import gc
import threading

import numpy as np
import pytest
from support import assert_close, watching

import gradtape as gt
from gradtape.ops.listeners import OPEN


def test_names():
    x = gt.constant([1.0, 2.0])
    assert x.device == gt.list_devices()[0] == "cpu:0"
    assert x.to("cpu") is x
    far = x.to("CPU:999")
    assert far.device == "cpu:999"
    assert far.device in gt.list_devices()
    for name in ("gpu:0", "cpu:-1", "", 1):
        with pytest.raises(ValueError, match="does not exist"):
            x.to(name)
    with pytest.raises(ValueError, match="'explicit', 'warn' or 'silent'"), gt.device(policy="no"):
        pass


def test_a_tensor_on_one_cpu_reads_like_any_other():
    x = gt.constant([1.0, -2.0]).to("cpu:1")
    assert repr(x) == repr(gt.constant([1.0, -2.0]))
    assert (x[x > 0].tolist(), float(x[0]), np.from_dlpack(x).tolist()) == ([1], 1, [1, -2])


def test_ops_follow_their_inputs_unless_a_scope_says_otherwise():
    here = gt.constant(2.0)
    there = here.to("cpu:1")
    assert [(here + there).device, np.sin(there).device] == ["cpu:1", "cpu:1"]
    with gt.device("cpu:2"):
        made = [here * there, gt.constant(1), gt.sin(1.0), gt.Variable(1.0), gt.random.normal()]
        with gt.device("cpu:0"):
            assert (there + 1).device == "cpu:0"
        assert there.to("cpu:3").device == "cpu:3"
    assert {x.device for x in made} == {"cpu:2"}
    assert (here + 1).device == "cpu:0"


def test_a_scope_belongs_to_its_thread():
    seen = []
    with gt.device("cpu:1"):
        thread = threading.Thread(target=lambda: seen.append((gt.constant(1.0) + 1).device))
        thread.start()
        thread.join()
    assert seen == ["cpu:0"]


@pytest.mark.filterwarnings("error")
def test_policies():
    x = gt.constant([1.0, 2.0])
    with gt.device("cpu:1", policy="explicit"):
        with pytest.raises(ValueError, match=r'runs on cpu:1.*on cpu:0.*\.to\("cpu:1"\)'):
            x + 1
        assert (x.to("cpu:1") * gt.constant(2.0) + np.ones(2)).tolist() == [3, 5]
        with gt.device("cpu:2"), pytest.raises(ValueError, match="runs on cpu:2"):
            x + 1
        with gt.device(policy="warn"), pytest.warns(RuntimeWarning, match="copied") as caught:
            assert [y.device for y in (x + 1, np.sin(x), x.sum())] == ["cpu:1"] * 3
        assert [each.filename for each in caught] == [__file__] * 3
        with gt.device(policy="silent"):
            assert (x + 1).tolist() == [2, 3]
    with gt.device(policy="explicit"), pytest.raises(ValueError, match="runs on cpu:1"):
        x + x.to("cpu:1")


def test_gradients_of_every_order_come_back_to_their_source():
    with watching([1.0, 2.0]) as (outer, x):
        with gt.GradientTape() as tape:
            tape.watch(x)
            there = x.to("cpu:1")
            y = np.sum((there**2).to("cpu:2") * x)
        with gt.device("cpu:3", policy="explicit"):
            first, by_there = tape.gradient(y, [x, there])
    assert (first.device, by_there.device) == ("cpu:0", "cpu:1")
    assert_close(
        [first, by_there, outer.gradient(first, x)], list(np.array([[3, 12], [2, 8], [6, 12]]))
    )


def test_a_tape_outlives_the_tensors_on_a_device():
    with watching(np.ones(200)) as (tape, x):
        y = (x.to("cpu:1") * 3).to("cpu:0")
    assert tape.gradient(y, x).tolist() == [3] * 200


def test_a_model_trains_on_its_device_and_stays_there(tmp_path):
    def trained(name):
        gt.random.seed(0)
        with gt.device(name):
            model, optimizer = gt.nn.Dense(3, 2), gt.optim.Adam(0.1)
        for _ in range(12):  # often enough for a tape to get hot
            with gt.GradientTape() as tape:
                loss = gt.nn.cross_entropy(model(np.eye(3)), [0, 1, 0])
            gradients = tape.gradient(loss, model.variables)
            optimizer.apply_gradients(zip(gradients, model.variables, strict=True))
        gt.save(tmp_path / "run.npz", model=model, optimizer=optimizer)
        gt.load(tmp_path / "run.npz", model=model, optimizer=optimizer)
        assert {x.device for x in model.variables} == {name}
        return model.state()

    assert_close(trained("cpu:1"), trained("cpu:0"), rtol=1e-5)


def test_compiled_functions_run_eagerly_on_a_device():
    double, x = gt.function(lambda x: 2 * x), gt.constant(1.0)
    there = x.to("cpu:1")
    assert [double(each).device for each in (x, x, there)] == ["cpu:0", "cpu:0", "cpu:1"]
    with gt.device("cpu:2"):
        assert double(x).device == "cpu:2"
    assert double.replays == 1

    away = gt.function(lambda x: x * there if x * there else x)
    assert [(away(x).device, away(x).item()) for _ in range(2)] == [("cpu:1", 1)] * 2
    assert "uses a device" in away.explain()


def test_the_fast_paths_are_back_once_no_device_is_in_use():
    gc.collect()
    device = gt.distribute.ParallelDevice(["cpu:0", "cpu:1"])
    assert not OPEN
    with watching(1.0) as (tape, x), device:
        y = device.unpack(x * device.device_ids)
    assert OPEN
    assert tape.gradient(y, x).item() == 1
    del tape
    assert not OPEN
