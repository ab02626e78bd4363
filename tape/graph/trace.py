"""`Trace`: the listener that writes down a graph while the ops really run."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradtape.foreign_rules import NoExits
from gradtape.gradients.registry import OPAQUE_RULE
from gradtape.graph.graph import Graph, Node, Value
from gradtape.graph.last_update import Update
from gradtape.ops import nest, placement
from gradtape.ops.dispatch import apply, hand_to
from gradtape.ops.float_errors import errors_are_wanted
from gradtape.ops.listeners import Exit, Listener, Stack, current
from gradtape.ops.number import ARITHMETIC, ITEM, Number, plain
from gradtape.ops.op import OPS, Array, Attrs, Op
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import compact
from gradtape.ops.variable import Variable

if TYPE_CHECKING:
    from gradtape.graph.witness import Witness

DISTURBED = "another thread assigned to one of its variables during the trace"
_GIVES_NUMBER = frozenset([*ARITHMETIC.values(), ITEM])


class Trace(Listener):
    """Adds a node for each op. Whatever does not come from an input or a variable is a constant."""

    active = True

    def __init__(self, witness: "Witness | None" = None, follows_items: bool = False) -> None:
        self.witness = witness  # which watches the Python between the ops, if that is a user's
        self.follows_items = follows_items  # whether `t.item()` is to give a `Number`
        self.took_items = False
        self.graph = Graph()
        self.reads: list[Variable] = []  # their values are the last inputs, in this order
        self.first_reads: dict[Variable, int] = {}  # the id of the value that each had
        self.writes: dict[Variable, Value] = {}
        self.updates: list[Update] = []
        self.stateful_results: list[tuple[Op, tuple[Any, ...]]] = []
        self.doubt: str | None = None  # why the graph may not stand for another call
        self._values: dict[Any, Value] = {}  # by tensor id; Python numbers by their text
        self._varying: set[Value] = set()  # those that may be different in another call

    def add_input(self, tensor_id: int, example: Any) -> None:
        """Make the tensor with this id an input of the graph."""
        value = self._values[tensor_id] = Value.like(example)
        self.graph.inputs.append(value)
        self._varying.add(value)

    def constant_ids(self) -> set[int]:
        """The ids of the tensors that came from outside, and are no inputs."""
        return {
            key for key, x in self._values.items() if type(key) is int and x.constant is not None
        }

    def varies(self, x: Array) -> bool:
        """Whether this depends on an input, a variable or a random draw."""
        return isinstance(x, Tensor) and self._values.get(x.id) in self._varying

    def value_of(self, x: Array) -> Value:
        """The graph's value for a tensor, an array or a number."""
        if type(x) is Tensor and (known := self._values.get(x.id)):
            return known
        if type(x) is np.ndarray:  # the caller may write to it later
            return Value.fixed(np.broadcast_to(compact(x).copy(), x.shape))
        key, constant = (x.id, x._value) if isinstance(x, Tensor) else (repr(x), x)
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = Value.fixed(constant)
        return value

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if self.witness is None:
            return self._add_node(op, inputs, attrs, outer)
        # Kernels run again in every replay, so the witness's profile hook need not see them.
        hook = sys.getprofile()
        sys.setprofile(None)
        try:
            if op.foreign:
                self.witness.add_rule_of(op.name)
            if errors_are_wanted():
                self.doubt = "np.errstate asks for floating-point errors, which no replay raises"
            if attrs and Number in map(type, nest.flatten(attrs)):
                attrs = nest.map_leaves(plain, attrs)
            return self._add_node(op, inputs, attrs, outer)
        except Exception as error:
            self.doubt = f"it catches the {type(error).__name__} of {op.name}"
            raise
        finally:
            sys.setprofile(hook)

    def _add_node(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        results = self.evaluate(op, inputs, attrs, outer)
        outputs = []
        for result in results:
            array = result._value
            value = self._values[result.id] = Value(array.shape, array.dtype, op in _GIVES_NUMBER)
            outputs.append(value)
            if value.dtype.kind == "O":
                self.doubt = "it computes an integer of more than 64 bits"
        node = Node(op, list(map(self.value_of, inputs)), attrs, outputs)
        self.graph.nodes.append(node)
        if op.stateful or op.foreign or not self._varying.isdisjoint(node.inputs):
            self._varying.update(outputs)
        if op.stateful:
            self.stateful_results.append((op, tuple([result._value for result in results])))
        if op.stateful and op.name.endswith(OPAQUE_RULE):
            self.doubt = f"{op.name} runs on plain arrays, and may read tensors of this call"
        if placement.LEASES and placement.placer.involves([*inputs, *results]):
            self.doubt = "it uses a device other than cpu:0"
        return results

    def evaluate(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        """The op's results in this run."""
        return hand_to(outer, op, inputs, attrs)

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        known = self._values.get(snapshot.id)
        if known is None or known.constant is not None:
            if variable in self.writes or variable in self.first_reads:
                self.doubt = DISTURBED
            self.reads.append(variable)
            self.first_reads.setdefault(variable, snapshot.id)
            self.add_input(snapshot.id, snapshot._value)

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool | None:
        if variable._snapshot is snapshot:
            self.doubt = "it creates a variable"
        self.writes[variable] = self.value_of(snapshot)
        return None

    def update(
        self,
        variables: list[Variable],
        operands: list[Array],
        assign: Callable[[], None],
        in_place: Callable[..., None],
    ) -> None:
        """Have `assign` change some variables. `in_place` would do the same; see `Update`."""
        is_first = self.writes.keys().isdisjoint(variables)
        assign()
        if is_first:
            values, writes = (
                list(map(self.value_of, operands)),
                {x: self.writes[x] for x in variables},
            )
            self.updates.append(Update(in_place, values, writes, len(self.graph.nodes)))

    def as_number(self, tensor: Tensor) -> Any:
        others = [each for each in current().listeners if each is not self]
        is_float = tensor.size == 1 and tensor.dtype.char in "efd" and not tensor.weak
        if not (self.witness and is_float and all(each.passive for each in others)):
            return None
        tensor = tensor._read()
        if not self.varies(tensor):
            return None
        self.took_items = True
        self.witness.join_route()
        if not self.follows_items:
            return tensor._value.item()
        result = apply(ITEM, (tensor,), {})
        return Number(result._value.item(), result.id)

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if not self.varies(tensor):
            return
        value = self._values[tensor.id]
        may_recur = value.weak and not self.took_items  # as an argument may, but not a loss
        if value.size == 1 and (how == "branch" or may_recur or value.dtype.kind in "biu"):
            if not self.doubt:
                self.guard(tensor, how)
        elif how == "implicit" and _in_users_rule():
            raise TypeError(f"A gradient rule called {call}.")  # it then runs as an opaque op
        else:
            self.doubt = self.doubt or f"{call} takes a value out of a tensor"

    def guard(self, tensor: Tensor, how: Exit) -> None:
        """Python has seen this one-element tensor, so the graph holds only while it is the same."""
        if how == "branch" and tensor.dtype != bool:
            (tensor,) = self.handle(OPS["NotEqual"], (tensor, 0), {}, Stack((), ()))
        self.graph.guards[self.value_of(tensor)] = np.asarray(tensor._value).item()


def _in_users_rule() -> bool:
    """Whether a user's rule is being tried on tensors, and nobody wants its derivative."""
    listeners = current().listeners
    return isinstance(listeners[-1], NoExits) and not any(
        each.active and each.differentiates for each in listeners
    )
