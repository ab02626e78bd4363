"""Rules for the steps of a variance."""

from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.statistics import centered

for _check in ("CheckTotal", "CheckWeights"):
    derivative(_check, lambda grad: grad)


@builtin_rule("Center", saves="none", discards=False)
def center_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (centered(grad, axis=op.attrs["axis"]),)  # a projection is its own transpose
