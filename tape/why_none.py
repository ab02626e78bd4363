"""Explaining why a source got no gradient."""

import copy
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter

from gradtape.ops.op import OPS
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.ops.variable import Variable
from gradtape.tape import Tape

_NAME, _INPUT_IDS = attrgetter("op_name"), attrgetter("input_ids")
_CUTS = {
    "StopGradient": "gt.stop_gradient",
    "Assign": "a variable's assign or initial value",
    "stop_recording": "an op that ran while the tape was not recording",
}


class Wiring:
    """Which op read which id: all that is kept of a tape once its values are gone."""

    def __init__(self, tape: Tape) -> None:
        producers = tape.producers.copy()
        self.ids = list(producers)
        self.names = list(map(_NAME, producers.values()))
        self.input_ids = list(map(_INPUT_IDS, producers.values()))
        self.cuts, self.variables, self.registry = tape.cuts, tape.variables, tape.registry
        self.watches_variables = tape.watch_accessed_variables

    def without(self, ids: set[int], cuts: dict[int, set[str]]) -> "Wiring":
        """The records and cuts other than these, and no variables."""
        rest, is_kept = copy.copy(self), [each not in ids for each in self.ids]
        rest.ids, rest.names = (
            list(compress(self.ids, is_kept)),
            list(compress(self.names, is_kept)),
        )
        rest.input_ids, rest.variables = list(compress(self.input_ids, is_kept)), {}
        rest.cuts = {each: ways - cuts.get(each, set()) for each, ways in self.cuts.items()}
        return rest

    def add_records_of(self, other: "Wiring", new_ids: dict[int, int]) -> None:
        """Take over the records of a tape that ran the same ops on tensors with other ids."""

        def renamed(ids: Sequence[int]) -> list[int]:
            return list(map(new_ids.get, ids, ids))

        self.ids += renamed(other.ids)
        self.names += other.names
        self.input_ids += map(renamed, other.input_ids)
        cuts = zip(renamed(list(other.cuts)), other.cuts.values(), strict=True)
        self.cuts = self.cuts | {each: ways.union(self.cuts.get(each, ())) for each, ways in cuts}

    def why_none(self, targets: list[Tensor], source: Tensor) -> str | None:
        """Where the path from a source to the targets broke, or None if it is whole."""
        if not is_trainable(source.dtype):
            return f"The source is {source.dtype}, which has no gradient. Make it a float."
        if isinstance(source, Variable):
            starts = set(self.variables.get(source, ()))
        else:
            starts = {source.id}.intersection(self.ids)
        if not starts:
            return self._why_untracked(source)

        reached: set[int] = set()
        cuts, users_ops = set(), set()
        for tensor_id, op_name, input_ids in zip(self.ids, self.names, self.input_ids, strict=True):
            if tensor_id not in starts:
                if reached.isdisjoint(input_ids):
                    continue
                rule = self.registry.table().get(op_name)
                if rule and rule.backward is None:
                    cuts.add(f"{op_name}, which is declared not differentiable")
                    continue
                if rule and rule.foreign:
                    users_ops.add(op_name)
            reached.add(tensor_id)
            cuts.update(map(_describe, self.cuts.get(tensor_id, ())))

        if any(target.id in reached for target in targets):
            if not users_ops:
                return None
            return (
                "The tape has a path from the source to the target. If the gradient is None, the "
                f"rule of {' or '.join(sorted(users_ops))} returned None."
            )
        return _why_unreached(sorted(cuts), any(target.id in self.ids for target in targets))

    def _why_untracked(self, source: Tensor) -> str:
        if not isinstance(source, Variable):
            return (
                "The source was never watched: only trainable variables are watched automatically, "
                "and v = v + 1 makes a plain tensor. Call tape.watch(source) before using it."
            )
        if not source.trainable:
            return "The variable has trainable=False, so it was not watched. Call tape.watch on it."
        if not self.watches_variables:
            return "The tape has watch_accessed_variables=False. Call tape.watch on the variable."
        return "The variable was never read while the tape was recording. Use it inside the block."


def _describe(cut: str) -> str:
    if cut in OPS and cut not in _CUTS:
        return f"{cut}, which has no gradient"
    return _CUTS.get(cut, cut)


def _why_unreached(cuts: list[str], target_is_tracked: bool) -> str:
    unrecorded = (
        "was computed outside the block, before the source was watched, or from nothing that is "
        "watched (as is the derivative of a linear function)."
    )
    if cuts:
        return (
            f"The path from the source breaks at {'; or at '.join(cuts)}. No gradient flows "
            "there, and no recorded op leads on to the target."
        ) + ("" if target_is_tracked else f" Or else the target {unrecorded}")
    if target_is_tracked:
        return (
            "The target does not depend on the source through any recorded op. Either the source "
            "is unused, or it was used before it was watched."
        )
    return f"The target was not recorded. It {unrecorded}"
