"""Rules for indexing. Reading and scattering are each other's transposes."""

import math

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import select
from gradtape.ops.indexing import Piece, get_item, set_item, split_pieces
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.values import zeros


@builtin_rule("GetItem", saves="indices")
def get_item_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    index, arrays = op.attrs["index"], op.inputs[1:]
    if grad.shape == op.inputs[0].shape and all(type(each) is slice for each in index):
        return [get_item(grad, index)]  # a flip, which undoes itself
    # Left sparse: the sweep gathers an input's pieces, and makes one dense array of them all.
    return [Piece(grad, index, arrays)] + [None] * len(arrays)


@builtin_rule("Scatter", saves="indices", discards=False)
def scatter_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    gradients: list[Array] = []
    for _, index, arrays in split_pieces(op.inputs, op.attrs["indices"]):
        gradients.append(get_item(grad, index, arrays) if op.needs[len(gradients)] else None)
        gradients += [None] * len(arrays)
    return gradients


@builtin_rule("SetItem", saves="indices")
def set_item_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    x, values, *arrays = op.inputs
    index = op.attrs["index"]
    by_x = by_values = None
    if op.needs[0]:
        by_x = set_item(grad, index, arrays, zeros(values.shape, grad.dtype))
    if op.needs[1]:
        by_values = get_item(grad, index, arrays)
    if op.needs[1] and arrays:
        # Where an index repeats, only one value stays. Write their numbers to see which.
        numbers = np.arange(math.prod(values.shape)).reshape(values.shape)
        stayed = set_item(zeros(x.shape, numbers.dtype), index, arrays, numbers)
        by_values = select(get_item(stayed, index, arrays) == numbers, by_values, 0)
    return [by_x, by_values] + [None] * len(arrays)
