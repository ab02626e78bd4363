"""Convolution and pooling. Channels come last: images are (batch, height, width, channels)."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops.convolution import Padding, convolve, convolve_to_input, output_size
from gradtape.ops.elementwise import divide
from gradtape.ops.indexing import Updates
from gradtape.ops.op import Array, Shape
from gradtape.ops.pooling import tile_max
from gradtape.ops.softmax import as_float, real_floats
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import as_tensor


def as_sizes(value: Any, name: str, call: str, rank: int = 2) -> Shape:
    """One positive integer for each spatial axis, from that or from one for all."""
    sizes = tuple(map(operator.index, value if np.ndim(value) else [value] * rank))
    if len(sizes) != rank or min(sizes) < 1:
        raise ValueError(f"{call} got {name}={value}. Give a positive integer, or {rank} of them.")
    return sizes


def _as_padding(
    padding: Any, size: Shape, window: Shape, stride: Shape, dilation: Shape, call: str
) -> Padding:
    """The zeros before and after each spatial axis."""
    if isinstance(padding, str) and padding.lower() == "same":
        axes = zip(size, window, stride, dilation, strict=True)
        totals = [max(gap * (k - 1) - (n - 1) % step, 0) for n, k, step, gap in axes]
        return tuple([(total // 2, total - total // 2) for total in totals])
    if isinstance(padding, str) and padding.lower() == "valid":
        return ((0, 0),) * len(size)
    entries = padding if isinstance(padding, tuple | list) else [padding] * len(size)
    pairs = [each if isinstance(each, tuple | list) else (each, each) for each in entries]
    if len(pairs) != len(size) or not all(
        len(pair) == 2 and all(isinstance(n, int | np.integer) and n >= 0 for n in pair)
        for pair in pairs
    ):
        raise ValueError(
            f'{call} got padding={padding!r}. Give "valid", "same", a number of zeros, or for each '
            "spatial axis a number or a pair (before, after)."
        )
    return tuple([(int(before), int(after)) for before, after in pairs])


def _geometry(
    size: Shape, window: Shape, stride: Any, padding: Any, dilation: Any, call: str
) -> dict[str, Any]:
    stride = as_sizes(stride, "stride", call, len(size))
    dilation = as_sizes(dilation, "dilation", call, len(size))
    padding = _as_padding(padding, size, window, stride, dilation, call)
    if min(*window, *size, *output_size(size, window, stride, padding, dilation)) < 1:
        raise ValueError(
            f"{call} got a window of {window} with dilation {dilation}, which does not fit in "
            f'{size} with padding {padding}. Channels go last; padding="same" always fits.'
        )
    return {"stride": stride, "padding": padding, "dilation": dilation}


def _operands(
    x: Array, kernel: Array, groups: int, call: str, rank: int = 2, transposed: bool = False
) -> tuple[Array, Array]:
    x = as_float(x)
    if not (isinstance(kernel, Tensor) and kernel.dtype.kind == "f"):
        kernel = as_float(kernel)  # a variable is left for the op to read, which saves a record
    (groups,) = as_sizes(groups, "groups", call, 1)
    if (
        not x.ndim == kernel.ndim == rank + 2
        or x.shape[-1] != (kernel.shape[-1] if transposed else kernel.shape[-2] * groups)
        or kernel.shape[-1] % groups
    ):
        space = "height, width" if rank == 2 else "length"
        layout = "outputs / groups, channels" if transposed else "channels / groups, outputs"
        raise ValueError(
            f"{call} got x of shape {x.shape} and a kernel of shape {kernel.shape}, with "
            f"groups={groups}. Give (batch, {space}, channels) and ({space}, {layout}), whose last "
            "axis is a multiple of groups."
        )
    return x, kernel


def conv2d(
    x: Array,
    kernel: Array,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """Slide a kernel of shape (height, width, channels / groups, outputs) over images.

    `padding` is "valid" (none), "same" (the size becomes ceil(size / stride)), a number of zeros,
    or for each axis a number or a pair (before, after). The kernel is not flipped.
    """
    x, kernel = _operands(x, kernel, groups, "conv2d")
    geometry = _geometry(x.shape[1:3], kernel.shape[:2], stride, padding, dilation, "conv2d")
    return convolve(x, kernel, **geometry, groups=int(groups))


def conv1d(
    x: Array,
    kernel: Array,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """`conv2d` for (batch, length, channels) and (length, channels / groups, outputs).

    With `padding="causal"`, no output reads a later input.
    """
    x, kernel = _operands(x, kernel, groups, "conv1d", rank=1)
    if isinstance(padding, str) and padding == "causal":
        padding = [(as_sizes(dilation, "dilation", "conv1d", 1)[0] * (len(kernel) - 1), 0)]
    along = _geometry(x.shape[1:2], kernel.shape[:1], stride, padding, dilation, "conv1d")
    across = {"stride": 1, "padding": (0, 0), "dilation": 1}
    geometry = {name: (across[name], *along[name]) for name in along}
    return convolve(x[:, None], kernel[None], **geometry, groups=int(groups))[:, 0]


def conv2d_transpose(
    x: Array,
    kernel: Array,
    stride: Any = 1,
    padding: Any = "valid",
    dilation: Any = 1,
    groups: int = 1,
    size: Any = None,
) -> Array:
    """The transpose of `conv2d` with the same arguments, which makes images larger.

    So the kernel is (height, width, outputs / groups, channels). The result's `size` is by
    default `stride` times that of `x` for "same", and otherwise the least that is possible.
    """
    call = "conv2d_transpose"
    x, kernel = _operands(x, kernel, groups, call, transposed=True)
    small, window = x.shape[1:3], kernel.shape[:2]
    stride, dilation = as_sizes(stride, "stride", call), as_sizes(dilation, "dilation", call)
    if size is None and isinstance(padding, str) and padding.lower() == "same":
        size = [n * step for n, step in zip(small, stride, strict=True)]
    elif size is None:
        pads = _as_padding(padding, small, window, stride, dilation, call)
        axes = zip(small, window, stride, pads, dilation, strict=True)
        size = [(n - 1) * step + gap * (k - 1) + 1 - sum(pad) for n, k, step, pad, gap in axes]
    size = as_sizes(size, "size", call)
    geometry = _geometry(size, window, stride, padding, dilation, call)
    if (shrunk := output_size(size, window, **geometry)) != small:
        raise ValueError(
            f"{call} got size={size}, which conv2d would turn into {shrunk}, but x has the size "
            f"{small}. Leave size out, or choose one that conv2d turns into {small}."
        )
    shape = (len(x), *size, kernel.shape[2] * int(groups))
    return convolve_to_input(x, kernel, shape=shape, **geometry, groups=int(groups))


def _pool(
    reduce: Callable[..., Any],
    fill: float,
    x: Array,
    size: Any,
    stride: Any,
    padding: Any,
    call: str,
) -> Array:
    if x.ndim != 4:
        raise ValueError(f"{call} got shape {x.shape}. Give (batch, height, width, channels).")
    batch, height, width, channels = x.shape
    size = as_sizes(size, "size", call)
    geometry = _geometry(
        (height, width), size, size if stride is None else stride, padding, 1, call
    )
    rows, columns = output_size((height, width), size, **geometry)
    (down, across), ((top, bottom), (left, right)) = geometry["stride"], geometry["padding"]
    if max(top, bottom) >= size[0] or max(left, right) >= size[1]:
        raise ValueError(f"{call} got padding={padding}. It must be less than the size, {size}.")
    if top or bottom or left or right:
        shape = (batch, top + height + bottom, left + width + right, channels)
        canvas = np.broadcast_to(x.dtype.type(fill), shape)
        x = Updates(canvas, np.s_[:, top : top + height, left : left + width]).set(x)

    if (down, across) == size:  # the windows tile the image, so a reshape lines them up
        if x.shape[1:3] != (rows * down, columns * across):
            x = x[:, : rows * down, : columns * across]
        tiles = x.reshape(batch, rows, down, columns, across, channels)
        return tile_max(tiles) if reduce is np.max else reduce(tiles, (2, 4))
    shifted = [
        x[:, i : i + rows * down : down, j : j + columns * across : across]
        for i, j in np.ndindex(size)
    ]
    return reduce(np.stack(shifted), 0)


def max_pool2d(x: Array, size: Any, stride: Any = None, padding: Any = "valid") -> Array:
    """The largest value in each window. `stride` defaults to `size`. Ties share the gradient."""
    x = as_tensor(real_floats(x, "max_pool2d"))
    return _pool(np.max, -np.inf, x, size, stride, padding, "max_pool2d")


def avg_pool2d(x: Array, size: Any, stride: Any = None, padding: Any = "valid") -> Array:
    """The mean of each window. `stride` defaults to `size`. Padding is not counted."""
    x = as_tensor(as_float(x))
    means = _pool(np.mean, 0, x, size, stride, padding, "avg_pool2d")
    if isinstance(padding, str) and padding.lower() == "valid":
        return means
    image = as_tensor(np.ones((1, *x.shape[1:3], 1), x.dtype))
    return divide(means, _pool(np.mean, 0, image, size, stride, padding, "avg_pool2d"))
