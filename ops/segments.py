"""Reducing the rows that share a label: segments, bin counts and histograms."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.ops.batching import Call, all_batched
from gradtape.ops.checks import checked, in_range
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import where
from gradtape.ops.index import ARRAY
from gradtape.ops.index_kernels import positions
from gradtape.ops.indexing import Piece, scatter
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import implements
from gradtape.ops.sampled import linspace
from gradtape.ops.shapes import ravel
from gradtape.ops.values import cast, common_dtype, operand, stop_gradient, weak_operand


def _labelled(call: str, data: Array, ids: Array, count: int | None) -> tuple[Array, Array, int]:
    """Rows of data, a valid label for each, and the number of labels."""
    data, ids = operand(data), operand(ids)
    if ids.dtype.kind not in "biu" and ids.size:
        raise TypeError(f"{call} got {ids.dtype} labels. Pass integers.")
    if ids.shape != data.shape[: ids.ndim]:
        raise ValueError(
            f"{call} got labels of shape {ids.shape} for data of shape {data.shape}. Give one "
            "label for each row."
        )
    if ids.ndim != 1:
        data, ids = data.reshape(ids.size, *data.shape[ids.ndim :]), ravel(ids)
    ids = in_dtype(ids, np.intp)
    count = int(np.max(ids, initial=-1)) + 1 if count is None else operator.index(count)
    message = f"{call} got the label {{}}, which is negative or not below {count}. Leave it out."
    return data, in_range(ids, low=0, high=count - 1, complaint=message), count


def totals(data: Array, ids: Array, count: int) -> Array:
    """The sum of the rows with each label, for labels that are known to be valid."""
    return scatter([Piece(data, (ARRAY,), [ids])], (count, *data.shape[1:]))


def segment_sum(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """Row `i` of the result sums the rows of `data` whose id is `i`. Ids need not be sorted.

    `num_segments` defaults to the largest id plus one. Under `vmap` or `gt.function`, give it.
    """
    data, ids, count = _labelled("segment_sum", data, segment_ids, num_segments)
    if data.dtype.kind in "biu":  # as in np.sum, small integers widen
        data = in_dtype(data, np.zeros(0, data.dtype).sum().dtype)
    return totals(data, ids, count)


def segment_mean(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """Like `segment_sum`, but the mean of each segment. An empty segment gives zero."""
    data, ids, count = _labelled("segment_mean", data, segment_ids, num_segments)
    dtype = np.result_type(data.dtype, 1.0)
    total = totals(in_dtype(data, np.result_type(dtype, np.float32)), ids, count)
    sizes = in_dtype(np.maximum(totals(np.ones(len(ids)), ids, count), 1), total.dtype)
    return in_dtype(total / sizes.reshape(count, *[1] * (data.ndim - 1)), dtype)


def _segment_max(data: Array, ids: Array, count: int) -> Array:
    kind, width = data.dtype.kind, math.prod(data.shape[1:])
    lowest = np.iinfo(data.dtype).min if kind in "iu" else False if kind == "b" else -np.inf
    result = np.full(count * width, lowest, data.dtype)
    places = positions((count, width), (ARRAY,), [ids]).reshape(-1)
    with np.errstate(invalid="ignore"):
        np.maximum.at(result, places, data.reshape(-1))  # on vectors, `at` is many times faster
    return result.reshape(count, *data.shape[1:])


def _batch_segments(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], count: int
) -> Array:
    data, ids = all_batched(inputs, is_batched)
    size, rest = len(data), data.shape[2:]
    ids = ids + count * np.arange(size)[:, None]  # each example gets segments of its own
    result = call(data.reshape(ids.size, *rest), ids.reshape(ids.size), count=size * count)
    return result.reshape(size, count, *rest)


_maxima = primitive(
    "SegmentMax",
    _segment_max,
    batch=_batch_segments,
    shape=lambda data, ids, count: (count, *data[1:]),
)


def segment_max(data: Array, segment_ids: Array, num_segments: int | None = None) -> Array:
    """Like `segment_sum`, but the largest value. Ties share the gradient evenly.

    An empty segment gives the lowest value of the dtype, which for floats is minus infinity.
    """
    data, ids, count = _labelled("segment_max", data, segment_ids, num_segments)
    return _maxima(data, ids, count=count)


@implements(np.bincount)
def bincount(x: Array, /, weights: Array = None, minlength: int = 0) -> Array:
    """For each integer from 0 up, how often it occurs, or the sum of its weights."""
    x = operand(x)
    weights = np.ones(x.shape, np.intp) if weights is None else _as_double(weights)
    if x.ndim != 1 or weights.shape != x.shape or minlength < 0:
        raise ValueError(
            f"bincount got the shapes {x.shape} and {weights.shape}, and minlength={minlength}. "
            "Give vectors of one length, and no negative minlength."
        )
    count = max(int(np.max(x)) + 1 if x.size else 0, minlength)
    return totals(*_labelled("bincount", weights, x, count))


def _as_double(weights: Array) -> Array:
    weights = operand(weights)
    return in_dtype(weights, np.result_type(weights.dtype, float))


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: Array, bins: Any = 10, range: Any = None, weights: Array = None
) -> Array:
    """The edges of a histogram's bins. With no range, they move with the extreme values."""
    a = ravel(a)
    if isinstance(bins, str):  # the values then decide the result's shape
        limits: Any = range if range is None else np.asarray(stop_gradient(range))
        if weights is not None:
            raise TypeError(f"A histogram got bins={bins!r} with weights. Give a number of bins.")
        plain = np.asarray(stop_gradient(a))
        bins = len(np.histogram_bin_edges(plain, bins, limits)) - 1
    if np.ndim(bins) == 1:
        rising = np.concatenate([[True], operand(bins)[1:] >= operand(bins)[:-1]])
        return checked(operand(bins), rising, "A histogram got edges out of order. Sort them.")
    if operator.index(bins) < 1:
        raise ValueError(f"A histogram got {bins} bins. Ask for one or more.")
    low, high = range if range is not None else (np.min(a), np.max(a)) if a.size else (0, 1)
    dtype = common_dtype([a, weak_operand(low), weak_operand(high), 1.0])
    low, high = cast(low, dtype), cast(high, dtype)
    message = "A histogram's range is reversed or not finite. Give range=(low, high)."
    low = checked(low, np.isfinite(low) & np.isfinite(high) & (low <= high), message)
    low, high = where(low == high, low - 0.5, low), where(low == high, high + 0.5, high)
    return linspace(low, high, bins + 1)


def _binned(
    columns: Sequence[Array], edges: Sequence[Array], weights: Array, density: Any
) -> Array:
    """The total weight in each cell of a grid."""
    cells: Array = 0
    for column, each in zip(columns, edges, strict=True):
        # Two more bins catch what lies outside. The last true bin includes its right edge.
        cells = (
            cells * (len(each) + 1) + np.searchsorted(each, column, "right") - (column == each[-1])
        )
    shape = [len(each) + 1 for each in edges]
    counts = totals(*_labelled("A histogram", weights, cells, math.prod(shape)))
    counts = counts.reshape(shape)[(slice(1, -1),) * len(shape)]
    if not density:
        return counts
    widths = np.meshgrid(
        *[cast(np.diff(each), float) for each in edges], indexing="ij", sparse=True
    )
    return counts / math.prod(widths) / np.sum(counts)


@implements(np.histogram)
def histogram(
    a: Array, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None
) -> tuple[Array, Array]:
    """The count or total weight in each bin, and the edges. Counts are steps, with no gradient."""
    a = operand(a)
    if weights is not None and np.shape(weights) != a.shape:
        raise ValueError(
            f"histogram got weights of shape {np.shape(weights)} for values of {a.shape}."
        )
    edges = histogram_bin_edges(a, bins, range, weights)
    weights = np.ones(a.size, np.intp) if weights is None else ravel(weights)
    return _binned([ravel(a)], [edges], weights, density), edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Array = None
) -> tuple[Array, list[Array]]:
    """The histogram of points, which are the rows of a matrix or given as a list of columns."""
    is_matrix = len(getattr(sample, "shape", ())) == 2
    columns = list(operand(sample).T if is_matrix else np.atleast_2d(operand(sample)))
    each_bins = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    if not len(columns) == len(each_bins) == len(ranges):
        raise ValueError(
            f"A histogram got {len(columns)} dimensions. Give bins and a range for each."
        )
    edges = [
        histogram_bin_edges(column if limits is None else _as_double(column), count, limits)
        for column, count, limits in zip(columns, each_bins, ranges, strict=True)
    ]
    weights = np.ones(len(columns[0])) if weights is None else _as_double(weights)
    return _binned(columns, edges, weights, density), edges


@implements(np.histogram2d)
def histogram2d(
    x: Array,
    y: Array,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: Array = None,
) -> tuple[Array, Array, Array]:
    """The histogram of the points (x, y), and the edges along both axes."""
    if (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) != 2:
        bins = [bins, bins]  # one set of edges serves both axes
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, edges[0], edges[1]
