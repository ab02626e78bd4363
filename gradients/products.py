"""Rules for the cross product, and for the dot product of complex vectors."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import conj, multiply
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


@builtin_rule("ConjugateDot", saves="others", discards=False)
def conjugate_dot_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    (a, b), grad = op.inputs, grad[..., None]
    return (
        multiply(conj(grad), b) if op.needs[0] else None,
        multiply(grad, a) if op.needs[1] else None,
    )
