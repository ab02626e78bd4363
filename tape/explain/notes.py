"""What is known about a tape's values, beyond what its records need for the backward pass."""

from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from gradtape.explain.names import SourceLine, named_arrays
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor
from gradtape.ops.variable import Variable
from gradtape.tape import Tape


class Call(NamedTuple):
    """How the user's code ran one op."""

    line: SourceLine
    inputs: tuple[Array, ...]
    input_names: tuple[str | None, ...]


@dataclass
class Notes:
    """A debug tape takes these as it records. For other tapes they are gathered afterwards."""

    names: dict[int, str] = field(default_factory=dict)  # by tensor id; the first one stays
    arrays: dict[int, Array] = field(default_factory=dict)  # by tensor id
    calls: dict[int, Call] = field(default_factory=dict)  # by the id of the op's first output
    stopped: dict[int, int] = field(default_factory=dict)  # from stop_gradient's result to input

    def copy(self) -> "Notes":
        """Notes that can be added to without changing these."""
        return Notes(*map(dict, vars(self).values()))

    def look_around(self, tape: Tape, frame: FrameType, depth: int) -> dict[int, str]:
        """Note the tensors that a frame can name. Returns the names of its ndarrays, by `id`."""
        plain: dict[int, str] = {}
        for name, x in named_arrays(frame, depth):
            if not isinstance(x, Tensor):
                plain.setdefault(id(x), name)
                continue
            for tensor_id in [x.id, *tape.ids_of(x)] if isinstance(x, Variable) else [x.id]:
                self.names.setdefault(tensor_id, name)
            if tape.tracks(x):
                self.arrays[x.id] = x._value
        return plain
