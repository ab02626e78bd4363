"""HIPS autograd, with the layers that it lacks written in its NumPy."""

import itertools
import math

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval

from benchmarks.engines.base import Engine, adam


class Adapter(Engine):
    """HIPS autograd, always eager."""

    xp = anp

    def gradient_step(self, problem):
        gradients = _gradients_of(problem)
        return lambda: gradients(*problem.parameters)

    def training_step(self, problem):
        gradients, counter = _gradients_of(problem), itertools.count(1)
        parameters = problem.parameters
        moments = [(np.zeros_like(x), np.zeros_like(x)) for x in parameters]

        def step():
            nonlocal parameters, moments
            # Some of its rules widen to float64, which must not spread to the parameters.
            narrowed = [x.astype(np.float32, copy=False) for x in gradients(*parameters)]
            parameters, moments = adam(np, next(counter), parameters, narrowed, moments)
            return parameters

        return step

    def derivative(self, function):
        return autograd.elementwise_grad(function)

    def dense(self, x, weights, bias):
        rows = x if x.ndim == 2 else anp.reshape(x, (-1, x.shape[-1]))
        result = anp.dot(rows, weights) + bias
        return result if x.ndim == 2 else anp.reshape(result, (*x.shape[:-1], -1))

    def relu(self, x):
        return x * (getval(x) > 0)

    def sigmoid(self, x):
        return 0.5 * anp.tanh(0.5 * x) + 0.5

    def gelu(self, x):
        return 0.5 * x * (1 + anp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def softmax(self, x):
        weights = anp.exp(x - getval(x).max(axis=-1, keepdims=True))
        return weights / anp.sum(weights, axis=-1, keepdims=True)

    def logsumexp(self, x, axis):
        peak = getval(x).max(axis=axis, keepdims=True)  # faster than its wrapper of SciPy's
        return anp.log(anp.sum(anp.exp(x - peak), axis=axis)) + peak.squeeze(axis)

    def cross_entropy(self, logits, labels):
        chosen = logits[np.arange(len(labels)), labels]
        return anp.sum(self.logsumexp(logits, 1) - chosen) / len(labels)

    def conv(self, x, kernel, bias):
        # One product over gathered patches, since its own `convolve` does not reach BLAS.
        _, height, width, _ = x.shape
        padded = anp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="constant")
        patches = [padded[:, i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
        return self.dense(anp.concatenate(patches, 3), anp.reshape(kernel, (-1, len(bias))), bias)


def _gradients_of(problem):
    positions = tuple(range(len(problem.parameters)))
    return autograd.grad(lambda *parameters: problem.loss(parameters, *problem.data), positions)
