"""The rule for rolling: roll back."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.rearranging import rolled


@builtin_rule("Roll", saves="none", discards=False)
def roll_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    back = tuple([-steps for steps in op.attrs["shift"]])
    return (rolled(grad, shift=back, axis=op.attrs["axis"]),)
