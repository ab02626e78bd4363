"""Making tensors: the `*_like` functions, and twins of the NumPy calls that do not dispatch."""

from typing import Any

import numpy as np

from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.operands import in_dtype, op_input
from gradtape.ops.overrides import implements, named
from gradtape.ops.reductions import sum
from gradtape.ops.shapes import as_shape, broadcast_kernel, broadcast_to, concatenate
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, as_numeric, wrap
from gradtape.ops.values import array, cast, operand, zeros

# Step functions with a single step: their results stay connected, with gradient zero.
_zeros_like = primitive(
    "ZerosLike",
    lambda x: np.zeros(x.shape, x.dtype),
    kind="elementwise",
    arity=1,
    large_kernel=lambda x: zeros(x.shape, x.dtype),
)
_ones_like = primitive(
    "OnesLike", lambda x: broadcast_kernel(x.dtype.type(1), x.shape), kind="elementwise", arity=1
)


@implements(np.zeros_like, np.empty_like)
def zeros_like(
    a: Array, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    """Zeros of the same shape and dtype."""
    result = _zeros_like(op_input(a))
    if shape is not None:
        result = broadcast_to(sum(result, dtype=result.dtype), shape)
    return in_dtype(result, dtype)


@implements(np.full_like)
def full_like(
    a: Array,
    fill_value: Array,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Array:
    """One value in the same shape and dtype. Gradients flow to that value."""
    blank = zeros_like(a, dtype, shape=shape)
    return select(True, broadcast_to(cast(fill_value, blank.dtype), blank.shape), blank)


@implements(np.ones_like)
def ones_like(
    a: Array, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Array:
    """Ones of the same shape and dtype."""
    like = op_input(a) if shape is None else zeros_like(a, shape=shape)
    return in_dtype(_ones_like(like), dtype)


@implements(np.full)
def full(shape: Any, fill_value: Array, dtype: Any = None, order: str = "C") -> Array:
    """One value, repeated in a shape. Gradients flow to that value."""
    return broadcast_to(array(fill_value, dtype), as_shape(shape))


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: Any = None) -> Tensor:
    """A tensor as it is, or other values as a tensor. Gradients flow to any tensors among them."""
    is_ready = type(a) in PLAIN_TENSORS and (dtype is None or dtype == a.dtype)
    return a if is_ready else array(a, dtype)


@implements(np.ascontiguousarray, np.asfortranarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    """A tensor with at least one axis. Tensors do not show their layout in memory."""
    return array(a, dtype, ndmin=1)


implements(np.array)(array)


def _constructor(function: Any) -> None:
    def construct(*args: Any, **kwargs: Any) -> Tensor:
        return wrap(as_numeric(function(*args, **kwargs), f"gt.{function.__name__}"))

    doc = f"`np.{function.__name__}` as a tensor, ready for `.at[i].set(v)`."
    implements(function)(named(construct, function, doc))


for _function in (np.arange, np.empty, np.eye, np.identity, np.ones, np.tri, np.zeros):
    _constructor(_function)


class Joiner:
    """`gt.r_[...]` and `gt.c_[...]`: as in NumPy, but gradients flow to the tensors."""

    def __init__(self, name: str, axis: int, ndmin: int, place: int) -> None:
        self._name, self._settings = name, (axis, ndmin, place)

    def __getitem__(self, key: Any) -> Tensor:
        items = list(key) if isinstance(key, tuple) else [key]
        axis, ndmin, place = self._settings
        if items and isinstance(items[0], str):
            given = self._parse(items.pop(0))
            axis, ndmin, place = (*given, *self._settings[len(given) :])
        items = [np.r_[x] if isinstance(x, slice) else x for x in items]
        # Python numbers do not widen the dtype.
        dtype = np.result_type(*[x if type(x) in PYTHON_NUMBERS else operand(x) for x in items])
        parts = [_with_axes(array(x, dtype), ndmin, place) for x in items]
        return concatenate(parts, axis)  # type: ignore[no-any-return]

    def _parse(self, directive: str) -> list[int]:
        try:
            return [int(number) for number in directive.split(",")][:3]
        except ValueError:
            raise ValueError(
                f"gt.{self._name} got the directive {directive!r}. Give up to three integers, as "
                "in '0,2,-1'; 'r' and 'c' make an np.matrix, which tensors cannot be."
            ) from None


def _with_axes(x: Tensor, ndmin: int, place: int) -> Array:
    """`x` with at least `ndmin` axes, of which its own start at `place` or, if negative, end."""
    added = ndmin - x.ndim
    if added <= 0:
        return x
    before = place if place >= 0 else place + added + 1
    return x.reshape((1,) * before + x.shape + (1,) * (added - before))


r_ = Joiner("r_", axis=0, ndmin=1, place=-1)
c_ = Joiner("c_", axis=-1, ndmin=2, place=0)
