"""`Number`: a Python number that a graph trace follows, so that it can change between calls."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops.dispatch import apply
from gradtape.ops.op import Op, Shape
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, next_id


class Number(Tensor):
    """A tensor whose value is a Python number. Like one, it never widens an array's dtype."""

    __slots__ = ()
    weak = True
    shape: Shape = ()
    ndim = 0
    size = 1

    def __init__(self, value: Any, tensor_id: int = 0) -> None:
        self._tapes, self._value, self.id = (), value, tensor_id or next_id()

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(type(self._value))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # so that isinstance(rate, float) holds, as it does untraced


def _arithmetic(name: str, op: Op, reflected: bool) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(type(x) in (Number, *PYTHON_NUMBERS) for x in others):
            return getattr(Tensor, name)(self, *others)
        result = apply(op, (*others, self) if reflected else (self, *others), {})
        return Number(result._value.item(), result.id)

    return method


# Among numbers, Python's own arithmetic applies, and gives a number again.
ARITHMETIC = {
    name: Op(f"Python{name.title()}", getattr(operator, name), differentiable=False)
    for name in ("abs", "add", "floordiv", "mod", "mul", "neg", "pow", "sub", "truediv")
}
for _name, _op in ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _arithmetic(f"__{_name}__", _op, reflected=False))
    if _name not in ("abs", "neg"):
        setattr(Number, f"__r{_name}__", _arithmetic(f"__r{_name}__", _op, reflected=True))
