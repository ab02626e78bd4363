"""Functions that answer with positions. No gradient flows through an integer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gradtape.ops.batching import Call, all_batched, along_axis, broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.index import nonzero
from gradtape.ops.indexing import flat_or_axis, take_index
from gradtape.ops.op import Array, accepts_all, same_shape
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.reductions import reduced_shape
from gradtape.ops.shapes import as_shape, ravel, stack
from gradtape.ops.values import operand


def _position_of_extreme(name: str, numpy_function: Any, **traits: Any) -> Call:
    find = primitive(
        name,
        numpy_function,
        **traits,
        arity=1,
        differentiable=False,
        batch=along_axis,
        shape=lambda shape, axis: reduced_shape(shape, (axis,), keepdims=False),
    )

    def position(a: Array, axis: Any = None, out: None = None, *, keepdims: bool = False) -> Array:
        refuse(out=out)
        a = operand(a)
        searched, along = flat_or_axis(a, axis)
        found = find(searched, axis=along)
        if not keepdims:
            return found
        return found.reshape((1,) * a.ndim if axis is None else reduced_shape(a.shape, (along,)))

    doc = f"The positions that `np.{numpy_function.__name__}` finds."
    return implements(numpy_function)(named(position, numpy_function, doc))


argmax = _position_of_extreme("ArgMax", np.argmax, check=accepts_all)
argmin = _position_of_extreme("ArgMin", np.argmin, check=accepts_all)
nanargmax = _position_of_extreme("NanArgMax", np.nanargmax)
nanargmin = _position_of_extreme("NanArgMin", np.nanargmin)


_argsort = primitive(
    "ArgSort",
    lambda x, axis, kind: x.argsort(axis, kind),
    check=accepts_all,
    arity=1,
    differentiable=False,
    batch=along_axis,
    shape=same_shape,
)
_argpartition = primitive(
    "ArgPartition",
    lambda x, kth, axis: x.argpartition(kth, axis),
    check=accepts_all,
    arity=1,
    differentiable=False,
    batch=along_axis,
    shape=same_shape,
)
_lexsort = primitive(
    "LexSort",
    lambda *keys, axis: np.lexsort(keys, axis),
    differentiable=False,
    batch=along_axis,
    shape=same_shape,
)


@implements(np.argsort)
def argsort(
    a: Array,
    axis: int | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Array:
    """The positions that would sort the values along an axis."""
    refuse(order=order)
    a, axis = flat_or_axis(a, axis)
    return _argsort(a, axis=axis, kind="stable" if stable else kind)


@implements(np.argpartition)
def argpartition(
    a: Array, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
) -> Array:
    """Positions that put the `kth` values where sorting would, with smaller ones before them."""
    refuse(order=order)
    a, axis = flat_or_axis(a, axis)
    return _argpartition(a, kth=as_shape(kth), axis=axis)


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Array:
    """The positions that would sort by several keys, of which the last counts most."""
    keys = [operand(key) for key in keys]
    return _lexsort(*keys, axis=normalize_axis_index(axis, keys[0].ndim))


def _batch_lookup(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Array:
    if not is_batched[0]:  # one table serves every example's values
        return call(*inputs, **attrs)
    examples = zip(*all_batched(inputs, is_batched), strict=True)
    return np.stack([call(table, values, **attrs) for table, values in examples])


def _lookup_op(name: str, kernel: Call) -> Call:
    """Define an op that looks up each element of its second input in the first."""
    return primitive(
        name,
        kernel,
        differentiable=False,
        batch=_batch_lookup,
        shape=lambda table, values, **_: values,
    )


_searchsorted = _lookup_op("SearchSorted", np.searchsorted)
_digitize = _lookup_op("Digitize", lambda bins, x, right: np.digitize(x, bins, right))
_isin = _lookup_op("IsIn", lambda table, x, invert: np.isin(x, table, invert=invert))


@implements(np.searchsorted)
def searchsorted(a: Array, v: Array, side: str = "left", sorter: Array = None) -> Array:
    """Where each of the values `v` would go in the sorted vector `a`."""
    table = operand(a) if sorter is None else take_index(operand(a), operand(sorter))
    return _searchsorted(table, operand(v), side=side)


@implements(np.digitize)
def digitize(x: Array, bins: Array, right: bool = False) -> Array:
    """The bin that each value falls in."""
    return _digitize(operand(bins), operand(x), right=bool(right))


@implements(np.isin)
def isin(
    element: Array,
    test_elements: Array,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
) -> Array:
    """Whether each element is among the test elements."""
    return _isin(operand(test_elements), operand(element), invert=bool(invert))


@implements(np.flatnonzero)
def flatnonzero(a: Array) -> Array:
    """The positions of the non-zero elements in the flattened array."""
    return nonzero(ravel(a))[0]


@implements(np.argwhere)
def argwhere(a: Array) -> Array:
    """The indices of the non-zero elements, one row for each."""
    a = operand(a)
    return stack(nonzero(a), 1) if a.ndim else stack(nonzero(ravel(a)), 1)[:, :0]


_unravel = primitive(
    "UnravelIndex",
    lambda indices, shape, order: np.stack(np.unravel_index(indices, shape, order), -1),
    raises=True,
    differentiable=False,
    batch=broadcasting(),
    shape=lambda indices, shape, order: (*indices, len(shape)),
)
_ravel_index = primitive(
    "RavelIndex",
    lambda *indices, **attrs: np.ravel_multi_index(indices, **attrs),
    kind="elementwise",
    raises=True,
    differentiable=False,
)


@implements(np.unravel_index)
def unravel_index(indices: Array, shape: Any, order: str = "C") -> tuple[Array, ...]:
    """Positions in a flattened array, as one index for each axis."""
    shape = as_shape(shape)
    table = _unravel(operand(indices), shape=shape, order=order)
    return tuple(table[..., axis] for axis in range(len(shape)))


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Array:
    """One index for each axis, as positions in the flattened array."""
    mode = mode if isinstance(mode, str) else tuple(mode)
    return _ravel_index(*multi_index, dims=as_shape(dims), mode=mode, order=order)
