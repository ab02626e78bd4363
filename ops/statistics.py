"""Spreads, weighted averages and covariances."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradtape.ops import buffers
from gradtape.ops.batching import along_axis
from gradtape.ops.checks import checked
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.joining import at_least
from gradtape.ops.networks import sum_of_squares
from gradtape.ops.norms import vector_norm
from gradtape.ops.op import Array, Shape, same_shape
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.reductions import as_axes, masked, sum_kernel
from gradtape.ops.shapes import broadcast_to, concatenate
from gradtape.ops.values import operand, stop_gradient


def _center(x: Array, axis: Shape) -> Array:
    count = math.prod([x.shape[i] for i in axis]) or 1
    mean = sum_kernel(x, axis, True) / count
    result = np.subtract(x, mean, out=buffers.empty(x.shape, x.dtype))
    first = result[tuple([slice(1 if i in axis else None) for i in range(x.ndim)])]
    if (np.abs(first) < 1024 * np.finfo(x.dtype).eps * np.abs(mean)).any():
        # The rounding of the mean may be all that is left. Take it out, so a constant gives zeros.
        result -= sum_kernel(result, axis, True) / count
    return result


centered = primitive("Center", _center, kind="linear", arity=1, batch=along_axis, shape=same_shape)


def _deviations(a: Array, axes: Shape, mask: Array, mean: Array) -> Array:
    if mean is not None:
        return masked(a - mean, mask, 0)
    if mask is True:
        return centered(a, axis=axes)
    rough = a - stop_gradient(np.mean(a, axes, keepdims=True, where=mask))  # two passes here too
    return masked(rough - np.mean(rough, axes, keepdims=True, where=mask), mask, 0)


def _mean_square(x: Array, axes: Shape, keepdims: bool, freedom: Array, root: bool) -> Array:
    if root:  # the norm stays in range where squares would not, and has the slope 0 at 0
        return vector_norm(x, axis=axes, keepdims=keepdims) / np.sqrt(freedom)
    squares = sum_of_squares(x.real, axis=axes, keepdims=keepdims)
    if x.dtype.kind == "c":
        squares = squares + sum_of_squares(x.imag, axis=axes, keepdims=keepdims)
    return squares / freedom


def _spread_function(numpy_function: Any, root: bool, doc: str) -> Any:
    def spread(
        a: Array,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Array = True,
        mean: Array = None,
        correction: float | None = None,
    ) -> Array:
        refuse(out=out)
        if correction is not None and ddof != 0:
            raise ValueError(f"{spread.__name__} got both ddof= and correction=. Give one of them.")
        a, ddof = operand(a), ddof if correction is None else correction
        axes = as_axes(axis, a.ndim)
        skips_nan = numpy_function in (np.nanvar, np.nanstd) and a.dtype.kind in "fc"
        if skips_nan:
            where = a == a if where is True else (a == a) & where
        count: Array = math.prod([a.shape[i] for i in axes])
        if where is not True:
            count = np.sum(broadcast_to(where, a.shape), axes, keepdims=keepdims)

        dtype = np.result_type(a.dtype, 1.0) if dtype is None else np.dtype(dtype)
        working = np.result_type(a.dtype, dtype, 1.0, np.float32)  # float16 squares soon overflow
        deviations = _deviations(in_dtype(a, working), axes, where, mean)
        result = _mean_square(deviations, axes, bool(keepdims), np.maximum(count - ddof, 0), root)
        if skips_nan:
            result = select(count > ddof, result, np.nan)
        return in_dtype(result, np.empty(0, dtype).real.dtype)

    return implements(numpy_function)(named(spread, numpy_function, doc))


var = _spread_function(np.var, False, "The variance over the given axes.")
std = _spread_function(np.std, True, "The standard deviation. That of a constant has gradient 0.")
nanvar = _spread_function(np.nanvar, False, "The variance of the values that are not NaN.")
nanstd = _spread_function(np.nanstd, True, "The standard deviation of the values that are not NaN.")


@implements(np.ptp)
def ptp(a: Array, axis: Any = None, out: None = None, keepdims: bool = False) -> Array:
    """The distance from the smallest value to the largest."""
    refuse(out=out)
    a = operand(a)
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def aligned_weights(weights: Array, a: Array, axis: Any) -> Array:
    """Weights for all of `a`, or for just these axes of it, shaped to broadcast against `a`."""
    weights = operand(weights)
    if weights.shape == a.shape:
        return weights
    if axis is None:
        raise TypeError(f"Weights of shape {weights.shape} for values of {a.shape} need an axis=.")
    axes = normalize_axis_tuple(axis, a.ndim)
    if weights.shape != tuple([a.shape[i] for i in axes]):
        raise ValueError(
            f"Weights of shape {weights.shape} do not fit the axes {axes} of values of shape "
            f"{a.shape}. Give one weight for each position along those axes."
        )
    return np.moveaxis(at_least(weights, a.ndim), range(-len(axes), 0), axes)


@implements(np.average)
def average(
    a: Array,
    axis: Any = None,
    weights: Array = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and if `returned` also the sum of the weights."""
    a = operand(a)
    if weights is None:
        result = np.mean(a, axis, keepdims=keepdims)
        total = np.full(result.shape, a.size / (result.size or 1), result.dtype)
        return (result, total) if returned else result
    weights = aligned_weights(weights, a, axis)
    dtype = np.result_type(np.result_type(a.dtype, 1.0), weights.dtype)
    weights = in_dtype(weights, np.result_type(dtype, np.float32))  # float16 totals overflow
    total = np.sum(weights, axis, keepdims=keepdims)
    message = "An average got weights that sum to zero, so it has no value."
    total = checked(total, total != 0, message, ZeroDivisionError)
    result = in_dtype(np.sum(a * weights, axis, keepdims=keepdims) / total, dtype)
    return (result, broadcast_to(in_dtype(total, dtype), result.shape)) if returned else result


def checked_weights(weights: Array) -> Array:
    """Weights, of which none may be negative."""
    return checked(weights, ~(weights < 0), "Weights may not be negative, and some are.")


def _observations(m: Array, y: Array, rowvar: bool, dtype: Any) -> Array:
    """One matrix with a row for each variable."""
    parts = [operand(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError(
            f"cov got the shapes {[x.shape for x in parts]}. Pass vectors or matrices."
        )
    dtype = np.result_type(*[x.dtype for x in parts], np.float64) if dtype is None else dtype
    # As in NumPy, a `y` with one row is one variable whatever `rowvar` says.
    turned = [parts[0].ndim == 2, parts[-1].ndim == 2 and len(parts[-1]) != 1]
    rows = [
        x.T if turn and not rowvar else at_least(x, 2)
        for x, turn in zip(parts, turned, strict=False)
    ]
    return in_dtype(rows[0], dtype) if y is None else concatenate(rows, dtype=dtype)


@implements(np.cov)
def cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of some variables, which by default are rows."""
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov got ddof={ddof}. Give a whole number.")
    x = _observations(m, y, rowvar, dtype)
    ddof, count = int(not bias) if ddof is None else ddof, x.shape[1]
    if fweights is None and aweights is None:
        deviations = weighted = centered(x, axis=(1,))
        freedom = count - ddof
    else:
        frequency, importance = (
            np.ones(count) if w is None else checked_weights(in_dtype(operand(w), float))
            for w in (fweights, aweights)
        )
        if not frequency.shape == importance.shape == (count,):
            raise RuntimeError(f"cov got {count} observations. Give it one weight for each.")
        message = "cov got fweights that are not whole numbers. Pass those as aweights."
        weights = checked(frequency, frequency % 1 == 0, message, TypeError) * importance
        mean, total = average(x, 1, weights, returned=True, keepdims=True)
        deviations, total = x - mean, np.real(total[0, 0])
        weighted, freedom = (
            deviations * weights,
            total - ddof * np.sum(weights * importance) / total,
        )
    products = deviations @ (np.conj(weighted) if x.dtype.kind == "c" else weighted).T
    result = products / np.maximum(freedom, 0)
    return np.squeeze(in_dtype(result, products.dtype))


@implements(np.corrcoef)
def corrcoef(x: Array, y: Array = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """The correlation matrix of some variables, which by default are rows."""
    deviations = centered(_observations(x, y, rowvar, dtype), axis=(1,))
    units = deviations / vector_norm(deviations, axis=1, keepdims=True)
    if units.dtype.kind == "c":
        return np.squeeze(units @ np.conj(units).T)
    result = units @ units.T
    # Rounding may pass ±1. Mend the value alone: clipping would also cut off second derivatives.
    return np.squeeze(result + stop_gradient(np.clip(result, -1, 1) - result))
