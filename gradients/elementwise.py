"""The table of derivatives.

A rule that selects routes its upstream with `select` and never multiplies it by a mask. That is
how the sweep can tell an element that was discarded from one that was multiplied by zero.
"""

import math

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.gradients.table import derivative, flat
from gradtape.ops.elementwise import conj, sech_squared, select
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.slopes import power_term
from gradtape.ops.values import stop_gradient

# The sweep sums over broadcast axes and restores dtypes, so no formula has to.
derivative("Identity", lambda grad: grad)
derivative("Cast", lambda grad: grad)
derivative("Add", lambda grad: grad, lambda grad: grad)
derivative("Subtract", lambda grad: grad, lambda grad: -grad)
derivative("Negative", lambda grad: -grad)
derivative("Multiply", lambda grad, y: grad * y, lambda grad, x: grad * x)
derivative("Divide", lambda grad, y: grad / y, lambda grad, y, out: -(grad * out) / y)
derivative("Square", lambda grad, x: grad * 2 * x)
derivative("Sqrt", lambda grad, out: grad * 0.5 / out)

derivative("Exp", lambda grad, out: grad * out)
derivative("Expm1", lambda grad, x: grad * np.exp(x))  # out + 1 has no digits left far below 0
derivative("Log", lambda grad, x: grad / x)
derivative("Log1p", lambda grad, x: grad / (1 + x))
derivative("Sin", lambda grad, x: grad * np.cos(x))
derivative("Cos", lambda grad, x: -grad * np.sin(x))
derivative("Sinh", lambda grad, x: grad * np.cosh(x))
derivative("Cosh", lambda grad, x: grad * np.sinh(x))
derivative("Tanh", lambda grad, x: grad * sech_squared(x))
derivative("SechSquared", lambda grad, x, out: grad * -2 * out * np.tanh(x))


def by_divisor(grad: Array, x: Array, y: Array, out: Array) -> Array:
    """A remainder falls by the quotient, which x / y may overstate, as it does for 1 % 0.1."""
    return -grad * np.rint((x - out) / y)


derivative("Remainder", lambda grad: grad, by_divisor)


def _tan_formula(grad: Array, x: Array, out: Array) -> Array:
    # Far from the real axis tan levels off at ±i, as tanh does at ±1.
    return grad * (sech_squared(x * 1j) if out.dtype.kind == "c" else 1 + out * out)


derivative("Tan", _tan_formula)

for _step_function in ("Floor", "Ceil", "Rint", "Trunc", "Round", "ZerosLike", "OnesLike"):
    derivative(_step_function, flat, discards=True)
derivative("FloorDivide", flat, flat, discards=True)


def _power_by_base(grad: Array, x: Array, y: Array) -> Array:
    if isinstance(y, int | float):
        return grad * y * x ** (y - 1) if y else grad * 0
    exponent = y if np.dtype(getattr(y, "dtype", complex)).kind in "fc" else y.astype(grad.dtype)
    return grad * power_term(exponent, x, exponent - 1, logs=0)


def _power_by_exponent(grad: Array, x: Array, y: Array, out: Array) -> Array:
    if isinstance(x, int | float) and x > 0:
        return grad * math.log(x) * out
    # At 0**0 it is taken to be 0.
    return grad * power_term((x != 0) | (y != 0), x, y, stop_gradient(out), logs=1)


derivative("Power", _power_by_base, _power_by_exponent)


def share(grad: Array, wins: Array, ties: Array) -> Array:
    """All of the upstream where an input wins, half where it ties, and none elsewhere."""
    return select(wins, grad, 0) + select(ties, grad * 0.5, 0)


# A NaN is passed on by the forward op, so the gradient follows it.
derivative(
    "Maximum",
    lambda grad, x, y: share(grad, (x > y) | (x != x), x == y),
    lambda grad, x, y: share(grad, (y > x) | (y != y) & (x == x), x == y),
    discards=True,
)
derivative(
    "Minimum",
    lambda grad, x, y: share(grad, (x < y) | (x != x), x == y),
    lambda grad, x, y: share(grad, (y < x) | (y != y) & (x == x), x == y),
    discards=True,
)
derivative(
    "Clip",
    lambda grad, x, y, z: select((x >= y) & (x <= z) | (x != x), grad, 0),
    lambda grad, x, y, z: select((x < y) & (y <= z) | (y != y), grad, 0),
    lambda grad, x, y, z: select((x > z) | (y > z) | (z != z), grad, 0),
    discards=True,
)
derivative(
    "Where",
    None,
    lambda grad, x: select(x, grad, 0),
    lambda grad, x: select(np.logical_not(x), grad, 0),
    discards=True,
)


# These are not holomorphic, so the table's way of conjugating does not apply to them.


@builtin_rule("Conjugate", saves="none", discards=False)
def conjugate_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (conj(grad),)


@builtin_rule("Real", saves="none", discards=False)
def real_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (grad,)


@builtin_rule("Imag", saves="none")
def imag_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (grad * 1j if op.inputs[0].dtype.kind == "c" else flat(grad),)


@builtin_rule("Sign")
def sign_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    (x,), (direction,) = op.inputs, op.outputs
    if x.dtype.kind != "c":
        return (flat(grad),)
    # z / |z| moves only along the unit circle.
    turn = np.imag(grad * np.conj(direction)) / select(x == 0, 1, np.abs(x))
    return (turn * direction * 1j,)
