"""TensorFlow's `GradientTape`: eager, in a `tf.function`, or compiled by XLA."""

import os
from types import SimpleNamespace

from benchmarks.engines.base import BETA1, BETA2, EPSILON, LEARNING_RATE, Engine

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import tensorflow as tf


def _swapaxes(x, first, second):
    order = list(range(len(x.shape)))
    order[first], order[second] = second, first
    return tf.transpose(x, order)


class Adapter(Engine):
    """TensorFlow's own ops, without the overhead of Keras."""

    xp = SimpleNamespace(
        **{name: getattr(tf, name) for name in ("exp", "reshape", "sin", "sqrt", "tanh")},
        mean=tf.reduce_mean,
        sum=tf.reduce_sum,
        swapaxes=_swapaxes,
    )
    relu = staticmethod(tf.nn.relu)
    sigmoid = staticmethod(tf.sigmoid)
    softmax = staticmethod(tf.nn.softmax)
    logsumexp = staticmethod(tf.reduce_logsumexp)
    embed = staticmethod(tf.gather)

    def __init__(self, compiled, xla=False):
        super().__init__(compiled)
        self.xla = xla

    def gradient_step(self, problem):
        variables = [tf.Variable(array) for array in problem.parameters]
        return self._bind(lambda *data: _gradients(problem.loss, variables, data), problem.data)

    def training_step(self, problem):
        variables = [tf.Variable(array) for array in problem.parameters]
        moments = [[tf.Variable(tf.zeros_like(x)) for _ in range(2)] for x in variables]
        count = tf.Variable(0.0)
        settings = {"lr": LEARNING_RATE, "beta1": BETA1, "beta2": BETA2}
        settings = {name: tf.constant(value) for name, value in settings.items()}

        def update(*data):
            gradients = _gradients(problem.loss, variables, data)
            steps = count.assign_add(1.0)
            powers = {"beta1_power": BETA1**steps, "beta2_power": BETA2**steps}
            # The fused kernel adds epsilon before it corrects the bias, and the others after.
            epsilon = EPSILON * tf.sqrt(1 - powers["beta2_power"])
            for variable, (m, v), gradient in zip(variables, moments, gradients, strict=True):
                handles = {"var": variable.handle, "m": m.handle, "v": v.handle}
                tf.raw_ops.ResourceApplyAdam(
                    grad=gradient, epsilon=epsilon, **handles, **powers, **settings
                )

        run = self._bind(update, problem.data)
        return lambda: run() or variables

    def _bind(self, function, arrays):
        data = [tf.constant(array) for array in arrays]
        if self.compiled:
            function = tf.function(function, jit_compile=self.xla, autograph=False)
        return lambda: function(*data)

    def derivative(self, function):
        def slope(x):
            with tf.GradientTape(watch_accessed_variables=False) as inner:
                inner.watch(x)
                output = function(x)
            return inner.gradient(output, x)

        return slope

    def repeat(self, body, state, count):
        if not self.compiled:
            return super().repeat(body, state, count)
        state = [tf.convert_to_tensor(value) for value in state]
        return tf.while_loop(lambda *_: True, body, tuple(state), maximum_iterations=count)

    def fold(self, body, state, sequence):
        if not self.xla:
            return super().fold(body, state, tf.unstack(sequence))
        return tf.foldl(lambda state, item: body(*state, item), sequence, state)

    def split(self, x, parts):
        return tf.split(x, parts, axis=-1)

    def dense(self, x, weights, bias):
        return tf.nn.bias_add(tf.matmul(x, weights), bias)

    def gelu(self, x):
        return tf.nn.gelu(x, approximate=True)

    def cross_entropy(self, logits, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    def conv(self, x, kernel, bias):
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)

    def max_pool(self, x):
        return tf.nn.max_pool2d(x, 2, 2, "VALID")


def _gradients(loss, variables, data):
    with tf.GradientTape() as tape:
        value = loss(variables, *data)
    # The gradient of a look-up is sparse here, and dense in the other engines.
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(value, variables)]
