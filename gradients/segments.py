"""The rule for the largest value of each segment."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.indexing import take_index
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.segments import totals


@builtin_rule("SegmentMax")
def segment_max_gradient(op: ForwardOperation, grad: Array) -> tuple[Array, None]:
    (data, ids), (maxima,) = op.inputs, op.outputs
    chosen = (data == take_index(maxima, ids)) | np.isnan(data)  # a NaN is what the op passes on
    ties = totals(chosen.astype(float), ids, len(maxima))
    shares = (grad / np.maximum(ties, 1)).astype(grad.dtype)
    return select(chosen, take_index(shares, ids), 0), None
