"""`TensorSpec`: what is known of a tensor that has no values."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a dtype. None stands for an unknown size, or as the shape for an unknown rank."""

    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any = float) -> None:
        try:
            sizes = shape if shape is None else tuple(map(_size, shape))
        except TypeError:
            raise TypeError(
                f"TensorSpec got the shape {shape!r}. Give None, or a tuple of integers and None."
            ) from None
        if np.dtype(dtype).kind not in "biufc":
            raise TypeError(f"TensorSpec got the dtype {np.dtype(dtype)}. Tensors hold numbers.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", np.dtype(dtype))

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {str(self.dtype)!r})"


def _size(n: Any) -> int | None:
    if n is not None and operator.index(n) < 0:
        raise ValueError(f"TensorSpec got the size {n}. Write None for a size that is unknown.")
    return n if n is None else operator.index(n)


def is_spec(x: Any) -> bool:
    """Whether a leaf is a spec. As dataclasses, specs would otherwise count as nests."""
    return isinstance(x, TensorSpec)
