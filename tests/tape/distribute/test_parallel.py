import numpy as np
import pytest
from samples import SAMPLES
from support import assert_close, new_op, of_floats, random_like, watching

import gradtape as gt
from gradtape.distribute import ParallelDevice


@pytest.fixture
def device():
    return ParallelDevice(["cpu:0", "cpu:1"])


def listed(device, x):
    return [part.tolist() for part in device.unpack(x)]


def test_an_unconnected_gradient_passes_through(device):
    gradients = device.all_reduce(device.replicate({"used": 1.0, "unused": None}))
    assert device.unpack(device.pack(device.unpack(gradients))) == [{"used": 2, "unused": None}] * 2


@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES.keys())
def test_every_sample_equals_a_loop(sample, device):
    f, xs = of_floats(sample)
    seeds = random_like(f(*xs))

    def both(xs):
        with gt.GradientTape() as tape:
            tape.watch(xs)
            ys = f(*xs)
        return [*ys, *tape.gradient(ys, xs, seeds, "zero")]

    parts = [[gt.constant(x * factor) for x in xs] for factor in (1, 1.001)]
    got = device.unpack(device.replicate(both(device.pack(parts))))
    assert_close(got, list(map(both, parts)))


def test_nests_and_numbers_are_packed(device):
    packed = device.pack([{"x": [1.0, 2.0], "n": 1}, {"x": np.array([3.0, 4.0]), "n": 2}])
    assert (packed["x"].shape, packed["x"].device) == ((2,), device.name)
    assert listed(device, packed["x"] * packed["n"]) == [[1, 2], [6, 8]]
    assert [part["n"].item() for part in device.unpack(packed)] == [1, 2]
    assert (listed(device, device.device_ids), device.device_ids.dtype) == ([0, 1], np.int32)
    assert '{"cpu:0": [1., 2.], "cpu:1": [3., 4.]}, shape=(2,)' in repr(packed["x"])
    assert len(repr(device.replicate(np.ones((50, 50))))) < 700


def test_bad_calls(device):
    x = device.device_ids
    for call, error, message in [
        (lambda: ParallelDevice([]), ValueError, "one or more"),
        (lambda: ParallelDevice("cpu:0"), ValueError, "list"),
        (lambda: ParallelDevice([device]), ValueError, "CPUs"),
        (lambda: ParallelDevice(["gpu:0"]), ValueError, "does not exist"),
        (lambda: ParallelDevice(["cpu:0"], device.name), ValueError, "exists already"),
        (lambda: ParallelDevice(["cpu:0"], "cpu:7"), ValueError, "a CPU's"),
        (lambda: device.pack([1.0]), ValueError, "1 values for the 2"),
        (lambda: device.pack([x, x]), ValueError, "parallel already"),
        (lambda: device.pack([1.0, np.float32(1)]), TypeError, "float64.*float32"),
        (lambda: device.pack([np.ones(3), np.ones(2)]), ValueError, r"\(3,\).*\(2,\)"),
        (lambda: device.pack([{"a": 1}, {"b": 1}]), ValueError, "same structure"),
        (lambda: device.unpack(gt.constant(1.0)), ValueError, "pack or replicate"),
        (lambda: device.all_reduce(x, "median"), ValueError, "'sum'"),
        (lambda: x + ParallelDevice(["cpu:0", "cpu:1"]).device_ids, TypeError, "unpack"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with device, pytest.raises(ValueError, match="twice"), device:
        pass


@pytest.mark.parametrize(
    "copy_off",
    [
        gt.Tensor.numpy,
        np.asarray,
        np.from_dlpack,
        float,
        bool,
        lambda x: x.to("cpu:0"),
        lambda x: gt.Variable(0.0).assign(x),
    ],
)
def test_only_a_single_component_can_be_copied_off(device, copy_off):
    with pytest.raises(TypeError, match="unpack"):
        copy_off(device.pack([1.0, 2.0]))
    assert copy_off(ParallelDevice(["cpu:1"]).pack([1.0])) == 1


def test_a_failure_names_its_component_and_leaves_the_device_usable(device):
    matrices = device.pack([np.eye(2), np.zeros((2, 2))])
    with device:
        with pytest.raises(np.linalg.LinAlgError, match=r"component 1 \(cpu:1\).*Singular"):
            np.linalg.inv(matrices)
        with pytest.raises(IndexError, match="component 0"):
            matrices[5 - 5 * device.device_ids]
        with pytest.raises(ValueError, match=r"shape \(2,\) on component 0.*\(0,\) on component 1"):
            matrices[matrices > 0]
        assert listed(device, matrices.sum()) == [2, 0]


def test_the_policy_covers_replication(device):
    x, w = device.pack([1.0, 2.0]), gt.Variable(3.0)
    with gt.device(policy="explicit"), device, gt.GradientTape() as tape:
        with pytest.raises(ValueError, match="got a tensor on cpu:0"):
            x * w
        y = x * device.replicate(w) + gt.constant(1.0)
        assert tape.gradient(y, w).item() == 3


def test_components_draw_their_own_numbers_in_the_scope(device):
    with device:
        first, second = listed(device, gt.nn.dropout(gt.constant(np.ones(64)), 0.5))
    assert first != second


@pytest.mark.parametrize("order", ["no scope", "tape inside", "tape outside"])
def test_gradients_equal_those_of_the_joined_batch(device, order):
    model = gt.nn.Sequential([gt.nn.Dense(3, 4), np.tanh, gt.nn.Dense(4, 2)])
    x, labels = np.random.default_rng(0).normal(size=(6, 3)), np.array([0, 1, 1, 0, 0, 1])

    def penalty():
        return np.sum(model.variables[0] ** 2)

    with gt.GradientTape() as tape:
        loss = gt.nn.cross_entropy(model(x), labels) + penalty()
    expected = tape.gradient(loss, model.variables)

    x, labels = device.pack([(x[:3], labels[:3]), (x[3:], labels[3:])])
    tape = gt.GradientTape()
    first, second = {
        "no scope": (gt.device(), tape),
        "tape inside": (device, tape),
        "tape outside": (tape, device),
    }[order]
    with first:
        with second:
            loss = (gt.nn.cross_entropy(model(x), labels) + penalty()) / 2
        assert_close(tape.gradient(loss, model.variables), expected, rtol=1e-5)


def test_mirrored_variables_have_a_gradient_on_each_component(device):
    w = gt.Variable(device.replicate(3.0))
    with gt.GradientTape() as tape:
        loss = w * device.pack([1.0, 2.0])
    gradient = tape.gradient(loss, w)
    assert listed(device, gradient) == [1, 2]
    w.assign_sub(device.all_reduce(gradient, "mean"))
    assert listed(device, w) == [1.5, 1.5]


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min"])
def test_all_reduce_under_every_transform(device, op):
    def parallel(x, w):
        parts = device.pack(x)
        return gt.array(device.unpack(np.sin(parts) * device.all_reduce(parts * w, op) * w))

    def plain(x, w):
        return np.sin(x) * getattr(np, op)(x * w, axis=0) * w

    def results(f):
        hessian = gt.hessian(lambda x, w: np.sum(f(x, w) ** 2), 1)
        return [
            gt.jvp(f, (x, w), (x**2, -w)),
            gt.jacobian(f, (0, 1))(x, w),
            gt.vmap(hessian, (None, 0))(x, np.stack([w, 2 * w, -w])),
        ]

    x, w = random_like([np.ones((2, 3)), np.ones(3)])
    assert_close(results(parallel), results(plain))
    gt.check_gradient(parallel, x, w)


def test_discarded_elements_give_no_nan(device):
    with watching(1.0) as (tape, w), np.errstate(all="ignore"):
        x = device.pack([0.0, 4.0]) * w
        y = np.where(x > 0, np.sqrt(x), 0)
    assert tape.gradient(y, w).item() == 1


@gt.custom_gradient
def custom_product(x, w):
    return x * w, lambda grad: (grad * w, grad * x)


@gt.custom_gradient
def numpy_product(x, w):
    x, w = np.asarray(x), np.asarray(w)
    return x * w, lambda grad: (np.asarray(grad) * w, np.asarray(grad) * x)


def numpy_rule(op, grad):
    return [np.asarray(grad) * np.asarray(x) for x in op.inputs[::-1]]


@pytest.mark.parametrize(
    "product",
    [
        custom_product,
        numpy_product,
        gt.recompute_grad(np.multiply),
        new_op(np.multiply, numpy_rule),
    ],
    ids=["custom", "in NumPy", "recomputed", "registered"],
)
def test_users_rules_count_each_component_once(device, product):
    w = gt.Variable(3.0)
    with gt.GradientTape() as tape:
        x = device.pack([1.0, 2.0])
        tape.watch(x)
        y = product(x, w)
    by_x, by_w = tape.gradient(y, [x, w])
    assert (listed(device, by_x), by_w.item()) == ([3, 3], 3)
