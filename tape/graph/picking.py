"""Picking many items out of a sequence in one call."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any


def picker(positions: Sequence[int]) -> Callable[[Any], tuple[Any, ...]]:
    """Like `itemgetter`, but it gives a tuple even for one position or none."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: (items[positions[0]],) if positions else ()
