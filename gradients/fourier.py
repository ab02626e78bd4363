"""Rules for the Fourier transforms: each is the transform in the other direction."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops import fourier
from gradtape.ops.elementwise import multiply
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation


def _adjoint(transform: Callable[..., Any], op: ForwardOperation, grad: Array) -> Array:
    norm = fourier.OPPOSITE_NORM[op.attrs["norm"]]
    return transform(grad, n=op.attrs["n"], axis=op.attrs["axis"], norm=norm)


def _paired_bins_times(factor: float, op: ForwardOperation, half: Array) -> Array:
    """Scale the bins that stand for two: all but the first, and the last if `n` is even."""
    n, axis = op.attrs["n"], op.attrs["axis"]
    weights = np.ones((n // 2 + 1, *[1] * (half.ndim - axis - 1)), np.finfo(half.dtype).dtype)
    weights[1 : (n + 1) // 2] = factor
    return multiply(half, weights)


@builtin_rule("FFT", saves="none", discards=False)
def fft_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (_adjoint(fourier.inverse, op, grad),)


@builtin_rule("InverseFFT", saves="none", discards=False)
def ifft_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (_adjoint(fourier.forward, op, grad),)


@builtin_rule("RealFFT", saves="none", discards=False)
def rfft_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (_adjoint(fourier.real_inverse, op, _paired_bins_times(0.5, op, grad)),)


@builtin_rule("InverseRealFFT", saves="none", discards=False)
def irfft_gradient(op: ForwardOperation, grad: Array) -> tuple[Array]:
    return (_paired_bins_times(2, op, _adjoint(fourier.real_forward, op, grad)),)
