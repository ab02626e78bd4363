"""Random draws as ops.

Only one op has state: `new_key` reserves the next places in a numbered stream. Every draw is a pure
function of its key, so keeping the key is enough to repeat the draw.
"""

import functools
import hashlib
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import Call, all_batched, with_rank
from gradtape.ops.dispatch import primitive
from gradtape.ops.listeners import OPEN, current
from gradtape.ops.op import OPS, Array, Op, Shape
from gradtape.ops.tensor import PYTHON_NUMBERS, wrap

Key = Sequence[int]  # a place, and three words from the seed
Draw = Callable[..., Array]

DRAWS: dict[Op, Draw] = {}  # for each op, `draw(key, *parameters, size, **attrs)`
_FEW = 512  # draws, which take less time than seeding a generator
_MANY = 4096  # draws, from which a few passes over whole arrays beat NumPy's loop
_BLOCK = 4096  # places whose draws are made together, to be handed out a few at a time
_CACHED = 2**15  # pairs of draws that stay in the cache from one pass to the next
_NARROW = 2**20  # bounds between which a float64 chooses evenly, to one part in 2**32
_DOUBLE = np.dtype(np.float64)
_NUMBERS = frozenset(PYTHON_NUMBERS)


class _Stream:
    """The key of the next draw, which all threads share."""

    key: Key

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taker = 0  # the thread that drew last
        self._turns = 0  # how often that has changed

    def take(self, places: int) -> Key:
        """The key of so many places, which nobody else will get."""
        with self._lock:
            if self._taker != threading.get_ident():
                self._taker, self._turns = threading.get_ident(), self._turns + 1
            place, a, b, c = key = self.key
            self.key = (place + places) % 2**64, a, b, c
        return key

    def mark(self) -> tuple[int, Key]:
        """A position to which this thread can `rewind`."""
        turns = self._turns + (self._taker != threading.get_ident())
        return turns, self.take(0)

    def rewind(self, mark: tuple[int, Key]) -> None:
        """Take back this thread's draws, unless that would hand out another thread's again."""
        with self._lock:
            if self._turns == mark[0]:
                self.key = mark[1]


stream = _Stream()


def seed(value: Any = None) -> None:
    """Restart the stream of random numbers, from an integer or, by default, unpredictably."""
    state = np.random.PCG64(value).state["state"]
    stream.key = (*divmod(state["state"], 2**64), *divmod(state["inc"], 2**64))


def get_state() -> np.ndarray[Any, Any]:
    """The position in the stream of random numbers, as four unsigned integers."""
    return np.array(stream.key, np.uint64)


def set_state(state: Any) -> None:
    """Go back to a position that `get_state` gave."""
    words = np.asarray(state, np.uint64)
    if words.shape != (4,):
        raise ValueError(f"set_state got shape {words.shape}. Pass what get_state returned.")
    stream.key = tuple(words.tolist())


seed()


def _new_keys(places: int, batch: Shape) -> Array:
    count = math.prod(batch)
    keys = np.array(stream.take(places * count), np.uint64)
    if batch:
        keys = keys[None].repeat(count, 0)
        keys[:, 0] += np.arange(count, dtype=np.uint64) * places
    return keys.reshape(*batch, 4)


new_key = primitive(
    "NewKey",
    _new_keys,
    differentiable=False,
    stateful=True,
    batch=lambda call, size, places, batch: call(places=places, batch=(size, *batch)),
    shape=lambda places, batch: (*batch, 4),
)


def _draw_op(name: str, draw: Draw, arity: int | None = 1) -> Draw:
    """Define the op that runs `draw`, and return a function that calls it with a new key."""

    def kernel(keys: Array, *parameters: Array, size: Shape, **attrs: Any) -> Array:
        # Under `vmap` each example has a key, but one call makes the draws of them all.
        first = keys.reshape(-1)[:4].tolist() or [0] * 4
        return draw(first, *parameters, size=keys.shape[:-1] + size, **attrs)

    call = primitive(
        name,
        kernel,
        arity=arity,
        differentiable=False,
        batch=_batch_draw,
        shape=lambda keys, *_, size, **__: keys[:-1] + size,
    )
    DRAWS[OPS[name]] = draw

    def with_new_key(*parameters: Array, size: Shape, **attrs: Any) -> Array:
        count = math.prod(size)
        places = count if 0 < count <= _FEW else 1  # a larger draw seeds a generator of its own
        if _key_is_unwanted() and (not parameters or _NUMBERS.issuperset(map(type, parameters))):
            return wrap(draw(stream.take(places), *parameters, size=size, **attrs))
        return call(new_key(places=places, batch=()), *parameters, size=size, **attrs)

    return with_new_key


def _key_is_unwanted() -> bool:
    """Whether only tapes listen, to which a draw is a constant like any other."""
    stack = current()
    for listener in stack.listeners:
        if not listener.differentiates:
            return False
    return stack.quick == len(OPEN) and not stack.plain


def _batch_draw(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Any:
    keys = all_batched(inputs, is_batched)[0]
    rank = keys.ndim - 2 + len(attrs["size"])  # of one example's draws
    parameters = zip(inputs[1:], is_batched[1:], strict=True)
    return call(keys, *[with_rank(x, rank) if b else x for x, b in parameters], **attrs)


class _Scratch(threading.local):
    """One generator for each thread, since making one takes longer than a draw."""

    generator: Any = None

    def seeded(self, *facts: Any) -> Any:
        """The generator, in a state that is a hash of some numbers and strings."""
        generator = self.generator = self.generator or np.random.Generator(np.random.SFC64(0))
        digest = hashlib.blake2s(repr(facts).encode()).digest()
        generator.bit_generator.state = {
            "bit_generator": "SFC64",
            "state": {"state": np.frombuffer(digest, "<u8")},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return generator


_scratch = _Scratch()


def _floats(law: Draw, key: Key, size: Shape, dtype: Any) -> Array:
    """Runs `law(generator, size, dtype)`; or for a few draws, reads their places in a block."""
    place, a, b, c = key
    count, start = math.prod(size), place % _BLOCK
    if count > _FEW or start + count > _BLOCK:
        return law(_scratch.seeded(*key), size, dtype)
    return _block(law, dtype, place - start, a, b, c)[start : start + count].reshape(size).copy()


@functools.lru_cache(maxsize=8)
def _block(law: Draw, dtype: Any, *key: int) -> Array:
    # The blocks of other laws and dtypes serve the places in between, so they must be unrelated.
    return law(_scratch.seeded(*key, law.__name__, dtype.char), (_BLOCK,), dtype)


def _standard_normal(generator: Any, size: Shape, dtype: Any) -> Array:
    count = math.prod(size)
    if count < _MANY or dtype != np.float32:
        return generator.standard_normal(size, dtype)
    draws = buffers.empty((2, (count + 1) // 2), dtype)
    for start in range(0, draws.shape[1], _CACHED):
        _fill_with_normals(draws[:, start : start + _CACHED], generator)
    return draws.reshape(-1)[:count].reshape(size)


def _fill_with_normals(pairs: Array, generator: Any) -> None:
    """Box and Muller's way: a random radius and angle give two draws, of up to 6.6 deviations.

    NumPy has vector code for these functions in float32 alone.
    """
    share, angle = pairs
    pairs[...] = generator.bit_generator.random_raw(len(share)).view(np.int32).reshape(2, -1)
    np.abs(share, out=share)
    share += 0.5
    share *= 2.0**-31
    angle *= 2 * math.pi / 2**32
    radius = np.log(share)
    radius *= -2
    np.sqrt(radius, out=radius)
    np.cos(angle, out=share)
    np.sin(angle, out=angle)
    pairs *= radius


_normal = functools.partial(_floats, _standard_normal)
_uniform = functools.partial(_floats, np.random.Generator.random)


def _bernoulli(key: Key, p: float, size: Shape) -> Array:
    count = math.prod(size)
    if count < _MANY or not 0 <= p < 1:
        return _uniform(key, size, _DOUBLE) < p
    # The first byte of a uniform draw settles its comparison with p, except one time in 256.
    generator, (byte, rest) = _scratch.seeded(*key), divmod(256 * p, 1)
    firsts = generator.bit_generator.random_raw(count // 8 + 1).view(np.uint8)[:count]
    draws = np.equal(firsts, int(byte), out=buffers.empty((count,), bool))
    (ties,) = draws.nonzero()
    np.less(firsts, int(byte), out=draws)
    draws[ties] = generator.random(len(ties)) < rest
    return draws.reshape(size)


def _integers(key: Key, low: Array, high: Array, size: Shape, dtype: Any, endpoint: bool) -> Array:
    is_plain = type(low) is int and type(high) is int and dtype == np.int64
    if is_plain and -_NARROW < low < high < _NARROW and math.prod(size) <= _FEW:
        draws = (_uniform(key, size, _DOUBLE) * float(high - low + endpoint)).astype(dtype)
        return draws + low if low else draws
    return _scratch.seeded(*key).integers(low, high, size, dtype, endpoint)


def _permutation(key: Key, size: Shape) -> Array:
    generator = _scratch.seeded(*key)
    if len(size) == 1:
        return generator.permutation(*size)
    return generator.permuted(np.tile(np.arange(size[-1]), (*size[:-1], 1)), axis=-1)


standard_normal = _draw_op("RandomNormal", _normal)
standard_uniform = _draw_op("RandomUniform", _uniform)
bernoulli = _draw_op("RandomBernoulli", _bernoulli, arity=None)
integers = _draw_op("RandomIntegers", _integers, arity=None)
permutation = _draw_op("RandomPermutation", _permutation)
