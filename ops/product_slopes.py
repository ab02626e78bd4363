"""The slopes of products, exact at zeros and where a product leaves the range of its dtype.

Everything here works along the last axis, and the public formulas run on arrays and tensors alike.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples
from gradtape.ops.cumulative import accumulate_kernel, scan
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, same_shape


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


def _magnitudes(x: Array) -> tuple[Array, Array]:
    """The log2 of each factor, and for each row the total below which its slopes round to zero."""
    sizes = np.abs(x, out=buffers.empty(x.shape, np.float64))
    sizes[sizes == 0] = 1  # only a slope that leaves out the zero can be large
    np.log2(sizes, out=sizes)
    limits = np.finfo(x.dtype)
    return sizes, sizes.min(-1, keepdims=True, initial=0) + (limits.minexp - limits.nmant - 2)


def _product_slopes(x: Array) -> Array:
    result = buffers.empty(x.shape, x.dtype)
    if _attempt(lambda: np.divide(x.prod(-1, keepdims=True), x, out=result)) is not None:
        return result
    with np.errstate(all="ignore"):
        sizes, floor = _magnitudes(x)
        matter = ~(sizes.sum(-1) < floor[..., 0])
        result.fill(0)
        if matter.any():
            result[matter] = _with_enough_range(
                lambda x: products_before(x) * products_after(x), x[matter]
            )
    return result


def _by_division(x: Array, weights: Array) -> Array:
    terms = accumulate_kernel(np.multiply, x, x.ndim - 1)
    terms *= weights
    totals = accumulate_kernel(np.add, terms, x.ndim - 1, reverse=True)
    return np.divide(totals, x, out=totals)


def _without_division(x: Array, weights: Array) -> Array:
    x = np.where(is_harmless(x, weights), x, 1)
    return products_before(x) * weights_after(x, weights)


def _running_product_slopes(x: Array, weights: Array) -> Array:
    if (result := _attempt(_by_division, x, weights)) is not None:
        return result
    with np.errstate(all="ignore"):
        # A long product often dies away for good. Only the part before that needs care.
        sizes, floor = _magnitudes(x)
        floor = floor - np.log2(np.float64(np.abs(weights).max()) * x.shape[-1])
        matter = ~(sizes.cumsum(-1, out=sizes) < floor).all(tuple(range(x.ndim - 1)))
        start = np.s_[..., : np.flatnonzero(matter).max(initial=0) + 1]
        result = buffers.empty(x.shape, np.result_type(x, weights))
        result.fill(0)
        result[start] = _with_enough_range(_without_division, x[start], weights[start])
    return result


# The gradients of prod(x) and of sum(weights * cumprod(x)).
product_slopes = primitive(
    "ProdSlopes", _product_slopes, arity=1, batch=all_examples, shape=lambda shape: shape
)
running_product_slopes = primitive(
    "CumProdSlopes",
    _running_product_slopes,
    batch=all_examples,
    shape=same_shape,
)
