"""`Operands`: what some deferred calls read from outside, and how a script names it."""

from typing import Any

import numpy as np

from gradtape.ops.deferred import Place
from gradtape.ops.op import Array
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, wrap
from gradtape.saving import Copies, private_copy


class Operands:
    """The inputs so far. A script knows their types, shapes and dtypes, and never their values."""

    def __init__(self) -> None:
        self.inputs: list[Any] = []
        self.known: dict[int, int | Place] = {}  # by tensor id: a position in `inputs`, or a result
        self.last_read: dict[int, int] = {}  # by tensor id: the number of the step
        self.nbytes = 0
        self._copies: Copies = {}
        self._wrapped: dict[int, Tensor] = {}

    def describe(self, x: Array, step: int, is_setting: bool = False) -> Any:
        """A value as an operand of a call. If it is new, it is added to the inputs."""
        if type(x) is not Tensor:
            if isinstance(x, Tensor) and x.weak:
                x = x._value
            if type(x) in PYTHON_NUMBERS:
                self.inputs.append(x)
                may_vary = type(x) is float or (type(x) is int and abs(x) < 2**63)
                return type(x) if may_vary and not is_setting else repr(x)
            if not isinstance(x, Tensor):  # the caller may write to its array later
                copy = private_copy(np.asarray(x), self._copies)
                x = self._wrapped.setdefault(id(copy), wrap(copy))
        tensor_id, value = x.id, x._value
        self.last_read[tensor_id] = step
        if (found := self.known.get(tensor_id)) is not None:
            return found
        self.known[tensor_id] = len(self.inputs)
        self.inputs.append(x)
        self.nbytes += value.nbytes
        return value.shape, value.dtype

    def read_all(self, step: int) -> None:
        """Note a step that may read any of the inputs."""
        self.last_read = dict.fromkeys(self.last_read, step)

    def place_of(self, x: Tensor) -> Place | None:
        """Which result a tensor is, if it is one that has been computed."""
        found = self.known.get(x.id)
        return found if type(found) is Place else None
