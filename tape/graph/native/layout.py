"""Where an array's elements lie: a buffer, an offset and strides. Views move no data."""

import functools
import math
from collections.abc import Set
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradtape.graph.native.ir import DType
from gradtape.ops.op import Shape


class Buffer:
    """A block of memory: at `offset` in the arena (slot 0), or an array in a slot of its own."""

    __slots__ = ("nbytes", "offset", "slot")

    def __init__(self, nbytes: int, slot: int = 0) -> None:
        self.nbytes, self.slot, self.offset = nbytes, slot, 0


class View(NamedTuple):
    """An array within a buffer. Offset and strides are in bytes."""

    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    # For each axis, the range of indices that are really there. The rest read as zero.
    window: tuple[tuple[int, int], ...] | None = None

    @classmethod
    def fresh(cls, shape: Shape, dtype: DType) -> "View":
        """A contiguous array in a new buffer."""
        buffer = Buffer(math.prod(shape) * dtype.itemsize)
        return cls(buffer, dtype, shape, contiguous(shape, dtype.itemsize))

    @property
    def nbytes(self) -> int:
        """The size of its elements, with those that a broadcast repeats counted once."""
        lengths = [n for n, stride in zip(self.shape, self.strides, strict=True) if stride]
        return math.prod(lengths) * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        """Whether the elements lie in C order, with no gaps."""
        steps = zip(
            self.shape, self.strides, contiguous(self.shape, self.dtype.itemsize), strict=True
        )
        return all(length == 1 or has == wants for length, has, wants in steps)

    @property
    def fills_buffer(self) -> bool:
        """Whether this is all of its buffer, in C order."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return nbytes == self.buffer.nbytes and self.is_contiguous and not self.window

    def is_same(self, other: "View") -> bool:
        """Whether both have each element in the same place."""
        axes = zip(self.shape, self.strides, other.strides, strict=False)
        alike = self._replace(strides=other.strides) == other
        return alike and all(length == 1 or mine == theirs for length, mine, theirs in axes)

    def broadcast(self, shape: Shape) -> "View":
        """This array stretched to a shape."""
        if shape == self.shape:
            return self
        strides = [
            stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)
        ]
        return self._replace(
            shape=shape, strides=(0,) * (len(shape) - len(strides)) + tuple(strides)
        )

    def transposed(self, axes: Shape) -> "View":
        """This array with its axes permuted."""
        return self._replace(
            shape=tuple([self.shape[i] for i in axes]),
            strides=tuple([self.strides[i] for i in axes]),
        )

    def reshaped(self, shape: Shape) -> "View | None":
        """This array in another shape, or None if that would take a copy."""
        try:
            strides = (
                _phantom(self.shape, self.strides, self.dtype).reshape(shape, copy=False).strides
            )
        except ValueError:
            return None
        return self._replace(shape=shape, strides=strides)

    def indexed(self, index: tuple[Any, ...]) -> "View":
        """The part that integers and slices select."""
        whole = _phantom(self.shape, self.strides, self.dtype)
        # With `...` even an index of integers alone gives a view, and reads nothing.
        part = whole[index if ... in index else (*index, ...)]
        moved = part.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
        return self._replace(shape=part.shape, strides=part.strides, offset=self.offset + moved)

    def placed(self, shape: Shape, corner: Shape) -> "View":
        """This array at a corner of a larger one, which is zero elsewhere."""
        before = sum(start * stride for start, stride in zip(corner, self.strides, strict=True))
        window = tuple([(start, start + n) for start, n in zip(corner, self.shape, strict=True)])
        return self._replace(shape=shape, offset=self.offset - before, window=window)


def ceil_div(a: int, b: int) -> int:
    """How many pieces of length `b` it takes to cover `a`."""
    return -(-a // b)


@functools.lru_cache(4096)
def contiguous(shape: Shape, itemsize: int) -> Shape:
    """The strides of an array in C order."""
    return tuple([math.prod(shape[i + 1 :]) * itemsize for i in range(len(shape))])


@functools.lru_cache(256)
def _phantom(shape: Shape, strides: Shape, dtype: DType) -> Any:
    """An array with no memory behind it, on which NumPy can work out views. Never read it."""
    return as_strided(np.empty(1, dtype), shape, strides, writeable=False)


def merged_axes(
    shape: Shape, strides: list[Shape], fixed: Set[int] = frozenset()
) -> list[tuple[int, int]]:
    """The fewest loops that cover a shape, as (length, the axis whose strides it steps by).

    Neighbouring axes merge where every operand runs straight on from one to the other. An axis
    that is `fixed` is never merged into the one before it.
    """
    loops: list[tuple[int, int]] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        outer = loops[-1][1] if loops else None
        if (
            outer is not None
            and axis not in fixed
            and all([each[outer] == each[axis] * length for each in strides])
        ):
            length *= loops.pop()[0]
        loops.append((length, axis))
    return loops
