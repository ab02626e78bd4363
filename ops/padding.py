"""`np.pad`: one axis at a time, make the two margins and join them on."""

from typing import Any

import numpy as np

from gradtape.ops.elementwise import where
from gradtape.ops.indexing import Piece, along, scatter
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype
from gradtape.ops.overrides import Unsupported, implements
from gradtape.ops.shapes import broadcast, broadcast_to, concatenate, on_axis, with_length
from gradtape.ops.values import operand

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# Each mode's one keyword and its default.
_KEYWORDS: dict[str, dict[str, Any]] = {
    "constant": {"constant_values": 0},
    "linear_ramp": {"end_values": 0},
    **{mode: {} for mode in ("edge", "empty", "wrap")},
    **{mode: {"reflect_type": "even"} for mode in ("reflect", "symmetric")},
    **{mode: {"stat_length": None} for mode in _STATISTICS},
}


@implements(np.pad)
def pad(array: Array, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    """Extend the axes at both ends, in any of NumPy's named modes."""
    if callable(mode):
        raise Unsupported("a padding function, which writes in place")
    if mode not in _KEYWORDS or kwargs.keys() - _KEYWORDS[mode].keys():
        raise ValueError(
            f"pad got mode={mode!r} and the keywords {sorted(kwargs)}. The modes, with their "
            f"keywords, are { {name: list(keywords) for name, keywords in _KEYWORDS.items()} }."
        )
    x = operand(array)
    widths = _widths(pad_width, x.ndim)
    setting = next(iter({**_KEYWORDS[mode], **kwargs}.values()), 0)
    if mode in ("constant", "empty") and type(setting) in (int, float) and setting == 0:
        inside = [
            slice(low, low + length) for (low, _), length in zip(widths, x.shape, strict=True)
        ]
        padded = [sum(pair) + length for pair, length in zip(widths, x.shape, strict=True)]
        return scatter([Piece(x, tuple(inside), ())], tuple(padded))

    is_table = not (setting is None or isinstance(setting, str) or type(setting) in (int, float))
    for axis, pair in enumerate(widths):
        if not any(pair):
            continue
        if x.shape[axis] == 0 and mode != "constant":
            raise ValueError(f"pad cannot extend the empty axis {axis} in the mode {mode!r}.")
        margins: tuple[list[Array], ...] = [], []  # before and after; none if its width is 0
        for side, width in enumerate(pair):
            if width:
                own = broadcast_to(setting, (x.ndim, 2))[axis, side] if is_table else setting
                part = in_dtype(operand(_margin(x, axis, side, width, mode, own)), x.dtype)
                shape = with_length(x.shape, axis, width)
                margins[side].append(part if part.shape == shape else broadcast(part, shape=shape))
        x = concatenate([*margins[0], x, *margins[1]], axis)
    return x


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    """How much to add before and after each axis."""
    if isinstance(pad_width, dict):
        by_axis, pad_width = pad_width, [(0, 0)] * ndim
        for axis, width in by_axis.items():
            pad_width[axis] = np.broadcast_to(width, 2)
    widths = np.asarray(pad_width)
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad got the widths {pad_width}. They must be integers.")
    if min(widths.flat, default=0) < 0:
        raise ValueError(f"pad got the widths {pad_width}. To shorten an axis, slice it.")
    return np.full((ndim, 2), widths).tolist()  # type: ignore[no-any-return]


def _margin(x: Array, axis: int, side: int, width: int, mode: str, setting: Any) -> Array:
    """What goes before (side 0) or after (side 1) an axis, perhaps still to be broadcast."""
    length = x.shape[axis]
    if mode == "constant":
        return setting
    if mode in _STATISTICS:
        count = length if setting is None else round(operand(setting).item())
        if count < 0:
            raise ValueError(f"pad got the stat_length {count}. It may not be negative.")
        window = slice(max(length - count, 0), None) if side else slice(count)
        value = _STATISTICS[mode](along(x, axis, window), axis, keepdims=True)
        return np.rint(value) if x.dtype.kind in "iu" and value.dtype.kind == "f" else value

    edge = along(x, axis, slice(-1, None) if side else slice(1))
    if mode == "edge" or (length == 1 and mode != "linear_ramp"):
        return edge
    if mode == "linear_ramp":
        ramp = np.linspace(
            operand(setting), np.squeeze(edge, axis), width, False, dtype=x.dtype, axis=axis
        )
        return np.flip(ramp, axis) if side else ramp
    places = np.arange(length, length + width) if side else np.arange(-width, 0)
    if mode == "wrap":
        return along(x, axis, places % length)
    return _reflection(x, axis, places, int(mode == "symmetric"), setting == "odd")


def _reflection(x: Array, axis: int, places: Array, repeats_edge: int, odd: bool) -> Array:
    """The values at places outside an axis, between two mirrors that face each other."""
    length = x.shape[axis]
    period = 2 * (length - 1 + repeats_edge)
    laps, phase = np.divmod(places, period)
    mirrored = phase >= length
    values = along(x, axis, np.where(mirrored, period - repeats_edge - phase, phase))
    if not odd:
        return values
    # An odd mirror also turns the values over, about the value at its edge.
    laps, mirrored = (on_axis(each, axis, x.ndim) for each in (laps, mirrored))
    values = where(mirrored, -values, values)
    for turns, edge in ((-laps, slice(1)), (laps + mirrored, slice(-1, None))):
        values = values + where(turns != 0, along(x, axis, edge), 0) * (2 * turns).astype(x.dtype)
    return values
