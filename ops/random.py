"""Random draws as ops.

Only one op has state: `new_key` takes a key from the shared generator. Every draw is a pure
function of its key, so keeping the key is enough to repeat the draw.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops.batching import Call, all_batched, with_rank
from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array, Shape

_keys = np.random.PCG64()
_scratch = threading.local()  # one generator for each thread: making one takes longer than a draw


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


def _draw_op(name: str, draw: Callable[..., Any]) -> Callable[..., Any]:
    """Define the op that runs `draw(generator, *parameters, size, **attrs)` once for each key."""

    def kernel(keys: Array, *parameters: Array, size: Shape, **attrs: Any) -> Array:
        if not hasattr(_scratch, "generator"):
            _scratch.generator = np.random.default_rng(0)

        def one(key: Array, *parameters: Array) -> Array:
            _scratch.generator.bit_generator.state = _pcg_state(key.tolist())
            return draw(_scratch.generator, *parameters, size=size, **attrs)

        if keys.ndim == 1:
            return one(keys, *parameters)
        draws = np.empty(keys.shape[:-1] + size, attrs.get("dtype", np.int64))
        spread = [np.broadcast_to(x, draws.shape) if np.ndim(x) else x for x in parameters]
        for i in np.ndindex(keys.shape[:-1]):
            draws[i] = one(keys[i], *[x[i] if np.ndim(x) else x for x in spread])
        return draws

    return primitive(
        name,
        kernel,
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


standard_normal = _draw_op("RandomNormal", np.random.Generator.standard_normal)
standard_uniform = _draw_op("RandomUniform", np.random.Generator.random)
integers = _draw_op("RandomIntegers", np.random.Generator.integers)
permutation = _draw_op("RandomPermutation", lambda rng, size: rng.permutation(size[0]))
