"""One run of a function for `infer_shapes`, on tensors that hold nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.graph.forms import result_forms
from gradtape.graph.graph import Value
from gradtape.graph.shapes import ShapeTrace
from gradtape.graph.spec import is_spec
from gradtape.ops import nest
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Exit, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.ops.values import zeros
from gradtape.ops.variable import Variable


class _NeedsValues(TypeError):
    """The function looks at a value, so no choice of sizes will help."""


class _TooLong(Exception):
    """A trial has used up its budget of ops or of elements."""


class Trial(ShapeTrace):
    """One run of the function. It asks `choose` for every unknown: a size, a rank or a count."""

    def __init__(
        self, size: int, rank: int, chosen: dict[Any, int], ops: float, elements: float
    ) -> None:
        super().__init__()
        self._most_ops, self._most_elements = ops, elements
        self.size, self.rank = size, rank
        self.chosen = dict(chosen)
        self.bounds: set[int] = set()  # of slices: a size above one may act unlike a size below
        self.result: Any = None
        self.error: Exception | None = None
        self._unranked: set[int] = set()
        self._asked = 0

    def run(self, f: Callable[..., Any], args: Any, kwargs: Any) -> "Trial":
        """Call the function, and keep its result or its error."""
        try:
            args, kwargs = nest.map_leaves(self._argument, (args, kwargs), is_spec)
            with using(Stack((self,), current().own)):
                self.result = f(*args, **kwargs)
        except _NeedsValues:
            raise
        except Exception as error:
            self.error = error
        return self

    @property
    def progress(self) -> float:
        """How many ops ran before the error; infinity if there was none."""
        if type(self.error) is _TooLong:
            return 0
        return len(self.graph.nodes) if self.error else np.inf

    def choose(self, kind: str, *where: Any) -> int:
        """The answer to a question: the one chosen for this trial, or else the usual one."""
        usual = {"size": self.size, "rank": self.rank, "test": 1}[kind]
        return int(self.chosen.setdefault((kind, *where), usual))

    def _blank(self, shape: Any, dtype: Any, question: int) -> Tensor:
        """A tensor that takes no memory, with a choice made for whatever is unknown."""
        if shape is None:
            shape = (None,) * self.choose("rank", question)
        sizes = [
            self.choose("size", question, axis) if n is None else n
            for axis, n in enumerate(shape, -len(shape))
        ]
        if None in shape and math.prod(sizes) > self._most_elements:
            raise _TooLong  # the function may make a real array of this shape
        return wrap(zeros(tuple(sizes), dtype))

    def _next_question(self) -> int:
        self._asked += 1
        return self._asked

    def _argument(self, x: Any) -> Any:
        if not is_spec(x):
            return x
        tensor = self._blank(x.shape, x.dtype, self._next_question())
        self.add_input(tensor.id, tensor._value)
        if x.shape is None:
            self._unranked.add(tensor.id)
        return tensor

    def value_of(self, x: Array) -> Value:
        return Value.like(x) if type(x) is np.ndarray else super().value_of(x)  # with no copy

    def evaluate(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if len(self.graph.nodes) > self._most_ops:
            raise _TooLong
        if not (op.stateful or op.foreign or any(map(self.varies, inputs))):
            return hand_to(outer, op, inputs, attrs)  # constants, which a later op may need
        if op.name == "MatMul" and any(
            getattr(x, "id", None) in self._unranked and x.ndim != 2 for x in inputs
        ):
            raise ValueError("A factor of unknown rank is taken to be a matrix.")
        for entry in attrs.get("index", ()) if not op.foreign else ():
            ends = (entry.start, entry.stop, entry.step) if type(entry) is slice else ()
            self.bounds.update(abs(n) for n in ends if n)
        forms = result_forms(op, list(map(unwrap, inputs)), attrs)
        is_open = any(shape is None or None in shape for shape, _ in forms)
        question = self._next_question() if is_open else 0
        return tuple([self._blank(shape, dtype, question) for shape, dtype in forms])

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool:
        if variable._snapshot is snapshot and self.varies(snapshot):
            raise _NeedsValues(
                "infer_shapes got a function that makes a variable from values that are unknown "
                "here. Make the variable first."
            )
        return True  # swallowed: it would not change the variable's form

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if not self.varies(tensor) or how == "text":
            return
        node = self.value_of(tensor).node
        maker = node.op.name if node else None
        if maker == "HoldsEverywhere":  # NumPy's shape or dtype depends on the answer
            tensor._value = np.bool_(self.choose("test", self._next_question()))
        elif how == "implicit" and tensor.size == 1 and tensor.dtype.kind in "iu":
            count = self.choose("size", self._next_question())
            tensor._value = np.full(tensor.shape, count, tensor.dtype)
        elif maker != "HoldsNaN":  # a gradient with no NaN has the same form as one with
            raise _NeedsValues(
                f"{call} needs a value, but infer_shapes knows only shapes and dtypes. Use "
                "np.where for a branch, or pass an array in place of the spec."
            )
