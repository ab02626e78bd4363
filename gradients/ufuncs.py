"""The table of derivatives, for the rest of NumPy's elementwise functions."""

import math

import numpy as np

from gradtape.gradients.elementwise import by_divisor, share
from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.softmax import logsumexp_gradient
from gradtape.gradients.table import derivative, flat
from gradtape.ops import slopes
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.softmax import sigmoid
from gradtape.ops.ufuncs import ldexp

LN2, LN10 = math.log(2), math.log(10)

derivative("Reciprocal", lambda grad, out: -grad * out * out)
derivative("Cbrt", lambda grad, out: grad / (3 * out * out))
derivative("Exp2", lambda grad, out: grad * LN2 * out)
derivative("Log2", lambda grad, x: grad / LN2 / x)
derivative("Log10", lambda grad, x: grad / LN10 / x)

derivative("Arcsin", lambda grad, x: grad * slopes.arcsin_slope(x))
derivative("Arccos", lambda grad, x: -grad * slopes.arcsin_slope(x))
derivative("Arctan", lambda grad, x: grad * slopes.arctan_slope(x))
derivative("Arcsinh", lambda grad, x: grad * slopes.arcsinh_slope(x))
derivative("Arccosh", lambda grad, x: grad / np.sqrt(x - 1) / np.sqrt(x - -1))
derivative("Arctanh", lambda grad, x: grad * slopes.arctanh_slope(x))
derivative("Degrees", lambda grad: grad * (180 / math.pi))
derivative("Radians", lambda grad: grad * (math.pi / 180))
derivative(
    "Arctan2",
    lambda grad, x, y: grad * slopes.turning(x, y),
    lambda grad, x, y: -grad * slopes.turning(y, x),
)


def _lead(x: Array, y: Array) -> Array:
    """`x - y`, except that two terms of -inf both lose, and two of +inf tie."""
    gap = x - y
    return select(np.isnan(gap) & (x == y), np.minimum(x, 0), gap)


# Not exp(x - out): for huge inputs, `out` has rounded away what the smaller term added.
derivative(
    "LogAddExp",
    lambda grad, x, y: grad * sigmoid(_lead(x, y)),
    lambda grad, x, y: grad * sigmoid(_lead(y, x)),
)
derivative(
    "LogAddExp2",
    lambda grad, x, y: grad * sigmoid(LN2 * _lead(x, y)),
    lambda grad, x, y: grad * sigmoid(LN2 * _lead(y, x)),
)
builtin_rule("LogAddExpReduce", saves="inputs", discards=False)(logsumexp_gradient)

# These two skip a NaN, so it gets no gradient unless there is nothing else.
derivative(
    "Fmax",
    lambda grad, x, y: share(grad, (x > y) | (y != y), x == y),
    lambda grad, x, y: share(grad, (y > x) | (x != x) & (y == y), x == y),
    discards=True,
)
derivative(
    "Fmin",
    lambda grad, x, y: share(grad, (x < y) | (y != y), x == y),
    lambda grad, x, y: share(grad, (y < x) | (x != x) & (y == y), x == y),
    discards=True,
)

derivative("Fmod", lambda grad: grad, by_divisor)
derivative("Fraction", lambda grad: grad)
derivative("Ldexp", lambda grad, y: ldexp(grad, y), None)
derivative("Unwrap", lambda grad: grad)
derivative("NextAfter", lambda grad: grad, flat, discards=True)
derivative("Spacing", flat, discards=True)
derivative("Heaviside", flat, lambda grad, x: select(x == 0, grad, 0), discards=True)
derivative("CopySign", lambda grad, x, out: grad * np.sign(x) * np.sign(out), flat, discards=True)


@builtin_rule("Frexp", saves="outputs", discards=False, fill_zeros=False)
def frexp_gradient(op: ForwardOperation, grad: Array, _: None) -> tuple[Array]:
    return (ldexp(grad, -op.outputs[1]),)
