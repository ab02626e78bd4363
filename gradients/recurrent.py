"""The rule for the gates of an LSTM."""

import numpy as np

from gradtape.gradients.registry import builtin_rule
from gradtape.ops.elementwise import sech_squared
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.recurrent import blocks_of
from gradtape.ops.softmax import sigmoid, sigmoid_slope


@builtin_rule("LSTMCell", saves="all", discards=False)
def lstm_cell_gradient(op: ForwardOperation, by_output: Array, by_memory: Array) -> list[Array]:
    (gates, before), after = op.inputs, op.outputs[1]
    write, keep, candidate, read = blocks_of(gates, before.shape[-1])
    # output = sigmoid(read) * tanh(after)
    by_read = by_output * np.tanh(after) * sigmoid_slope(read)
    by_after = by_memory + by_output * sigmoid(read) * sech_squared(after)
    # after = sigmoid(keep) * before + sigmoid(write) * tanh(candidate)
    by_write = by_after * np.tanh(candidate) * sigmoid_slope(write)
    by_keep = by_after * before * sigmoid_slope(keep)
    by_candidate = by_after * sigmoid(write) * sech_squared(candidate)
    by_gates = np.concatenate([by_write, by_keep, by_candidate, by_read], -1)
    return [by_gates, by_after * sigmoid(keep) if op.needs[1] else None]
