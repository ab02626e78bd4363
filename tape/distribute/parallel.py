"""`ParallelDevice`: one program, run on several values at once, in one process."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal, Self

import numpy as np

from gradtape.devices.device import HOST, Device, device_of, named
from gradtape.devices.placer import device, enter, leave, moved, scoped
from gradtape.ops import nest
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import operand
from gradtape.transforms.arguments import is_number_list

_numbers = itertools.count()
_ENTERED: ContextVar[tuple[tuple[Device, AbstractContextManager[None]], ...]] = ContextVar(
    "parallel devices", default=()
)


class ParallelDevice(Device):
    """A device whose tensors have a value on each component, and whose ops run for each.

    `components` names logical CPUs, such as `["cpu:0", "cpu:1"]`. An op on a parallel tensor runs
    here by itself. In a `with` block all ops do, so each component draws its own random numbers.
    """

    def __init__(self, components: Sequence[str], name: str | None = None) -> None:
        given = [] if isinstance(components, str | int) else list(components)
        parts = [named(each, "ParallelDevice") for each in given]
        if not parts or any(isinstance(each, ParallelDevice) for each in parts):
            raise ValueError(
                f"ParallelDevice got the components {components!r}. Give a list of one or more "
                'CPUs, such as ["cpu:0", "cpu:1"].'
            )
        if name is not None and name.lower().partition(":")[0] == "cpu":
            raise ValueError(f"ParallelDevice got the name {name!r}, a CPU's. Choose another.")
        super().__init__(name or f"parallel:{next(_numbers)}", [each.name for each in parts])

    def __enter__(self) -> Self:
        if any(each is self for each, _ in _ENTERED.get()):
            raise ValueError(f"The scope of {self} was entered twice. Remove the inner `with`.")
        scope = device(self)
        scope.__enter__()
        _ENTERED.set((*_ENTERED.get(), (self, scope)))
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, (_, scope) = _ENTERED.get()
        _ENTERED.set(tuple(outer))
        scope.__exit__(None, None, None)

    @property
    def device_ids(self) -> Tensor:
        """The parallel tensor that is 0 on the first component, 1 on the second, and so on."""
        return enter(np.arange(self.size, dtype=np.int32), self)

    def pack(self, values: Sequence[Any]) -> Any:
        """One parallel tensor from a value for each component, or a nest of them from nests."""
        with scoped():
            values = list(values)
            if len(values) != self.size:
                raise ValueError(
                    f"pack got {len(values)} values for the {self.size} components of {self}. "
                    "Give one each: np.split(batch, n) cuts a batch."
                )
            model = nest.map_leaves(lambda _: None, values[0], is_number_list)
            rows = [nest.flatten_like(model, x, f"Value {i} of pack") for i, x in enumerate(values)]
            return nest.pack(model, map(self._packed, zip(*rows, strict=True)))

    def _packed(self, parts: Sequence[Array]) -> Tensor | None:
        if all(part is None for part in parts):
            return None
        if any(isinstance(device_of(part), ParallelDevice) for part in parts):
            raise ValueError("pack got a tensor that is parallel already. Call unpack on it first.")
        return enter(self.stacked([moved(operand(part), HOST) for part in parts], "pack"), self)

    def unpack(self, values: Any) -> list[Any]:
        """What each component holds of a parallel tensor or a nest of them, as ordinary tensors."""
        with scoped():
            wholes = [self._whole(x, "unpack") for x in nest.flatten(values)]
            return [
                nest.pack(values, [x if x is None else x[i] for x in wholes])
                for i in range(self.size)
            ]

    def replicate(self, values: Any) -> Any:
        """A value, or a nest of them, on every component. Its gradient is the sum of theirs."""
        return nest.map_leaves(lambda x: x if x is None else moved(x, self), values, is_number_list)

    def all_reduce(self, values: Any, op: Literal["sum", "mean", "max", "min"] = "sum") -> Any:
        """Combine the components of a tensor or nest, and give each component the result."""
        if op not in ("sum", "mean", "max", "min"):
            raise ValueError(f"all_reduce got op={op!r}. Use 'sum', 'mean', 'max' or 'min'.")

        def reduced(x: Array) -> Array:
            whole = self._whole(x, "all_reduce")
            return whole if whole is None else moved(getattr(whole, op)(axis=0), self)

        with scoped():
            return nest.map_leaves(reduced, values)

    def _whole(self, x: Array, call: str) -> Array:
        if x is None:  # as the gradient of an unused source is
            return None
        if device_of(x) is not self:
            raise ValueError(
                f"{call} got a {type(x).__name__} on {device_of(x)}, where it needs a tensor on "
                f"{self}. Make one with pack or replicate."
            )
        return leave(x, self)
