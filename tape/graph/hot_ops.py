"""Hot ops: machine code for the heavy ops that a loop repeats.

NumPy runs a softmax or an optimiser's update as a dozen passes over memory, on one core. Once a
loop's tape is hot, each such op is compiled by itself. So are the ops of layers in a long loop with
no tape. The ops still run one by one, when Python calls them.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from gradtape.discarded import OBSERVERS
from gradtape.ops.costs import slow_from
from gradtape.ops.dispatch import HOT_KERNELS
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.op import OPS, Attrs, Op
from gradtape.ops.tensor import PYTHON_NUMBERS
from gradtape.settings import settings

# Outside training only these are compiled, so NumPy's own functions keep NumPy's very bits.
_OF_LAYERS = {"Conv2D", "Conv2DInput", "Gelu", "LSTMCell", "LogSoftmax", "RunningMoments"}
_OF_LAYERS |= {"ScaleAndShift", "Softmax", "Standardize", "TileMax"}
CALLS = 128  # of one form, before that happens
_ELEMENTS = 2**25  # and so many more as take NumPy about as long as compiling does
_OVERHEAD = 2**13  # elements that take as long as a call
_REMEMBERED = 512
_layout_of = attrgetter("shape", "strides", "dtype")


class _Form:
    """What is known of an op on inputs of certain shapes, strides and dtypes."""

    __slots__ = ("calls_left", "kernel", "may_compile", "step")

    def __init__(self, op: Op, values: Sequence[Any]) -> None:
        self.kernel: Callable[..., Any] | None = None
        self.may_compile = True
        self.step = -math.inf  # the last step of a hot loop in which it ran
        self.calls_left = math.inf
        if op.name in _OF_LAYERS:
            self.calls_left = CALLS + _ELEMENTS // (np.size(values[0]) + _OVERHEAD)


class HotOps:
    """The forms in which ops ran lately, with code for those that recurred."""

    def __init__(self) -> None:
        self._step = 0
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        """Go back to NumPy's kernels."""
        self._forms: dict[Any, _Form] = {}
        self.in_hot_loop = self._serves_tapes = False
        HOT_KERNELS.clear()
        self._follow([OPS[name] for name in _OF_LAYERS])

    def serve_tapes(self) -> None:
        """A tape has become machine code. From now on the other heavy ops of hot loops do too."""
        if not self.in_hot_loop:  # a loop in forward mode comes here in every pass
            ops = [op for op in OPS.values() if not (op.foreign or op.stateful)]
            self._follow([op for op in ops if op.kind != "linear"])
        self._serves_tapes = True
        self.note_step(was_hot=True)

    def _follow(self, ops: Iterable[Op]) -> None:
        HOT_KERNELS.update({op: functools.partial(self.run, op) for op in ops})

    def note_step(self, was_hot: bool) -> None:
        """A backward pass has ended. Only the ops that follow a hot one are part of its loop."""
        self._step += 1
        self.in_hot_loop = was_hot and self._serves_tapes

    def run(self, op: Op, values: Sequence[Any], attrs: Attrs) -> Any:
        """The op's result, or None if NumPy's kernel should run."""
        if not (settings.hot_tapes and settings.native):
            return None
        try:
            key = (op, *map(_layout_of, values), *attrs.items())
        except AttributeError:
            layouts = [type(x) if type(x) in PYTHON_NUMBERS else _layout_of(x) for x in values]
            key = (op, *layouts, *attrs.items())
        try:
            form = self._forms.get(key)
        except TypeError:  # an attr cannot be hashed
            return None
        if form is None:
            if not (self.in_hot_loop or op.name in _OF_LAYERS):
                return None
            form = self._remember(key, _Form(op, values))
        if form.kernel:  # only NumPy's kernels heed np.errstate
            return None if errors_are_wanted() else form.kernel(values)
        if form.may_compile and self._is_due(form):
            form.may_compile = False  # compiling runs the op, and must not come back here
            form.kernel = _compiled(op, values, attrs)
        return None

    def _remember(self, key: Any, form: _Form) -> _Form:
        with self._lock:
            self._forms[key] = form
            if len(self._forms) > _REMEMBERED:
                del self._forms[next(iter(self._forms))]
        return form

    def _is_due(self, form: _Form) -> bool:
        """Count a call. A form is due if two near steps of a hot loop had it, or many calls."""
        if OBSERVERS.get():  # the two runs of a trace must give the same bits
            return False
        form.calls_left -= 1
        if self.in_hot_loop:
            if 0 < self._step - form.step <= 4:
                return True
            form.step = self._step
        return form.calls_left <= 0


def _compiled(op: Op, values: Sequence[Any], attrs: Attrs) -> Callable[..., Any] | None:
    from gradtape.graph.program import may_be_native

    if not may_be_native():
        HOT_KERNELS.clear()  # no count can lead anywhere
        return None
    if not _is_heavy(op, values):
        return None
    from gradtape.graph.native.single_op import compile_op

    return compile_op(op, values, attrs)


def _is_heavy(op: Op, values: Sequence[Any]) -> bool:
    """Whether NumPy takes longer than a call of machine code does, which is some microseconds."""
    if op.name == "MatMul":
        a, b = values
        return bool(max(a.ndim, b.ndim) > 2 or a.size * math.prod(b.shape[1:]) >= 2**19)
    return bool(max([np.size(x) for x in values], default=0) >= slow_from(op))


hot_ops = HotOps()
