"""JAX under `jax.jit`. Eagerly it is slower than PyTorch on everything."""

import jax
import jax.numpy as jnp

from benchmarks import features
from benchmarks.features import COMPILED, MOMENTUM, OPS, RATE, op_loss, squares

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


def calls(data):
    """Yield each feature, way and call."""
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
    yield _stateful("assign_sub", lambda state, step: (state[0] - step,), (x,), data.y)
    yield _stateful("optim.SGD", _momentum, ([0 * each for each in w], w), v)

    for name, draw in {
        "normal": lambda key: jax.random.normal(key, x.shape),
        "uniform": lambda key: jax.random.uniform(key, x.shape, minval=1, maxval=3),
        "integers": lambda key: jax.random.randint(key, x.shape, 0, 10),
        "bernoulli": lambda key: jax.random.bernoulli(key, 0.9, x.shape),
    }.items():

        def advance(state, draw=draw):
            kept, used = jax.random.split(state[0])
            return kept, draw(used)

        state = jax.random.PRNGKey(0), draw(jax.random.PRNGKey(1))
        yield _stateful(f"random.{name}", advance, state)
