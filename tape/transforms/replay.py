"""Noting what a function reads from the world, so that it can run again with the same result."""

from collections.abc import Sequence

from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Listener, Stack
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable


class Observer(Listener):
    """Keeps the first value of each variable that is read, and the key of each random draw."""

    def __init__(self) -> None:
        self.snapshots: dict[Variable, Tensor] = {}  # in the order of the first reads
        self.keys: list[tuple[Tensor, ...]] = []

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        outputs = hand_to(outer, op, inputs, attrs)
        if op.name == "NewKey":
            self.keys.append(outputs)
        return outputs

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.snapshots.setdefault(variable, snapshot)

    def replay(self) -> "Replay":
        """A listener under which the function sees the same world again, and changes nothing."""
        return Replay(self.snapshots, self.keys)


class Replay(Listener):
    """Hands out noted variable values and keys. Assignments stay within it."""

    def __init__(self, snapshots: dict[Variable, Tensor], keys: list[tuple[Tensor, ...]]) -> None:
        self._snapshots, self._keys = dict(snapshots), keys[::-1]

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if op.name == "NewKey" and self._keys:
            return self._keys.pop()
        return hand_to(outer, op, inputs, attrs)

    def on_read(self, variable: Variable, snapshot: Tensor) -> Tensor | None:
        return self._snapshots.get(variable)

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool:
        self._snapshots[variable] = snapshot
        return True
