"""The slopes of products, exact at zeros and where a product leaves the range of its dtype.

The public formulas work along the last axis, and run on arrays and tensors alike.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples, along_axis
from gradtape.ops.blocks import zeroed
from gradtape.ops.cumulative import accumulate_kernel, scan
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import large_where
from gradtape.ops.op import Array, same_shape
from gradtape.ops.reductions import sum_kernel

_FEW = 256  # elements; too few to pay for finding a quicker way


def recurrence(factors: Array, terms: Array) -> Array:
    """The sequence y[i] = factors[i] * y[i - 1] + terms[i], found with no division."""
    return scan(lambda a, b, c, d: (a * c, b * c + d), factors, terms)[1]


def delayed(x: Array, first: int) -> Array:
    """The sequence one place later, after a new first element."""
    return np.concatenate([np.full((*x.shape[:-1], 1), first, x.dtype), x], -1)[..., :-1]


def products_before(x: Array) -> Array:
    """For each element, the product of the earlier ones."""
    return np.cumprod(delayed(x, 1), -1)


def products_after(x: Array) -> Array:
    """For each element, the product of the later ones."""
    return products_before(x[..., ::-1])[..., ::-1]


def products_of_others(x: Array) -> Array:
    """For each element, the product of all the others."""
    return products_before(x) * products_after(x)


def weights_after(x: Array, weights: Array) -> Array:
    """For each i, the sum over j >= i of weights[j] * x[i + 1] * ... * x[j]."""
    return recurrence(delayed(x[..., ::-1], 1), weights[..., ::-1])[..., ::-1]


def is_harmless(x: Array, weights: Array) -> Array:
    """False for a NaN or infinity beyond the last weight, which must not spoil the other slopes."""
    in_use = np.cumsum(weights[..., ::-1] != 0, -1)[..., ::-1] > 0
    return in_use | np.isfinite(x)


def _attempt(formula: Callable[..., Any], *arrays: Array) -> Array:
    """A formula's result, or None if any step divided by zero or left the range of the dtype."""
    with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
        result = formula(*arrays)
        if np.isfinite(result).all():
            return result
    return None


def _with_enough_range(formula: Callable[..., Any], *arrays: Array) -> Array:
    if (result := _attempt(formula, *arrays)) is not None:
        return result
    dtype = np.result_type(*arrays)
    wide = np.result_type(dtype, np.float64 if dtype.char in "efF" else np.longdouble)
    return formula(*[x.astype(wide) for x in arrays]).astype(dtype)


def _magnitudes(x: Array, axis: int) -> tuple[Array, Array]:
    """The log2 of each factor, and for each line the total below which its slopes round to zero."""
    sizes = np.abs(x, out=buffers.empty(x.shape, np.float64))
    if (is_zero := sizes == 0).any():  # only a slope that leaves out the zero can be large
        sizes += is_zero
    np.log2(sizes, out=sizes)
    limits = np.finfo(x.dtype)
    return sizes, sizes.min(axis, keepdims=True, initial=0) + (limits.minexp - limits.nmant - 2)


def _product_slopes(x: Array) -> Array:
    result = buffers.empty(x.shape, x.dtype)
    if _attempt(lambda: np.divide(x.prod(-1, keepdims=True), x, out=result)) is not None:
        return result
    result.fill(0)
    with np.errstate(all="ignore"):
        # A row with two zeros has no slope, and neither has one whose product is far too small.
        zeros = sum_kernel(x == 0, (x.ndim - 1,), False)
        matter = np.array((zeros < 2) | ~np.isfinite(x).all(-1))
        if x.size > _FEW:
            sizes, floor = _magnitudes(x[matter], -1)
            matter[matter] = ~(sizes.sum(-1) < floor[..., 0])
        if matter.any():
            result[matter] = _with_enough_range(products_of_others, x[matter])
    return result


def _by_division(x: Array, weights: Array, axis: int) -> Array:
    terms = accumulate_kernel(np.multiply, x, axis)
    terms *= weights
    totals = accumulate_kernel(np.add, terms, axis, reverse=True)
    return np.divide(totals, x, out=totals)


def _by_lifted_division(x: Array, weights: Array, matter: Array, axis: int) -> Array:
    """`_by_division` up to the last product that matters, past a zero and close to underflow."""
    alive, is_zero = accumulate_kernel(np.logical_or, matter, axis, reverse=True), x == 0
    factors = large_where(alive & ~is_zero, x, 1)
    # A power of two lifts the smallest products that matter into the range with all digits.
    lift, first = 2.0 ** (np.finfo(x.dtype).maxexp // 2), (slice(None),) * axis + (slice(1),)
    factors[first] *= lift
    terms = accumulate_kernel(np.multiply, factors, axis)
    factors[first] /= lift
    terms *= large_where(alive, weights, 0)
    if has_zeros := is_zero.any():  # the terms from a zero on are its slope, and no other's
        beyond = accumulate_kernel(np.logical_or, is_zero, axis)
        at_zero = sum_kernel(large_where(beyond, terms, 0), (axis,), True)
        terms = large_where(beyond, 0, terms)
    slopes = accumulate_kernel(np.add, terms, axis, reverse=True)
    slopes /= factors
    slopes = large_where(alive & is_zero, at_zero, slopes) if has_zeros else slopes
    with np.errstate(under="ignore"):
        return np.divide(slopes, lift, out=slopes)


def _without_division(x: Array, weights: Array) -> Array:
    x = np.where(is_harmless(x, weights), x, 1)
    return products_before(x) * weights_after(x, weights)


def _up_to_last(matter: Array, axis: int) -> tuple[slice, ...]:
    """The index that leaves out the end of an axis, from where nothing matters in any line."""
    anywhere = matter.any(tuple([i for i in range(matter.ndim) if i != axis]))
    return (slice(None),) * axis + (slice(np.flatnonzero(anywhere).max(initial=0) + 1),)


def _running_product_slopes(x: Array, weights: Array, axis: int) -> Array:
    if (result := _attempt(lambda: _by_division(x, weights, axis))) is not None:
        return result
    result = zeroed(x.shape, np.result_type(x, weights))
    with np.errstate(all="ignore"):
        # A long product often dies away for good, at its second zero or by underflow. Only the
        # part before that needs care.
        heaviest = np.abs(weights, out=buffers.empty(x.shape, np.float64)).max()
        is_plain = x.size > _FEW and np.isfinite(heaviest) and np.isfinite(x).all()
        matter, is_zero = np.ones(x.shape, bool), x == 0
        if is_plain and is_zero.any():
            matter = accumulate_kernel(np.add, is_zero, axis) < 2
            start = _up_to_last(matter, axis)
            x, weights, matter = x[start], weights[start], matter[start]
        sizes, floor = _magnitudes(x, axis)
        floor = floor - np.log2(heaviest * x.shape[axis])
        matter &= ~(accumulate_kernel(np.add, sizes, axis) < floor)
        start = _up_to_last(matter, axis)
        x, weights, matter = x[start], weights[start], matter[start]
        slopes = None
        if is_plain:
            slopes = _attempt(lambda: _by_lifted_division(x, weights, matter, axis))
        if slopes is None:
            lines = x.swapaxes(axis, -1), weights.swapaxes(axis, -1)
            slopes = _with_enough_range(_without_division, *lines).swapaxes(axis, -1)
    result[start] = slopes
    return result


# The gradients of prod(x) and of sum(weights * cumprod(x)).
product_slopes = primitive(
    "ProdSlopes", _product_slopes, arity=1, batch=all_examples, shape=same_shape
)
running_product_slopes = primitive(
    "CumProdSlopes",
    _running_product_slopes,
    batch=along_axis,
    shape=same_shape,
)
