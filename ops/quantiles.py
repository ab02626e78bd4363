"""Medians and quantiles: pick the elements of certain ranks, and interpolate between them."""

import functools
from typing import Any

import numpy as np

from gradtape.ops.batching import all_examples
from gradtape.ops.checks import in_range
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import formula_op, where
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.reductions import as_axes, as_rows, reduced_shape, sum_kernel
from gradtape.ops.selecting import take_along_axis
from gradtape.ops.statistics import aligned_weights, checked_weights
from gradtape.ops.values import operand


def _find_ranks(rows: Array, ranks: Array, skip_nan: bool) -> Array:
    """Where the elements of these whole ranks lie. A rank beyond either end stands for that end."""
    last, missing = rows.shape[-1] - 1, sum_kernel(rows != rows, (rows.ndim - 1,), True)
    ranks = np.maximum(np.minimum(ranks.astype(np.intp), last - missing), 0)
    if not skip_nan:  # a NaN sorts last, and spoils its row
        ranks = np.where(missing, last, ranks)
    # Partitioning beats sorting for a few ranks of long rows.
    few = last > 256 and 0 < len(distinct := np.unique(ranks)) <= 4
    return np.take_along_axis(rows.argpartition(distinct) if few else rows.argsort(), ranks, -1)


_positions_of_ranks = primitive(
    "FindRanks",
    _find_ranks,
    differentiable=False,
    batch=all_examples,
    shape=lambda rows, ranks, skip_nan: (*rows[:-1], ranks[-1]),
)


def _ranked(rows: Array, count: Array, skip_nan: bool, *ranks: Array) -> list[Array]:
    """For each array of ranks, the elements that sorting the rows would put there."""
    places = _positions_of_ranks(rows, np.concatenate(ranks, -1), skip_nan=skip_nan)
    values = take_along_axis(rows, places, -1)
    if skip_nan and rows.dtype.kind in "fc":
        values = where(count > 0, values, np.nan)
    each = ranks[0].shape[-1]
    return [values[..., i * each : (i + 1) * each] for i in range(len(ranks))]


def _rows_and_counts(a: Array, axes: Any, skip_nan: bool) -> tuple[Array, Array]:
    rows = as_rows(a, axes)
    if rows.shape[-1] == 0:  # nothing has no median
        rows = np.sum(rows, -1, keepdims=True) + np.nan
    if skip_nan:
        return rows, np.sum(~np.isnan(rows), -1, keepdims=True)
    return rows, np.full((1,) * rows.ndim, rows.shape[-1])


def _median_function(numpy_function: Any, skip_nan: bool, doc: str) -> Any:
    def median(
        a: Array,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:
        refuse(out=out)
        a = operand(a)
        axes = as_axes(axis, a.ndim)
        rows, count = _rows_and_counts(a, axes, skip_nan)
        low, high = _ranked(rows, count, skip_nan, (count - 1) // 2, count // 2)
        middle = where(count % 2 == 1, low, low / 2 + high / 2)
        return middle.reshape(reduced_shape(a.shape, axes, keepdims))

    return implements(numpy_function)(named(median, numpy_function, doc))


median = _median_function(np.median, False, "The middle value, or the mean of the middle two.")
nanmedian = _median_function(np.nanmedian, True, "The median of the values that are not NaN.")


def _plotting_position(alpha: float, beta: float) -> Any:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Each method as the rank, counted from 0, of the quantile q among n values. The definitions are
# those of Hyndman and Fan, "Sample quantiles in statistical packages" (1996).
_WHOLE_RANKS = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
_RANKS = {
    **_WHOLE_RANKS,
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": lambda n, q: (np.floor(n * q) + np.ceil(n * q) - 1) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


def _weighted_ranks(rows: Array, weights: Array, q: Array) -> Array:
    """How many of the sorted values lie below each fraction of the total weight."""
    weights = np.take_along_axis(weights, rows.argsort(), -1)
    totals = weights.cumsum(-1, np.float64)
    if not np.all(np.isfinite(totals[..., -1]) & (totals[..., -1] > 0)):
        raise ValueError("A quantile got weights that are all zero, or not finite. Mend them.")
    shares = np.where(totals > 0, totals / totals[..., -1:], -1).astype(q.dtype)
    ranks = np.empty(q.shape, np.intp)
    for row in np.ndindex(rows.shape[:-1]):
        ranks[row] = shares[row].searchsorted(q[row])
    return ranks


_ranks_by_weight = primitive(
    "WeightedRanks",
    _weighted_ranks,
    differentiable=False,
    batch=all_examples,
    shape=lambda rows, weights, q: q,
)


def _between(low: Array, high: Array, part: Array) -> Array:
    # Starting from the nearer end keeps the result exact there.
    gap = high - low
    return np.where(part < 0.5, low + gap * part, high - gap * (1 - part))


_interpolate = formula_op("Interpolate", _between)


def _quantiles(rows: Array, count: Array, q: Array, method: str, skip_nan: bool) -> Array:
    rank = _RANKS[method](count.astype(np.promote_types(q.dtype, np.float32)), q)
    if method in _WHOLE_RANKS:
        return _ranked(rows, count, skip_nan, rank)[0]
    below = np.floor(rank)
    low, high = _ranked(rows, count, skip_nan, below, below + 1)
    return _interpolate(in_dtype(low, float), in_dtype(high, float), rank % 1)


@functools.lru_cache(64)
def _result_dtype(numpy_function: Any, a: Any, q: Any, method: str, weighted: bool) -> Any:
    """On one value, NumPy checks the method and the dtype of `a`, and shows the result's dtype.

    `q` is a type of Python number, or the shape and dtype of an array.
    """
    fraction = q(0) if isinstance(q, type) else np.zeros(*q)
    weights = [1] if weighted else None
    return numpy_function(np.zeros(1, a), fraction, method=method, weights=weights).dtype


def _quantile_function(numpy_function: Any, whole: int, skip_nan: bool, doc: str) -> Any:
    def quantile(
        a: Array,
        q: Array,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Array = None,
    ) -> Array:
        refuse(out=out)
        a, given, q = operand(a), type(q), operand(q)
        form: Any = given if given in (int, float) else ((1,) * q.ndim, q.dtype)
        dtype = _result_dtype(numpy_function, a.dtype, form, method, weights is not None)
        axes = as_axes(axis, a.ndim)
        rows, count = _rows_and_counts(a, axes, skip_nan)
        fractions = q.reshape(q.size) / whole
        message = f"{numpy_function.__name__} got a q outside 0 to {whole}. Keep it in that range."
        fractions = in_range(fractions, low=0, high=1, complaint=message)
        if weights is None:
            result = _quantiles(rows, count, fractions, method, skip_nan)
        else:
            weights = np.broadcast_to(aligned_weights(weights, a, axis), a.shape)
            weights = checked_weights(as_rows(weights, axes))
            weights = where(np.isnan(rows), 0, weights) if skip_nan else weights
            fractions = np.broadcast_to(fractions, (*rows.shape[:-1], q.size))
            (result,) = _ranked(rows, count, skip_nan, _ranks_by_weight(rows, weights, fractions))
        result = np.moveaxis(result, -1, 0).reshape(
            q.shape + reduced_shape(a.shape, axes, keepdims)
        )
        return in_dtype(result, dtype) if a.size else result

    return implements(numpy_function)(named(quantile, numpy_function, doc))


quantile = _quantile_function(np.quantile, 1, False, "The values below which fractions `q` lie.")
percentile = _quantile_function(np.percentile, 100, False, "`quantile`, with `q` in percent.")
nanquantile = _quantile_function(np.nanquantile, 1, True, "`quantile`, leaving out NaN.")
nanpercentile = _quantile_function(np.nanpercentile, 100, True, "`percentile`, leaving out NaN.")
