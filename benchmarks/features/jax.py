"""JAX under `jax.jit`. Eagerly it is slower than PyTorch on everything."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import features
from benchmarks.features import COMPILED, HEADS, MOMENTUM, OPS, RATE, op_loss, squares

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)  # every call is waited for anyway

output, loss = features.model(jnp)


@jax.custom_vjp
def _custom(x):
    return features.softplus(jnp, x)


_custom.defvjp(lambda x: (_custom(x), x), lambda x, grad: (features.softplus_rule(jnp, x, grad),))


def _finished(results):
    last = results
    while isinstance(last, tuple | list):
        last = last[-1]
    last.block_until_ready()  # the results of one computation become ready together
    return results


def _compiled(feature, f, *args):
    f, args = jax.jit(f), jax.device_put(args)
    return feature, COMPILED, lambda: _finished(f(*args))


def _stateful(feature, f, state, *args):
    """For `state, result = f(state, *args)`, where the old state's memory may be reused."""
    f, args = jax.jit(f, donate_argnums=0), jax.device_put(args)
    state = jax.tree.map(jnp.array, state)

    def call():
        nonlocal state
        state = _finished(f(state, *args))
        return state[-1]

    return feature, COMPILED, call


def _momentum(state, gradients):
    velocities = [MOMENTUM * v + g for v, g in zip(state[0], gradients, strict=True)]
    return velocities, [w - RATE * v for w, v in zip(state[1], velocities, strict=True)]


def _adam(state, gradients):
    count, means, squared, weights = state[0] + 1, *state[1:]
    means = [0.9 * m + 0.1 * g for m, g in zip(means, gradients, strict=True)]
    squared = [0.999 * s + 0.001 * g * g for s, g in zip(squared, gradients, strict=True)]
    rate, bias = 1e-3 / (1 - 0.9**count), 1 - 0.999**count
    parts = zip(weights, means, squared, strict=True)
    return count, means, squared, [w - rate * m / (jnp.sqrt(s / bias) + 1e-8) for w, m, s in parts]


def _conv2d(w, x):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, w[0], (1, 1), "VALID", dimension_numbers=layout) + w[1]


def _normalised(w, x, axis):
    return jax.nn.standardize(x, axis, epsilon=1e-5) * w[0] + w[1]


def _lstm(w, x):
    def step(state, drive):
        write, forget, news, read = jnp.split(drive + state[0] @ w[1], 4, axis=-1)
        cell = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(news)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
        return (hidden, cell), hidden

    start = jnp.zeros((len(x), len(w[1])))
    return jax.lax.scan(step, (start, start), x.swapaxes(0, 1) @ w[0] + w[2])[1].swapaxes(0, 1)


def _attention(w, x):
    heads = [(x @ w[i] + w[i + 1]).reshape(*x.shape[:2], HEADS, -1) for i in (0, 2, 4)]
    return jax.nn.dot_product_attention(*heads).reshape(x.shape) @ w[6] + w[7]


_LAYERS = {
    "Dense": lambda w, x: x @ w[0] + w[1],
    "Conv2D": _conv2d,
    "Embedding": lambda w, x: w[0][x],
    "LayerNorm": partial(_normalised, axis=-1),
    "BatchNorm": partial(_normalised, axis=0),
    "LSTM": _lstm,
    "MultiHeadAttention": _attention,
}


def calls(data):
    """Yield each feature, way and call."""
    for group in (_gradients, _training, _draws):
        yield from group(data)


def _gradients(data):
    w, v, x = data.weights, data.directions, data.x
    for name, spellings in OPS.items():
        gradient = jax.grad(op_loss(next(iter(spellings.values())), jnp))
        yield _compiled(f"{name}, gradient", gradient, x, data.y, data.index)
    for name, f in features.functional(jax, jnp).items():
        yield _compiled(name, f, w, v, x)
    yield _compiled("value_and_grad", jax.value_and_grad(loss), w, x)
    yield _compiled("jacobian", jax.jacrev(output, 1), data.thin, x[0])
    yield _compiled("hessian", jax.hessian(loss, 1), data.thin, x[0])
    yield _compiled("batch_jacobian", jax.vmap(jax.jacrev(output, 1), (None, 0)), data.thin, x)
    yield _compiled("own rule", jax.grad(lambda x: squares(_custom(x))), x)
    block = jax.checkpoint(output)
    yield _compiled("recompute_grad", jax.grad(lambda w, x: squares(block(w, x))), w, x)


def _with_moments(f):
    """Return a step that also keeps a running mean and variance."""

    def step(state, w, x):
        moments = jnp.stack([x.mean(0), x.var(0, ddof=1)])
        return 0.9 * state[0] + 0.1 * moments, f(w, x)

    return step


def _training(data):
    for name, (x, w) in data.layers.items():
        layer = _LAYERS[name]
        gradient = jax.grad(lambda w, x, layer=layer: features.layer_loss(layer(w, x)))
        for feature, f in ((f"nn.{name}", layer), (f"nn.{name}, gradient", gradient)):
            if name == "BatchNorm":
                yield _stateful(feature, _with_moments(f), (jnp.stack(w), w), w, x)
            else:
                yield _compiled(feature, f, w, x)

    w, v, zeros = data.weights, data.directions, [0 * each for each in data.weights]
    yield _stateful("assign_sub", lambda state, step: (state[0] - step,), (data.x,), data.y)
    yield _stateful("optim.SGD", _momentum, (zeros, w), v)
    yield _stateful("optim.Adam", _adam, (0.0, zeros, zeros, w), v)


def _draws(data):
    x = jnp.array(data.x)
    noisy = jax.vmap(lambda key, row: row + jax.random.normal(key, row.shape))
    for name, draw in {
        "random.normal": lambda key, x: jax.random.normal(key, x.shape),
        "random.uniform": lambda key, x: jax.random.uniform(key, x.shape, minval=1, maxval=3),
        "random.integers": lambda key, x: jax.random.randint(key, x.shape, 0, 10),
        "random.bernoulli": lambda key, x: jax.random.bernoulli(key, 0.9, x.shape),
        "random, in vmap": lambda key, x: noisy(jax.random.split(key, len(x)), x),
    }.items():

        def advance(state, x, draw=draw):
            kept, used = jax.random.split(state[0])
            return kept, draw(used, x)

        state = jax.random.PRNGKey(0), draw(jax.random.PRNGKey(1), x)
        yield _stateful(name, advance, state, x)
