"""DLPack: passing arrays to and from other libraries, by way of NumPy's implementation."""

from typing import Any

import numpy as np

from gradtape.ops.tensor import NotNumbers, Tensor, as_numeric, wrap
from gradtape.ops.values import array

_CPU = (1, 0)  # DLPack's code for main memory, and its one index


def from_dlpack(source: Any, /, *, copy: bool | None = True) -> Tensor:
    """A tensor with the values of another library's array, which must lie in main memory.

    With `copy=False` the two share memory, and the caller promises that nobody writes to it.
    """
    if not hasattr(source, "__dlpack__"):
        raise TypeError(
            f"gt.from_dlpack got a {type(source).__name__}, which has no __dlpack__ method. Pass "
            "the array itself, not a capsule; for lists and numbers use gt.constant."
        )
    try:
        shared = np.from_dlpack(source)
        as_numeric(shared, "It")
    except (RuntimeError, NotNumbers) as error:  # how NumPy refuses a dtype or a device, and we do
        raise BufferError(
            f"gt.from_dlpack could not read a {type(source).__name__} ({error}). Move it to the "
            "CPU and give it a dtype that NumPy has, such as float32."
        ) from error
    return wrap(shared) if copy is False else array(shared)


def export(self: Tensor, *, copy: bool | None = None, **request: Any) -> Any:
    """A DLPack capsule of a contiguous copy, or with `copy=False` of the tensor's own memory."""
    value = self._exit("Export by DLPack", "implicit")
    if copy is not False:
        # Marking it read-only would not do: PyTorch writes regardless, and JAX refuses it.
        # Given copy=True, NumPy makes the copy itself, and says so in the capsule.
        value = np.array(value, order="C", copy=None if copy else True)
    elif any(stride < 0 for stride in value.strides):  # PyTorch ends the process on meeting one
        raise BufferError(
            "Export by DLPack got copy=False for a reversed view, which few libraries can read. "
            "Leave copy out."
        )
    return value.__dlpack__(copy=copy, **request)


Tensor.__dlpack__ = export  # type: ignore[attr-defined]
Tensor.__dlpack_device__ = lambda self: _CPU  # type: ignore[attr-defined]
