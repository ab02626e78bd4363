"""Loads `hard_gradients.json`: small inputs at which gradients are easy to get wrong."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import gradtape as gt


@dataclass(frozen=True)
class HardCase:
    name: str
    kind: str  # the family of faults that the case stands for
    expr: str  # in terms of `x`, `np` and `special`
    x: list
    dtype: str
    order: int
    grad: list  # exact: of sum(expr), or at order 2 of the sum of that gradient
    rtol: float
    why: str

    @property
    def point(self):
        return np.array(self.x, self.dtype)

    def __post_init__(self):
        function = eval(f"lambda x: {self.expr}", {"np": np, "special": gt.special})
        object.__setattr__(self, "function", function)

    def loss(self, x):
        """`sum(expr)`. The forward pass may warn, as it would in NumPy."""
        with np.errstate(all="ignore"):
            return np.sum(self.function(x))

    def gradient(self, x):
        """The derivative that `grad` states. It accepts tensors, so it can be transformed."""
        first = gt.grad(self.loss)
        return first(x) if self.order == 1 else gt.grad(lambda x: np.sum(first(x)))(x)

    def check(self, got):
        """Each entry is right to `rtol` of itself, or of the largest entry if it should be 0."""
        got, want = np.asarray(got), np.array(self.grad)
        assert (got.shape, got.dtype) == (self.point.shape, self.point.dtype)
        scale = np.where(want == 0, np.abs(want).max(), np.abs(want))
        assert np.all(np.abs(got - want) <= self.rtol * scale), f"{got} != {want}. {self.why}"


_RECORDS = json.loads(Path(__file__).with_name("hard_gradients.json").read_text(encoding="utf-8"))
HARD_CASES = {record["name"]: HardCase(**record) for record in _RECORDS}
