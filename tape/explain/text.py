"""Numbers, arrays and tables as short text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.ops.op import Array, Shape

SMALL = 9  # elements; an array up to this size is written out in full


def number(x: Any) -> str:
    """A number to four significant digits."""
    if isinstance(x, (int, np.bool_, np.integer)):
        return str(x)
    return f"{x + 0:.4g}"  # adding 0 turns -0 into 0


def in_full(array: Array) -> str:
    """Every element, on one line."""
    if np.ndim(array) == 0:
        return number(np.asarray(array)[()])
    return f"[{', '.join(map(in_full, array))}]"


def brief(array: Array) -> str:
    """A small array in full, and a larger one by its shape and range."""
    array = np.asarray(array)
    if 0 < array.size <= SMALL:
        return in_full(array)
    return f"<{', '.join([shape_text(array.shape), *summary(array)])}>"


def summary(array: Array) -> list[str]:
    """The range of an array, and how many of its elements are not finite."""
    finite = array[np.isfinite(array)]
    facts = []
    if finite.size and array.dtype.kind == "c":
        facts.append(f"modulus up to {number(np.abs(finite).max())}")
    elif finite.size:
        low, high = number(finite.min()), number(finite.max())
        facts.append(
            f"{'all ' * (finite.size == array.size)}{low}" if low == high else f"{low} to {high}"
        )
    if finite.size < array.size:
        facts.append(f"{array.size - finite.size} not finite")
    return facts


def shape_text(shape: Shape) -> str:
    """A shape such as `2×3`."""
    if len(shape) == 1:
        return f"length {shape[0]}"
    return "×".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    """`1 element`, `2 elements`."""
    return f"{count} {noun}{'s' * (count != 1)}"


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Rows in columns. `align` has a `<` or `>` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True)
        ).rstrip()
        for row in rows
    )
