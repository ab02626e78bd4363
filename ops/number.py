"""`Number`: a Python number that a graph trace follows, so that it can change between calls."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops.dispatch import apply
from gradtape.ops.listeners import current
from gradtape.ops.op import Op, Shape
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, next_id

Method = Callable[..., Any]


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


def plain(x: Any) -> Any:
    """A `Number` as the Python number that it is now, which a trace then guards."""
    return x.item() if type(x) is Number else x


def _all_numbers(values: tuple[Any, ...]) -> bool:
    return all(type(x) in (Number, *PYTHON_NUMBERS) for x in values)


def _arithmetic(name: str, op: Op, reflected: bool) -> Method:
    def method(self: Number, *others: Any) -> Any:
        if not _all_numbers(others):
            return getattr(Tensor, name)(self, *others)
        operands = (*others, self) if reflected else (self, *others)
        if op is ARITHMETIC["pow"]:
            _guard_type_of_power(*operands)
        result = apply(op, operands, {})
        return Number(result._value.item(), result.id)

    return method


def _guard_type_of_power(base: Any, exponent: Any) -> None:
    """2 ** -1 is a float and (-1) ** 0.5 is complex, so a trace must see Python test the sign."""
    if isinstance(exponent, float) and not isinstance(base, complex):
        bool(base < 0)
    elif isinstance(base, int) and isinstance(exponent, int):
        bool(exponent < 0)


def _comparison(name: str) -> Method:
    def method(self: Number, other: Any) -> Any:
        result = getattr(Tensor, name)(self, other)
        # A Python bool is weakly typed too. Only a trace can give one, behind a guard.
        is_traced = any(getattr(each, "witness", None) for each in current().listeners)
        return bool(result) if is_traced and _all_numbers((other,)) else result

    return method


def _on_plain(function: Method) -> Method:
    return lambda *arguments: function(*map(plain, arguments))


ITEM = Op("PythonItem", lambda x: x.item(), differentiable=False)
# Among numbers, Python's own arithmetic applies, and gives a number again.
ARITHMETIC = {
    name: Op(f"Python{name.title()}", getattr(operator, name), differentiable=False)
    for name in ("abs", "add", "floordiv", "mod", "mul", "neg", "pos", "pow", "sub", "truediv")
}
for _name, _op in ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _arithmetic(f"__{_name}__", _op, reflected=False))
    if _name not in ("abs", "neg", "pos"):
        setattr(Number, f"__r{_name}__", _arithmetic(f"__r{_name}__", _op, reflected=True))
        setattr(Number, f"__i{_name}__", getattr(Number, f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _comparison(f"__{_name}__"))
_NEED_THE_VALUE: list[Method] = [str, repr, format, hash, round, math.floor, math.ceil, math.trunc]
for _function in _NEED_THE_VALUE:
    setattr(Number, f"__{_function.__name__}__", _on_plain(_function))
