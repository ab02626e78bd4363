"""Sorted and distinct values: find their positions, then index. Ties each take one place."""

from typing import Any

import numpy as np

from gradtape.ops.dispatch import primitive
from gradtape.ops.indexing import along, flat_or_axis
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.positions import argpartition, argsort, isin
from gradtape.ops.selecting import take_along_axis
from gradtape.ops.shapes import concatenate, ravel
from gradtape.ops.values import cast, operand


@implements(np.sort)
def sort(
    a: Array,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Array:
    """The values in ascending order along an axis."""
    refuse(order=order)
    a = operand(a)
    return take_along_axis(a, argsort(a, axis, kind, stable=stable), axis)


@implements(np.sort_complex)
def sort_complex(a: Array) -> Array:
    """The values as complex numbers, sorted by real part and then by imaginary part."""
    a = operand(a)
    return cast(sort(a), np.sort_complex(np.zeros(1, a.dtype)).dtype)


@implements(np.partition)
def partition(
    a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Array:
    """The values with the `kth` in their sorted places, and smaller ones before them."""
    refuse(order=order)
    a = operand(a)
    return take_along_axis(a, argpartition(a, kth, axis), axis)


def _unique_places(x: Array, axis: int | None, equal_nan: bool) -> tuple[Array, Array, Array]:
    # Asked for the first positions, NumPy would use a stable sort, which is several times slower.
    _, inverse, counts = np.unique(x, False, True, True, axis, equal_nan=equal_nan)
    first = np.full(len(counts), inverse.size)
    np.minimum.at(first, inverse.reshape(-1), np.arange(inverse.size))
    return first, inverse, counts


_find_unique = primitive("FindUnique", _unique_places, differentiable=False)


@implements(np.unique)
def unique(
    ar: Array,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct values in ascending order. A value's gradient goes to its first occurrence."""
    ar = operand(ar)
    searched, position = flat_or_axis(ar, axis)
    found = _find_unique(ar, axis=axis if axis is None else position, equal_nan=bool(equal_nan))
    values = along(searched, position, found[0])
    wanted = zip(found, (return_index, return_inverse, return_counts), strict=True)
    extras = [extra for extra, is_wanted in wanted if is_wanted]
    return (values, *extras) if extras else values


@implements(np.unique_values)
def unique_values(x: Array) -> Array:
    """The distinct values. Each NaN counts as distinct."""
    return unique(x, equal_nan=False)


def _named_like(numpy_function: Any, results: Any) -> Any:
    return type(numpy_function([]))(*results)  # NumPy does not export its named tuples


@implements(np.unique_all)
def unique_all(x: Array) -> Any:
    """The distinct values, their first positions, each element's place among them, and counts."""
    return _named_like(np.unique_all, unique(x, True, True, True, equal_nan=False))


@implements(np.unique_counts)
def unique_counts(x: Array) -> Any:
    """The distinct values, and how often each occurs."""
    return _named_like(np.unique_counts, unique(x, return_counts=True, equal_nan=False))


@implements(np.unique_inverse)
def unique_inverse(x: Array) -> Any:
    """The distinct values, and each element's place among them."""
    return _named_like(np.unique_inverse, unique(x, return_inverse=True, equal_nan=False))


@implements(np.union1d)
def union1d(ar1: Array, ar2: Array) -> Array:
    """The distinct values that are in either array."""
    return unique(concatenate([ar1, ar2], None))


@implements(np.setdiff1d)
def setdiff1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    """The distinct values of the first array that the second lacks."""
    values = ravel(ar1) if assume_unique else unique(ar1)
    return along(values, 0, isin(values, ar2, invert=True))


@implements(np.setxor1d)
def setxor1d(ar1: Array, ar2: Array, assume_unique: bool = False) -> Array:
    """The distinct values that are in just one of the arrays."""
    return sort(concatenate([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]))


@implements(np.intersect1d)
def intersect1d(
    ar1: Array, ar2: Array, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """The distinct values that are in both arrays. Their gradient goes to the first array."""
    (first, here), (second, there) = unique(ar1, True), unique(ar2, True)
    shared = isin(first, second)
    values = cast(along(first, 0, shared), np.result_type(first.dtype, second.dtype))
    if not return_indices:
        return values
    return values, along(here, 0, shared), along(there, 0, isin(second, first))
