"""What can be told about Python code and classes without running them."""

import dis
import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

# Packages whose code computes its results from its arguments alone.
_TRUSTED = {
    *["gradtape", "numpy", "scipy", "builtins", "math", "cmath", "fractions", "numbers"],
    *["operator", "itertools", "functools", "contextlib", "copy", "copyreg", "collections"],
    *["abc", "dataclasses", "enum", "inspect", "types", "typing", "weakref", "weakrefset"],
    *["bisect", "heapq", "re", "string"],
}
_STATEFUL = ("gradtape.nn", "gradtape.optim")  # these keep settings in attributes
# The modules and names of compiled functions that have to do with files, clocks and the like.
OUTSIDE_WORLD = {"io", "_io", "posix", "nt", "time", "_random", "_socket"}
IMPURE = {
    *["print", "input", "open", "exec", "eval", "globals", "breakpoint", "__import__"],
    *["fromfile", "tofile", "dump", "_load_from_filelike"],
}
_REFLECTION = {
    *["getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__"],
    *["attrgetter", "methodcaller", "getmembers", "__getattribute__", "__setattr__"],
}
_NATIVE_PARTS = (
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_IMMUTABLE_TYPE = 1 << 8  # among a type's flags
_PRIVATE_SLOTS = ("gradtape.graph.function", "gradtape.ops.tensor", "gradtape.ops.variable")

F = TypeVar("F", bound=Callable[..., Any])


def _cached(function: F) -> F:
    return cast(F, functools.lru_cache(2048)(function))


@_cached
def is_trusted(module: str | None) -> bool:
    """Whether the code of a module reads and changes no state but what it is given."""
    package = (module or "").partition(".")[0].removeprefix("_")  # _operator is part of operator
    return package in _TRUSTED and not str(module).startswith(_STATEFUL)


def is_trusted_class(kind: type) -> bool:
    """Likewise for a class. A user's own from `make_dataclass` claims to be from `types`."""
    module = kind.__module__
    is_made = (
        module in ("abc", "types") and vars(sys.modules[module]).get(kind.__name__) is not kind
    )
    return is_trusted(module) and not is_made


@_cached
def is_layer_or_optimizer(kind: type) -> bool:
    """Whether a class comes, or inherits, from `gt.nn` or `gt.optim`."""
    return any(str(base.__module__).startswith(_STATEFUL) for base in kind.__mro__)


@_cached
def is_layer(kind: type) -> bool:
    """Whether a class comes, or inherits, from `gt.nn`."""
    return any(str(base.__module__).startswith("gradtape.nn") for base in kind.__mro__)


@_cached
def has_hidden_state(kind: type) -> bool:
    """Whether part of a class is compiled code, whose state is not in attributes."""
    return any(
        isinstance(part, _NATIVE_PARTS) and part.__objclass__ is base
        for base in kind.__mro__[:-1]
        if base is not types.SimpleNamespace
        for name, part in vars(base).items()
        if name not in ("__dict__", "__weakref__")
    )


def is_built_in(kind: type) -> bool:
    """Whether a class is one of those to which no attribute can be assigned."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


@_cached
def has_trusted_code(kind: type) -> bool:
    """Whether a class, or one of its bases, is trusted and may keep state in attributes."""
    return any(
        is_trusted_class(base) and not is_built_in(base) and vars(base).get("__slots__") != ()
        for base in kind.__mro__
    )


@_cached
def public_slots(kind: type) -> list[str]:
    """The slots that users may read. Those of tensors and compiled functions are private."""
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base) and base.__module__ not in _PRIVATE_SLOTS
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    ]


class Mentions(NamedTuple):
    """The names in a piece of code."""

    globals: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    reflects: bool  # whether it may read attributes that it does not name


@_cached
def mentions(code: types.CodeType) -> Mentions:
    """Everything that some code could look up, on any path through it."""
    instructions = list(dis.get_instructions(code))
    variables, attributes, imports = set(), set(), set()
    for each in instructions:
        if each.opname == "IMPORT_NAME":
            imports.add(each.argval)
        elif each.opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
            variables.add(each.argval)
        elif each.opcode in dis.hasname:
            attributes.add(each.argval)
    matches = any(each.opname == "MATCH_CLASS" for each in instructions)
    reflects = matches or not _REFLECTION.isdisjoint(variables | attributes)
    # pytest's rewritten asserts call functions with names like @pytest_ar, but only once they fail.
    variables = {name for name in variables if name.isidentifier()}
    return Mentions(frozenset(variables), frozenset(attributes), frozenset(imports), reflects)


def objection_to(function: Any) -> str | None:
    """Why a call of this compiled function may not be left out of a replay, if it may not."""
    module = function.__module__
    if not module:  # a method, which belongs to the class that defines it
        owner = getattr(function, "__self__", None)
        kind = owner if isinstance(owner, type) else type(owner)
        definers = [base for base in kind.__mro__ if function.__name__ in vars(base)]
        module = (definers[0] if definers else type(owner)).__module__
    if is_trusted(module) and function.__name__ not in IMPURE:
        return None
    name = f"{module}.{function.__qualname__}".removeprefix("builtins.")
    return f"it calls {name}, which a graph cannot repeat"
