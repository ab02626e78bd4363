"""Convolution and correlation of sequences."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gradtape.ops.batching import broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements
from gradtape.ops.reductions import total_dtype
from gradtape.ops.values import operand

_LONG = 2**15  # terms, from which a sum in single precision drifts


def _convolve(a: Array, v: Array, start: int, length: int) -> Array:
    """`length` entries of the full convolution from `start` on, at the cost of those alone."""
    a, v = (a, v) if a.shape[-1] >= v.shape[-1] else (v, a)
    n, m, single = a.shape[-1], v.shape[-1], a.ndim == v.ndim == 1
    if m > _LONG and (dtype := np.result_type(a, v)).char in "fF":
        return _convolve(a.astype(total_dtype(dtype, m)), v, start, length).astype(dtype)
    if single and 2 * length >= n + m - 1 and length > n - m + 1:
        return np.convolve(a, v)[start : start + length]
    first, stop = start - (m - 1), start + length
    reach = a[..., max(first, 0) : stop]
    if first < 0 or stop > n:
        if not np.isfinite(v).all():  # with padding, zero times infinity would spoil the ends
            whole = np.vectorize(np.convolve, signature="(n),(m)->(k)")(a, v)
            return whole[..., start:stop]
        reach = np.pad(reach, [(0, 0)] * (a.ndim - 1) + [(max(-first, 0), max(stop - n, 0))])
    if single:
        return np.convolve(reach, v, "valid")
    return np.einsum("...ij,...j->...i", sliding_window_view(reach, m, -1), v[..., ::-1])


def _convolved_shape(a: Shape, v: Shape, start: int, length: int) -> Shape:
    return (*np.broadcast_shapes(a[:-1], v[:-1]), length)


convolved = primitive(
    "Convolve", _convolve, kind="multilinear", batch=broadcasting(1, 1), shape=_convolved_shape
)


def _window(call: str, a: Array, v: Array, mode: Any) -> tuple[int, int]:
    """Where a mode starts in the full convolution, and its length."""
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        raise ValueError(f"{call} got the shapes {a.shape} and {v.shape}. Pass non-empty vectors.")
    short, long = sorted((len(a), len(v)))
    if mode in ("valid", 0):
        return short - 1, long - short + 1
    if mode in ("same", 1):
        return (short - 1) // 2, long
    if mode in ("full", 2):
        return 0, long + short - 1
    raise ValueError(f"{call} got mode={mode!r}. Use 'valid', 'same' or 'full'.")


@implements(np.convolve)
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    """The discrete convolution of two sequences."""
    a, v = (x if x.ndim else x.reshape(1) for x in map(operand, (a, v)))
    start, length = _window("convolve", a, v, mode)
    return convolved(a, v, start=start, length=length)


@implements(np.correlate)
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    """The dot products of `conj(v)` with each stretch of `a`."""
    a, v = operand(a), operand(v)
    start, length = _window("correlate", a, v, mode)
    if len(a) < len(v):  # NumPy then counts from the other end, which shifts the mode "same"
        start = len(a) + len(v) - 1 - length - start
    return convolved(a, conj(v[::-1]), start=start, length=length)
