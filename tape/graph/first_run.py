"""Running a compiled function's own Python: under a trace, or eagerly."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph.signature import Call
from gradtape.graph.step import Step, as_array
from gradtape.graph.trace import Trace
from gradtape.graph.witness import Witness
from gradtape.ops import nest
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Listener, Stack, current, using
from gradtape.ops.number import Number
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable

_RETURNABLE = (
    Tensor,
    np.ndarray,
    np.generic,
    np.dtype,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
)


class _Transaction(Listener):
    """Puts back the variables that a call assigned, if the call fails."""

    passive = True

    def __init__(self) -> None:
        self.before: dict[Variable, Tensor] = {}
        self.read_variables = False

    def run(self, f: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            with using(current().plus(self)):
                return f(*args, **kwargs)
        except BaseException:
            for variable, snapshot in self.before.items():
                variable._snapshot = snapshot
            raise

    def handle(self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack) -> Any:
        return hand_to(outer, op, inputs, attrs)

    def record(self, *_: Any) -> None:
        """Ops are of no interest here."""

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.read_variables = True

    def on_assign(self, variable: Variable, snapshot: Tensor) -> None:
        self.before.setdefault(variable, variable._snapshot)


def run_eagerly(f: Callable[..., Any], call: Call) -> Any:
    """The call's result, with no graph."""
    transaction = _Transaction()
    with call.tensors() as (args, kwargs, _):
        result = transaction.run(f, args, kwargs)
    return _for_caller(result, call.gives_arrays(transaction.read_variables))


def trace_step(f: Callable[..., Any], call: Call) -> tuple[Any, Step | None, str | None]:
    """The call's result, and a step that can replay it or else the reason why none can."""
    trace = Trace(is_witnessed=True)
    with call.tensors(traced=True) as (args, kwargs, inputs):
        for tensor in inputs:
            trace.add_input(tensor.id, tensor._value)
        settings = [x for x in nest.flatten((args, kwargs)) if not isinstance(x, Tensor)]
        form = nest.structure((args, kwargs)), list(map(id, nest.flatten((args, kwargs))))
        with Witness(f, settings) as witness, using(current().plus(trace)):
            result = _Transaction().run(f, args, kwargs)
        doubt = witness.doubt or trace.doubt
        if form != (nest.structure((args, kwargs)), list(map(id, nest.flatten((args, kwargs))))):
            doubt = "it changes a container that it is passed"

    for leaf in nest.flatten(result):
        if not isinstance(leaf, _RETURNABLE):
            doubt = doubt or f"it returns a {type(leaf).__name__}, which a graph cannot make"
    examples = [*call.values, *[variable._value for variable in trace.reads]]
    step = None if doubt else Step(trace, witness, call, result, examples)
    return _for_caller(result, call.gives_arrays(bool(trace.reads))), step, doubt


def _for_caller(result: Any, gives_arrays: bool) -> Any:
    def converted(leaf: Any) -> Any:
        if type(leaf) is Number:
            return np.asarray(leaf._value).item()
        return as_array(leaf._value) if gives_arrays and type(leaf) is Tensor else leaf

    old = nest.flatten(result)
    new = list(map(converted, old))
    return result if all(a is b for a, b in zip(old, new, strict=True)) else nest.pack(result, new)
