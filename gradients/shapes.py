"""Rules for the ops that rearrange elements: each moves the upstream back."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.reductions import sum_to_shape


@builtin_rule("Reshape", saves="none", discards=False)
def reshape_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (grad.reshape(op.inputs[0].shape),)


@builtin_rule("Transpose", saves="none", discards=False)
def transpose_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    axes = op.attrs["axes"]
    return (grad.transpose([axes.index(axis) for axis in range(len(axes))]),)


@builtin_rule("BroadcastTo", saves="none", discards=False)
def broadcast_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (sum_to_shape(grad, op.inputs[0].shape),)


@builtin_rule("Concatenate", saves="none", discards=False)
def concatenate_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    axis = op.attrs["axis"]
    before = (slice(None),) * axis
    gradients, start = [], 0
    for part, needed in zip(op.inputs, op.needs, strict=True):
        stop = start + part.shape[axis]
        gradients.append(grad[(*before, slice(start, stop))] if needed else None)
        start = stop
    return gradients


@builtin_rule("Stack", saves="none", discards=False)
def stack_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    before = (slice(None),) * op.attrs["axis"]
    return [grad[(*before, i)] if needed else None for i, needed in enumerate(op.needs)]
