"""`ForwardOperation`: the record of one op that ran."""

import functools
import math
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gradtape.ops.op import Array, Attrs, Shape
from gradtape.ops.tensor import NO_ID

NO_ATTRS: Attrs = MappingProxyType({})


class ForwardOperation(NamedTuple):
    """One op that ran, as a tape stores it and as a gradient rule receives it.

    It holds ids and arrays, never tensors, so a tensor can die and its branch be freed.
    """

    op_name: str
    inputs: tuple[Array, ...]  # in order, with list inputs flattened
    outputs: tuple[Array, ...]
    attrs: Attrs
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    needs: tuple[bool, ...] = ()  # for each input, whether this backward pass wants its gradient

    @property
    def skip_input_indices(self) -> tuple[int, ...]:
        """The inputs whose gradient nobody wants, so that a rule may return None for them."""
        needs = self.needs or [tensor_id != NO_ID for tensor_id in self.input_ids]
        return tuple(index for index, needed in enumerate(needs) if not needed)


new_record = tuple.__new__  # a named tuple's own constructor takes twice as long


class Unsaved:
    """Stands in for a value that its op's rule does not read: only shape and dtype are left."""

    __slots__ = ("dtype", "ndim", "shape", "size")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A gradient rule read a value that was not saved. Widen saves= in register_gradient, "
            "and keep an override active during the forward pass too."
        )

    __array__ = __bool__ = __float__ = __getitem__ = __neg__ = __abs__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        # By default `x == 0` would be False, and the rule's answer silently wrong.
        return self._refuse() if isinstance(other, int | float | complex) else self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<not saved: {self.dtype}{list(self.shape)}>"


unsaved = functools.lru_cache(1024)(Unsaved)
