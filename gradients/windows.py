"""Rules for sliding windows. Taking windows and adding them up are each other's transposes."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.windows import overlap_add, slide


@builtin_rule("Slide", saves="none", discards=False)
def slide_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (overlap_add(grad, axis=op.attrs["axis"]),)


@builtin_rule("OverlapAdd", saves="none", discards=False)
def overlap_add_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (slide(grad, size=op.inputs[0].shape[-1], axis=op.attrs["axis"]),)
