"""Running sums, running products, and products over axes."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import all_examples, along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.indexing import flat_or_axis
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.reductions import as_axes, masked, total_dtype
from gradtape.ops.shapes import concatenate
from gradtape.ops.values import cast, operand

_WIDE = 512  # elements in a slice, from which a loop over slices beats NumPy's accumulate


def _accumulate(ufunc: np.ufunc, x: Array, axis: int, reverse: bool = False) -> Array:
    if x.dtype.kind not in "fc":
        dtype = ufunc.reduce(np.zeros(1, x.dtype)).dtype  # small integers widen
    else:
        dtype = total_dtype(x.dtype, x.shape[axis]) if ufunc is np.add else x.dtype
    result = buffers.empty(x.shape, dtype)
    step = -1 if reverse else 1
    terms, totals = x.swapaxes(0, axis)[::step], result.swapaxes(0, axis)[::step]
    if axis < x.ndim - 1 and x.shape[-1] > 8 and x.size >= _WIDE * len(terms) > 0:
        totals[0] = terms[0]
        for i in range(1, len(terms)):
            ufunc(totals[i - 1], terms[i], out=totals[i])
    else:
        ufunc.accumulate(terms, 0, dtype, totals)
    return result.astype(x.dtype, copy=False) if x.dtype.kind in "fc" else result


_ALONG_AXIS: dict[str, Any] = {"arity": 1, "batch": along_axis, "shape": lambda shape, **_: shape}
running_sum = primitive(
    "CumSum", functools.partial(_accumulate, np.add), kind="linear", **_ALONG_AXIS
)
_running_product = primitive("CumProd", functools.partial(_accumulate, np.multiply), **_ALONG_AXIS)
_product = primitive(
    "Prod",
    lambda x, axis, keepdims: x.prod(axis, keepdims=keepdims),
    kind="reduction",
    arity=1,
)


def _in_dtype(result: Array, dtype: Any) -> Array:
    return result if dtype is None or result.dtype == dtype else cast(result, dtype)


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum along an axis, or of the flattened array."""
    refuse(out=out)
    a, axis = flat_or_axis(a, axis)
    return _in_dtype(running_sum(_in_dtype(a, dtype), axis=axis, reverse=False), dtype)


@implements(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product along an axis, or of the flattened array."""
    refuse(out=out)
    a, axis = flat_or_axis(a, axis)
    return _in_dtype(_running_product(_in_dtype(a, dtype), axis=axis), dtype)


def _cumulative(run: Any, x: Array, axis: int | None, dtype: Any, initial: int | None) -> Array:
    if axis is None and np.ndim(x) > 1:
        raise ValueError(f"A cumulative function got the shape {np.shape(x)}. Give it an axis.")
    result, axis = flat_or_axis(run(x, axis, dtype), axis)
    if initial is None:
        return result
    shape = (*result.shape[:axis], 1, *result.shape[axis + 1 :])
    return concatenate([np.full(shape, initial, result.dtype), result], axis)


@implements(np.cumulative_sum)
def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sum, which may start with a zero."""
    return _cumulative(cumsum, x, axis, dtype, 0 if include_initial else None)


@implements(np.cumulative_prod)
def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running product, which may start with a one."""
    return _cumulative(cumprod, x, axis, dtype, 1 if include_initial else None)


@implements(np.prod)
def prod(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Array = None,
    where: Array = True,
) -> Array:
    """The product over the given axes. Its derivatives are exact at zeros too."""
    refuse(out=out)
    a = _in_dtype(operand(a), dtype)
    result = _product(masked(a, where, 1), axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
    return _in_dtype(result if initial is None else result * cast(initial, result.dtype), dtype)


# What follows serves the derivatives of products. It all works along the last axis, and the
# formulas run on arrays and tensors alike.


def scan(combine: Callable[..., Any], *parts: Array) -> list[Array]:
    """Running results of an associative `combine(*earlier, *later)`, in O(log n) array steps."""
    length = parts[0].shape[-1]
    if length < 2:
        return list(parts)
    # Combine neighbours and scan those. That settles the odd positions, and they settle the even.
    odd = scan(combine, *combine(*[x[..., :-1:2] for x in parts], *[x[..., 1::2] for x in parts]))
    even = combine(*[x[..., : (length - 1) // 2] for x in odd], *[x[..., 2::2] for x in parts])
    results = []
    for x, odds, evens in zip(parts, odd, even, strict=True):
        count = evens.shape[-1]
        woven = np.stack([odds[..., :count], evens], -1).reshape(*x.shape[:-1], 2 * count)
        results.append(np.concatenate([x[..., :1], woven, odds[..., count:]], -1))
    return results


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


def _safely(quick: Callable[..., Any], exact: Callable[..., Any], *arrays: Array) -> Array:
    """Try a formula that divides, then one that does not, then that one with more range."""
    for formula in (quick, exact):
        with contextlib.suppress(FloatingPointError), np.errstate(all="raise"):
            result = formula(*arrays)
            if np.isfinite(result).all():
                return result
    dtype = np.result_type(*arrays)
    wide = np.result_type(dtype, np.float64 if dtype.char in "efF" else np.longdouble)
    with np.errstate(all="ignore"):
        return exact(*[x.astype(wide) for x in arrays]).astype(dtype)


def _product_slopes(x: Array) -> Array:
    return _safely(
        lambda x: np.divide(x.prod(-1, keepdims=True), x, out=buffers.empty(x.shape, x.dtype)),
        lambda x: products_before(x) * products_after(x),
        x,
    )


def _running_product_slopes(x: Array, weights: Array) -> Array:
    def quick(x: Array, weights: Array) -> Array:
        terms = _accumulate(np.multiply, x, x.ndim - 1)
        terms *= weights
        totals = _accumulate(np.add, terms, x.ndim - 1, reverse=True)
        return np.divide(totals, x, out=totals)

    def exact(x: Array, weights: Array) -> Array:
        x = np.where(is_harmless(x, weights), x, 1)
        return products_before(x) * weights_after(x, weights)

    return _safely(quick, exact, x, weights)


# The gradients of prod(x) and of sum(weights * cumprod(x)).
product_slopes = primitive(
    "ProdSlopes", _product_slopes, arity=1, batch=all_examples, shape=lambda shape: shape
)
running_product_slopes = primitive(
    "CumProdSlopes",
    _running_product_slopes,
    batch=all_examples,
    shape=lambda shape, _: shape,
)
