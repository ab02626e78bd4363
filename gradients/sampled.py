"""The rule for interpolation between two points."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import conj, select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


@builtin_rule("OnLine", saves="inputs")
def on_line_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    x, x0, x1, f0, f1 = op.inputs
    is_inside = x0 != x1  # elsewhere the result is f0
    width = select(is_inside, x1 - x0, 1)
    share = select(is_inside, x - x0, 0) / width
    by_values = [grad * (1 - share), select(is_inside, grad, 0) * share]
    if not any(op.needs[:3]):
        return [None, None, None, *by_values]
    rise = f1 - f0
    is_line = is_inside & np.isfinite(rise / width)
    by_x = select(is_line, grad, 0) * conj(select(is_line, rise, 0) / width)
    return [by_x, by_x * (share - 1), -by_x * share, *by_values]
