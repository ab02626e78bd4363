"""A device, and the value of a tensor that lies on one.

Ordinary tensors lie on the host, "cpu:0". On any other device a tensor holds one array for each
of the device's components, and the device runs ops on them as `vmap` runs them on a batch.
"""

import contextlib
import os
import re
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtape.ops.batching import whole_batch
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Stack
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.placement import lease
from gradtape.ops.shapes import stack
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor
from gradtape.transforms.vmap import Batched, Batcher

_named: "weakref.WeakValueDictionary[str, Device]" = weakref.WeakValueDictionary()
_naming = threading.RLock()


class Placed(Batched):
    """The value of a tensor on a device. While its `lease` lives, dispatch looks out for it."""

    __slots__ = ("lease",)
    batcher: "Device"
    lease: object

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if self.batcher.size > 1:
            raise TypeError(self.batcher.leak_message)
        return np.array(self.whole._value[0, ...], dtype, copy=copy)


class Device(Batcher):
    """A place for tensors, made of one or more logical CPUs."""

    def __init__(self, name: str, components: Sequence[str]) -> None:
        super().__init__(len(components))
        self.name, self.components = name, tuple(components)
        self.leak_message = (
            f"A tensor on {name} has a value on each of {self.size} components, so it cannot be "
            "copied off as one. Call the device's unpack, after all_reduce if you want their sum."
        )
        with _naming:
            if _named.setdefault(name, self) is not self:
                raise ValueError(f"A device named {name!r} exists already. Choose another name.")

    def __repr__(self) -> str:
        return self.name

    def example(self, whole: Array) -> Tensor:
        value = Placed(self, as_tensor(whole))
        value.lease = lease()
        return wrap(value)

    def tracks(self, tensor: Array) -> bool:
        value = getattr(tensor, "_value", None)
        return type(value) is Placed and value.batcher is self

    def summary(self, whole: Tensor) -> str:
        texts = [np.array2string(x, separator=", ", threshold=6) for x in whole._value]
        parts = [f'"{name}": {text}' for name, text in zip(self.components, texts, strict=True)]
        return "{" + " ".join(", ".join(parts).split()) + "}"

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if self.size > 1 or op.batch is whole_batch:
            # A failure comes again below, where it is known in which component.
            with contextlib.suppress(Exception):
                return super().handle(op, inputs, attrs, outer)
        results = []
        for i, name in enumerate(self.components):
            own = [self.whole(x)[i] if self.tracks(x) else x for x in inputs]
            try:
                results.append(hand_to(outer, op, own, attrs))
            except Exception as error:
                _say_where(error, f"{op.name} failed on component {i} ({name}) of {self.name}")
                raise
        return tuple([self.example(self.stacked(x, op.name)) for x in zip(*results, strict=True)])

    def stacked(self, parts: Sequence[Array], call: str) -> Array:
        """One value for each component, along a new first axis."""
        for i, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise ValueError(
                    f"{call} has shape {parts[0].shape} on component 0 of {self.name} and "
                    f"{part.shape} on component {i}. They must be equal: pad and mask the values."
                )
            if part.dtype != parts[0].dtype:
                raise TypeError(
                    f"{call} has dtype {parts[0].dtype} on component 0 of {self.name} and "
                    f"{part.dtype} on component {i}. Convert them to one dtype with .astype."
                )
        return stack(parts)


def _say_where(error: Exception, place: str) -> None:
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{place}: {error}",)
    else:  # its arguments are data, and not a message
        error.add_note(f"{place}.")


HOST = Device("cpu:0", ["cpu:0"])


def device_of(x: Array) -> Device:
    """Where a value lies. Arrays and numbers lie on the host."""
    value = x._value if isinstance(x, Tensor) else None
    while isinstance(value, Batched):
        if type(value) is Placed:
            return value.batcher
        value = value.whole._value
    return HOST


def named(name: str | Device, call: str) -> Device:
    """The device with a name. A logical CPU comes into being when it is first named."""
    if isinstance(name, Device):
        return name
    cpu = re.fullmatch(r"cpu(?::([0-9]+))?", name.lower()) if isinstance(name, str) else None
    if cpu:
        name = f"cpu:{int(cpu[1] or 0)}"
        with _naming:
            return _named.get(name) or Device(name, [name])
    if not isinstance(name, str) or (found := _named.get(name)) is None:
        raise ValueError(
            f'{call} got the device {name!r}, which does not exist. Name a CPU, such as "cpu:1", '
            "or a ParallelDevice."
        )
    return found


def list_devices() -> list[str]:
    """The names of the devices: a logical CPU for each core, and any others that are in use."""
    cpus = [f"cpu:{i}" for i in range(os.cpu_count() or 1)]
    return [*cpus, *sorted(set(_named).difference(cpus))]
