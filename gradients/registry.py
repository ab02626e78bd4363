"""`GradientRegistry`: the gradient rule of each op, by name."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from gradtape.ops.deferred import catch_up_everywhere
from gradtape.ops.late import load_ops
from gradtape.ops.op import OPS, Kind

Function = TypeVar("Function", bound=Callable[..., Any])

OUTPUTS = -1  # among input positions, stands for the op's outputs
# What a rule reads: a keyword; some input positions; or such positions for each input's gradient.
# With "others" each gradient reads the other inputs, and with "indices" the untracked ones.
Saves: TypeAlias = (
    Literal["all", "inputs", "outputs", "others", "indices", "none"]
    | tuple[int, ...]
    | Mapping[int, Collection[int]]
)


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """An entry of the registry. `backward(op, *upstreams)` gives one gradient for each input."""

    backward: Callable[..., Any] | None  # None marks the op as not differentiable
    saves: Saves = "all"
    jvp: Callable[..., Any] | None = None
    # False promises that every input element reaches a result: the op selects nothing.
    discards: bool = True
    # False hands the rule None, not zeros, for an output that nothing depends on.
    fill_zeros: bool = True
    # A rule from outside the library gets read-only arrays, and its results are checked.
    foreign: bool = True


class GradientRegistry:
    """Gradient rules by op name. Tapes use the instance `gt.registry`."""

    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}
        # The table in force: `_rules` itself, or a copy with this context's overrides.
        self._table: ContextVar[dict[str, Rule]] = ContextVar("rules", default=self._rules)
        self.table = self._table.get

    def register(self, op_name: str, backward: Callable[..., Any] | None, **traits: Any) -> None:
        """Add an op's rule. `traits` are the other fields of `Rule`."""
        if op_name in self._rules:
            raise KeyError(
                f"register_gradient: {op_name} has a rule already. To replace it for a while, use "
                f"`with gt.registry.override({op_name!r}, rule):`."
            )
        self._rules[op_name] = _make_rule(backward, **traits)

    def not_differentiable(self, op_name: str) -> None:
        """Declare that no gradient flows through an op, as opposed to its rule being missing."""
        self.register(op_name, None, saves="none")

    def lookup(self, op_name: str) -> Rule:
        """The rule in force for an op."""
        rule = self.table().get(op_name) or self._rules.get(op_name)
        if rule is not None:
            return rule
        if op_name.endswith(OPAQUE_RULE):
            raise LookupError(
                f"A higher derivative needs the derivative of {op_name}, which runs only on plain "
                "arrays. Write that rule with np.* functions or other ops that accept tensors."
            )
        raise LookupError(
            f"The op {op_name} lies between the source and the target, but has no gradient rule. "
            f"Add one with @gt.register_gradient({op_name!r}), or declare "
            f"gt.registry.not_differentiable({op_name!r})."
        )

    def overridden(self) -> bool:
        """Whether any override is in force here."""
        return self.table() is not self._rules

    def __contains__(self, op_name: str) -> bool:
        return op_name in self.table() or op_name in self._rules

    @contextmanager
    def override(
        self, op_name: str, backward: Callable[..., Any] | Rule | None, **traits: Any
    ) -> Iterator[None]:
        """Use another rule for an op within a block, in this thread or task only.

        Put both passes in the block, since the forward pass saves what the rule in force reads.
        """
        load_ops(op_name)
        if op_name not in OPS and op_name not in self:
            raise LookupError(f"override got {op_name!r}, which is no op. See gt.list_ops().")
        if isinstance(backward, Rule):
            rule = replace(backward, **traits)
        else:
            rule = _make_rule(backward, **traits)
        catch_up_everywhere()  # an op that is put off would save what the usual rule reads
        token = self._table.set({**self._rules, **self.table(), op_name: rule})
        try:
            yield
        finally:
            self._table.reset(token)


def _make_rule(backward: Callable[..., Any] | None, **traits: Any) -> Rule:
    if isinstance(traits.get("saves"), list):
        traits["saves"] = tuple(traits["saves"])
    rule = Rule(backward, **traits)
    if backward is not None and not callable(backward):
        raise TypeError(f"A gradient rule must be a function, not a {type(backward).__name__}.")
    if not isinstance(rule.saves, tuple | Mapping) and rule.saves not in _SAVES:
        raise ValueError(f"saves={rule.saves!r} is not one of {_SAVES}, or a tuple of positions.")
    return rule


_SAVES = ("all", "inputs", "outputs", "others", "indices", "none")
OPAQUE_RULE = "'s gradient rule"  # ends the name of the op that runs a rule on plain arrays

registry = GradientRegistry()


def register_gradient(
    op_name: str,
    *,
    saves: Saves = "all",
    jvp: Callable[..., Any] | None = None,
    fill_zeros: bool = True,
) -> Callable[[Function], Function]:
    """Decorate an op's rule: `rule(op, *upstreams)` gives a gradient, or one for each input.

    `saves` says which values the rule reads, so that tapes can drop the rest. `jvp(op, *tangents)`
    replaces the forward-mode rule that is otherwise derived from this one. With `fill_zeros=False`
    the upstream of an unused output is None.
    """
    if not isinstance(op_name, str):
        raise TypeError('register_gradient needs the name of an op: @register_gradient("Name").')
    return _registering(op_name, saves=saves, jvp=jvp, fill_zeros=fill_zeros)


def builtin_rule(op_name: str, **traits: Any) -> Callable[[Function], Function]:
    """Decorate one of the library's own rules, which need no guards. It returns a sequence."""
    return _registering(op_name, foreign=False, **traits)


def _registering(op_name: str, **traits: Any) -> Callable[[Function], Function]:
    def register(backward: Function) -> Function:
        registry.register(op_name, backward, **traits)
        return backward

    return register


class OpInfo(NamedTuple):
    """One row of `list_ops`."""

    name: str
    kind: Kind
    gradient: Literal["rule", "not differentiable", "missing"]


def list_ops() -> list[OpInfo]:
    """Every primitive op, sorted by name, with whether it has a gradient rule."""
    load_ops()
    rows = []
    for name, op in sorted(OPS.items()):
        if op.differentiable and name not in registry:
            rows.append(OpInfo(name, op.kind, "missing"))
        elif op.differentiable and registry.lookup(name).backward:
            rows.append(OpInfo(name, op.kind, "rule"))
        else:
            rows.append(OpInfo(name, op.kind, "not differentiable"))
    return rows
