"""The vector code of the simplest ops. Every other op that is fused is made of these."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.graph.graph import Node
from gradtape.graph.native import elementary
from gradtape.graph.native.ir import BOOL, INT32, INT64, TYPES, DType


def _maximum(a: Any, b: Any) -> Any:
    return a.differs(a).select(a, (a > b).select(a, b))  # a NaN on either side is passed on


def _minimum(a: Any, b: Any) -> Any:
    return a.differs(a).select(a, (a < b).select(a, b))


def _intrinsic(name: str) -> Callable[..., Any]:
    return lambda x, *others: x.intrinsic(name, *others)


# By op name: the kinds of dtype that it can compute in, and its code.
INSTRUCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "Identity": ("bif", lambda x: x),
    "Cast": ("bif", lambda x: x),
    "ZerosLike": ("bif", lambda x: x.match(0)),
    "Add": ("if", operator.add),
    "Subtract": ("if", operator.sub),
    "Multiply": ("if", operator.mul),
    "Divide": ("f", operator.truediv),
    "Negative": ("if", operator.neg),
    "Square": ("if", lambda x: x * x),
    "Absolute": ("if", abs),
    "Maximum": ("if", _maximum),
    "Minimum": ("if", _minimum),
    "Sign": ("if", lambda x: (x > 0).select(1, (x < 0).select(-1, abs(x)))),
    "Where": ("bif", lambda condition, x, y: condition.select(x, y)),
    "Sqrt": ("f", _intrinsic("sqrt")),
    "Floor": ("f", _intrinsic("floor")),
    "Ceil": ("f", _intrinsic("ceil")),
    "Rint": ("f", _intrinsic("rint")),
    "Trunc": ("f", _intrinsic("trunc")),
    "Power": ("f", _intrinsic("pow")),
    "Exp": ("f", elementary.exp),
    "Expm1": ("f", elementary.expm1),
    "Log": ("f", elementary.log),
    "Log1p": ("f", elementary.log1p),
    "Sin": ("f", elementary.sin),
    "Cos": ("f", elementary.cos),
    "Tanh": ("f", elementary.tanh),
    "Cosh": ("f", elementary.cosh),
    "SechSquared": ("f", elementary.sech_squared),
    "Less": ("if", operator.lt),
    "LessEqual": ("if", operator.le),
    "Greater": ("if", operator.gt),
    "GreaterEqual": ("if", operator.ge),
    "Equal": ("if", lambda a, b: a.equals(b)),
    "NotEqual": ("if", lambda a, b: a.differs(b)),
    "IsNan": ("f", lambda x: x.differs(x)),
    "IsInf": ("f", lambda x: abs(x).equals(math.inf)),
    "IsFinite": ("f", lambda x: abs(x) < math.inf),
    "LogicalAnd": ("b", operator.and_),
    "LogicalOr": ("b", operator.or_),
    "LogicalXor": ("b", operator.xor),
    "LogicalNot": ("b", lambda x: x ^ True),
    "BitwiseAnd": ("bi", operator.and_),
    "BitwiseOr": ("bi", operator.or_),
    "BitwiseXor": ("bi", operator.xor),
    "Invert": ("bi", lambda x: x ^ -1),
}
# By reduction: the instruction that combines two values.
REDUCTIONS = {
    "Sum": "Add",
    "Max": "Maximum",
    "Min": "Minimum",
    "Any": "LogicalOr",
    "All": "LogicalAnd",
}

# The steps of these mostly wait for each other.
CHAINS = {"Exp", "Expm1", "Tanh", "Cosh", "SechSquared"}
COSTLY = {*CHAINS, "Log", "Log1p", "Sin", "Cos", "Sqrt", "Divide", "Power"}
_TESTS = {
    "Less",
    "LessEqual",
    "Greater",
    "GreaterEqual",
    "Equal",
    "NotEqual",
    "IsNan",
    "IsInf",
    "IsFinite",
}
_FEW = 64  # pow takes one number at a time, so for more than these NumPy is faster


def neutral(combine: str, dtype: DType) -> Any:
    """The value that a reduction starts from."""
    if combine not in ("Maximum", "Minimum"):
        return combine == "LogicalAnd"
    low, high = (
        (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if combine == "Maximum" else high


def working_dtype(node: Node) -> DType | None:
    """The dtype to which a loop converts this node's inputs; None if no loop can run it."""
    name, result = node.op.name, node.outputs[0]
    entry = INSTRUCTIONS.get(REDUCTIONS.get(name, name))
    if entry is None or not is_native(node) or (name == "Power" and result.size > _FEW):
        return None
    dtype = result.dtype
    if name in _TESTS:
        dtype = np.result_type(
            *[x.dtype.type(0).item() if x.weak else x.dtype for x in node.inputs]
        )
        dtype = dtype if dtype.kind == "f" else INT64
    if dtype.kind == "i" and any(x.dtype.kind == "f" for x in node.inputs):
        return None  # what NaN turns into differs between processors
    if dtype == INT32 and any(x.weak and x.constant is None for x in node.inputs):
        return None  # NumPy refuses a Python integer that does not fit
    return dtype if dtype.kind in entry[0] else None


def is_native(node: Node) -> bool:
    """Whether machine code can hold all of a node's values."""
    for x in (*node.inputs, *node.outputs):
        if (
            x.dtype not in TYPES
            or 0 in x.shape
            or (type(x.constant) is int and abs(x.constant) >= 2**63)
        ):
            return False
    return not node.op.foreign


def input_dtypes(name: str, dtype: DType, count: int) -> list[DType]:
    """What each input of an instruction is converted to."""
    return [BOOL, dtype, dtype] if name == "Where" else [dtype] * count


def vector_code(name: str, *arguments: Any) -> Any:
    """Write the code of an instruction, and give its result."""
    _, write = INSTRUCTIONS[name]
    return write(*arguments)
