"""Rules for centring, and for the checks of values."""

from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.statistics import centered

derivative("Check", lambda grad: grad, None)
derivative("InRange", lambda grad: grad)


@builtin_rule("Center", saves="none", discards=False)
def center_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (centered(grad, axis=op.attrs["axis"]),)  # a projection is its own transpose
