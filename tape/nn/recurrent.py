"""Layers that carry a state along a sequence."""

from typing import Any

import numpy as np

from gradtape.nn.initializers import glorot_uniform, orthogonal
from gradtape.nn.layers import Layer
from gradtape.ops.elementwise import where
from gradtape.ops.op import Array, Shape
from gradtape.ops.recurrent import blocks_of, lstm_cell
from gradtape.ops.softmax import real_floats, sigmoid
from gradtape.ops.values import as_tensor, operand


class Recurrent(Layer):
    """The loop over time. A subclass writes one `step`."""

    gates: int  # blocks of columns in each kernel
    parts: int  # arrays in the state, of which the first is the output

    def __init__(self, in_size: int, size: int, *, dtype: Any = np.float32) -> None:
        super().__init__(dtype)
        self.size, width = size, self.gates * size
        self.kernel = self._weights("kernel", glorot_uniform, in_size, width)
        self.recurrent_kernel = self._weights("recurrent_kernel", orthogonal, size, width)
        self.bias = self._weights("bias", np.zeros, width)

    def step(self, drive: Array, *state: Array) -> tuple[Array, ...]:
        """The next state, given `x @ kernel + bias` for one time."""
        raise NotImplementedError

    def forward(self, x: Array, state: Any = None, mask: Array = None) -> tuple[Array, Any]:
        """Run over `x` of shape (batch, time, in_size). Returns all outputs and the last state.

        The state starts as zeros, unless given. Where a `mask` of shape (batch, time) is false,
        the step is skipped: the state stays, and the output is zero.
        """
        x = self._input(x, len(self.kernel))
        mask = mask if mask is None else operand(mask)
        if x.ndim < 2 or x.shape[-2] == 0 or not (mask is None or mask.shape == x.shape[:-1]):
            masked = "" if mask is None else f" and a mask of shape {mask.shape}"
            raise ValueError(
                f"{type(self).__name__} got x of shape {x.shape}{masked}. Give (batch, time, "
                "features) with at least one time, and (batch, time) for a mask."
            )
        parts = self._first_state(state, (*x.shape[:-2], self.size))
        x = x if mask is None else where(mask[..., None], x, 0)  # padding may hold anything
        # One large product, rather than one for each time.
        drives = np.moveaxis(real_floats(x, type(self).__name__), -2, 0) @ self.kernel + self.bias
        outputs = []
        for time in range(x.shape[-2]):
            new = self.step(drives[time], *parts)
            if mask is not None:
                new = tuple(
                    [where(mask[..., time, None], *pair) for pair in zip(new, parts, strict=True)]
                )
            parts = new
            outputs.append(parts[0])
        y = np.stack(outputs, -2)
        y = y if mask is None else where(mask[..., None], y, 0)
        return y, parts if self.parts > 1 else parts[0]

    def _first_state(self, state: Any, shape: Shape) -> tuple[Array, ...]:
        if state is None:
            return (as_tensor(np.zeros(shape, self.dtype)),) * self.parts
        parts = state if self.parts > 1 and isinstance(state, tuple | list) else [state]
        if (shapes := [np.shape(part) for part in parts]) != [shape] * self.parts:
            raise ValueError(
                f"{type(self).__name__} got a state with the shapes {shapes}. It needs "
                f"{[shape] * self.parts}, as an earlier call returns."
            )
        return tuple([as_tensor(self._input(part, self.size)) for part in parts])


class LSTM(Recurrent):
    """Long short-term memory. Its state is the pair (output, memory).

    The kernels' columns are the input gate, forget gate, candidate and output gate, in turn.
    """

    gates, parts = 4, 2

    def __init__(self, in_size: int, size: int, *, dtype: Any = np.float32) -> None:
        super().__init__(in_size, size, dtype=dtype)
        self.bias.assign(np.repeat([0, 1, 0, 0], size))  # start by remembering

    def step(self, drive: Array, *state: Array) -> tuple[Array, ...]:
        output, memory = state
        return lstm_cell(drive + output @ self.recurrent_kernel, memory)  # type: ignore[no-any-return]


class GRU(Recurrent):
    """A gated recurrent unit. Its state is its last output.

    The kernels' columns are the reset gate, update gate and candidate, in turn. The reset gate
    acts after the recurrent product.
    """

    gates, parts = 3, 1

    def __init__(self, in_size: int, size: int, *, dtype: Any = np.float32) -> None:
        super().__init__(in_size, size, dtype=dtype)
        self.recurrent_bias = self._weights("recurrent_bias", np.zeros, 3 * size)

    def step(self, drive: Array, *state: Array) -> tuple[Array, ...]:
        (output,) = state
        echo, split = output @ self.recurrent_kernel + self.recurrent_bias, 2 * self.size
        reset, keep = blocks_of(sigmoid(drive[..., :split] + echo[..., :split]), self.size)
        candidate = np.tanh(drive[..., split:] + reset * echo[..., split:])
        return (candidate + keep * (output - candidate),)
