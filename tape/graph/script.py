"""Scripts: the sequences of calls that the tapes of one `with` statement have made.

They share their beginnings, so they form a tree. A step says what was called, and on which
operands. Whoever makes the same calls gets results of the same shapes and dtypes.
"""

from collections.abc import Sequence, Set
from typing import Any, TypeAlias

from gradtape.ops.deferred import Place
from gradtape.ops.op import OPS, accepts_all

# [action, settings, scene, *operands]. An action is an op with its attrs, or one of the names
# below. An operand is the Place of an earlier result, or the position of an earlier input. Anything
# else describes a new input.
Call: TypeAlias = list[Any]
# The numbers of the open tapes, with ~n for one that is paused; and np.errstate, if that has
# changed since the first tape began.
Scene: TypeAlias = tuple[tuple[int, ...], Any]
WATCH = "watch"  # settings: the number of the tape
# Its settings: the number of the tape, how many targets and sources there are, and the positions of
# the inputs that the tape watches. Its operands: the targets, the sources and any seeds.
GRADIENT = "gradient"
END = "end"

_MIRRORS = {
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Equal": "Equal",
    "NotEqual": "NotEqual",
}
_MIRRORS |= {right: left for left, right in _MIRRORS.items()}
_BRANCHES, _STEPS = 32, 100_000  # how many are remembered: after one step, and in one tree
_PATIENCE = 24  # tapes that were followed in vain, before a site rests
_FIRST_REST = 50  # tapes


class Step:
    """One call in a script, and the calls that have come next."""

    __slots__ = ("after", "call", "checks", "depth", "places")

    def __init__(self, call: Call, places: Sequence[Place | None] = ()) -> None:
        self.call, self.places = call, tuple(places)
        self.after: tuple[Any, ...] = ()
        self.depth = 0  # how many calls the script has, up to and with this one
        # Whether some indices or labels would make the op raise.
        self.checks = len(call) > 4 and getattr(call[0], "check", None) not in (None, accepts_all)

    @property
    def scene(self) -> Scene:
        return self.call[2]  # type: ignore[no-any-return]

    @property
    def operands(self) -> list[Any]:
        return self.call[3:]

    def had_sources(self, places: Set[Any], tape: int, watched: Any) -> bool:
        """Whether this is a gradient by these results, from a tape that watched these inputs."""
        if self.call[0] is not GRADIENT:
            return False
        number, targets, sources, inputs = self.call[1]
        known = self.operands[targets : targets + sources]
        return (number, inputs) == (tape, watched) and all(x in known for x in places)

    def followed_by(self, call: Call | None) -> Any:
        """The step for this call, if it has come next before."""
        for step in self.after:
            if step.call == call:
                return step
        return None


class Site:
    """The scripts of one `with` statement, and whether following them has paid of late."""

    def __init__(self) -> None:
        self.start = Step([])
        self._steps = self._resting = 0
        self._debt = 0.0  # the time that following has lost, in tapes that were followed in vain
        self._next_rest = _FIRST_REST

    def add(self, step: Step, before: Step) -> Any:
        """Remember that a step came after another, and return it; or None if there is no room."""
        if self._steps >= _STEPS:
            return None
        step.depth = before.depth + 1
        before.after = step, *before.after[: _BRANCHES - 1]
        self._steps += 1
        return step

    def is_worth_a_try(self) -> bool:
        """Whether to follow the tape that begins now. That counts as in vain until it arrives."""
        if self._debt >= _PATIENCE:
            self._debt, self._resting = 0.75 * _PATIENCE, self._next_rest
            self._next_rest *= 4
            if self._steps >= _STEPS:
                self.start, self._steps = Step([]), 0
        if self._resting:
            self._resting -= 1
            return False
        self._debt += 1
        return True

    def note_waste(self) -> None:
        """Ops were put off, and then had to run one by one after all. That is likely to recur."""
        self._debt += 5

    def note_arrival(self, was_served: bool) -> None:
        """A tape came to the end of a script. If no program served it, one may before long."""
        self._debt -= 4 if was_served else 0.75
        if self._debt <= 0:
            self._debt, self._next_rest = 0, _FIRST_REST


def mirrored(call: Call) -> Call | None:
    """A comparison turned round, as Python turns `tensor > deferred` into `deferred < tensor`."""
    name = _MIRRORS.get(call[0].name)
    if name is None or type(call[3]) is not Place:
        return None
    return [OPS[name], *call[1:3], call[4], call[3]]
