"""A user's function of nests and variables, as a function from a list of tensors to another."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradtape.gradcheck.problem import Array
from gradtape.gradcheck.random_state import preserved
from gradtape.gradients.registry import registry
from gradtape.ops import nest
from gradtape.ops.dispatch import Relay
from gradtape.ops.listeners import Stack, current, using
from gradtape.ops.op import OPS
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, as_numeric, is_trainable, unwrap, wrap
from gradtape.ops.values import as_tensor
from gradtape.ops.variable import Variable


@dataclass(frozen=True)
class Subject:
    """A function of float tensors, and the point at which to check it."""

    name: str
    run: Callable[[Sequence[Tensor]], list[Tensor]]
    arrays: list[Array]
    names: list[str]
    output_names: list[str] | None = None

    def forward(self, arrays: Sequence[Array]) -> list[Array]:
        """Run the function on arrays, with no tape."""
        return [np.asarray(unwrap(output)) for output in self.run([wrap(x) for x in arrays])]


@contextmanager
def isolated(f: Callable[..., Any], args: Sequence[Any]) -> Iterator[None]:
    """Hide a block from outer tapes, silence its warnings, and undo its random draws."""
    users = [(OPS.get(name), rule) for name, rule in registry.table().items() if rule.foreign]
    with using(Stack((), current().own)), preserved(f, args, users), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # steps leave the function's domain on purpose
        yield


class Call:
    """A function with its arguments. Its inputs are their floats and the variables it reads."""

    def __init__(self, caller: str, f: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(f):
            raise TypeError(
                f"{caller} got a {type(f).__name__} as its first argument. Pass the function "
                f"itself, not its result."
            )
        self._caller, self._f = caller, f
        self._args = [nest.map_leaves(_as_given, arg, _is_list_of_floats) for arg in args]
        self._leaves = nest.flatten(self._args)
        self.inputs: list[Any] = []
        self.names: list[str] = []
        self.positions: list[int | None] = []  # the argument that each input came from
        for position, name in enumerate(_parameter_names(f, len(args))):
            arg = self._args[position]
            for leaf, path in zip(nest.flatten(arg), nest.paths(arg, name), strict=True):
                if _is_float(leaf):
                    self._add(leaf, path, position)

    def subject(self) -> Subject:
        """Run the function to find its variables and outputs, and describe it as a Subject."""
        self._call(self._given())  # a layer may make its variables on first use
        result, watcher = self._call(self._given())
        for variable in watcher.read:
            if variable.trainable and variable not in watcher.created:
                self._add(variable, variable.name or f"variable {len(self.inputs)}", None)
        if not self.inputs:
            raise ValueError(
                f"{self._caller} got no floats among the arguments, and the function reads no "
                "trainable variable. Integers are passed through: write 3.0 for 3."
            )
        paths = zip(nest.flatten(result), nest.paths(result, "output"), strict=True)
        output_names = [path for leaf, path in paths if _is_float(leaf)]
        if not output_names:
            raise TypeError(
                f"{self._caller} got a function that returned {result!r:.60}, with no floats in "
                "it. Return the values whose gradient is to be checked."
            )
        name = getattr(self._f, "__name__", type(self._f).__name__)
        arrays = [np.asarray(unwrap(tensor)) for tensor in self._given()]
        return Subject(name, self._run, arrays, self.names, output_names)

    def _add(self, leaf: Any, name: str, position: int | None) -> None:
        if not any(leaf is other for other in self.inputs if isinstance(other, Variable)):
            self.inputs.append(leaf)
            self.names.append(name)
            self.positions.append(position)

    def _given(self) -> list[Tensor]:
        return [wrap(np.array(unwrap(leaf))) for leaf in self.inputs]

    def _run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        result, _ = self._call(tensors)
        return [as_tensor(leaf) for leaf in nest.flatten(result) if _is_float(leaf)]

    def _call(self, tensors: Sequence[Tensor]) -> tuple[Any, _VariableWatcher]:
        """Call the function with other values for its inputs, and put the variables back."""
        watcher, plain = _VariableWatcher(), []
        try:
            watcher.open()
            for leaf, tensor in zip(self.inputs, tensors, strict=True):
                if isinstance(leaf, Variable):
                    watcher.lend(leaf, tensor)
                else:
                    plain.append(tensor)
            fresh = iter(plain)
            leaves = [_stand_in(leaf, fresh) for leaf in self._leaves]
            result = self._f(*nest.pack(self._args, leaves))
            return nest.map_leaves(_snapshot, result), watcher
        finally:
            watcher.close()
            watcher.restore()


class _VariableWatcher(Relay):
    """Notes the variables that a call reads, and remembers how to undo what it assigns."""

    passive = True

    def __init__(self) -> None:
        self.read: dict[Variable, None] = {}
        self.created: set[Variable] = set()
        self._before: dict[Variable, Tensor] = {}

    def lend(self, variable: Variable, value: Tensor) -> None:
        """Give a variable a value. Unlike `assign`, this keeps the value's dtype and gradient."""
        self._before.setdefault(variable, variable._snapshot)
        variable._snapshot = value

    def restore(self) -> None:
        for variable, value in self._before.items():
            variable._snapshot = value

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.read[variable] = None

    def on_assign(self, variable: Variable, snapshot: Tensor) -> None:
        if snapshot is variable._snapshot:
            self.created.add(variable)
        else:
            self._before.setdefault(variable, variable._snapshot)


def _is_float(leaf: Any) -> bool:
    if isinstance(leaf, Tensor | np.ndarray | np.generic):
        return is_trainable(leaf.dtype)
    return isinstance(leaf, float | complex)


def _is_list_of_floats(value: Any) -> bool:
    """Tell whether a list is an array written out, and no nest of separate inputs."""
    if not isinstance(value, list):
        return False
    leaves = nest.flatten(value)
    if not all(isinstance(leaf, (*PYTHON_NUMBERS, np.number)) for leaf in leaves):
        return False
    return any(map(_is_float, leaves)) and np.array(value, object).size == len(leaves)


def _as_given(leaf: Any) -> Any:
    """Return array-likes, such as a list of floats or a pandas column, as plain arrays."""
    is_array = isinstance(leaf, list) or hasattr(leaf, "__array__")
    if isinstance(leaf, Tensor) or not is_array or not is_trainable(np.asarray(leaf).dtype):
        return leaf
    return as_numeric(leaf, "A gradient check")


def _stand_in(leaf: Any, fresh: Iterator[Tensor]) -> Any:
    if _is_float(leaf) and not isinstance(leaf, Variable):
        return next(fresh)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf  # the function may write to it


def _snapshot(leaf: Any) -> Any:
    return leaf._read() if isinstance(leaf, Variable) else leaf


def _parameter_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # a built-in function may have no signature
        parameters = []
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return (named + [f"args[{i}]" for i in range(len(named), count)])[:count]
