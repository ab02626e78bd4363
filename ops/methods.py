"""Gives `Tensor` its operators and ndarray's methods, each ending in the op of the same name."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gradtape.ops import elementwise, shapes
from gradtape.ops.indexing import Updates, take_index
from gradtape.ops.matmul import product
from gradtape.ops.op import Array
from gradtape.ops.overrides import IMPLEMENTATIONS, array_function, array_ufunc
from gradtape.ops.tensor import BORROWED, Tensor
from gradtape.ops.values import cast, identity

Method = Callable[..., Any]
_NUMBERS_AND_LISTS = (int, float, complex, list, tuple, range)
# Unlike their public twins, these spend no time on making sure that they give tensors.
_reshape, _swapaxes, _transpose = (
    IMPLEMENTATIONS[function] for function in (np.reshape, np.swapaxes, np.transpose)
)

_ARITHMETIC: dict[str, Method] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "divmod": lambda x, y: np.divmod(x, y),  # a ufunc itself would not be bound to the tensor
    "pow": elementwise.power,
    "matmul": product,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.left_shift,
    "rshift": elementwise.right_shift,
}

# Methods that take the same arguments as the NumPy function of their name.
_AS_IN_NUMPY = (
    "all any argmax argmin argpartition argsort clip cumprod cumsum diagonal dot "
    "max mean min nonzero prod ravel repeat round searchsorted squeeze std sum swapaxes take "
    "trace var"
)


def _reflected(operator: Method) -> Method:
    def method(self: Tensor, other: Array) -> Array:
        return operator(other, self)

    return method


def _augmented(operator: Method) -> Method:
    def method(self: Tensor, other: Array) -> Array:
        if BORROWED and self.id in BORROWED:
            raise TypeError(
                "An operator such as x -= step got an array that was passed to a gt.function, "
                "which cannot change it in place. Write x = x - step and return x, or keep it in a "
                "gt.Variable."
            )
        return operator(self, other)

    return method


def _equality(compare: Method) -> Method:
    def method(self: Tensor, other: Any) -> Array:
        is_numeric = hasattr(other, "__array__") or isinstance(other, _NUMBERS_AND_LISTS)
        return compare(self, other) if is_numeric else NotImplemented

    return method


def _numpy_method(name: str) -> Method:
    function = getattr(np, name)

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Array:
        return array_function(self, function, (), (self, *args), kwargs)  # as NumPy would

    method.__name__, method.__doc__ = name, f"`np.{name}` of this tensor."
    return method


def reshape(self: Tensor, *shape: Any, order: str = "C") -> Array:
    """The same elements in another shape, given as a tuple or as separate lengths."""
    return _reshape(self, shape[0] if len(shape) == 1 else shape, order)


def transpose(self: Tensor, *axes: Any) -> Array:
    """Permute the axes, given as a tuple or one by one; by default, reverse them."""
    return _transpose(self, axes[0] if len(axes) == 1 else axes or None)


def astype(self: Tensor, dtype: Any, *, copy: bool = True) -> Array:
    """The values in another dtype."""
    return cast(self, dtype)


def conjugate(self: Tensor) -> Array:
    """The complex conjugate."""
    return elementwise.conjugate(self)


def choose(self: Tensor, *choices: Any, mode: str = "raise") -> Array:
    """`np.choose` by this tensor, among choices given as a sequence or one by one."""
    return np.choose(self, choices[0] if len(choices) == 1 else choices, mode=mode)  # type: ignore[call-overload]


def compress(self: Tensor, condition: Array, axis: int | None = None) -> Array:
    """The slices along an axis for which the condition holds."""
    return np.compress(condition, self, axis)


def _in_place(name: str, rewrite: str) -> Method:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"t.{name}() would change a tensor, which is immutable. Write t = {rewrite}."
        )

    method.__name__, method.__doc__ = name, f"Refused, as tensors are immutable. Use `{rewrite}`."
    return method


_IN_PLACE = {
    "fill": "np.full_like(t, value)",
    "partition": "np.partition(t, kth)",
    "put": "t.ravel().at[i].set(v).reshape(t.shape)",
    "resize": "np.resize(t, shape)",
    "sort": "np.sort(t)",
}


def copy(self: Tensor, order: str = "C") -> Array:
    """A new tensor with the current value, through which gradients flow."""
    return identity(self)


_METHODS: dict[str, Any] = {
    **{f"__{name}__": operator for name, operator in _ARITHMETIC.items()},
    **{f"__r{name}__": _reflected(operator) for name, operator in _ARITHMETIC.items()},
    **{f"__i{name}__": _augmented(op) for name, op in _ARITHMETIC.items() if name != "divmod"},
    **{name: _numpy_method(name) for name in _AS_IN_NUMPY.split()},
    **{name: _in_place(name, rewrite) for name, rewrite in _IN_PLACE.items()},
    "__lt__": elementwise.less,
    "__le__": elementwise.less_equal,
    "__gt__": elementwise.greater,
    "__ge__": elementwise.greater_equal,
    "__eq__": _equality(elementwise.equal),
    "__ne__": _equality(elementwise.not_equal),
    "__neg__": elementwise.negative,
    "__pos__": identity,
    "__abs__": elementwise.absolute,
    "__invert__": elementwise.invert,
    "__round__": lambda self, digits=0: np.round(self, digits),
    "__contains__": lambda self, value: bool(np.any(self == value)),
    "__getitem__": take_index,
    "__array_ufunc__": array_ufunc,
    "__array_function__": array_function,
    "reshape": reshape,
    "transpose": transpose,
    "astype": astype,
    "choose": choose,
    "conj": conjugate,
    "conjugate": conjugate,
    "copy": copy,
    "read_value": copy,
    "flatten": shapes.ravel,
    "compress": compress,
    "T": property(_transpose, doc="The tensor with its axes reversed."),
    "mT": property(lambda self: _swapaxes(self, -1, -2), doc="Each matrix transposed."),
    "real": property(elementwise.real),
    "imag": property(elementwise.imag),
    "at": property(Updates, doc="`t.at[i].set(v)` and `t.at[i].add(v)` make changed copies."),
}

for _name, _method in _METHODS.items():
    setattr(Tensor, _name, _method)
