"""Ops that only the rewrites make. Their kernels say what they mean, and serve constant folding."""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradtape.ops.convolution import window_strides
from gradtape.ops.op import Array, Op, Shape


def _place(x: Array, shape: Shape, corner: Shape) -> Array:
    return np.pad(
        x, [(start, n - start - m) for start, n, m in zip(corner, shape, x.shape, strict=True)]
    )


def _windows(x: Array, shape: Shape, stride: Shape, dilation: Shape) -> Array:
    return as_strided(x, shape, window_strides(x.strides, stride, dilation))


def _contracted_shape(a: Shape, b: Shape, batch: int, summed: int) -> Shape:
    return a[: len(a) - summed] + b[-1:]


def _contract(a: Array, b: Array, batch: int, summed: int) -> Array:
    left = a.reshape(*a.shape[:batch], -1, math.prod(a.shape[a.ndim - summed :]))
    product = left @ b.reshape(*b.shape[:batch], -1, b.shape[-1])
    return product.reshape(_contracted_shape(a.shape, b.shape, batch, summed))


def _add_rows(values: Array, rows: Array, shape: Shape) -> Array:
    total = np.zeros(shape, values.dtype)
    np.add.at(total, rows, values)
    return total


# Only a loop can read the result of Place, so it always goes into an addition.
PLACE = Op("Place", _place, "linear", shape=lambda _, shape, corner: shape)
WINDOWS = Op("Windows", _windows, "linear", shape=lambda _, shape, **attrs: shape)
TAKE_ROWS = Op(
    "TakeRows",
    lambda table, rows: table[rows],
    "linear",
    shape=lambda table, rows: rows + table[1:],
)
ADD_ROWS = Op("AddRows", _add_rows, "linear", shape=lambda *_, shape: shape)
CONTRACT = Op("Contract", _contract, "multilinear", shape=_contracted_shape)
