"""`einsum`, as diagonals, sums and matrix products in an order that is planned once."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradtape.ops.elementwise import conj, multiply
from gradtape.ops.matmul import product
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.products import arranged, conjugate_dot
from gradtape.ops.values import cast, operand

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # in NumPy's order
_LONG = 16  # from this length on, a stack of dot products is fastest as a `matmul`
Labels = tuple[int, ...]  # one for each axis; those that "..." stands for are negative


class _Layout(NamedTuple):
    """A transposition, then a reshape."""

    order: Shape
    shape: Shape


class _Tidying(NamedTuple):
    """What one operand needs before it meets the others."""

    diagonals: list[tuple[int, int]]  # each moves its result to the last axis
    summed: Shape


class _Contraction(NamedTuple):
    """Replaces two operands by their product, which goes to the end of the list."""

    positions: tuple[int, int]
    left: _Layout
    right: _Layout
    by_matmul: bool  # or else by broadcasting, and a sum over `summed`
    summed: Shape
    shape: Shape


class _Plan(NamedTuple):
    tidyings: list[_Tidying]
    contractions: list[_Contraction]
    result: _Layout


def _labels(term: str, rank: int | None, spare_axes: int = 0) -> Labels:
    """The labels of an operand of this rank, or of the output, where "..." has `spare_axes`."""
    before, dots, after = term.partition("...")
    if strange := set(before + after) - set(_LETTERS):
        raise ValueError(
            f"{min(strange)!r} is no label. Use letters, and at most one '...' a term."
        )
    if rank is not None:
        spare_axes = rank - len(before + after)
    if spare_axes < 0 or (spare_axes and not dots):
        raise ValueError(f"The term {term!r} needs one label for each axis, or '...' for the rest.")
    return (*map(_LETTERS.index, before), *range(-spare_axes, 0), *map(_LETTERS.index, after))


def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[Labels], Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(shapes):
        raise ValueError("Give one term for each operand, with commas between.")
    terms = list(map(_labels, left.split(","), map(len, shapes)))
    used = [label for term in terms for label in term]
    if not arrow:
        return terms, tuple(sorted({x for x in used if x < 0 or used.count(x) == 1}))
    output = _labels(right, None, -min([0, *used]))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ValueError("Each label of the output must occur once there, and in some operand.")
    return terms, output


def _lengths(terms: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    lengths: dict[int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, length in zip(term, shape, strict=True):
            known = lengths.get(label, 1)
            if length != shape[term.index(label)] or len({length, known} - {1}) > 1:
                name = _LETTERS[label] if label >= 0 else "..."
                raise ValueError(f"The axes labelled {name!r} must be equally long.")
            lengths[label] = known if length == 1 else length
    return lengths


def _tidying(term: Labels, needed: set[int]) -> tuple[_Tidying, Labels]:
    labels, diagonals = list(term), []
    for label in term:
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            diagonals.append((first, second))
            del labels[second], labels[first]
            labels.append(label)
    summed = tuple([i for i, label in enumerate(labels) if label not in needed])
    return _Tidying(diagonals, summed), tuple([label for label in labels if label in needed])


def _contraction(
    terms: list[Labels], positions: tuple[int, int], output: Labels, lengths: dict[int, int]
) -> tuple[_Contraction, Labels]:
    a, b = (terms[i] for i in positions)
    needed = set(output).union(*[term for i, term in enumerate(terms) if i not in positions])
    stack = [label for label in a if label in b and label in needed]
    inner = [label for label in a if label in b and label not in needed]
    rows, columns = [x for x in a if x not in b], [x for x in b if x not in a]

    def layout(term: Labels, groups: Sequence[Sequence[int]]) -> _Layout:
        order = [term.index(label) for group in groups for label in group if label in term]
        shape = [math.prod([lengths[x] for x in group if x in term]) for group in groups]
        return _Layout(tuple(order), tuple(shape))

    depth = math.prod([lengths[label] for label in inner])
    by_matmul = bool((rows and columns) or (inner and (rows or columns or depth >= _LONG)))
    if by_matmul:
        leading = [[label] for label in stack]
        left, right = layout(a, [*leading, rows, inner]), layout(b, [*leading, inner, columns])
        labels, summed = (*stack, *rows, *columns), ()
    else:
        larger, smaller = (a, b) if len(a) >= len(b) else (b, a)
        every = [*larger, *[label for label in smaller if label not in larger]]
        left, right = (layout(term, [[label] for label in every]) for term in (a, b))
        labels = tuple([label for label in every if label not in inner])
        summed = tuple(map(every.index, inner))  # type: ignore[assignment]
    shape = tuple([lengths[label] for label in labels])
    return _Contraction(positions, left, right, by_matmul, summed, shape), labels


def _order(terms: list[Labels], output: Labels, lengths: dict[int, int]) -> list[tuple[int, int]]:
    """Which pairs to contract in turn. NumPy searches, with no limit on memory."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    numbers = list(lengths)
    arguments: list[Any] = []
    for term in terms:
        shape = [lengths[label] for label in term]
        arguments += [np.broadcast_to(0.0, shape), list(map(numbers.index, term))]
    search = "optimal" if len(terms) <= 5 else "greedy"
    path = np.einsum_path(*arguments, list(map(numbers.index, output)), optimize=(search, 2**62))
    pairs: list[Any] = path[0][1:]
    in_pairs = all(len(pair) == 2 for pair in pairs)  # not so if nothing is summed
    return pairs if in_pairs else [(0, 1)] * (len(terms) - 1)


@functools.lru_cache(1024)
def _plan(subscripts: str, shapes: tuple[Shape, ...]) -> _Plan:
    try:
        terms, output = _parse(subscripts, shapes)
        lengths = _lengths(terms, shapes)
    except ValueError as fault:
        raise ValueError(f"einsum got {subscripts!r} for the shapes {shapes}. {fault}") from None

    # An axis of length 1 that is broadcast counts as absent: it is summed away like a lone one.
    present = [
        {label for label, length in zip(term, shape, strict=True) if length == lengths[label]}
        for term, shape in zip(terms, shapes, strict=True)
    ]
    tidyings, contractions = [], []
    for i, term in enumerate(terms):
        needed = present[i] & set(output).union(*present[:i], *present[i + 1 :])
        tidying, terms[i] = _tidying(term, needed)
        tidyings.append(tidying)
    for first, second in map(sorted, _order(terms, output, lengths)):
        contraction, labels = _contraction(terms, (first, second), output, lengths)
        contractions.append(contraction)
        del terms[second], terms[first]
        terms.append(labels)
    result = _Layout(tuple(map(terms[0].index, output)), tuple([lengths[x] for x in output]))
    return _Plan(tidyings, contractions, result)


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and operands of the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`."""

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= operator.index(label) < len(_LETTERS):
            raise ValueError(f"einsum got the label {label}. Use numbers from 0 to 51, or `...`.")
        return "..." if label is ... else _LETTERS[label]

    count = len(arguments) // 2
    subscripts = ",".join(["".join(map(letter, labels)) for labels in arguments[1::2]])
    if len(arguments) % 2:
        subscripts += "->" + "".join(map(letter, arguments[-1]))
    return subscripts, arguments[: 2 * count : 2]


def _summed(x: Array, axes: Shape) -> Array:
    return np.sum(x, axes, x.dtype) if axes else x


@implements(np.einsum)
def einsum(
    *operands: Any,
    out: None = None,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
) -> Array:
    """A sum of products in Einstein's notation. The order is optimised whatever `optimize` is."""
    refuse(out=out)
    if len(operands) < 2:
        raise ValueError("einsum needs subscripts and at least one operand: einsum('ij->ji', a).")
    is_text = isinstance(operands[0], str)
    subscripts, given = (operands[0], operands[1:]) if is_text else _from_sublists(operands)
    arrays = list(map(operand, given))
    plan = _plan(subscripts, tuple([x.shape for x in arrays]))
    dtype = np.result_type(*[x.dtype for x in arrays]) if dtype is None else dtype

    for i, (diagonals, summed) in enumerate(plan.tidyings):
        x = arrays[i] if arrays[i].dtype == dtype else cast(arrays[i], dtype)
        for first, second in diagonals:
            x = x.diagonal(0, first, second)
        arrays[i] = _summed(x, summed)
    for (first, second), left, right, by_matmul, summed, shape in plan.contractions:
        b, a = arranged(arrays.pop(second), *right), arranged(arrays.pop(first), *left)
        x = product(a, b) if by_matmul else _summed(multiply(a, b), summed)
        arrays.append(arranged(x, (), shape))
    return arranged(arrays[0], *plan.result)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1, keepdims: bool = False) -> Array:
    """The dot products of vectors along an axis, with the first conjugated."""
    a, b = operand(x1), operand(x2)
    if axis != -1:
        a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    if a.ndim == 0 or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(
            f"vecdot got the shapes {np.shape(x1)} and {np.shape(x2)}. They must be equally long "
            f"along axis {axis}."
        )
    if a.dtype.kind == "c" and a.shape == b.shape:
        total = conjugate_dot(a, b)
    else:
        total = einsum("...i,...i", conj(a), b)
    return np.expand_dims(total, axis) if keepdims else total
