"""Rules for lengths: the p-norm, the absolute value and the hypotenuse."""

import numpy as np

from gradtape.gradients.degenerate import has_curvature, origin_term
from gradtape.gradients.reductions import with_axes
from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import absolute, divide, multiply, select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.slopes import direction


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
    if has_curvature(op):
        curvature = with_axes(op, op.attrs["curvature"])
        gradient = gradient + origin_term(x, length, with_axes(op, grad), curvature)
    return (gradient,)


def _with_origin_term(op: ForwardOperation, x: Array, grad: Array, slope: Array) -> Array:
    if not has_curvature(op):
        return grad * slope
    return grad * slope + origin_term(x, op.outputs[0], grad, op.attrs["curvature"])


@builtin_rule("Absolute", discards=False)
@builtin_rule("Fabs", discards=False)
def absolute_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,) = op.inputs
    return (_with_origin_term(op, x, grad, np.sign(x)),)


@builtin_rule("Hypot", discards=False)
def hypot_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    x, y = op.inputs
    return [
        _with_origin_term(op, side, grad, direction(side, other)) if needed else None
        for side, other, needed in zip((x, y), (y, x), op.needs, strict=True)
    ]
