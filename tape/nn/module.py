"""`Module`: an object that can list, name, load and swap the variables in its attributes."""

import copy
import dataclasses
import functools
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gradtape.ops import buffers, nest
from gradtape.ops.op import Array
from gradtape.ops.tensor import NotNumbers
from gradtape.ops.values import as_tensor, cast, operand
from gradtape.ops.variable import Variable, assign_together

# The usual attributes that hold nothing. A training loop looks through all of them at every step.
_BARE = frozenset(
    {int, float, bool, str, types.NoneType, types.FunctionType, *map(type, map(np.dtype, "efd"))}
)
_Found = dict[int, tuple[tuple[Any, ...], Any]]  # objects by id, each with the keys that lead to it


class Module:
    """The base of layers and models. Keep variables and modules in attributes; write `forward`.

    Attributes may be nests, namespaces and partial functions of them too. A variable that is
    reachable in several ways is listed once, under the first of its names.
    """

    training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call computes. If it has a parameter `training`, that is given the mode."""
        raise NotImplementedError(
            f"{type(self).__name__} was called, but has no forward method. Define forward(self, x)."
        )

    def __call__(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        """Run `forward`. `training` sets the mode of every part, for this call only."""
        if training is not None:
            others = [each for each in self.modules if each.training != bool(training)]
            try:
                for each in others:
                    each.training = bool(training)
                return Module.__call__(self, *args, **kwargs)
            finally:
                for each in others:
                    each.training = not training
        if _training_position(type(self).forward) > len(args):
            kwargs["training"] = self.training
        buffers.note_evaluation(self)
        return self.forward(*args, **kwargs)

    @property
    def modules(self) -> list["Module"]:
        """This module, and all those inside it."""
        return _all(Module, self)

    @property
    def named_variables(self) -> dict[str, Variable]:
        """Every variable by its path, such as "layers.0.kernel", in order of definition."""
        return find(Variable, self)

    @property
    def variables(self) -> list[Variable]:
        """Every variable, running statistics included."""
        return _all(Variable, self)

    @property
    def trainable_variables(self) -> list[Variable]:
        """The variables that an optimiser should change."""
        return [variable for variable in self.variables if variable.trainable]

    def train(self, training: bool = True) -> Self:
        """Put every part in training mode, in which dropout and batch statistics apply."""
        for each in self.modules:
            each.training = bool(training)
        return self

    def eval(self) -> Self:
        """Put every part in evaluation mode."""
        return self.train(False)

    def state(self) -> dict[str, np.ndarray[Any, Any]]:
        """A copy of each variable's value, by name."""
        return {name: variable.numpy() for name, variable in self.named_variables.items()}

    def load_state(self, state: Mapping[str, Array]) -> None:
        """Assign every variable from a mapping of names to arrays, or raise and assign none."""
        variables = self.named_variables
        values = matched(dict(state), variables, "load_state")
        assign_together(variables.values(), [(variables[name], values[name]) for name in values])

    def with_parameters(self, values: Mapping[str, Array] | Sequence[Array]) -> Self:
        """A copy that computes with these values, so that gradients flow to them.

        Give a mapping with some of the names, or one value for each of `trainable_variables`.
        The other variables are shared with this module, which does not change.
        """
        variables = self.named_variables
        if not isinstance(values, Mapping):
            names, values = [name for name, v in variables.items() if v.trainable], list(values)
            if len(values) != len(names):
                raise ValueError(
                    f"with_parameters got {len(values)} values for {len(names)} trainable "
                    "variables. Give one for each, or a dict by name."
                )
            values = dict(zip(names, values, strict=True))
        chosen = {name: variable for name, variable in variables.items() if name in values}
        fitted = matched(values, chosen, "with_parameters")
        swaps = {id(variables[name]): as_tensor(value) for name, value in fitted.items()}
        return _swapped(self, swaps)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        variables = self.named_variables
        lines = [f"  {name}: {v.dtype}{list(v.shape)}" for name, v in variables.items()]
        count = sum(variable.size for variable in variables.values())
        return "\n".join([f"{type(self).__name__} with {count:,} values", *lines])


@functools.lru_cache(256)
def _training_position(forward: Callable[..., Any]) -> float:
    """Where `training` comes among a method's positional parameters: 0 if it has no such one."""
    parameters = inspect.signature(forward).parameters
    if "training" not in parameters:
        return 0
    by_keyword = parameters["training"].kind is inspect.Parameter.KEYWORD_ONLY
    return np.inf if by_keyword else list(parameters).index("training")


def is_module(x: Any) -> bool:
    """Whether this is a module, which is a leaf of a nest even if it is a dataclass too."""
    return isinstance(x, Module)


def _children(x: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(x, (list, tuple)):
        return enumerate(x)
    if isinstance(x, (Module, dict, types.SimpleNamespace)):
        return (x if isinstance(x, dict) else vars(x)).items()
    if type(x) is functools.partial:
        return [("func", x.func), *enumerate(x.args), *x.keywords.items()]
    if hasattr(type(x), "__dataclass_fields__"):
        return [(field.name, getattr(x, field.name)) for field in dataclasses.fields(x)]
    if isinstance(x, (set, frozenset, deque)) and any(isinstance(y, Module | Variable) for y in x):
        raise TypeError(
            f"A module keeps variables or layers in a {type(x).__name__}, where they have no "
            "lasting names. Keep them in a list, tuple or dict."
        )
    return ()


def _walk(x: Any, keys: tuple[Any, ...], found: _Found) -> _Found:
    found[id(x)] = keys, x
    if type(x) is not Variable:
        for key, child in _children(x):
            if type(child) not in _BARE and id(child) not in found:
                _walk(child, (*keys, key), found)
    return found


def _all(kind: type, root: Any) -> list[Any]:
    return [x for _, x in _walk(root, (), {}).values() if isinstance(x, kind)]


def find(kind: type, root: Any) -> dict[str, Any]:
    """Each object of a class among nests and modules, by the first path that leads to it."""
    found: dict[str, Any] = {}
    for keys, x in _walk(root, (), {}).values():
        if isinstance(x, kind) and found.setdefault(path := ".".join(map(str, keys)), x) is not x:
            raise ValueError(f"Two parts of a module have the name {path!r}. Rename one of them.")
    return found


def _swapped(x: Any, swaps: dict[int, Any]) -> Any:
    """A copy of the modules in a nest, with the objects in `swaps` replaced wherever they occur."""
    if id(x) in swaps:
        return swaps[id(x)]
    if type(x) is functools.partial:
        function, args, keywords = _swapped((x.func, x.args, x.keywords), swaps)
        bound = functools.partial(function, *args, **keywords)
        vars(bound).update(vars(x))  # such as a name
        return bound
    if isinstance(x, Module | types.SimpleNamespace):
        twin = swaps[id(x)] = copy.copy(x)
        vars(twin).update({name: _swapped(value, swaps) for name, value in vars(x).items()})
        return twin
    if inspect.ismethod(x) and is_module(x.__self__):  # such as a step of a Sequential
        return x.__func__.__get__(_swapped(x.__self__, swaps))
    if not _children(x):
        return x
    leaves = nest.flatten(x, is_module)
    changed = [_swapped(leaf, swaps) for leaf in leaves]
    same = all(old is new for old, new in zip(leaves, changed, strict=True))
    return x if same else nest.pack(x, changed, is_module)


def matched(given: Mapping[str, Any], wanted: Mapping[str, Any], call: str) -> dict[str, Array]:
    """The given values in the dtypes of the wanted ones. One error lists all that does not fit."""
    problems = [f"{name} is missing" for name in wanted if name not in given]
    problems += [f"{name} is not expected" for name in given if name not in wanted]
    values = {}
    for name, like in wanted.items():
        if name not in given:
            continue
        try:
            value = operand(given[name])
        except NotNumbers:
            problems.append(f"{name} holds no numbers")
            continue
        if value.shape != like.shape:
            problems.append(f"{name} has shape {value.shape}, not {like.shape}")
        elif not np.can_cast(value.dtype, like.dtype, "same_kind"):
            problems.append(f"{name} holds {value.dtype}, not {like.dtype}")
        else:
            values[name] = value if value.dtype == like.dtype else cast(value, like.dtype)
    if problems:
        raise ValueError(
            f"{call} got values that do not fit, and changed nothing. Match these to the names and "
            "shapes of the variables:\n  " + "\n  ".join(problems)
        )
    return values
