"""HIPS autograd. With no gradient to take it is NumPy itself, and so no peer."""

from functools import partial

import autograd
import autograd.numpy as xp
import numpy as np
from autograd.extend import defvjp, primitive

from benchmarks import features
from benchmarks.features import OPS, op_loss, squares

output, loss = features.model(xp)
_custom = primitive(partial(features.softplus, np))
defvjp(_custom, lambda _, x: partial(features.softplus_rule, xp, x))


def calls(data):
    """Yield each feature, way and call."""
    w, v, x = data.weights, data.directions, data.x
    for name in sorted(OPS.keys() - {"at[].add"}):
        for way, op in OPS[name].items():
            gradient = autograd.grad(op_loss(op, xp))
            yield f"{name}, gradient", way, partial(gradient, x, data.y, data.index)
    yield "grad", "function", partial(autograd.grad(loss), w, x)
    yield "value_and_grad", "function", partial(autograd.value_and_grad(loss), w, x)
    yield "vjp", "function", lambda: autograd.make_vjp(output)(w, x)[0](x)
    yield "jvp", "function", lambda: autograd.make_jvp(output)(w, x)(v)
    yield "hvp", "function", lambda: autograd.make_hvp(loss)(w, x)[0](v)
    yield "jacobian", "function", partial(autograd.jacobian(output, 1), data.thin, x[0])
    yield "own rule", "function", partial(autograd.grad(lambda x: squares(_custom(x))), x)
