"""Rules for determinants."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.determinants import cofactors, cofactors_given
from gradtape.ops.elementwise import conj, multiply, select
from gradtape.ops.matrices import adjoint, on_diagonal
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.solvers import solved
from gradtape.ops.values import stop_gradient


@builtin_rule("Det", discards=False)
def det_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (multiply(grad[..., None, None], conj(cofactors_given(*op.inputs, *op.outputs))),)


@builtin_rule("CofactorsGivenDet", saves=(0,), discards=False)
def cofactors_given_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, None]:
    return conj(cofactors(op.inputs[0], conj(grad))), None  # that is the whole derivative


@builtin_rule("Cofactors", saves="inputs", discards=False)
def cofactors_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    # Derivatives commute, so the upstream is one more direction, or takes the place of one.
    inputs, grad = op.inputs, conj(grad)
    return [
        conj(cofactors(*inputs[: i or 1], grad, *inputs[i + 1 :])) if needed else None
        for i, needed in enumerate(op.needs)
    ]


@builtin_rule("SlogDet", discards=False)
def slogdet_gradient(op: ForwardOperation, by_sign: Array, by_log: Array) -> tuple[Array]:
    (a,), (sign, log) = op.inputs, op.outputs
    # The sign of a complex determinant turns with the imaginary part of the logarithm.
    grad = by_log + 1j * np.imag(by_sign * conj(sign)) if a.dtype.kind == "c" else by_log
    regular, n = np.isfinite(log), a.shape[-1]
    grad = grad * select(regular, np.ones((), log.dtype), np.nan)
    if a.ndim > 2 and 0 < n <= 3:
        # Cofactors over the determinant beat LAPACK here. The unit keeps both of them in range.
        log = select(regular, log, 0)
        log_unit = stop_gradient(log) / n
        factor = grad * sign * np.exp((n - 1) * log_unit - log)
        return (factor[..., None, None] * conj(cofactors(a / np.exp(log_unit)[..., None, None])),)
    return (solved(adjoint(a), select(on_diagonal(a), grad[..., None, None], 0), strict=False),)
