"""The common layers. Each converts its input to the dtype of its weights, float32 by default."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.nn.functions import attention, checked_indices, checked_rate, dropout, layer_norm
from gradtape.nn.images import as_sizes, conv2d, conv2d_transpose
from gradtape.nn.initializers import Initializer, glorot_uniform, small_normal
from gradtape.nn.module import Module
from gradtape.ops.indexing import take_index
from gradtape.ops.networks import running_moments, scale_and_shift
from gradtape.ops.op import Array, Shape
from gradtape.ops.tensor import is_trainable
from gradtape.ops.values import as_tensor, cast, operand
from gradtape.ops.variable import Variable

Activation = Callable[[Array], Array] | None


class Layer(Module):
    """What the layers with weights share."""

    def __init__(self, dtype: Any, activation: Activation = None) -> None:
        self.dtype, self.activation = np.dtype(dtype), activation
        if not is_trainable(self.dtype):
            raise TypeError(f"{type(self).__name__} got dtype={self.dtype}. Weights are floats.")
        if not (activation is None or callable(activation)):
            raise TypeError(
                f"{type(self).__name__} got activation={activation!r}. Give a function, such as "
                "gt.nn.relu, or None."
            )

    def _weights(self, name: str, initializer: Initializer, *shape: int) -> Array:
        if not all(isinstance(n, int | np.integer) and n > 0 for n in shape):
            raise ValueError(
                f"{type(self).__name__} would have a {name} of shape {shape}. Give its sizes as "
                "positive integers, that of the input first."
            )
        variable = Variable(initializer(shape), name=name, dtype=self.dtype)
        if variable.shape != shape:
            raise ValueError(f"An initializer gave shape {variable.shape} when asked for {shape}.")
        return variable

    def _input(self, x: Array, size: int) -> Array:
        x = operand(x)
        is_ready = x.dtype == self.dtype
        if x.shape[-1:] != (size,) or not (
            is_ready or np.can_cast(x.dtype, self.dtype, "same_kind")
        ):
            raise ValueError(
                f"{type(self).__name__} got {x.dtype} values of shape {x.shape}. It was made for "
                f"{self.dtype} values with a last axis of length {size}."
            )
        return x if is_ready else cast(x, self.dtype)

    def _output(self, y: Array, bias: Array) -> Array:
        y = y if bias is None else y + bias
        return y if self.activation is None else self.activation(y)


class Sequential(Module):
    """Layers or plain functions, applied in turn. Give them one by one, or in a list."""

    def __init__(self, *layers: Any) -> None:
        is_list = len(layers) == 1 and isinstance(layers[0], list | tuple)
        self.layers = list(layers[0] if is_list else layers)
        for layer in self.layers:
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"Sequential got {layer!r}. Give it layers or functions.")

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(self.layers[index]) if isinstance(index, slice) else self.layers[index]


class Dense(Layer):
    """`activation(x @ kernel + bias)`, on the last axis."""

    def __init__(
        self,
        in_size: int,
        out_size: int,
        activation: Activation = None,
        *,
        use_bias: bool = True,
        initializer: Initializer = glorot_uniform,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(dtype, activation)
        self.kernel = self._weights("kernel", initializer, in_size, out_size)
        self.bias = self._weights("bias", np.zeros, out_size) if use_bias else None

    def forward(self, x: Array) -> Array:
        return self._output(self._input(x, self.kernel.shape[0]) @ self.kernel, self.bias)


class Conv2D(Layer):
    """`activation(conv2d(x, kernel) + bias)`, for images with their channels last."""

    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        size: Any,
        stride: Any = 1,
        padding: Any = "valid",
        dilation: Any = 1,
        groups: int = 1,
        *,
        activation: Activation = None,
        use_bias: bool = True,
        initializer: Initializer = glorot_uniform,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(dtype, activation)
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name} got groups={groups} for {in_channels} and {out_channels} channels. It "
                "must divide both."
            )
        self.in_channels, self.groups = in_channels, groups
        self.stride, self.padding, self.dilation = stride, padding, dilation
        read, made = (
            (out_channels, in_channels) if self._transposed else (in_channels, out_channels)
        )
        window = as_sizes(size, "size", name)
        self.kernel = self._weights("kernel", initializer, *window, read // groups, made)
        self.bias = self._weights("bias", np.zeros, out_channels) if use_bias else None

    def forward(self, x: Array) -> Array:
        convolve = conv2d_transpose if self._transposed else conv2d
        x = self._input(x, self.in_channels)
        y = convolve(x, self.kernel, self.stride, self.padding, self.dilation, self.groups)
        return self._output(y, self.bias)


class Conv2DTranspose(Conv2D):
    """`Conv2D` with `conv2d_transpose`, in which a stride makes images larger."""

    _transposed = True


class Embedding(Layer):
    """A table of `count` vectors, looked up by integers. One that is out of range raises."""

    def __init__(
        self,
        count: int,
        size: int,
        *,
        initializer: Initializer = small_normal,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(dtype)
        self.table = self._weights("table", initializer, count, size)

    def forward(self, indices: Array) -> Array:
        return take_index(self.table, checked_indices(indices, self.table.shape[0], "Embedding"))


class LayerNorm(Layer):
    """`layer_norm` on the last axis, with a learned scale and bias."""

    def __init__(self, size: int, eps: float = 1e-5, *, dtype: Any = np.float32) -> None:
        super().__init__(dtype)
        self.eps = float(eps)
        self.scale = self._weights("scale", np.ones, size)
        self.bias = self._weights("bias", np.zeros, size)

    def forward(self, x: Array) -> Array:
        return layer_norm(self._input(x, self.scale.shape[0]), self.scale, self.bias, self.eps)


class BatchNorm(LayerNorm):
    """Normalises each channel (the last axis) over all other axes.

    In training it uses the batch's statistics, and moves its running ones towards them, keeping
    the share `decay`. In evaluation it uses the running ones.
    """

    def __init__(
        self, size: int, eps: float = 1e-5, *, decay: float = 0.9, dtype: Any = np.float32
    ) -> None:
        super().__init__(size, eps, dtype=dtype)
        if not 0 <= decay <= 1:
            raise ValueError(f"BatchNorm got decay={decay}. Give a share, from 0 to 1.")
        self.decay = float(decay)
        wide = np.promote_types(dtype, np.float32)
        self.running_mean = Variable(np.zeros(size, wide), False, "running_mean")
        self.running_variance = Variable(np.ones(size, wide), False, "running_variance")

    def forward(self, x: Array) -> Array:
        x = self._input(x, self.scale.shape[0])
        if not self.training:
            gain = self.scale / np.sqrt(self.running_variance + self.eps)
            y = scale_and_shift(x - self.running_mean, gain, self.bias)
            return self._input(y, self.scale.shape[0])
        axes = tuple(range(x.ndim - 1))
        self._track(x, axes)
        return layer_norm(x, self.scale, self.bias, self.eps, axes)

    def _track(self, x: Array, axes: Shape) -> None:
        count = math.prod(x.shape[:-1])
        if count < 2:
            raise ValueError(
                f"BatchNorm got shape {x.shape} in training, which is too few values for a "
                "variance. Use a larger batch, or call model.eval() first."
            )
        running = self.running_mean, self.running_variance
        moved = running_moments(x, *running, axis=axes, decay=float(self.decay))
        for old, new in zip(running, moved, strict=True):
            if isinstance(old, Variable):  # with_parameters may have put a value in its place
                old.assign(new)


class Dropout(Module):
    """`dropout` in training, and nothing in evaluation."""

    def __init__(self, rate: float) -> None:
        self.rate = checked_rate(rate, "Dropout")

    def forward(self, x: Array) -> Array:
        return dropout(x, self.rate, self.training)


class Flatten(Module):
    """Joins all axes but the first."""

    def forward(self, x: Array) -> Array:
        x = as_tensor(x)
        return x.reshape(len(x), math.prod(x.shape[1:]))


class MultiHeadAttention(Module):
    """Attention in several heads, with learned projections before and after."""

    def __init__(
        self, size: int, heads: int, dropout_rate: float = 0.0, *, dtype: Any = np.float32
    ) -> None:
        if heads < 1 or size % heads:
            raise ValueError(f"MultiHeadAttention got heads={heads}. It must divide size={size}.")
        self.heads, self.dropout_rate = heads, checked_rate(dropout_rate, "MultiHeadAttention")
        self.query, self.key, self.value, self.output = [
            Dense(size, size, dtype=dtype) for _ in range(4)
        ]

    def forward(
        self,
        x: Array,
        context: Array = None,
        *,
        mask: Array = None,
        key_mask: Array = None,
        causal: bool = False,
    ) -> Array:
        """Let `x`, of shape (batch, length, size), attend to `context`, or else to itself.

        `mask` is (queries, keys) or (batch, queries, keys); `key_mask`, for padding, is
        (batch, keys). Both are true where attention is allowed.
        """
        context = x if context is None else context
        q, k, v = self.query(x), self.key(context), self.value(context)
        if mask is not None and 2 < (mask := operand(mask)).ndim <= q.ndim:
            mask = mask[..., None, :, :]  # the same for every head
        if key_mask is not None:
            key_mask = operand(key_mask)[..., None, None, :]
            mask = key_mask if mask is None else mask * key_mask
        rate = self.dropout_rate if self.training else 0.0
        split = self._split
        heads = attention(split(q), split(k), split(v), mask, causal, dropout_rate=rate)
        return self.output(heads.swapaxes(-2, -3).reshape(q.shape))

    def _split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.heads, x.shape[-1] // self.heads).swapaxes(-2, -3)
