"""Noting what a function reads from the world, so that it can run again with the same result."""

from collections.abc import Sequence

from gradtape.ops.dispatch import Relay, hand_to
from gradtape.ops.listeners import Stack, current
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable


class Observer(Relay):
    """Keeps the first value of each variable that is read, and the key of each random draw."""

    passive = True  # while anyone but a tape listens, each key goes through `handle`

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


class Recall(Relay):
    """Gives variables the values that an observer noted, until they are assigned again."""

    def __init__(self, observer: Observer) -> None:
        self.snapshots = dict(observer.snapshots)

    def recall(self, variable: Variable, snapshot: Tensor) -> Tensor:
        return self.snapshots.get(variable, snapshot)

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool:
        self.snapshots.pop(variable, None)
        return False


class Replay(Recall):
    """Under it a function sees the same world again, random keys too, and changes nothing."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._keys = observer.keys[::-1]
        # The fast paths recall no variables. Being active keeps gt.function from skipping ops.
        self.passive = self.active = not self.snapshots and current().quick > 0

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if op.name == "NewKey" and self._keys:
            return self._keys.pop()
        return hand_to(outer, op, inputs, attrs)

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool:
        self.snapshots[variable] = snapshot
        return True
