"""Automatic differentiation of plain NumPy, with a gradient tape."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

import numpy

from gradtape import devices as devices
from gradtape.gradient_tape import GradientTape
from gradtape.gradients.registry import GradientRegistry, list_ops, register_gradient, registry
from gradtape.launcher import end_job_on_error
from gradtape.ops.creation import c_, r_
from gradtape.ops.dlpack import from_dlpack
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.overrides import PUBLIC
from gradtape.ops.segments import segment_max, segment_mean, segment_sum
from gradtape.ops.tensor import Tensor
from gradtape.ops.user_ops import register_op
from gradtape.ops.values import array, constant, stop_gradient
from gradtape.ops.variable import Variable
from gradtape.ops.windows import sliding_window_view
from gradtape.settings import settings as config
from gradtape.tape import Tape
from gradtape.transforms.vmap import vmap

if TYPE_CHECKING:  # what `__getattr__` loads, spelled out for editors and type checkers
    from gradtape import distribute as distribute
    from gradtape import fft as fft
    from gradtape import gradcheck as gradcheck
    from gradtape import linalg as linalg
    from gradtape import nn as nn
    from gradtape import optim as optim
    from gradtape import random as random
    from gradtape import special as special
    from gradtape.checkpoints import load as load
    from gradtape.checkpoints import save as save
    from gradtape.devices.device import list_devices
    from gradtape.devices.placer import device
    from gradtape.explain import profile as profile
    from gradtape.gradcheck import GradientCheckError as GradientCheckError
    from gradtape.gradcheck import check_gradient as check_gradient
    from gradtape.graph.function import function as function
    from gradtape.graph.inference import infer_shapes as infer_shapes
    from gradtape.graph.spec import TensorSpec as TensorSpec
    from gradtape.transforms.custom import custom_gradient, grad_pass_through
    from gradtape.transforms.flatten import flatten
    from gradtape.transforms.forward import ForwardAccumulator
    from gradtape.transforms.jacobian import hessian, jacobian
    from gradtape.transforms.jvp import jvp
    from gradtape.transforms.recompute import recompute_grad
    from gradtape.transforms.reverse import grad, hvp, value_and_grad, vjp
    from gradtape.twins import *  # noqa: F403

__all__ = [
    "ForwardAccumulator",
    "ForwardOperation",
    "GradientCheckError",
    "GradientRegistry",
    "GradientTape",
    "Tape",
    "Tensor",
    "TensorSpec",
    "Variable",
    "array",
    "c_",
    "check_gradient",
    "config",
    "constant",
    "custom_gradient",
    "device",
    "flatten",
    "from_dlpack",
    "function",
    "grad",
    "grad_pass_through",
    "hessian",
    "hvp",
    "infer_shapes",
    "jacobian",
    "jvp",
    "list_devices",
    "list_ops",
    "load",
    "profile",
    "r_",
    "recompute_grad",
    "register_gradient",
    "register_op",
    "registry",
    "save",
    "segment_max",
    "segment_mean",
    "segment_sum",
    "sliding_window_view",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
]

# Loaded on first use, to keep `import gradtape` quick.
_SUBMODULES = {"distribute", "fft", "gradcheck", "linalg", "nn", "optim", "random", "special"}
_NAMES_IN = {
    "checkpoints": ["load", "save"],
    "devices.device": ["list_devices"],
    "devices.placer": ["device"],
    "explain": ["profile"],
    "gradcheck": ["GradientCheckError", "check_gradient"],
    "graph.function": ["function"],
    "graph.inference": ["infer_shapes"],
    "graph.spec": ["TensorSpec"],
    "transforms.custom": ["custom_gradient", "grad_pass_through"],
    "transforms.flatten": ["flatten"],
    "transforms.forward": ["ForwardAccumulator"],
    "transforms.jvp": ["jvp"],
    "transforms.jacobian": ["hessian", "jacobian"],
    "transforms.recompute": ["recompute_grad"],
    "transforms.reverse": ["grad", "hvp", "value_and_grad", "vjp"],
}
_LATER = {name: module for module, names in _NAMES_IN.items() for name in names}

end_job_on_error()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"gradtape.{name}")
    if name in _LATER:
        value = getattr(importlib.import_module(f"gradtape.{_LATER[name]}"), name)
    elif callable(function := vars(numpy).get(name)) and function in PUBLIC:
        value = PUBLIC[function]  # the twin of a NumPy function
    else:
        raise AttributeError(f"module 'gradtape' has no attribute {name!r}")
    setattr(sys.modules[__name__], name, value)  # gt.function would object to globals()
    return value


def __dir__() -> list[str]:
    twins = [name for name, value in vars(numpy).items() if callable(value) and value in PUBLIC]
    return sorted({*__all__, *_SUBMODULES, *_LATER, *twins})
