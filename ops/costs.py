"""How slow an op's NumPy kernel is, which decides when another route is worth looking for."""

import math

import numpy as np

from gradtape.ops.op import Op

_FREE = {"Assign", "Identity", "Imag", "Real", "StopGradient"}
_MANY_PASSES = {"Gelu", "GeluSlope", "LogSumExp", "SechSquared", "Sigmoid"}
_COSTLY = {np.exp, np.expm1, np.log, np.log1p, np.sin, np.cos, np.tanh, np.cosh}


def slow_from(op: Op) -> float:
    """The elements from which the kernel outlasts a call of machine code, of some microseconds."""
    if op.kind == "linear" or op.name in _FREE:
        return math.inf
    if op.name in _MANY_PASSES:
        return 2
    if op.kind == "elementwise":
        return 2**10 if op.kernel in _COSTLY else 2**13
    return 2**10 if op.kind == "reduction" or op.name in ("MatMul", "InRange") else 0
