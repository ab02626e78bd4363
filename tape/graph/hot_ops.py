"""Hot ops: machine code for the heavy ops that every step of a hot loop repeats.

NumPy runs a softmax or an optimiser's update as a dozen passes over memory, on one core. Once a
loop's tape is hot, each such op is compiled by itself, as a graph of one node. The ops still run
one by one, when Python calls them.
"""

import functools
import math
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradtape.graph.graph import Graph, Mismatch, Node, Value
from gradtape.graph.native.instructions import is_native
from gradtape.graph.native.runner import Runner
from gradtape.ops.costs import slow_from
from gradtape.ops.dispatch import HOT_KERNELS
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.interrupts import unwinding
from gradtape.ops.op import OPS, Attrs, Op
from gradtape.ops.tensor import PYTHON_NUMBERS
from gradtape.settings import settings

_REMEMBERED = 512
_layout_of = attrgetter("shape", "strides", "dtype")


class HotOps:
    """The forms in which ops ran in the last steps, with code for those that recurred."""

    def __init__(self) -> None:
        self._step = 0
        self.in_hot_loop = False
        # By form: the step in which it was seen, then its code, or None if it is to have none.
        self._forms: dict[Any, int | Runner | None] = {}
        self._lock = threading.Lock()

    def note_step(self, was_hot: bool) -> None:
        """A backward pass has ended. Only the ops that follow a hot one are counted."""
        self._step += 1
        self.in_hot_loop = was_hot
        if was_hot and not HOT_KERNELS:
            ops = [
                op for op in OPS.values() if not (op.foreign or op.stateful or op.kind == "linear")
            ]
            HOT_KERNELS.update({op: functools.partial(self.run, op) for op in ops})

    def clear(self) -> None:
        """Go back to NumPy's kernels."""
        HOT_KERNELS.clear()
        self._forms, self.in_hot_loop = {}, False

    def run(self, op: Op, values: Sequence[Any], attrs: Attrs) -> Any:
        """The op's result, or None if NumPy's kernel should run."""
        try:
            form = (op, *map(_layout_of, values), *attrs.items())
        except AttributeError:
            layouts = [type(x) if type(x) in PYTHON_NUMBERS else _layout_of(x) for x in values]
            form = (op, *layouts, *attrs.items())
        try:
            known = self._forms.get(form, -1)
            if type(known) is Runner and settings.hot_tapes and settings.native:
                if errors_are_wanted():  # only NumPy's kernels heed np.errstate
                    return None
                results = known(values)
                return results[0] if len(results) == 1 else tuple(results)
        except (TypeError, OverflowError, Mismatch):  # NumPy's kernel explains, if need be
            return None
        if self.in_hot_loop and type(known) is int and known != self._step:
            with self._lock:
                recurs = known > 0 and self._step - known <= 4
                self._forms[form] = None  # compiling runs the op, and must not come back here
            found = _compiled(op, values, attrs) if recurs else self._step
            with self._lock:
                self._forms[form] = found
                if len(self._forms) > _REMEMBERED:
                    del self._forms[next(iter(self._forms))]
        return None


@unwinding
def _compiled(op: Op, values: Sequence[Any], attrs: Attrs) -> Runner | None:
    if not _is_heavy(op, values):
        return None
    with np.errstate(all="ignore"):
        results = op.kernel(*values, **attrs)
    inputs = list(map(Value.like, values))
    outputs = list(map(Value.like, results if isinstance(results, tuple) else [results]))
    node = Node(op, inputs, dict(attrs), outputs)
    if not is_native(node):
        return None
    runner = Runner(Graph(inputs, [node], outputs), values)
    return None if runner.calls_numpy else runner


def _is_heavy(op: Op, values: Sequence[Any]) -> bool:
    """Whether NumPy takes longer than a call of machine code does, which is some microseconds."""
    if op.name == "MatMul":
        a, b = values
        return bool(max(a.ndim, b.ndim) > 2 or a.size * math.prod(b.shape[1:]) >= 2**19)
    return bool(max([np.size(x) for x in values], default=0) >= slow_from(op))


hot_ops = HotOps()
