"""Whether each row of a target depends on the same row of a source alone.

For the usual ops that shows in the records. For any others it is measured, by three sweeps.
"""

import numpy as np

from gradtape.discarded import backward, found_nan
from gradtape.ops.batching import along_axis
from gradtape.ops.elementwise import select
from gradtape.ops.listeners import current, using
from gradtape.ops.op import OPS, Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import is_trainable
from gradtape.ops.values import as_tensor
from gradtape.plan import Plan


def check_rows_independent(plan: Plan, target: Array, source: Array) -> None:
    """Raise if a row of the target depends on another row of the source."""
    if target.shape[0] < 2 or not target.size or not source.size:
        return
    if all([_keeps_rows_apart(op, plan) for op in plan.operations]):
        return
    if _rows_are_coupled(plan, target, source):
        raise ValueError(
            "batch_jacobian got a target whose rows depend on other rows of the source, as they "
            "do after subtracting a batch mean. Use tape.jacobian, which has those terms."
        )


def _keeps_rows_apart(op: ForwardOperation, plan: Plan) -> bool:
    """Whether each row of an op's results surely reads only that row of the inputs that vary."""
    name, rule = op.op_name, plan.registry.table().get(op.op_name)
    if name not in OPS or rule is None or rule.foreign or OPS[name].foreign:
        return False
    varying = [x for x, needed in zip(op.inputs, op.needs, strict=True) if needed]
    rows = op.outputs[0].shape[:1]
    if not rows or any([x.shape[:1] != rows for x in varying]):
        return False
    if OPS[name].kind == "elementwise" or name == "BroadcastTo":
        return all([x.ndim == op.outputs[0].ndim for x in varying])
    if OPS[name].kind == "reduction" or OPS[name].batch is along_axis:
        return bool(np.all(np.greater(op.attrs["axis"], 0)))
    if name == "MatMul":  # the rows are those of the left matrix, or those of a stack of matrices
        rank = max([x.ndim for x in op.inputs])
        return rank >= 2 + op.needs[1] and all([x.ndim == rank for x in varying])
    if name == "GetItem":
        return len(op.inputs) == 1 and op.attrs["index"][:1] == (slice(None),)
    return name == "Reshape" or (name == "Transpose" and op.attrs["axes"][0] == 0)


def _rows_are_coupled(plan: Plan, target: Array, source: Array) -> bool:
    """Scaling each row of a seed must scale the same row of the gradient, and no other."""
    count = target.shape[0]
    outputs = [output for op in plan.operations for output in op.outputs]
    dtypes = {x.dtype for x in (target, source, *outputs) if is_trainable(x.dtype)}
    limits = min(map(np.finfo, dtypes), key=lambda info: info.bits)
    rng, span = np.random.default_rng(0), min(limits.maxexp // 6, 100)
    seed = rng.uniform(1, 2, target.shape) * rng.choice([-1, 1], target.shape)

    def gradient(scales: Array) -> Array:
        (rows,) = backward(plan, [as_tensor((seed.T * scales).T.astype(target.dtype))])
        return rows if rows is None else rows.reshape(count, -1) / scales[:, None]

    def differs(scales: Array, allowed: Array) -> bool:
        return found_nan([select(abs(gradient(scales) - plain) > allowed, np.nan, 0.0)])

    with using(current().undifferentiated()), np.errstate(all="ignore"):
        if (plain := gradient(np.ones(count))) is None:
            return False
        sizes = select(np.isfinite(plain), abs(plain), 0).max(1, keepdims=True)
        # Powers of two round nothing, and far apart they show the faintest link between rows.
        powers = [rng.permutation(2 * span + 1) - span for _ in range(0, count, 2 * span)]
        far_apart = 2.0 ** np.concatenate(powers)[:count]
        linked = differs(far_apart, limits.eps**0.5 * sizes + float(limits.tiny) * 2.0**span)
        # That may be mere rounding, as in a softmax that subtracts the whole batch's maximum.
        rounding = min(64 * float(limits.eps), 0.01) * sizes.max()
        return linked and differs(rng.permutation(np.linspace(1, 4, count)), rounding)
