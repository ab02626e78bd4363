"""Polynomials, as vectors of coefficients with the highest power first.

Unlike NumPy's, these never drop a tensor's leading coefficient for being zero: it has a gradient.
"""

import operator
import warnings
from typing import Any

import numpy as np

from gradtape.ops.decompositions import eigvals, real_if_possible
from gradtape.ops.dispatch import primitive
from gradtape.ops.least_squares import lstsq
from gradtape.ops.matrices import holds_everywhere
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements
from gradtape.ops.signals import convolve
from gradtape.ops.softmax import as_float
from gradtape.ops.solvers import inv
from gradtape.ops.values import operand, zeros


def _coefficients(p: Array) -> Array:
    p = operand(p)
    return p if p.ndim else p.reshape(1)


@implements(np.polyval)
def polyval(p: Array, x: Array) -> Array:
    """The polynomial at each `x`, by Horner's scheme."""
    p, x = operand(p), operand(x)
    total, *rest = p if len(p) > 1 else (zeros(x.shape, x.dtype), *p)
    for coefficient in rest:
        total = total * x + coefficient
    return total


@implements(np.vander)
def vander(x: Array, N: int | None = None, increasing: bool = False) -> Array:
    """The first `N` powers of `x` as columns, by default the highest first."""
    x = operand(x)
    if x.ndim != 1:
        raise ValueError(f"vander got the shape {x.shape}. Pass a vector.")
    count = _order("vander", len(x) if N is None else N)
    powers = [np.ones(len(x), np.promote_types(x.dtype, int))]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if increasing else powers[::-1], 1)[:, :count]


def _aligned(a1: Array, a2: Array) -> list[Array]:
    pair = _coefficients(a1), _coefficients(a2)
    return [np.concatenate([zeros((max(map(len, pair)) - len(p),), p.dtype), p]) for p in pair]


@implements(np.polyadd)
def polyadd(a1: Array, a2: Array) -> Array:
    """The sum of two polynomials."""
    return operator.add(*_aligned(a1, a2))


@implements(np.polysub)
def polysub(a1: Array, a2: Array) -> Array:
    """The difference of two polynomials."""
    return operator.sub(*_aligned(a1, a2))


def _trimmed(p: Array) -> Array:
    """Plain coefficients without their leading zeros, or with one if all are zero."""
    p = _coefficients(p)
    if isinstance(p, np.ndarray) and p.ndim == 1:
        return np.trim_zeros(p, "f") if p.any() else np.zeros(1, p.dtype)
    return p


@implements(np.polymul)
def polymul(a1: Array, a2: Array) -> Array:
    """The product of two polynomials."""
    return convolve(_trimmed(a1), _trimmed(a2))


@implements(np.polydiv)
def polydiv(u: Array, v: Array) -> tuple[Array, Array]:
    """The quotient and the remainder of two polynomials."""
    u, v = as_float(_coefficients(u)), as_float(_coefficients(v))
    zero = zeros((1,), np.result_type(u.dtype, v.dtype))
    if len(u) < len(v):
        return zero.copy(), u + zero
    quotient, rest = [], u[: len(v) - 1]
    for i in range(len(v) - 1, len(u)):
        rest = np.concatenate([rest, u[i : i + 1]])  # bring down the next coefficient
        quotient.append(rest[0] / v[0])
        rest = rest[1:] - quotient[-1] * v[1:]
    return np.stack(quotient), rest if rest.size else zero.copy()


def _order(call: str, m: int) -> int:
    if m < 0:
        raise ValueError(f"{call} got the order {m}. It cannot be negative.")
    return int(m)


@implements(np.polyder)
def polyder(p: Array, m: int = 1) -> Array:
    """The `m`-th derivative of a polynomial."""
    p = operand(p)
    for _ in range(_order("polyder", m)):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@implements(np.polyint)
def polyint(p: Array, m: int = 1, k: Array = None) -> Array:
    """The `m`-th antiderivative of a polynomial, with the constants of integration `k`."""
    p, m, constants = operand(p), _order("polyint", m), _coefficients(0.0 if k is None else k)
    if 1 != len(constants) < m:
        raise ValueError(f"polyint got {len(constants)} constants for m={m}. Give one, or m.")
    for i in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), constants[i % len(constants), None]])
    return p


_conjugate_pairs = primitive(
    "InConjugatePairs",
    lambda z: (np.sort(z) == np.sort(z.conj())).all(-1),
    differentiable=False,
    shape=lambda z: z[:-1],
    batch=lambda call, inputs, _: call(*inputs),
)


@implements(np.poly)
def poly(seq_of_zeros: Array) -> Array:
    """The monic polynomial with these roots, or the characteristic polynomial of a matrix."""
    points = as_float(_coefficients(seq_of_zeros))
    if points.ndim > 2:
        raise ValueError(f"poly got the shape {points.shape}. Pass a vector or a square matrix.")
    points = eigvals(points) if points.ndim == 2 else points
    if not points.size:
        return 1.0
    p = one = np.ones(1, points.dtype)
    for i in range(len(points)):
        p = convolve(p, np.concatenate([one, -points[i : i + 1]]))
    return p.real if p.dtype.kind == "c" and holds_everywhere(_conjugate_pairs(points)) else p


# The number of roots depends on the values, so there is no rule for shapes or batches.
_roots = primitive("Roots", lambda p: np.roots(p).astype(np.result_type(p, 1j)), arity=1)


@implements(np.roots)
def roots(p: Array) -> Array:
    """The roots of a polynomial. A multiple root has no derivative."""
    p = as_float(_coefficients(p))
    return real_if_possible(_roots(p), p)


@implements(np.polyfit)
def polyfit(
    x: Array,
    y: Array,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Array = None,
    cov: bool | str = False,
) -> Any:
    """The polynomial of degree `deg` that fits the points best, in the sense of least squares."""
    x, y, count = as_float(x), as_float(y), int(deg) + 1
    w = None if w is None else as_float(w)
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape or count < 1:
        raise TypeError(
            f"polyfit got the shapes {x.shape} and {y.shape} and deg={deg}. Pass a non-empty "
            "vector x, one row of y for each x, and a degree of 0 or more."
        )
    if w is not None and w.shape != x.shape:
        raise TypeError(f"polyfit got w of shape {w.shape}. Give one weight for each x.")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    as_rows = (..., None) if y.ndim == 2 else ...
    design = np.vander(x, count)
    if w is not None:
        design, y = design * w[:, None], y * w[as_rows]
    scale = np.sqrt(np.sum(design * design, 0))  # columns of one size are better conditioned
    design = design / scale
    fit, residuals, rank, s = lstsq(design, y, rcond)
    fit = fit / scale[as_rows]
    if full:
        return fit, residuals, rank, s, rcond
    if not holds_everywhere(rank == count):
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return fit
    covariance = (inv(design.T @ design) / np.outer(scale, scale))[as_rows]
    if cov == "unscaled":
        return fit, covariance
    if len(x) <= count:
        raise ValueError(f"polyfit got cov=True for {len(x)} points. It needs more than {count}.")
    return fit, covariance * (residuals / (len(x) - count))
