"""Machine code for one op, as a graph of one node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Node, Value
from gradtape.graph.native.instructions import is_native
from gradtape.graph.native.runner import Runner
from gradtape.ops.interrupts import unwinding
from gradtape.ops.op import Attrs, Op


@unwinding
def compile_op(op: Op, values: Sequence[Any], attrs: Attrs) -> Callable[..., Any] | None:
    """A kernel for values of these forms, or None if NumPy would have a part in it."""
    with np.errstate(all="ignore"):
        results = op.kernel(*values, **attrs)
    inputs = list(map(Value.like, values))
    outputs = list(map(Value.like, results if isinstance(results, tuple) else [results]))
    node = Node(op, inputs, dict(attrs), outputs)
    if not is_native(node):
        return None
    runner = Runner(Graph(inputs, [node], outputs), values)
    return None if runner.calls_numpy else partial(_run, runner)


def _run(runner: Runner, values: Sequence[Any]) -> Any:
    try:
        results = runner(values)
    except (TypeError, OverflowError, Mismatch):  # NumPy's kernel explains, if need be
        return None
    return results[0] if len(results) == 1 else tuple(results)
