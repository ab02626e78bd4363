"""Which ops a hot loop may put off: those whose errors and forms cannot come as a surprise."""

from collections.abc import Sequence

import numpy as np

from gradtape.graph.script import Call
from gradtape.ops.deferred import Deferred, Place
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor, is_trainable, unwrap


def may_wait(call: Call, inputs: Sequence[Array], outputs: Sequence[Tensor]) -> bool:
    """Whether an op can be put off: no values make it raise, or change the form of its results."""
    op: Op = call[0]
    if op.foreign or op.stateful:
        return False
    if op.check or is_fixed(call):
        return True
    if op.raises:
        return False
    if op.kind == "linear" and len(inputs) > 1:  # integers may be indices
        return not any(getattr(x, "dtype", np.dtype(float)).kind in "iu" for x in inputs)
    if op.kind == "elementwise" and outputs[0].dtype.kind in "iu":
        ints_fit = outputs[0].dtype == np.int64 or int not in map(type, inputs)
        return ints_fit and op.name != "Power"  # which refuses a negative exponent
    return op.kind != "other"


def is_fixed(call: Call) -> bool:
    """Whether a call gives the same values every time, as `np.ones_like(logits)` does."""
    if not isinstance(op := call[0], Op):
        return False
    reads_only_fixed = all(type(x) is Place and x.is_fixed for x in call[3:])
    return reads_only_fixed or op.name in ("OnesLike", "ZerosLike")


def passes_check(op: Op, inputs: Sequence[Array], attrs: Attrs) -> bool:
    """Raise now for a bad index or label. False if that cannot be told without computing."""
    values = []
    for x in inputs:
        if type(x) is Deferred and not is_trainable(x.dtype):
            return False
        values.append(x if type(x) is Deferred else unwrap(x))
    op.check(*values, **attrs)  # type: ignore[misc]
    return True
