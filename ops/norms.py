"""Norms of vectors and matrices."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import absolute, where
from gradtape.ops.matrices import float_input
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements
from gradtape.ops.reductions import as_axes, reduced_shape, sum_kernel
from gradtape.ops.values import cast

_RUN = 2048  # terms that einsum, with its several running totals, adds without visible drift


def _sum_of_powers(x: Array, axis: Shape, order: float) -> Array:
    if order == 2 and x.dtype.char == "d" and len(axis) == x.ndim:
        flat = x.ravel("K")
        return flat.dot(flat).reshape((1,) * x.ndim)
    if order == 2 and x.dtype.char in "fd" and axis == (x.ndim - 1,) and x.shape[-1] <= _RUN:
        return np.einsum("...i,...i->...", x, x)[..., None]
    terms = x * x if order == 2 and x.dtype.kind == "f" else np.abs(x) ** order
    return sum_kernel(terms, axis, True)


def _p_norm(x: Array, axis: Shape, keepdims: bool, order: float) -> Array:
    limits = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        total = _sum_of_powers(x, axis, order)
        result = total ** (1 / order)
        spoilt = (total < limits.tiny / limits.eps) | (total > limits.max)
        if x.size and spoilt.any():
            # The powers left the range of the dtype. Measure those vectors in a better unit.
            last = tuple(range(-len(axis), 0))
            sizes = np.abs(np.moveaxis(x, axis, last)[spoilt.squeeze(axis)])
            unit = sizes.max(last, keepdims=True) if order > 0 else sizes.min(last, keepdims=True)
            scaled = sizes / np.where(np.isfinite(unit) & (unit > 0), unit, 1)
            result = np.array(result)
            result[spoilt] = unit.ravel() * np.sum(scaled**order, last) ** (1 / order)
    return result.reshape(reduced_shape(x.shape, axis, keepdims))


_p_norm_op = primitive("Norm", _p_norm, kind="reduction", arity=1)


def _largest(sizes: Array, axis: Any, keepdims: bool) -> Array:
    """The maximum of numbers that are never negative, which is 0 if there are none."""
    return (np.max if sizes.size else np.sum)(sizes, axis, keepdims=keepdims)


def _vector_norm(x: Array, order: Any, axis: Shape, keepdims: bool) -> Array:
    if isinstance(order, str):
        raise ValueError(f"norm got ord={order!r} for vectors. Their orders are numbers.")
    if order == np.inf:
        return _largest(absolute(x), axis, keepdims)
    if order == -np.inf:
        return np.min(absolute(x), axis, keepdims=keepdims)
    if order == 0:  # a count, which stays connected to `x` with the slope 0
        return np.sum(np.ceil(np.minimum(absolute(x), 1)), axis, keepdims=keepdims)
    if order == 1:
        return np.sum(absolute(x), axis, keepdims=keepdims)
    if x.dtype == np.float16:  # the gradient is then right even if the norm is out of range
        return cast(_vector_norm(cast(x, np.float32), order, axis, keepdims), x.dtype)
    order = 2.0 if order is None else float(order)
    return _p_norm_op(x, axis=tuple(sorted(axis)), keepdims=bool(keepdims), order=order)


def _matrix_norm(x: Array, order: Any, axes: Shape, keepdims: bool) -> Array:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes, keepdims)
    if order in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        sizes = where(values != 0, values, 0)  # like abs, a singular value has slope 0 at 0
        along: Any = -1
    elif order in (1, -1, np.inf, -np.inf):
        sizes = np.sum(absolute(x), axes[0] if abs(order) == 1 else axes[1], keepdims=True)
        along = axes
    else:
        raise ValueError(
            f"norm got ord={order!r} for matrices. Their orders are 'fro', 'nuc', ±1, ±2 and ±inf."
        )
    if order == "nuc":
        result = np.sum(sizes, along)
    else:
        result = _largest(sizes, along, False) if order > 0 else np.min(sizes, along)
    return result.reshape(reduced_shape(x.shape, axes)) if keepdims else result


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """A norm of vectors (one axis) or matrices (two). At the origin its gradient is zero."""
    x = float_input(x)
    if axis is None:
        axes = tuple(range(x.ndim))
    else:
        axes = normalize_axis_tuple(axis if type(axis) is tuple else operator.index(axis), x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return _vector_norm(x, ord, axes, keepdims)
    if len(axes) == 2:
        return _matrix_norm(x, ord, axes, keepdims)
    raise ValueError(
        f"norm got {len(axes)} axes of an array of shape {x.shape}. Give axis= one or two axes, "
        "or use np.linalg.vector_norm."
    )


@implements(np.linalg.vector_norm)
def vector_norm(x: Array, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """The norm of the elements along any axes, taken as one vector."""
    x = float_input(x)
    return _vector_norm(x, ord, as_axes(axis, x.ndim), keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The norm of each matrix in a stack."""
    return norm(x, ord, (-2, -1), keepdims)
