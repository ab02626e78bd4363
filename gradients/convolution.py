"""Rules for convolution. The three ops are closed under differentiation."""

from typing import Any

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.convolution import convolve, convolve_to_input, convolve_to_kernel
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


def _geometry(op: ForwardOperation) -> dict[str, Any]:
    return {name: value for name, value in op.attrs.items() if name != "shape"}


@builtin_rule("Conv2D", saves="others", discards=False)
def conv2d_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    x, kernel = op.inputs
    return (
        convolve_to_input(grad, conj(kernel), shape=x.shape, **op.attrs) if op.needs[0] else None,
        convolve_to_kernel(conj(x), grad, shape=kernel.shape, **op.attrs) if op.needs[1] else None,
    )


@builtin_rule("Conv2DInput", saves="others", discards=False)
def conv2d_input_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    (y, kernel), attrs = op.inputs, _geometry(op)
    return (
        convolve(grad, conj(kernel), **attrs) if op.needs[0] else None,
        convolve_to_kernel(grad, conj(y), shape=kernel.shape, **attrs) if op.needs[1] else None,
    )


@builtin_rule("Conv2DKernel", saves="others", discards=False)
def conv2d_kernel_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    (x, y), attrs = op.inputs, _geometry(op)
    return (
        convolve_to_input(conj(y), grad, shape=x.shape, **attrs) if op.needs[0] else None,
        convolve(conj(x), grad, **attrs) if op.needs[1] else None,
    )
