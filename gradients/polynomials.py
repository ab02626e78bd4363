"""The rule for the roots of a polynomial."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


@builtin_rule("Roots", discards=False)
def roots_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    # p(root) stays zero, so each root moves by the change in p there, over minus the slope of p.
    (p,), (roots,) = op.inputs, op.outputs
    slopes = np.polyval(np.polyder(p), roots)
    return (-(grad / np.conj(slopes)) @ np.conj(np.vander(roots, len(p))),)
