"""Rules for reading a diagonal and for placing one, which are each other's transposes."""

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.diagonals import embedded, extracted
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


@builtin_rule("Diagonal", saves="none")
def diagonal_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    shape, (first, second) = op.inputs[0].shape, op.attrs["axis"]
    return (embedded(grad, sides=(shape[first], shape[second]), **op.attrs),)


@builtin_rule("EmbedDiagonal", saves="none", discards=False)
def embed_diagonal_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (extracted(grad, offset=op.attrs["offset"], axis=op.attrs["axis"]),)
