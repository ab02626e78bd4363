"""Running sums, running products, and products over axes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.indexing import flat_or_axis
from gradtape.ops.op import Array, accepts_all, same_shape
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.reductions import as_axes, masked, total_dtype
from gradtape.ops.shapes import concatenate, on_axis, with_length
from gradtape.ops.values import cast

_FEW = 256  # elements; too few to drift, or to pay for choosing a route
_WIDE = 512  # elements in a slice, from which a loop over slices beats NumPy's accumulate


@functools.lru_cache(256)
def reduced_dtype(ufunc: np.ufunc, dtype: np.dtype[Any], wanted: Any) -> np.dtype[Any]:
    """The dtype that `ufunc.reduce` gives, as NumPy shows on a single element."""
    return ufunc.reduce(np.ones(1, dtype), dtype=wanted).dtype  # type: ignore[no-any-return]


def accumulate_kernel(ufunc: np.ufunc, x: Array, axis: int, reverse: bool = False) -> Array:
    """Running totals along an axis, by a ufunc; from the far end if `reverse`."""
    if x.size <= _FEW and x.dtype.char in "fdl" and not reverse:
        return ufunc.accumulate(x, axis)
    if x.dtype.kind not in "fc":
        dtype = reduced_dtype(ufunc, x.dtype, None)  # small integers widen
    else:
        dtype = total_dtype(x.dtype, x.shape[axis]) if ufunc is np.add else x.dtype
    result = buffers.empty(x.shape, dtype)
    step = -1 if reverse else 1
    terms, totals = x.swapaxes(0, axis)[::step], result.swapaxes(0, axis)[::step]
    if axis < x.ndim - 1 and x.shape[-1] > 8 and x.size >= _WIDE * len(terms) > 0:
        totals[0] = terms[0]
        so_far = totals[0]
        for term, total in zip(terms[1:], totals[1:], strict=True):
            so_far = ufunc(so_far, term, total)
    else:
        ufunc.accumulate(terms, 0, dtype, totals)
    return result.astype(x.dtype, copy=False) if x.dtype.kind in "fc" else result


_ALONG_AXIS: dict[str, Any] = {
    "arity": 1,
    "batch": along_axis,
    "shape": same_shape,
    "check": accepts_all,
}
running_sum = primitive(
    "CumSum", functools.partial(accumulate_kernel, np.add), kind="linear", **_ALONG_AXIS
)
_running_product = primitive(
    "CumProd", functools.partial(accumulate_kernel, np.multiply), **_ALONG_AXIS
)
_EXTREMES = {True: np.maximum, False: np.minimum}
running_extreme = primitive(
    "CumExtreme",
    lambda x, axis, largest: accumulate_kernel(_EXTREMES[largest], x, axis),
    **_ALONG_AXIS,
)


def _latest(is_marked: Array, axis: int) -> Array:
    places = on_axis(np.arange(is_marked.shape[axis]), axis, is_marked.ndim)
    return accumulate_kernel(np.maximum, is_marked * places, axis)


# For each element, the position along an axis of the last marked one so far.
latest_marked = primitive("LatestMarked", _latest, differentiable=False, **_ALONG_AXIS)
_product = primitive(
    "Prod",
    lambda x, axis, keepdims: x.prod(axis, keepdims=keepdims),
    kind="reduction",
    arity=1,
)


@implements(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum along an axis, or of the flattened array."""
    refuse(out=out)
    a, axis = flat_or_axis(a, axis)
    return in_dtype(running_sum(in_dtype(a, dtype), axis=axis, reverse=False), dtype)


@implements(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product along an axis, or of the flattened array."""
    refuse(out=out)
    a, axis = flat_or_axis(a, axis)
    return in_dtype(_running_product(in_dtype(a, dtype), axis=axis), dtype)


def _cumulative(run: Any, x: Array, axis: int | None, dtype: Any, initial: int | None) -> Array:
    if axis is None and np.ndim(x) > 1:
        raise ValueError(f"A cumulative function got the shape {np.shape(x)}. Give it an axis.")
    result, axis = flat_or_axis(run(x, axis, dtype), axis)
    if initial is None:
        return result
    first = np.full(with_length(result.shape, axis, 1), initial, result.dtype)
    return concatenate([first, result], axis)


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
    a = in_dtype(op_input(a), dtype)
    result = _product(masked(a, where, 1), axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))
    return in_dtype(result if initial is None else result * cast(initial, result.dtype), dtype)


def scan(combine: Callable[..., Any], *parts: Array) -> list[Array]:
    """Running results of an associative `combine(*earlier, *later)` along the last axis."""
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
