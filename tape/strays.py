"""Strays: results that another thread or task computed from a tape's tensors, unrecorded."""

import enum
from collections.abc import Collection, Iterable

from gradtape.ops.operation import ForwardOperation
from gradtape.plan import downstream


class Claim(enum.IntEnum):
    """How surely a tensor that turns up in another thread is part of a tape's computation.

    A stray inherits the strongest claim on the inputs that it was computed from.
    """

    NONE = 0
    SHARED = 1  # a variable: any thread may evaluate the model while another trains it
    WATCHED = 2  # a watched tensor: a thread with tapes of its own may be using it too
    COMPUTED = 3  # the result of a recorded op


def refuse_strays(
    strays: Collection[int], producers: dict[int, ForwardOperation], target_ids: Iterable[int]
) -> None:
    """Raise if a target depends on a stray, since part of its gradient would be missing."""
    _, reached = downstream(producers, strays)
    if not reached.isdisjoint(target_ids):
        raise RuntimeError(
            "gradient got a target that was partly computed in another thread or task, which "
            "this tape does not record. Run that work with contextvars.copy_context().run, "
            "give it a tape of its own, or wrap its result in gt.stop_gradient."
        )
