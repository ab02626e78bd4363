"""The slopes of products, exact at zeros and where a product leaves the range of its dtype.

The public formulas work along the last axis, and run on arrays and tensors alike.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples, along_axis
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
    sizes += sizes == 0  # only a slope that leaves out the zero can be large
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
            result[matter] = _with_enough_range(
                lambda x: products_before(x) * products_after(x), x[matter]
            )
    return result


def _by_division(x: Array, weights: Array, axis: int) -> Array:
    terms = accumulate_kernel(np.multiply, x, axis)
    terms *= weights
    totals = accumulate_kernel(np.add, terms, axis, reverse=True)
    return np.divide(totals, x, out=totals)


def _by_guarded_division(x: Array, weights: Array, alive: Array, axis: int) -> Array:
    """`_by_division` where `alive`, for products that meet a zero or come close to underflow."""
    is_zero = x == 0
    zeros_so_far = accumulate_kernel(np.add, is_zero, axis)
    factors = large_where(alive & ~is_zero, x, 1)
    # A power of two lifts the smallest products that matter into the range with all digits.
    lift, first = 2.0 ** (np.finfo(x.dtype).maxexp // 2), (slice(None),) * axis + (slice(1),)
    factors[first] *= lift
    terms = accumulate_kernel(np.multiply, factors, axis)
    terms *= large_where(alive, weights, 0)
    factors[first] /= lift
    # The terms from the first zero to the second are that zero's slope, and no other's.
    slopes = accumulate_kernel(np.add, large_where(zeros_so_far == 0, terms, 0), axis, reverse=True)
    slopes /= factors
    at_zero = sum_kernel(large_where(zeros_so_far == 1, terms, 0), (axis,), True)
    slopes = large_where(is_zero & (zeros_so_far == 1), at_zero, slopes)
    with np.errstate(under="ignore"):
        return np.divide(slopes, lift, out=slopes)


def _without_division(x: Array, weights: Array) -> Array:
    x = np.where(is_harmless(x, weights), x, 1)
    return products_before(x) * weights_after(x, weights)


def _running_product_slopes(x: Array, weights: Array, axis: int) -> Array:
    if (result := _attempt(lambda: _by_division(x, weights, axis))) is not None:
        return result
    with np.errstate(all="ignore"):
        # A long product often dies away for good. Only the part before that needs care.
        sizes, floor = _magnitudes(x, axis)
        floor = floor - np.log2(np.float64(np.abs(weights).max()) * x.shape[axis])
        matter = ~(accumulate_kernel(np.add, sizes, axis) < floor)
        anywhere = matter.any(tuple([i for i in range(x.ndim) if i != axis]))
        start = (slice(None),) * axis + (slice(np.flatnonzero(anywhere).max(initial=0) + 1),)
        result = buffers.empty(x.shape, np.result_type(x, weights))
        result.fill(0)
        x, weights, slopes = x[start], weights[start], None
        if x.size > _FEW and np.isfinite(x).all() and np.isfinite(weights).all():
            alive = accumulate_kernel(np.add, matter[start], axis, reverse=True) > 0
            slopes = _attempt(lambda: _by_guarded_division(x, weights, alive, axis))
        if slopes is None:
            lines = x.swapaxes(axis, -1), weights.swapaxes(axis, -1)
            slopes = _with_enough_range(_without_division, *lines).swapaxes(axis, -1)
        result[start] = slopes
    return result


# The gradients of prod(x) and of sum(weights * cumprod(x)).
product_slopes = primitive(
    "ProdSlopes", _product_slopes, arity=1, batch=all_examples, shape=lambda shape: shape
)
running_product_slopes = primitive(
    "CumProdSlopes",
    _running_product_slopes,
    batch=along_axis,
    shape=same_shape,
)
