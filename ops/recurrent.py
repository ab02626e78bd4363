"""The gates of an LSTM as one op. Written out they are a dozen small ops for each time."""

import numpy as np

from gradtape.ops.batching import all_examples
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, accepts_all
from gradtape.ops.softmax import sigmoid_kernel


def blocks_of(x: Array, size: int) -> list[Array]:
    """The last axis, cut into parts of one size."""
    return [x[..., start : start + size] for start in range(0, x.shape[-1], size)]


def _lstm_cell(gates: Array, memory: Array) -> tuple[Array, Array]:
    size = memory.shape[-1]
    if type(gates) is np.ndarray:  # NumPy is quicker with one call, though a part goes unused
        write, keep, _, read = blocks_of(sigmoid_kernel(gates), size)
    else:
        write, keep, _, read = map(sigmoid_kernel, blocks_of(gates, size))
    memory = keep * memory + write * np.tanh(gates[..., 2 * size : 3 * size])
    return read * np.tanh(memory), memory


# Gives the next output and memory, from the four gates' logits side by side and the last memory.
lstm_cell = primitive(
    "LSTMCell",
    _lstm_cell,
    check=accepts_all,
    batch=all_examples,
    shape=lambda gates, memory: [memory, memory],
)
