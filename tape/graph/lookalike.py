"""A short cut past `Signature.read`, for a call that looks just like an earlier one."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.graph.signature import LARGEST_INT, Call, parts_of
from gradtape.graph.source import Source
from gradtape.ops.tensor import Tensor

Reader = Callable[[Any, Any], Call | None]


def reader_like(call: Call) -> Reader | None:
    """A function that reads `(args, kwargs)` if they surely have this call's key, or gives None.

    There is none for rarer arguments, such as dataclasses or one tensor in two places.
    """
    source = Source("args, kwargs")
    try:
        leaves = _write_containers(source, call)
        values = _write_leaves(source, call, leaves)
    except _Unusual:
        return None
    fields = f"args, kwargs, [{', '.join(leaves)}], {{}}, {{}}, [{', '.join(values)}]"
    source.add(f"return {{}}({{}}, ({fields}))", tuple.__new__, Call, call.key, call.positions)
    return source.function()


class _Unusual(Exception):
    """Only `Signature.read` can tell whether another call is like this one."""


def _require(source: Source, condition: str, *things: Any) -> None:
    source.add(f"if not ({condition}): return None", *things)


def _write_containers(source: Source, call: Call) -> list[str]:
    """Check and unpack the containers. Returns the name of each leaf."""
    leaves, numbers = [], itertools.count()
    pending = [("kwargs", call.kwargs), ("args", call.args)]
    while pending:
        name, x = pending.pop()
        if (parts := parts_of(x)) is None:
            leaves.append(name)
            continue
        if hasattr(x, "__dict__") or not isinstance(x, list | tuple | dict):
            raise _Unusual
        if name not in ("args", "kwargs"):
            _require(source, f"type({name}) is {{}}", type(x))
        _require(source, f"len({name}) == {len(parts)}")
        names = [f"a{next(numbers)}" for _ in parts]
        if parts and isinstance(x, dict):
            source.add(f"[{', '.join(names)}] = {name}")
            _require(source, " and ".join([f"{key} is {{}}" for key in names]), *parts)
            name += ".values()"
        if parts:
            source.add(f"[{', '.join(names)}] = {name}")
        pending += reversed(list(zip(names, parts.values(), strict=True)))
    return leaves


def _write_leaves(source: Source, call: Call, names: list[str]) -> list[str]:
    """Check the leaves. Returns an expression for each input."""
    values, inputs = [], dict(zip(call.positions, call.values, strict=True))
    for position, (name, x) in enumerate(zip(names, call.leaves, strict=True)):
        kind, example = type(x), inputs.get(position)
        _require(source, f"type({name}) is {{}}", kind)
        if example is None:
            by_value = kind in (int, str) or (kind is float and x != 0)  # 0.0 equals -0.0
            _require(source, f"{name} {'==' if by_value else 'is'} {{}}", x)
            continue
        if kind is Tensor or (kind is np.ndarray and x is example):
            name += "._value" * (kind is Tensor)
            fits = f"{name}.shape == {{}} and {name}.dtype is {{}}"
            _require(source, fits, example.shape, example.dtype)
        elif kind is int:
            _require(source, f"abs({name}) < {LARGEST_INT}")
        elif isinstance(x, np.generic):
            name = f"{source.name(np.asarray)}({name})"
        elif kind is not float:
            raise _Unusual
        values.append(name)

    tensors = {name: x.id for name, x in zip(names, call.leaves, strict=True) if type(x) is Tensor}
    if len(set(tensors.values())) < len(tensors):
        raise _Unusual
    if len(tensors) > 1:
        ids = ", ".join([f"{name}.id" for name in tensors])
        _require(source, f"len({{{ids}}}) == {len(tensors)}")
    return values
