"""Rules for reductions."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import reduced_shape, summed
from gradtape.ops.shapes import broadcast


def with_axes(op: ForwardOperation, reduced: Array) -> Array:
    """A reduction's result or upstream, shaped to broadcast against the reduction's input."""
    if op.attrs["keepdims"] or reduced.ndim == 0:
        return reduced
    return reduced.reshape(reduced_shape(op.inputs[0].shape, op.attrs["axis"]))


@builtin_rule("Sum", saves="none", discards=False)
def sum_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (broadcast(with_axes(op, grad), shape=op.inputs[0].shape),)


@builtin_rule("Max")
@builtin_rule("Min")
@builtin_rule("NanMax")
@builtin_rule("NanMin")
def extreme_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), (extreme,) = op.inputs, op.outputs
    chosen = x == with_axes(op, extreme)
    if op.op_name in ("Max", "Min"):  # a NaN is what these two pass on
        chosen = chosen | np.isnan(x)
    counter = np.promote_types(grad.dtype, np.float32)  # float16 stops counting at 2048
    ties = summed(chosen, axis=op.attrs["axis"], keepdims=True).astype(counter)
    return (select(chosen, with_axes(op, grad) / np.maximum(ties, 1), 0),)
