"""`gt.profile()`: time and saved bytes, by op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from time import perf_counter

import numpy as np

from gradtape.explain import text
from gradtape.explain.steps import observing
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Listener, Stack
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor
from gradtape.sweep import Sweep


@dataclass
class OpCost:
    """What all calls of one op cost. Times are in seconds."""

    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0
    saved_bytes: int = 0


class Profile:
    """`ops` has an `OpCost` for each op name. Printing gives a table, slowest op first."""

    def __init__(self) -> None:
        self.ops: dict[str, OpCost] = {}

    def __repr__(self) -> str:
        costs = sorted(self.ops.items(), key=lambda row: -row[1].forward - row[1].backward)
        total = OpCost(*map(sum, zip(*map(astuple, self.ops.values()), strict=True)))
        rows = [["op", "calls", "forward ms", "backward ms", "share", "saved bytes"]]
        for name, cost in [*costs, ("total", total)]:
            share = (cost.forward + cost.backward) / (total.forward + total.backward or 1)
            times = [f"{seconds * 1e3:.3f}" for seconds in (cost.forward, cost.backward)]
            rows.append([name, str(cost.calls), *times, f"{share:.0%}", f"{cost.saved_bytes:,}"])
        return text.table(rows, "<>>>>>")


@contextmanager
def profile() -> Iterator[Profile]:
    """Measure the ops and backward passes in a block: `with gt.profile() as p:`, then `print(p)`.

    Saved bytes are those that each backward pass found waiting for it, added up over the passes.
    """
    timer = _Timer()
    timer.open()
    timer.active = False  # so that sweeps and transforms take the routes that they take unwatched
    try:
        with observing(timer.watch):
            yield timer.profile
    finally:
        timer.close()


class _Timer(Listener):
    bystander = True

    def __init__(self) -> None:
        self.profile = Profile()
        self._busy = False  # ops inside a rule or a kernel count towards the op that they serve
        self._last_plan_key: tuple[object, ...] = ()

    def _cost(self, op_name: str) -> OpCost:
        return self.profile.ops.setdefault(op_name, OpCost())

    @contextmanager
    def _timing(self, op_name: str, column: str) -> Iterator[None]:
        if self._busy:
            yield
            return
        cost, self._busy, start = self._cost(op_name), True, perf_counter()
        try:
            yield
        finally:
            setattr(cost, column, getattr(cost, column) + perf_counter() - start)
            cost.calls += column == "forward"
            self._busy = False

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        with self._timing(op.name, "forward"):
            return hand_to(outer, op, inputs, attrs)

    def watch(self, sweep: Sweep) -> None:
        """Time each step of a sweep, and count the memory that its records hold."""
        key = tuple(sweep.plan.targets), len(sweep.plan.operations)
        if key != self._last_plan_key:  # else it is a second sweep over the same saved values
            self._last_plan_key = key
            self._count_saved(sweep.plan.operations)
        run_step = sweep.step

        def step(op: ForwardOperation) -> None:
            with self._timing(op.op_name, "backward"):
                run_step(op)

        sweep.step = step  # type: ignore[method-assign]

    def _count_saved(self, operations: list[ForwardOperation]) -> None:
        """Charge each block of memory to the first op that keeps it, or a view of it, alive."""
        seen: set[int] = set()
        for op in operations:
            for array in op.inputs + op.outputs:
                while isinstance(getattr(array, "base", None), np.ndarray):
                    array = array.base
                if isinstance(array, np.ndarray | np.generic) and id(array) not in seen:
                    seen.add(id(array))
                    self._cost(op.op_name).saved_bytes += array.nbytes
