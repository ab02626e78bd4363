"""The switch that lets devices into dispatch, only while a program is using them.

Tensors have no slot for a device and the fast paths never ask. Instead, whatever involves a
device other than the host holds a lease. While one is held, a bystander is among the open
listeners, which sends all ops down the general path. That hands them to `gradtape.devices`.
"""

import weakref
from typing import Any

from gradtape.ops.listeners import OPEN, Listener

LEASES: list[None] = []  # not empty while devices are in use
placer: Any = None  # `gradtape.devices` puts its listener here
_BYSTANDER = Listener()


class _Lease:
    def __init__(self) -> None:
        LEASES.append(None)
        OPEN.append(_BYSTANDER)

    def __del__(self) -> None:
        OPEN.remove(_BYSTANDER)
        LEASES.pop()

    def __repr__(self) -> str:
        return "held"


_held: "weakref.WeakValueDictionary[None, _Lease]" = weakref.WeakValueDictionary()


def lease() -> object:
    """An object to keep for as long as dispatch must look out for devices."""
    return _held.get(None) or _held.setdefault(None, _Lease())
