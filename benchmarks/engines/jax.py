"""JAX under `jax.jit`, with its loops as `lax.scan` and its training state donated."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.engines.base import Engine, adam

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # every step is waited for anyway


class Adapter(Engine):
    """JAX, always compiled."""

    xp = jnp
    relu = staticmethod(jax.nn.relu)
    sigmoid = staticmethod(jax.nn.sigmoid)
    softmax = staticmethod(jax.nn.softmax)
    gelu = staticmethod(jax.nn.gelu)
    logsumexp = staticmethod(jax.nn.logsumexp)

    def gradient_step(self, problem):
        parameters, data = jax.device_put((problem.parameters, problem.data))
        gradients = jax.jit(jax.grad(problem.loss))
        return lambda: _wait(gradients(parameters, *data))

    def training_step(self, problem):
        def update(state, *data):
            count, parameters, moments = state
            gradients = jax.grad(problem.loss)(parameters, *data)
            return count + 1, *adam(jnp, count + 1, parameters, gradients, moments)

        update = jax.jit(update, donate_argnums=0)
        data = jax.device_put(problem.data)
        moments = [(jnp.zeros_like(x), jnp.zeros_like(x)) for x in problem.parameters]
        state = (jnp.float32(0), [jnp.array(x) for x in problem.parameters], moments)

        def step():
            nonlocal state
            state = update(state, *data)
            return _wait(state[1])

        return step

    def derivative(self, function):
        return jax.grad(lambda x: function(x).sum())

    def repeat(self, body, state, count):
        return lax.scan(lambda state, _: (body(*state), None), state, length=count)[0]

    def fold(self, body, state, sequence):
        return lax.scan(lambda state, item: (body(*state, item), None), state, sequence)[0]

    def split(self, x, parts):
        return jnp.split(x, parts, axis=-1)

    def cross_entropy(self, logits, labels):
        chosen = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        return jnp.mean(jax.nn.logsumexp(logits, axis=1) - chosen)

    def conv(self, x, kernel, bias):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout) + bias

    def max_pool(self, x):
        if x.size > 100_000:  # a reshape is twice as fast on large images, but not on small ones
            return super().max_pool(x)
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def _wait(results):
    results[0].block_until_ready()  # the results of one computation become ready together
    return results
