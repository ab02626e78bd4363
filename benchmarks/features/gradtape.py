"""gradtape, by every way that it has."""

from functools import cache, partial
from time import perf_counter

import numpy as np

import gradtape as gt
from benchmarks import features
from benchmarks.features import COMPILED, HEADS, MOMENTUM, OPS, RATE, op_loss, squares
from gradtape.graph.hot import hot_tapes

output, loss = features.model(np)


def calls(data):
    """Yield each feature, way and call."""
    for group in (_ops, _variables, _transforms, _jacobians, _rules, _draws, _training, _exchange):
        for each in group(data):
            hot_tapes.clear()  # as if this were the program's only loop
            yield each


def _tensors(arrays):
    return list(map(gt.constant, arrays))


def _variables_of(arrays):
    return list(map(gt.Variable, arrays))


def _taped(f, sources, *args, method=gt.GradientTape.gradient, **options):
    with gt.GradientTape() as tape:
        y = f(sources, *args)
    return method(tape, y, sources, **options)


def _eager_and_compiled(feature, way, f, *args):
    yield feature, way, partial(f, *args)
    yield feature, COMPILED, partial(gt.function(f), *args)


def _ops(data):
    a, b, i = _tensors([data.x, data.y, data.index])
    for name, spellings in OPS.items():
        ways = [(way, op, np) for way, op in spellings.items() if way != "function"]
        if op := spellings.get("function"):
            ways += [("np.*", op, np), ("gt.*", op, gt)]
        for way, op, xp in ways:
            yield name, way, partial(op, xp, a, b, i)
            step = partial(_taped, op_loss(op, xp), gt.Variable(a), b, i)
            yield f"{name}, gradient", f"{way}, tape", step
        gradient = gt.grad(op_loss(*ways[0][1:]))
        yield from _eager_and_compiled(f"{name}, gradient", "gt.grad", gradient, a, b, i)


def _variables(data):
    step = gt.constant(data.y)
    yield "Variable", "from an array", partial(gt.Variable, data.x)
    yield "assign_sub", "method", partial(gt.Variable(data.x).assign_sub, step)
    yield "assign_sub", COMPILED, partial(gt.function(gt.Variable(data.x).assign_sub), step)
    yield "item", "method", gt.Variable(data.x[0, 0]).item


def _transforms(data):
    w, v, x = _tensors(data.weights), _tensors(data.directions), gt.constant(data.x)
    variables = _variables_of(w)
    transforms = features.functional(gt, np) | {
        "value_and_grad": lambda w, v, x: gt.value_and_grad(loss)(w, x),
        "hvp": lambda w, v, x: gt.hvp(lambda w: loss(w, x), (w,), (v,)),
    }
    for name, f in transforms.items():
        yield from _eager_and_compiled(name, "tensors", f, w, v, x)
        yield name, "arrays", partial(f, data.weights, data.directions, data.x)

    def gradient(variables):
        return _taped(loss, variables, x)

    def accumulated(f):
        with gt.ForwardAccumulator(variables, v) as accumulator:
            y = f(variables)
        return y, accumulator.jvp(y)

    def two_gradients():
        with gt.GradientTape(persistent=True) as tape:
            y = output(variables, x)
            ends = squares(y), y.sum()
        return [tape.gradient(end, variables) for end in ends]

    yield "grad", "tape", partial(gradient, variables)
    yield "vjp", "tape", partial(_taped, output, variables, x, output_gradients=x)
    yield "jvp", "ForwardAccumulator", partial(accumulated, lambda w: output(w, x))
    yield "hvp", "two tapes", partial(_taped, gradient, variables, output_gradients=v)
    yield "hvp", "accumulator, tape", lambda: accumulated(gradient)[1]
    yield "two gradients", "persistent tape", two_gradients


def _jacobians(data):
    w, batch = _tensors(data.thin), gt.Variable(data.x)
    x, f = gt.Variable(data.x[0]), partial(output, w)
    for name, transform in (("jacobian", gt.jacobian(output, 1)), ("hessian", gt.hessian(loss, 1))):
        yield from _eager_and_compiled(name, "tensors", transform, w, gt.constant(data.x[0]))
        yield name, "arrays", partial(transform, data.thin, data.x[0])
    yield "jacobian", "tape", partial(_taped, f, x, method=gt.GradientTape.jacobian)
    yield "batch_jacobian", "tape", partial(_taped, f, batch, method=gt.GradientTape.batch_jacobian)
    mapped = gt.vmap(gt.jacobian(output, 1), (None, 0))
    yield from _eager_and_compiled("batch_jacobian", "vmap", mapped, w, gt.constant(data.x))


@gt.custom_gradient
def _custom(x):
    return features.softplus(np, x), lambda upstream: features.softplus_rule(np, x, upstream)


_registered = gt.register_op(
    "BenchmarkSoftplus", partial(features.softplus, np), kind="elementwise"
)


@gt.register_gradient("BenchmarkSoftplus", saves="inputs")
def _registered_rule(op, upstream):
    return features.softplus_rule(np, *op.inputs, upstream)


def _rules(data):
    x, w = gt.Variable(data.x), _variables_of(data.weights)
    step = partial(_taped, lambda x: squares(_custom(x)), x)
    yield from _eager_and_compiled("own rule", "custom_gradient", step)
    yield "own rule", "register_op", partial(_taped, lambda x: squares(_registered(x)), x)
    block, x = gt.recompute_grad(output), gt.constant(data.x)
    step = partial(_taped, lambda w, x: squares(block(w, x)), w)
    yield from _eager_and_compiled("recompute_grad", "tape", step, x)


def _draws(data):
    shape = data.x.shape
    for name, draw in {
        "normal": lambda: gt.random.standard_normal(shape, np.float32),
        "uniform": lambda: gt.random.uniform(1, 3, shape, np.float32),
        "integers": lambda: gt.random.integers(10, size=shape),
        "bernoulli": lambda: gt.random.bernoulli(0.9, shape),
    }.items():
        yield from _eager_and_compiled(f"random.{name}", "gt.*", draw)
    mapped = gt.vmap(lambda row: row + gt.random.standard_normal(row.shape, np.float32))
    yield from _eager_and_compiled("random, in vmap", "gt.*", mapped, gt.constant(data.x))


def _layer(data, name):
    side, width = data.side, data.width
    sizes = {
        "Dense": (side, side),
        "Conv2D": (width // 2, width // 2, 3),
        "Embedding": (side, side),
        "LSTM": (width, width),
        "MultiHeadAttention": (width, HEADS),
    }
    layer = getattr(gt.nn, name)(*sizes.get(name, [side]))
    for variable, value in zip(layer.trainable_variables, data.layers[name][1], strict=True):
        variable.assign(value)
    return gt.nn.Sequential(layer, lambda both: both[0]) if name == "LSTM" else layer


def _after_a_while(call, seconds=1.5):
    """Return a call that first runs for long enough to have its layers' ops compiled."""

    @cache
    def warm_up():
        end = perf_counter() + seconds
        while perf_counter() < end:
            call()

    return lambda: warm_up() or call()


def _training(data):
    for name, (x, _) in data.layers.items():
        layer = _layer(data, name)

        def step(x, layer=layer, variables=layer.trainable_variables):
            return _taped(lambda _: features.layer_loss(layer(x)), variables)

        yield from _eager_and_compiled(f"nn.{name}", "no tape", layer, gt.constant(x))
        yield f"nn.{name}", "no tape, hot", _after_a_while(partial(layer, gt.constant(x)))
        yield from _eager_and_compiled(f"nn.{name}, gradient", "tape", step, gt.constant(x))

    for name, make in (("SGD", partial(gt.optim.SGD, RATE, MOMENTUM)), ("Adam", gt.optim.Adam)):
        for way, wrapper in (("method", lambda f: f), (COMPILED, gt.function)):
            optimizer, variables = make(), _variables_of(data.weights)

            def update(gradients, optimizer=optimizer, variables=variables):
                optimizer.apply_gradients(zip(gradients, variables, strict=True))
                return variables

            yield f"optim.{name}", way, partial(wrapper(update), _tensors(data.directions))


def _exchange(data):
    path, saved = data.folder / "gradtape.npz", _variables_of(data.weights)
    loaded, x = _variables_of(data.directions), gt.constant(data.x)
    gt.save(path, weights=saved)
    yield "save", "gt.*", lambda: gt.save(path, weights=saved) or saved
    yield "load", "gt.*", lambda: gt.load(path, weights=loaded) or loaded
    yield "DLPack, in", "gt.*", partial(gt.from_dlpack, data.x, copy=False)
    yield "DLPack, out", "np.*", partial(np.from_dlpack, x, copy=False)
