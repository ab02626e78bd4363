"""Nests: tuples, lists, dicts, named tuples and dataclasses, with anything else as a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from gradtape.ops.tensor import Tensor

IsLeaf = Callable[[Any], bool] | None
_ARRAYS, _SEQUENCES = (Tensor, np.ndarray), (list, tuple)  # the usual leaves and containers


def _rank(key: Any) -> tuple[int, Any]:
    if isinstance(key, Tensor):  # not by its text, which changes with a variable's value
        return 2, getattr(key, "serial", key.id)
    return (0, key) if type(key) is int else (1, str(key))


def _children(nest: Any) -> dict[Any, Any] | None:
    """A container's children by key, or None for a leaf."""
    if isinstance(nest, _SEQUENCES):
        return dict(enumerate(nest))
    if isinstance(nest, dict):
        # Sorted, so that dicts which are equal also flatten alike.
        return {key: nest[key] for key in sorted(nest, key=_rank)}
    if hasattr(type(nest), "__dataclass_fields__"):
        return {field.name: getattr(nest, field.name) for field in dataclasses.fields(nest)}
    return None


def is_flat(nest: Any) -> bool:
    """Whether this is the commonest nest, a plain list or tuple of tensors."""
    if type(nest) not in _SEQUENCES:
        return False
    for child in nest:  # noqa: SIM110, since `all` takes three times as long on a short list
        if not isinstance(child, Tensor):
            return False
    return True


def has_tensor(nest: Any) -> bool:
    """Whether any leaf is a tensor."""
    if isinstance(nest, _ARRAYS):
        return isinstance(nest, Tensor)
    children = nest if isinstance(nest, _SEQUENCES) else (_children(nest) or {}).values()
    return any(map(has_tensor, children))


def flatten(nest: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, from left to right. Dicts go by sorted key."""
    if isinstance(nest, _ARRAYS) or (is_leaf and is_leaf(nest)):
        return [nest]
    if not isinstance(nest, _SEQUENCES):
        if (children := _children(nest)) is None:
            return [nest]
        nest = children.values()
    leaves = []
    for child in nest:
        if isinstance(child, _ARRAYS):
            leaves.append(child)
        else:
            leaves += flatten(child, is_leaf)
    return leaves


def map_leaves(function: Callable[[Any], Any], nest: Any, is_leaf: IsLeaf = None) -> Any:
    """A nest like this one, with a function applied to each leaf, from left to right."""
    if isinstance(nest, _ARRAYS) or (is_leaf and is_leaf(nest)):
        return function(nest)
    if isinstance(nest, _SEQUENCES):
        items, kind = [], type(nest)
        for child in nest:
            is_array = isinstance(child, _ARRAYS)
            items.append(function(child) if is_array else map_leaves(function, child, is_leaf))
        if kind is list:
            return items
        if hasattr(nest, "_make") and not getattr(nest, "__dict__", None):
            return nest._make(items)  # a `__new__` of its own has been applied already
        return kind(*items) if hasattr(nest, "_fields") else kind(items)
    if (children := _children(nest)) is None:
        return function(nest)
    packed = nest.copy() if type(nest) is dict else copy.copy(nest)
    store: Any = type(nest).__setitem__ if isinstance(nest, dict) else object.__setattr__
    for key, child in children.items():
        store(packed, key, map_leaves(function, child, is_leaf))
    return packed


def pack(nest: Any, leaves: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """A nest like this one with other leaves, one for each of its own: the inverse of `flatten`."""
    if type(nest) is list and not is_leaf and is_flat(nest):
        return list(islice(leaves, len(nest)))
    return map_leaves(partial(next, iter(leaves)), nest, is_leaf)


def paths(nest: Any, name: str, is_leaf: IsLeaf = None) -> list[str]:
    """Where each leaf is, as text for an error: `sources[1]['w']`."""
    if (is_leaf and is_leaf(nest)) or (children := _children(nest)) is None:
        return [name]
    return [path for key, x in children.items() for path in paths(x, f"{name}[{key!r}]", is_leaf)]


def structure(nest: Any) -> Any:
    """A key that is equal for nests which differ only in their leaves."""
    if isinstance(nest, _ARRAYS) or (children := _children(nest)) is None:
        return None
    return type(nest), tuple(zip(children, map(structure, children.values()), strict=True))


def flatten_like(model: Any, nest: Any, name: str) -> list[Any]:
    """The part of `nest` at each leaf of `model`, which it must match down to there."""
    if isinstance(model, _ARRAYS):
        return [nest]
    if isinstance(model, _SEQUENCES) and isinstance(nest, _SEQUENCES) and len(model) == len(nest):
        if is_flat(model):
            return list(nest)
        keys: Iterable[Any] = range(len(model))
    elif (expected := _children(model)) is None:
        return [nest]
    elif (keys := list(expected)) == list(found := _children(nest) or {}):
        model, nest = expected, found
    else:
        raise ValueError(
            f"{name} must be a {type(model).__name__} with the entries {keys}, but is a "
            f"{type(nest).__name__} with {list(found) or 'none'}. Give it the same structure."
        )
    parts = []
    for key in keys:
        child = model[key]
        if child is None or isinstance(child, (Tensor, np.ndarray, int)):
            parts.append(nest[key])
        else:
            parts += flatten_like(child, nest[key], f"{name}[{key!r}]")
    return parts
