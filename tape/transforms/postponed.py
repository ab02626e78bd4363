"""Putting off the tangents of small ops, so that a pass which keeps repeating can be compiled.

On small arrays, finding one tangent takes several times as long as its op. So while long passes
recur, an accumulator first only notes the ops, as a tape would. It catches up at the first op that
is large, or is a user's, or once the notes fill their room; and so its memory stays bounded.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from gradtape.gradients.registry import registry
from gradtape.graph.hot import REPEATS
from gradtape.graph.hot_ops import hot_ops
from gradtape.ops.listeners import Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.operation import NO_ATTRS, ForwardOperation, new_record
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.plan import Plan
from gradtape.settings import settings
from gradtape.tape import LEAF, Tape
from gradtape.transforms.repeated import carry_out
from gradtape.transforms.tangents import sweep_forward

_LARGEST, _ROOM, _RECORD = 2**14, 2**22, 512  # bytes: of one op's values, of all, and of a record
_LONG = 6  # ops; a shorter pass is over in the time that it takes to recognise one
_HEAVY = 2**20  # bytes that a pass reads
_REMEMBERED, _PATIENCE = 32, 8  # passes


class History:
    """The latest passes. Unless one is compiled, putting its tangents off only adds to the cost."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget them."""
        self._digests: deque[int] = deque(maxlen=_REMEMBERED)
        self.hope = 0  # for how many more passes it is worth putting tangents off

    def add(self, ops: int, nbytes: int) -> None:
        """Note a pass, by how many ops it had and how many bytes they read."""
        self.hope = max(self.hope - 1, 0)
        if ops < _LONG and nbytes < _HEAVY:
            return
        sightings = self._digests.count(digest := hash((ops, nbytes)))
        self._digests.append(digest)
        if sightings and ops >= _LONG:
            self.hope = _PATIENCE
        if sightings >= REPEATS and nbytes >= _HEAVY and settings.hot_tapes:
            hot_ops.serve_tapes()  # large ops are not put off, but each can be compiled by itself


history = History()


class PostponedTangents:
    """The ops that have run on some primals, and whose tangents nobody has asked for yet."""

    def __init__(self) -> None:
        self.records: dict[int, ForwardOperation] = {}  # for each tensor that is to have a tangent
        self._directions: dict[int, Tensor] = {}
        self._rules, self._room = registry.table(), _ROOM

    def add_primal(self, tensor_id: int, direction: Tensor) -> None:
        """Note a tensor whose tangent is given."""
        self.records[tensor_id], self._directions[tensor_id] = LEAF, direction

    def takes(
        self,
        op: Op,
        input_ids: tuple[int, ...],
        inputs: tuple[Array, ...],
        output: Tensor,
        attrs: Attrs | None,
        nbytes: int,
    ) -> bool:
        """Note an op, unless its tangent is to be found at once. Its inputs must not change."""
        rule, value = self._rules.get(op.name), output._value
        nbytes += value.nbytes
        self._room -= nbytes + _RECORD
        is_ours = rule and not (rule.foreign or op.foreign) and registry.table() is self._rules
        if nbytes > _LARGEST or self._room < 0 or not is_ours:
            return False
        if type(value) is not np.ndarray:  # its tangent is to live as long as it does
            value = output._value = np.asarray(value)
        fields = op.name, inputs, (value,), attrs or NO_ATTRS, input_ids, (output.id,), ()
        self.records[output.id] = new_record(ForwardOperation, fields)
        return True

    def tangents_of(self, targets: Sequence[Tensor]) -> list[Tensor | None]:
        """The tangents of some of the results, by one sweep that is compiled if it recurs."""
        tape, directions = Tape(), list(self._directions.values())
        sources = list(map(wrap, map(unwrap, directions), self._directions))
        for source in sources:
            tape.watch(source)
        tape.producers = self.records
        with using(Stack((), current().own)):
            return carry_out(tape, targets, sources, directions, _tangents, 0)


def _tangents(plan: Plan, _: Array, __: Array, *directions: Tensor) -> list[Tensor | None]:
    stack = current()  # a trace listens while the sweep is compiled
    values = directions if stack.listeners else map(unwrap, directions)
    given = {ids[0]: x for ids, x in zip(plan.sources, values, strict=True)}
    with np.errstate(all="ignore"), using(stack if stack.listeners else stack.for_arrays()):
        found = sweep_forward(plan, given)
    return [x if x is None or isinstance(x, Tensor) else wrap(x) for x in found]
