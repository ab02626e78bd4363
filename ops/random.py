"""Random draws as ops.

Only one op has state: `new_key` takes a key from the shared generator. Every draw is a pure
function of its key, so keeping the key is enough to repeat the draw.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import Call, all_batched, with_rank
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape

_keys = np.random.PCG64()
_MANY = 4096  # draws, from which a few passes over whole arrays beat NumPy's loop


class _Scratch(threading.local):
    """One generator for each thread, since making one takes longer than a draw."""

    generator: Any = None

    def at(self, key: Array) -> Any:
        """The generator, at the place that a key names."""
        generator = self.generator = self.generator or np.random.default_rng(0)
        generator.bit_generator.state = _pcg_state(key.tolist())
        return generator


_scratch = _Scratch()


def seed(value: Any = None) -> None:
    """Restart the stream of random numbers, from an integer or, by default, unpredictably."""
    _keys.state = np.random.PCG64(value).state


def get_state() -> np.ndarray[Any, Any]:
    """The position in the stream of random numbers, as four unsigned integers."""
    state = _keys.state["state"]
    return np.array([*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64)], np.uint64)


def set_state(state: Any) -> None:
    """Go back to a position that `get_state` gave."""
    words = np.asarray(state, np.uint64)
    if words.shape != (4,):
        raise ValueError(f"set_state got shape {words.shape}. Pass what get_state returned.")
    _keys.state = _pcg_state(words.tolist())


def _pcg_state(words: list[int]) -> Any:
    state = {"state": words[0] << 64 | words[1], "inc": words[2] << 64 | words[3] | 1}
    return {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}


new_key = primitive(
    "NewKey",
    lambda batch: _keys.random_raw((*batch, 4)),
    differentiable=False,
    stateful=True,
    batch=lambda call, size, batch: call(batch=(size, *batch)),
    shape=lambda batch: (*batch, 4),
)


def _draw_op(name: str, draw: Callable[..., Any], arity: int | None = 1) -> Callable[..., Any]:
    """Define the op that runs `draw(generator, *parameters, size, **attrs)`."""

    def kernel(keys: Array, *parameters: Array, size: Shape, **attrs: Any) -> Array:
        # Under `vmap` each example has a key, but one call makes the draws of them all.
        size = keys.shape[:-1] + size
        first = keys.reshape(-1)[:4] if keys.size else np.zeros(4, keys.dtype)
        return draw(_scratch.at(first), *parameters, size=size, **attrs)

    return primitive(
        name,
        kernel,
        arity=arity,
        differentiable=False,
        batch=_batch_draw,
        shape=lambda keys, *_, size, **__: keys[:-1] + size,
    )


def _batch_draw(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Any:
    keys = all_batched(inputs, is_batched)[0]
    rank = keys.ndim - 2 + len(attrs["size"])  # of one example's draws
    parameters = zip(inputs[1:], is_batched[1:], strict=True)
    return call(keys, *[with_rank(x, rank) if b else x for x, b in parameters], **attrs)


def _standard_normal(generator: Any, size: Shape, dtype: Any) -> Array:
    count = math.prod(size)
    if count < _MANY or dtype != np.float32:
        return generator.standard_normal(size, dtype)
    # Box and Muller's way: a random radius and angle give two draws. NumPy has vector code for
    # these functions in float32 alone. With 32 bits in the radius, draws reach 6.7 deviations.
    pairs = (count + 1) // 2
    draws = buffers.empty((2, pairs), dtype)
    draws[...] = generator.bit_generator.random_raw(pairs).view(np.uint32).reshape(2, pairs)
    share, angle = draws
    share += 0.5
    share *= 2.0**-32
    angle *= 2 * math.pi / 2**32
    radius = np.log(share)
    radius *= -2
    np.sqrt(radius, out=radius)
    np.cos(angle, out=draws[0])
    np.sin(angle, out=draws[1])
    draws *= radius
    return draws.reshape(-1)[:count].reshape(size)


def _permutation(generator: Any, size: Shape) -> Array:
    if len(size) == 1:
        return generator.permutation(*size)
    return generator.permuted(np.tile(np.arange(size[-1]), (*size[:-1], 1)), axis=-1)


standard_normal = _draw_op("RandomNormal", _standard_normal)
standard_uniform = _draw_op("RandomUniform", np.random.Generator.random)
integers = _draw_op("RandomIntegers", np.random.Generator.integers, arity=None)
permutation = _draw_op("RandomPermutation", _permutation)
