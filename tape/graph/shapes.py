"""Tracing with shapes and dtypes alone, with no values to compute on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.graph.trace import Trace
from gradtape.ops.listeners import Exit, Stack
from gradtape.ops.op import Array, Attrs, Op, Shape
from gradtape.ops.operation import unsaved
from gradtape.ops.reductions import reduced_shape
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, unwrap, wrap


class ShapeTrace(Trace):
    """A trace whose tensors have no values."""

    def evaluate(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        return tuple([wrap(unsaved(*form)) for form in infer(op, list(map(unwrap, inputs)), attrs)])

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if self.value_of(tensor).constant is None:
            raise TypeError(f"{call} needs a value, but only shapes and dtypes are known here.")


def _element(x: Any) -> Any:
    return np.full((1,) * x.ndim, 100, x.dtype)  # large enough for multigammaln's domain


def infer(op: Op, inputs: Sequence[Any], attrs: Attrs) -> list[tuple[Shape, np.dtype[Any]]]:
    """The shape and dtype of each result of a built-in op, from its kind."""
    shapes = [getattr(x, "shape", ()) for x in inputs]
    if op.kind in ("elementwise", "reduction"):
        # NumPy's promotion rules are best asked of NumPy, on a single element.
        small = [x if type(x) in PYTHON_NUMBERS else _element(x) for x in inputs]
        with np.errstate(all="ignore"):
            results = op.kernel(*small, **attrs)
        if op.kind == "elementwise":
            shape = np.broadcast_shapes(*shapes)
        else:
            shape = reduced_shape(shapes[0], attrs["axis"], attrs["keepdims"])
        return [
            (shape, np.asarray(x).dtype)
            for x in (results if isinstance(results, tuple) else [results])
        ]
    if op.shape and op.kind != "other":
        data = (
            inputs[:1]
            if op.name in ("GetItem", "SetItem", "Scatter", "TakeRows", "AddRows")
            else inputs
        )
        return [(op.shape(*shapes, **attrs), np.result_type(*{x.dtype for x in data}))]
    raise NotImplementedError(f"The shape of {op.name} is not known without running it.")
