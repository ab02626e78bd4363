"""How a module finds, names, loads and swaps its variables."""

import copy
import pickle
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close

import gradtape as gt
from gradtape import nn


@dataclass
class Pair:
    left: object
    right: object


class Model(nn.Module):
    def __init__(self):
        self.gain = gt.Variable(2.0)
        self.blocks = [nn.Dense(2, 2, dtype=float), {"drop": nn.Dropout(0.5)}]
        self.pair = Pair(gt.Variable(0, trainable=False), right=self.gain)
        self.blocks[0].owner = self
        self.notes = ["text", np.ones(3), {1, 2}]

    def forward(self, x):
        return self.gain * self.pair.right * self.blocks[0](x)


def test_variables_are_found_once_in_order():
    model = Model()
    assert list(model.named_variables) == ["gain", "blocks.0.kernel", "blocks.0.bias", "pair.left"]
    assert len(model.variables) == 4 and len(model.trainable_variables) == 3
    assert "blocks.0.kernel: float64[2, 2]" in repr(model)


@pytest.mark.parametrize("container", [set, deque])
def test_layers_that_would_go_untrained_are_refused(container):
    model = nn.Module()
    model.layers = container([nn.Dense(1, 1)])
    with pytest.raises(TypeError, match="list, tuple or dict"):
        _ = model.trainable_variables


def test_two_variables_cannot_share_a_name():
    model = nn.Module()
    model.table = {1: gt.Variable(1.0), "1": gt.Variable(2.0)}
    with pytest.raises(ValueError, match=r"table\.1"):
        model.state()


def test_modes_reach_every_part():
    model = Model()
    assert [each.training for each in model.eval().modules] == [False] * 3
    assert [each.training for each in model.train().modules] == [True] * 3


def test_the_training_keyword_lasts_for_one_call():
    class Reports(nn.Module):
        def forward(self, x, training=None):
            return [*x, (self.training, training)]

    model = nn.Sequential(Reports(), Reports().eval())
    assert model([], training=False) == [(False, False)] * 2
    with pytest.raises(TypeError):
        model(None, training=True)
    assert model([]) == [(True, True), (False, False)]
    assert model[0]([], False) == [(True, False)]


def test_state_is_a_copy_that_loads_into_another_module():
    model, other = Model(), Model()
    state = model.state()
    other.load_state(state | {"gain": np.float16(3)})
    state["blocks.0.kernel"][:] = 0
    assert other.gain == 3 and other.gain.dtype == float
    assert np.all(model.blocks[0].kernel != 0)
    assert_close(other.blocks[0].kernel, model.blocks[0].kernel, 0)


def test_load_state_names_every_fault_and_changes_nothing():
    model = Model()
    state = {"gain": 5.0, "blocks.0.kernel": np.ones((2, 3)), "pair.left": 0.5, "other": 1}
    with pytest.raises(ValueError) as caught:
        model.load_state(state)
    assert str(caught.value).split("\n  ")[1:] == [
        "blocks.0.bias is missing",
        "other is not expected",
        "blocks.0.kernel has shape (2, 3), not (2, 2)",
        "pair.left holds float64, not int64",
    ]
    assert model.gain == 2


def test_with_parameters_swaps_tied_uses_and_leaves_the_original():
    model, x = Model(), np.ones((1, 2))
    slope = gt.grad(lambda gain: model.with_parameters({"gain": gain})(x).sum())(3.0)
    assert_close(slope, 6 * model.blocks[0].kernel.numpy().sum())
    twin = model.with_parameters({"gain": 3.0})
    assert model.gain == 2 and twin.blocks[0].owner is twin
    assert twin.blocks[0].kernel is model.blocks[0].kernel


def test_meta_learning_differentiates_through_an_update():
    model = nn.Dense(1, 1, use_bias=False, initializer=np.ones, dtype=float)
    with gt.GradientTape() as outer:
        with gt.GradientTape() as inner:
            loss = model([[2.0]]).sum() ** 2
        (grad,) = inner.gradient(loss, model.trainable_variables)
        adapted = model.with_parameters([model.kernel - 0.1 * grad])
        loss = adapted([[3.0]]).sum() ** 2
    # The update turns w into 0.2 w, so the loss is 0.36 w².
    assert_close(outer.gradient(loss, model.kernel), np.array([[0.72]]))


@pytest.mark.parametrize("values", [[1.0], {"gian": 1.0}, {"gain": [1.0, 2.0]}])
def test_with_parameters_refuses_what_does_not_fit(values):
    with pytest.raises(ValueError, match="with_parameters got"):
        Model().with_parameters(values)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(clone):
    model = nn.Sequential(nn.Dense(2, 2, nn.relu), nn.BatchNorm(2))
    twin = clone(model)
    assert_close(twin.state(), model.state(), 0)
    twin[0].bias.assign_add(1)
    assert model[0].bias.tolist() == [0, 0]


def test_variables_in_partial_functions_and_namespaces_are_found_and_swapped():
    scale = partial(np.multiply, gt.Variable(2.0))
    model = nn.Sequential(partial(nn.Sequential(scale), training=False))
    model.extras, model[0].label = SimpleNamespace(gain=gt.Variable(5.0)), "kept"
    assert list(model.named_variables) == ["layers.0.func.layers.0.0", "extras.gain"]
    twin = model.with_parameters([3.0, 7.0])
    assert (twin(1.0), twin.extras.gain, model(1.0), model.extras.gain) == (3, 7, 2, 5)
    assert twin[0].label == "kept"
