"""The rule for the convolution of sequences."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.signals import convolved


@builtin_rule("Convolve", saves="others", discards=False)
def convolve_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    def by(own: Array, other: Array) -> Array:
        start = other.shape[-1] - 1 - op.attrs["start"]
        return convolved(grad, conj(other[..., ::-1]), start=start, length=own.shape[-1])

    a, v = op.inputs
    return [by(a, v) if op.needs[0] else None, by(v, a) if op.needs[1] else None]
