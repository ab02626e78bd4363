"""gradtape: a `GradientTape` over plain NumPy calls, alone or inside `gt.function`."""

import sys

import numpy as np

import gradtape as gt
import gradtape.nn  # loaded before any timing, as the peers' modules are
import gradtape.optim
from benchmarks.engines.base import LEARNING_RATE, Engine


class Adapter(Engine):
    """gradtape as installed, or without llvmlite, or with hot tapes off."""

    xp = np

    def __init__(self, compiled, llvm=True, hot_tapes=True):
        super().__init__(compiled)
        if not llvm:
            if "llvmlite" in sys.modules:
                raise RuntimeError("llvmlite is already imported, so it is too late to hide it")
            sys.modules["llvmlite"] = None
        if not hot_tapes:
            gt.config.hot_tapes = False

    def gradient_step(self, problem):
        variables = [gt.Variable(array) for array in problem.parameters]
        return self._bind(_gradients_of(problem.loss, variables), problem.data)

    def training_step(self, problem):
        variables = [gt.Variable(array) for array in problem.parameters]
        gradients = _gradients_of(problem.loss, variables)
        optimizer = gt.optim.Adam(learning_rate=LEARNING_RATE)

        def update(*data):
            optimizer.apply_gradients(zip(gradients(*data), variables, strict=True))

        run = self._bind(update, problem.data)

        def step():
            run()
            return variables

        return step

    def _bind(self, function, arrays):
        data = [gt.constant(array) for array in arrays]
        run = gt.function(function) if self.compiled else function
        return lambda: run(*data)

    def derivative(self, function):
        def slope(x):
            with gt.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(x)
                y = function(x)
            return tape.gradient(y, x)

        return slope

    def to_numpy(self, value):
        return value.numpy()

    def relu(self, x):
        return gt.nn.relu(x)

    def sigmoid(self, x):
        return gt.nn.sigmoid(x)

    def gelu(self, x):
        return gt.nn.gelu(x)

    def logsumexp(self, x, axis):
        return gt.special.logsumexp(x, axis=axis)

    def cross_entropy(self, logits, labels):
        return gt.nn.cross_entropy(logits, labels)

    def conv(self, x, kernel, bias):
        return gt.nn.conv2d(x, kernel, padding="same") + bias

    def max_pool(self, x):
        return gt.nn.max_pool2d(x, 2)

    def layer_norm(self, x, scale, bias):
        return gt.nn.layer_norm(x, scale, bias)

    def attend(self, q, k, v):
        return gt.nn.attention(q, k, v, causal=True)


def _gradients_of(loss, variables):
    def gradients(*data):
        with gt.GradientTape() as tape:
            value = loss(variables, *data)
        return tape.gradient(value, variables)

    return gradients
