"""Devices: where a tensor lies, where an op runs, and what happens when the two differ.

This file only gives tensors `to` and `device`. The rest loads when a program first uses a device.
"""

from typing import TYPE_CHECKING

from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor

if TYPE_CHECKING:
    from gradtape.devices.device import Device


def to(self: Tensor, device: "str | Device") -> Array:
    """This tensor on another device. Its gradient comes back to this one."""
    from gradtape.devices.device import named
    from gradtape.devices.placer import moved

    return moved(self._read(), named(device, "Tensor.to"))


def _name_of_device(self: Tensor) -> str:
    """The name of the device on which the tensor lies."""
    from gradtape.devices.device import device_of

    return device_of(self).name


Tensor.to = to  # type: ignore[attr-defined]
Tensor.device = property(_name_of_device)  # type: ignore[attr-defined]
