"""The rule for the p-norm."""

import numpy as np

from gradtape.gradients.degenerate import has_curvature
from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import absolute, divide, multiply, select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


@builtin_rule("Norm", discards=False)
def norm_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), length, order = op.inputs, with_axes(op, op.outputs[0]), op.attrs["order"]
    # Dividing first keeps every step in range. At the origin, dividing by inf gives the slope 0.
    # A length that overflowed must not do the same.
    slopes = divide(x, select(length == 0, np.inf, select(length == np.inf, np.nan, length)))
    if order != 2:
        sizes = absolute(slopes)
        # Below the order 2 the power is infinite or infinitely steep at 0, where the sign is 0.
        sizes = sizes if order > 2 else select(sizes == 0, 1, sizes)
        slopes = multiply(np.sign(slopes), sizes ** (order - 1))
    gradient = multiply(slopes, with_axes(op, grad))
    if has_curvature(op):  # near the origin, the gradient of f(norm(x)) is f''(0) * x
        curvature = with_axes(op, op.attrs["curvature"])
        applies = (length == 0) & np.isfinite(curvature)
        gradient = gradient + select(applies, curvature, 0) * select(applies, x, 0)
    return (gradient,)
