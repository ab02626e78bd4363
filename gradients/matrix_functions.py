"""The rule for the matrix exponential."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.matrices import adjoint
from gradtape.ops.matrix_functions import exponential, one_norms
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.values import stop_gradient, zeros


@builtin_rule("Expm", saves="inputs", discards=False)
def expm_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    # The upper right block of expm([[A, E], [0, A]]) is the derivative of expm at A along E.
    a, n = adjoint(op.inputs[0]), grad.shape[-1]
    size = one_norms(stop_gradient(grad))
    unit = select(size > 0, size, 1)  # it cancels, but a large E would cost accuracy
    top = np.concatenate([a, grad / unit], -1)
    bottom = np.concatenate([zeros(a.shape, a.dtype), a], -1)
    return (exponential(np.concatenate([top, bottom], -2))[..., :n, n:] * unit,)
