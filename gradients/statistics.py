"""Rules for centring, for interpolating between ranks, and for the checks of values."""

from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.statistics import centered

derivative("Check", lambda grad: grad, None)
derivative("InRange", lambda grad: grad)
derivative(
    "Interpolate",
    lambda grad, z: grad * (1 - z),
    lambda grad, z: grad * z,
    lambda grad, x, y: grad * (y - x),
)


@builtin_rule("Center", saves="none", discards=False)
def center_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (centered(grad, axis=op.attrs["axis"]),)  # a projection is its own transpose
