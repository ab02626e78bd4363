"""Discrete Fourier transforms: three linear ops along one axis, and `np.fft` in terms of them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from gradtape.ops import buffers
from gradtape.ops.batching import along_axis
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array, Shape
from gradtape.ops.operands import op_input
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.rearranging import rolled
from gradtape.ops.shapes import with_length
from gradtape.ops.values import zeros

# A transform's adjoint is its inverse with the factor 1 / n on the other side.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform_op(
    name: str, transform: Callable[..., Any], length: Callable[[int], int], is_real: bool = False
) -> Callable[..., Any]:
    """Define a transform of `n` points, whose result has `length(n)` entries along the axis."""

    def shape(x: Shape, n: int, axis: int, norm: str) -> Shape:
        return with_length(x, axis, length(n))

    def large_kernel(x: Array, **attrs: Any) -> Array:
        dtype = np.result_type(x.real, 1.0) if is_real else np.result_type(x, 1j)
        return transform(x, out=buffers.empty(shape(x.shape, **attrs), dtype), **attrs)

    traits: dict[str, Any] = {"kind": "linear", "arity": 1, "batch": along_axis, "shape": shape}
    return primitive(name, transform, large_kernel=large_kernel, **traits)


forward = _transform_op("FFT", np.fft.fft, lambda n: n)
inverse = _transform_op("InverseFFT", np.fft.ifft, lambda n: n)
real_forward = _transform_op("RealFFT", np.fft.rfft, lambda n: n // 2 + 1)
real_inverse = _transform_op("InverseRealFFT", np.fft.irfft, lambda n: n, is_real=True)


def _cut(x: Array, length: int, axis: int) -> Array:
    """Cutting off is an op of its own, so that what it drops is known to be discarded."""
    return x[(*[slice(None)] * axis, slice(length))] if length < x.shape[axis] else x


def _padded(x: Array, length: int, axis: int) -> Array:
    missing = length - x.shape[axis]
    if not missing:
        return x
    return np.concatenate([x, zeros(with_length(x.shape, axis, missing), x.dtype)], axis)


def _checked(norm: str | None) -> str:
    if norm is not None and norm not in OPPOSITE_NORM:
        raise ValueError(f"An FFT got norm={norm!r}. Use 'backward', 'ortho' or 'forward'.")
    return norm or "backward"


def _step(op: Any, a: Array, n: int | None, axis: int) -> tuple[int, int, int]:
    """A transform's number of points, the entries that it reads, and its axis from the front."""
    axis = normalize_axis_index(axis, a.ndim)
    if n is None:
        n = 2 * (a.shape[axis] - 1) if op is real_inverse else a.shape[axis]
    if operator.index(n) < 1:
        raise ValueError(f"An FFT of the shape {a.shape} got {n} points. It needs at least one.")
    return int(n), int(n // 2 + 1 if op is real_inverse else n), axis


def _along(op: Any, a: Array, n: int | None, axis: int, norm: str | None) -> Array:
    n, length, axis = _step(op, a, n, axis)
    return op(_padded(_cut(a, length, axis), length, axis), n=n, axis=axis, norm=_checked(norm))


def _over(last: Any, others: Any, a: Array, s: Any, axes: Any, norm: str | None) -> Array:
    """One transform along the last of the axes, and another along the rest."""
    if axes is None:
        axes = range(-(a.ndim if s is None else len(s)), 0)
    lengths = [None] * len(axes) if s is None else list(s)
    if len(lengths) != len(axes):
        raise ValueError(f"An FFT got s={s} and axes={axes}. Give one length for each axis.")
    steps = [
        (last if i == len(axes) - 1 else others, a.shape[axis] if n == -1 else n, axis)
        for i, (n, axis) in enumerate(zip(lengths, axes, strict=True))
    ]
    if s is not None and len({normalize_axis_index(axis, a.ndim) for axis in axes}) == len(axes):
        for op, n, axis in steps:  # cut first, so that nothing is transformed only to be dropped
            a = _cut(a, *_step(op, a, n, axis)[1:])
    for op, n, axis in steps if last is real_inverse else reversed(steps):
        a = _along(op, a, n, axis, norm)
    return a


def _one_axis(function: Any, op: Any, summary: str) -> Callable[..., Any]:
    def transform(
        a: Array, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None
    ) -> Array:
        refuse(out=out)
        a = op_input(a)
        if function is np.fft.hfft:  # these two are the real transforms, with time reversed
            a = conj(_cut(a, *_step(op, a, n, axis)[1:]))
        if function in (np.fft.hfft, np.fft.ihfft):
            norm = OPPOSITE_NORM[_checked(norm)]
        result = _along(op, a, n, axis, norm)
        return conj(result) if function is np.fft.ihfft else result

    return implements(function)(named(transform, function, f"{summary}, along one axis."))


def _many_axes(function: Any, last: Any, others: Any, default: Any, summary: str) -> Any:
    def transform(
        a: Array, s: Any = None, axes: Any = default, norm: str | None = None, out: None = None
    ) -> Array:
        refuse(out=out)
        return _over(last, others, op_input(a), s, axes, norm)

    doc = f"{summary}, over {'two' if default else 'all'} axes."
    return implements(function)(named(transform, function, doc))


for _name, _last, _others, _summary in (
    ("fft", forward, forward, "The discrete Fourier transform"),
    ("ifft", inverse, inverse, "The inverse discrete Fourier transform"),
    ("rfft", real_forward, forward, "The non-negative frequencies of real values"),
    ("irfft", real_inverse, inverse, "Real values from their non-negative frequencies"),
):
    _one_axis(getattr(np.fft, _name), _last, _summary)
    _many_axes(getattr(np.fft, f"{_name}2"), _last, _others, (-2, -1), _summary)
    _many_axes(getattr(np.fft, f"{_name}n"), _last, _others, None, _summary)
_one_axis(np.fft.hfft, real_inverse, "The real spectrum of a Hermitian signal, from half of it")
_one_axis(np.fft.ihfft, real_forward, "Half of a Hermitian signal, from its real spectrum")


def _rolled_by_half(x: Array, axes: Any, direction: int) -> Array:
    x = op_input(x)
    axes = normalize_axis_tuple(
        range(x.ndim) if axes is None else axes, x.ndim, allow_duplicate=True
    )
    return rolled(x, shift=tuple([direction * (x.shape[axis] // 2) for axis in axes]), axis=axes)


@implements(np.fft.fftshift)
def fftshift(x: Array, axes: Any = None) -> Array:
    """A spectrum with its zero frequency moved to the middle."""
    return _rolled_by_half(x, axes, 1)


@implements(np.fft.ifftshift)
def ifftshift(x: Array, axes: Any = None) -> Array:
    """The inverse of `fftshift`."""
    return _rolled_by_half(x, axes, -1)
