"""What the checker judges: a function and its claimed derivatives, as maps of real vectors."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradtape.gradcheck.line import EPSILON, Floats, Indices, Line
from gradtape.gradcheck.solvers import Solver, loosest_solver

Array = NDArray[Any]
ArrayMap = Callable[[Sequence[Array]], Sequence[Array]]

# What a function raises when a step has left its domain. LinAlgError is a ValueError.
_DOMAIN_ERRORS = (ValueError, ArithmeticError, AssertionError, RuntimeError, IndexError)


def precision_of(dtype: np.dtype[Any]) -> float:
    """Return the relative rounding of a dtype, once its values are held in float64."""
    return max(float(np.finfo(dtype).eps), EPSILON)


def widened(array: Array) -> Array:
    """Return a copy in float64 or complex128."""
    return np.array(array, np.complex128 if array.dtype.kind == "c" else np.float64)


class Layout:
    """Where each of several named arrays lies in one real vector.

    A complex element takes two adjacent slots. With gradients written dL/dRe + i dL/dIm, a
    complex function is then just a real one.
    """

    def __init__(self, arrays: Sequence[Array], names: Sequence[str]) -> None:
        self.names = list(names)
        self.shapes = [array.shape for array in arrays]
        self.dtypes = [array.dtype for array in arrays]
        self.sizes = [array.size * (2 if array.dtype.kind == "c" else 1) for array in arrays]
        self.starts = [0, *accumulate(self.sizes)]
        self.size = self.starts[-1]

    def is_complex(self, which: int) -> bool:
        """Tell whether an array has two slots for each element."""
        return self.dtypes[which].kind == "c"

    def slots(self, which: int) -> Indices:
        """Return the positions of one array in the vector."""
        return np.arange(self.starts[which], self.starts[which + 1])

    def span(self, slot: int) -> slice:
        """Return the positions of the whole array that holds `slot`."""
        which = bisect_right(self.starts, slot) - 1
        return slice(self.starts[which], self.starts[which + 1])

    def pack(self, arrays: Sequence[Array]) -> Floats:
        """Return the arrays as one new vector."""
        if [array.shape for array in arrays] != self.shapes:
            raise ValueError(f"expected shapes {self.shapes}, got {[a.shape for a in arrays]}")
        vector = np.empty(self.size)
        for which, array in enumerate(arrays):
            self._view(vector, which)[...] = array
        return vector

    def unpack(self, vector: Floats) -> list[Array]:
        """Return new arrays, in their own shapes and dtypes."""
        return [self._view(vector, which).astype(dtype) for which, dtype in enumerate(self.dtypes)]

    def locate(self, slot: int) -> tuple[int, tuple[int, ...]]:
        """Return which array a slot belongs to, and the index of its element."""
        which = bisect_right(self.starts, slot) - 1
        flat = (slot - self.starts[which]) // (2 if self.is_complex(which) else 1)
        return which, tuple(int(i) for i in np.unravel_index(flat, self.shapes[which]))

    def describe(self, slot: int) -> str:
        """Return a slot as the user would write it, such as `x[2, 0].imag`."""
        which, index = self.locate(slot)
        text = self.names[which] + (str(list(index)) if index else "")
        if self.is_complex(which):
            text += ".imag" if (slot - self.starts[which]) % 2 else ".real"
        return text

    def _view(self, vector: Floats, which: int) -> Array:
        part: Array = vector[self.starts[which] : self.starts[which + 1]]
        if self.is_complex(which):
            part = part.view(np.complex128)
        return part.reshape(self.shapes[which])


class Function:
    """A function of arrays at one point, ready to be evaluated along lines through it."""

    def __init__(
        self,
        forward: ArrayMap,
        arrays: Sequence[Array],
        names: Sequence[str],
        output_names: Sequence[str] | None = None,
    ) -> None:
        self._forward = forward
        self.inputs = Layout(arrays, names)
        self.point = self.inputs.pack(arrays)
        results = forward(self.inputs.unpack(self.point))
        if output_names is None:
            output_names = ["output"] if len(results) == 1 else []
            output_names = output_names or [f"output[{i}]" for i in range(len(results))]
        self.outputs = Layout(results, output_names)
        self.value = self.outputs.pack(results)
        self.finite = np.isfinite(self.value)  # the other outputs have no slope, and are left out
        self._not_finite = np.flatnonzero(~self.finite)
        self.value[self._not_finite] = 0
        self.has_nan = any(np.isnan(result).any() for result in results)
        per_array = [precision_of(dtype) for dtype in self.outputs.dtypes]
        self.precision: Floats = np.repeat(per_array, self.outputs.sizes)

    def __call__(self, point: Floats) -> Floats:
        """Evaluate the function. Outside its domain every output is NaN."""
        try:
            value = self.outputs.pack(self._forward(self.inputs.unpack(point)))
        except _DOMAIN_ERRORS:
            value = np.full(self.outputs.size, np.nan)
        value[self._not_finite] = 0
        return value

    @cached_property
    def solver(self) -> Solver | None:
        """The loosest of SciPy's solvers that the function calls."""
        return loosest_solver(lambda: self(self.point))

    def scale(self, slots: Indices) -> Floats:
        """Return the longest step worth taking in each slot."""
        return np.maximum(np.abs(self.point[slots]), 1.0)

    def line(self, slots: Indices, direction: Floats) -> Line:
        """Return the line on which `slots` move at the speeds in `direction`."""
        start = self.point[slots]
        point = self.point.copy()

        def evaluate(step: float) -> Floats:
            point[slots] = start + step * direction
            return self(point)

        reach = min(float(np.abs(start).max()), 1.0)
        if reach == 0:  # zero has no scale of its own, so look closer than any neighbour would
            reach = float(np.abs(self.point).min(where=np.abs(self.point) > 0, initial=1e-8))
        unit = float(np.abs(direction).max())
        return Line(evaluate, self.value, unit, max(reach, 1e-290), self.precision)


@dataclass(frozen=True)
class Claim:
    """A linear map that is said to be a function's derivative.

    In reverse mode `apply` takes an upstream gradient to the inputs' gradient, and in forward
    mode a tangent of the inputs to that of the outputs. `precision` is its arithmetic's.
    """

    mode: str
    source: Layout
    target: Layout
    linear_map: ArrayMap
    precision: float

    @classmethod
    def about(cls, function: Function, mode: str, linear_map: ArrayMap) -> Claim:
        """Return the claim that `linear_map` is the pullback, or pushforward, of `function`."""
        source, target = function.outputs, function.inputs
        if mode == "forward":
            source, target = target, source
        precision = max(precision_of(dtype) for dtype in source.dtypes + target.dtypes)
        return cls(mode, source, target, linear_map, precision)

    @property
    def allowance(self) -> float:
        """The relative error that is the rule's own rounding, and no fault."""
        return max(16 * self.precision, 1e-8)

    @cached_property
    def solver(self) -> Solver | None:
        """The loosest of SciPy's solvers that the rule calls."""
        return loosest_solver(lambda: self.apply(np.ones(self.source.size)))

    def apply(self, vector: Floats) -> Floats:
        """Apply the map to a vector."""
        return self.target.pack(self.linear_map(self.source.unpack(vector)))

    def rounding(self, vector: Floats, answer: Floats) -> Floats:
        """Estimate the rounding in `answer`, by asking again at scales that round differently."""
        repeats = np.array([self.apply(c * vector) / c for c in (0.71, 1.13, 1.37)])
        return np.asarray(np.nan_to_num(8 * np.abs(repeats - answer).max(axis=0), posinf=0.0))

    def representable(self, vector: Floats) -> Floats:
        """Round a vector to what the map will really receive."""
        return self.source.pack(self.source.unpack(vector))


def signed(rng: np.random.Generator, size: int, low: float, high: float) -> Floats:
    """Draw numbers of both signs whose sizes lie in a range, so that none is too small to count."""
    draws = rng.uniform(low - high, high - low, size)
    return draws + np.copysign(low, draws)
