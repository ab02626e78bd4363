"""Rules for linear systems and inverses."""

from gradtape.gradients.registry import OUTPUTS, builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.matmul import product
from gradtape.ops.matrices import adjoint, in_triangle
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.solvers import solved, substituted, with_adjoint

_MATRIX_AND_SOLUTION = {0: (0, OUTPUTS), 1: (0,)}


@builtin_rule("Solve", saves=_MATRIX_AND_SOLUTION, discards=False)
def solve_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    by_b = with_adjoint(solved, op.inputs[0], grad, strict=False)
    return product(-by_b, adjoint(op.outputs[0])) if op.needs[0] else None, by_b


@builtin_rule("SolveTriangular", saves=_MATRIX_AND_SOLUTION)
def solve_triangular_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, Array]:
    a, lower, unit = op.inputs[0], op.attrs["lower"], op.attrs.get("unit", False)
    by_b = with_adjoint(substituted, a, grad, lower=not lower, strict=False, unit=unit)
    if not op.needs[0]:
        return None, by_b
    return select(in_triangle(a, lower, unit), product(-by_b, adjoint(op.outputs[0])), 0), by_b


@builtin_rule("Inverse", saves="outputs", discards=False)
def inverse_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    inverse = adjoint(op.outputs[0])
    return (product(product(inverse, -grad), inverse),)
