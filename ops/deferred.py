"""`Deferred`: the result of an op that a hot loop has put off, to run with the backward pass."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradtape.ops.listeners import OPEN, Exit, current
from gradtape.ops.op import Shape
from gradtape.ops.tensor import Tensor, next_id, read_only, wrap

# For each `with` statement, the one deferral that may still have ops to run.
PENDING: dict[int, weakref.ref[Any]] = {}


class Place:
    """One result in a sequence of ops that recurs. Its shape and dtype are the same every time."""

    __slots__ = ("dtype", "is_fixed", "ndim", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], is_fixed: bool) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        self.is_fixed = is_fixed  # whether its value is too


class Deferred(Tensor):
    """A tensor that knows only its shape and dtype so far.

    Asking for its value computes it, and asking for its id turns it into a plain `Tensor` too. So
    code that has never heard of this class is still right.
    """

    __slots__ = ()
    # No tape waits for its death. This does nothing, in less time than a method would.
    __del__ = tuple  # type: ignore[assignment]

    @property
    def shape(self) -> Shape:
        return self._place.shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._place.dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return self._place.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        return self._place.size  # type: ignore[no-any-return]

    @property
    def _value(self) -> Any:
        value = _foreseen(self) if _goes_unheard("explicit") else None
        return _computed(self)._value if value is None else value

    @property
    def id(self) -> int:  # type: ignore[override]
        return _computed(self).id

    def _read(self) -> Tensor:
        return _computed(self)

    def _exit(self, call: str, how: Exit) -> Any:
        value = _foreseen(self) if _goes_unheard(how) else None
        return Tensor._exit(self, call, how) if value is None else read_only(np.asarray(value))

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        value = _foreseen(self) if _goes_unheard("text") else None
        return repr(_computed(self) if value is None else wrap(value))

    # The slots that the properties hide.
    _final_value: Any = Tensor._value  # type: ignore[misc]
    _final_id: Any = Tensor.id  # type: ignore[misc]

    def become(self, value: Any, tensor_id: int, twin: Tensor | None = None) -> None:
        """Turn into a plain tensor. If tapes have recorded a `twin`, it lives as long as this."""
        self._final_value, self._final_id, self._tapes = value, tensor_id, ()
        kept = self._place if twin is None else twin  # another thread may be reading the shape
        self._place, self.__class__, self._deferral = kept, Tensor, None  # type: ignore[assignment]


def _computed(tensor: Tensor) -> Tensor:
    deferral = tensor._deferral
    return deferral.computed(tensor) if deferral else tensor


def _foreseen(tensor: Tensor) -> Any:
    deferral = tensor._deferral
    return deferral.foreseen(tensor) if deferral else None


def _goes_unheard(how: Exit) -> bool:
    """Whether no listener cares for such a look at a value. Tapes ignore text and conditions."""
    stack = current()
    return not (OPEN or stack.listeners) or (bool(stack.deferral) and how in ("text", "branch"))


def catch_up_everywhere() -> None:
    """Run all the ops that were put off, also those of tapes that are closed by now."""
    for ref in list(PENDING.values()):
        if deferral := ref():
            deferral.catch_up()


def boundary_id() -> int:
    """A number between the ids of the tensors so far, deferred ones too, and those to come."""
    catch_up_everywhere()
    return next_id()


# The types of a tensor that is no variable and no Python number.
PLAIN_TENSORS = (Tensor, Deferred)
