"""The rule for the cross product."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.products import crossed


@builtin_rule("Cross", saves="others", discards=False)
def cross_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    a, b = op.inputs
    return (
        crossed(conj(b), grad) if op.needs[0] else None,
        crossed(grad, conj(a)) if op.needs[1] else None,
    )
