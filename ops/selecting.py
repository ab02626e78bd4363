"""Picking elements by position or by condition."""

from typing import Any

import numpy as np

from gradtape.ops.checks import in_range
from gradtape.ops.elementwise import where
from gradtape.ops.indexing import Updates, along, flat_or_axis, get_item, index_along, take_index
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import implements, refuse
from gradtape.ops.rearranging import broadcast_arrays
from gradtape.ops.reductions import as_axes
from gradtape.ops.shapes import broadcast_to, ravel, stack
from gradtape.ops.values import cast, common_dtype, operand, weak_operand, zeros


def _by_mode(indices: Array, length: int, mode: str) -> Array:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"An index got mode={mode!r}. Use 'raise', 'wrap' or 'clip'.")
    indices = operand(indices)
    if indices.dtype.kind in "biu" or indices.size == 0:  # indexing explains any other dtype
        indices = in_dtype(indices, np.intp)
    if mode == "raise":
        return indices
    return indices % (length or 1) if mode == "wrap" else np.clip(indices, 0, length - 1)


@implements(np.take)
def take(
    a: Array, indices: Array, axis: int | None = None, out: None = None, mode: str = "raise"
) -> Array:
    """The slices at some positions along an axis, or elements of the flattened array."""
    refuse(out=out)
    a, axis = flat_or_axis(a, axis)
    return along(a, axis, _by_mode(indices, a.shape[axis], mode))


@implements(np.take_along_axis)
def take_along_axis(arr: Array, indices: Array, axis: int | None = -1) -> Array:
    """From each line along an axis, the elements that the matching line of indices names."""
    (arr, axis), indices = flat_or_axis(arr, axis), operand(indices)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis got {indices.dtype} indices. Pass integers.")
    if indices.ndim != arr.ndim:
        raise ValueError(
            f"take_along_axis got indices of shape {indices.shape} for an array of shape "
            f"{arr.shape}. Give them equally many axes."
        )
    return get_item(arr, *index_along(arr.shape, axis, indices))


@implements(np.compress)
def compress(condition: Array, a: Array, axis: int | None = None, out: None = None) -> Array:
    """The slices along an axis for which a vector of conditions holds."""
    refuse(out=out)
    condition = operand(condition)
    if condition.ndim != 1:
        raise ValueError(f"compress got a condition of shape {condition.shape}. Pass a vector.")
    return take(a, np.nonzero(condition)[0], axis)


@implements(np.extract)
def extract(condition: Array, arr: Array) -> Array:
    """The elements for which the condition holds, as a vector."""
    return compress(ravel(condition), arr)


@implements(np.choose)
def choose(a: Array, choices: Any, out: None = None, mode: str = "raise") -> Array:
    """At each position, the element of the choice whose number `a` gives there."""
    refuse(out=out)
    choices = list(map(weak_operand, choices))
    numbers = _by_mode(a, len(choices), mode)
    message = f"choose got the entry {{}}, outside 0 to {len(choices) - 1}. Mend it, or set mode=."
    numbers = in_range(numbers, low=0, high=len(choices) - 1, complaint=message)
    dtype = common_dtype(choices)
    numbers, *choices = broadcast_arrays(numbers, *choices)
    return take_along_axis(stack(choices, dtype=dtype), numbers[None], 0)[0]


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Array = 0) -> Array:
    """At each position, the choice of the first condition that holds, or else the default."""
    conditions, choices = list(map(operand, condlist)), list(map(weak_operand, choicelist))
    if not conditions or len(conditions) != len(choices):
        raise ValueError(
            f"select got {len(conditions)} conditions and {len(choices)} choices. Give one or "
            "more, with a choice for each condition."
        )
    if any(condition.dtype != bool for condition in conditions):
        raise TypeError("select got a condition that is not boolean. Compare it, as in c != 0.")
    result = cast(default, common_dtype([*choices, weak_operand(default)]))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(x: Array, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Array:
    """Apply each function, or constant, where its condition holds. Later conditions win."""
    x = operand(x)
    is_single = np.ndim(condlist) == 0 if not isinstance(condlist, list | tuple) else False
    if is_single or (x.ndim and np.ndim(condlist[0]) == 0):
        condlist = [condlist]
    conditions = [broadcast_to(cast(each, bool), x.shape) for each in condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(stack(conditions), 0))
    if len(funclist) != len(conditions):
        raise ValueError(
            f"piecewise got {len(conditions)} conditions and {len(funclist)} functions. Give one "
            "function for each condition, and at most one more for the rest."
        )
    flat, result = ravel(x), zeros((x.size,), x.dtype)
    for condition, piece in zip(conditions, funclist, strict=True):
        places = np.nonzero(ravel(condition))
        if places[0].size:  # a function sees only its own elements, so it need not suit the others
            values = piece(take_index(flat, places), *args, **kw) if callable(piece) else piece
            result = Updates(result, places).set(cast(values, x.dtype))
    return result.reshape(x.shape)


@implements(np.trim_zeros)
def trim_zeros(filt: Array, trim: str = "fb", axis: Any = None) -> Array:
    """Cut off the zeros at the front ("f"), at the back ("b") or at both."""
    filt, trim = operand(filt), trim.lower()
    if trim not in ("f", "b", "fb", "bf"):
        raise ValueError(f"trim_zeros got trim={trim!r}. Use 'f', 'b' or 'fb'.")
    present = filt != 0
    for each in as_axes(axis, filt.ndim):
        seen = np.cumsum(np.any(present, tuple([i for i in range(filt.ndim) if i != each])))
        front = seen > 0 if "f" in trim else True
        back = np.append(0, seen)[:-1] < seen[-1:] if "b" in trim else True
        filt = along(filt, each, front & back)
    return filt
