"""Nests: tuples, lists, dicts, named tuples and dataclasses, with anything else as a leaf."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np

from gradtape.ops.tensor import Tensor

IsLeaf = Callable[[Any], bool] | None
_ARRAYS = frozenset({Tensor, np.ndarray})  # the usual leaves, known at a glance


def _rank(key: Any) -> tuple[int, Any]:
    if isinstance(key, Tensor):  # not by its text, which changes with a variable's value
        return 2, getattr(key, "serial", key.id)
    return (0, key) if type(key) is int else (1, str(key))


def _children(nest: Any, is_leaf: IsLeaf) -> Iterable[tuple[Any, Any]] | None:
    """A container's (key, child) pairs, or None for a leaf."""
    if is_leaf and is_leaf(nest):
        return None
    if isinstance(nest, (list, tuple)):
        return enumerate(nest)
    if isinstance(nest, dict):
        # Sorted, so that dicts which are equal also flatten alike.
        return [(key, nest[key]) for key in sorted(nest, key=_rank)]
    if hasattr(type(nest), "__dataclass_fields__"):
        return [(field.name, getattr(nest, field.name)) for field in dataclasses.fields(nest)]
    return None


def is_flat(nest: Any, is_leaf: IsLeaf = None) -> bool:
    """Whether this is the commonest nest, a plain list or tuple of tensors, which needs no walk."""
    if type(nest) is not list and type(nest) is not tuple:
        return False
    return all(map(isinstance, nest, repeat(Tensor))) and not (is_leaf and is_leaf(nest))


def flatten(nest: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """The leaves, from left to right. Dicts go by sorted key."""
    if type(nest) is Tensor:
        return [nest]
    if is_flat(nest, is_leaf):
        return list(nest)
    if type(nest) in _ARRAYS or (children := _children(nest, is_leaf)) is None:
        return [nest]
    leaves = []
    for _, child in children:
        if type(child) in _ARRAYS:
            leaves.append(child)
        else:
            leaves += flatten(child, is_leaf)
    return leaves


def pack(nest: Any, leaves: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """A nest like this one with other leaves: the inverse of `flatten`."""
    if is_flat(nest, is_leaf):
        return type(nest)(islice(leaves, len(nest)))
    return _pack(nest, iter(leaves), is_leaf)


def _pack(nest: Any, leaves: Iterator[Any], is_leaf: IsLeaf) -> Any:
    if type(nest) in _ARRAYS or (children := _children(nest, is_leaf)) is None:
        return next(leaves)
    if isinstance(nest, (list, tuple)):
        items = [_pack(child, leaves, is_leaf) for child in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    packed = copy.copy(nest)
    store: Any = type(nest).__setitem__ if isinstance(nest, dict) else object.__setattr__
    for key, child in children:
        store(packed, key, _pack(child, leaves, is_leaf))
    return packed


def map_leaves(function: Callable[[Any], Any], nest: Any, is_leaf: IsLeaf = None) -> Any:
    """A nest like this one, with a function applied to each leaf."""
    return pack(nest, [function(leaf) for leaf in flatten(nest, is_leaf)], is_leaf)


def paths(nest: Any, name: str, is_leaf: IsLeaf = None) -> list[str]:
    """Where each leaf is, as text for an error: `sources[1]['w']`."""
    children = _children(nest, is_leaf)
    if children is None:
        return [name]
    return [path for key, child in children for path in paths(child, f"{name}[{key!r}]", is_leaf)]


def structure(nest: Any) -> Any:
    """A key that is equal for nests which differ only in their leaves."""
    children = _children(nest, None)
    if children is None:
        return None
    return type(nest), tuple([(key, structure(child)) for key, child in children])


def flatten_like(model: Any, nest: Any, name: str) -> list[Any]:
    """The part of `nest` at each leaf of `model`, which it must match down to there."""
    children = _children(model, None)
    if children is None:
        return [nest]
    expected, found = dict(children), dict(_children(nest, None) or ())
    if list(expected) != list(found):
        raise ValueError(
            f"{name} must be a {type(model).__name__} with the entries {list(expected)}, but is a "
            f"{type(nest).__name__} with {list(found) or 'none'}. Give it the same structure."
        )
    return [
        leaf
        for key, child in expected.items()
        for leaf in flatten_like(child, found[key], f"{name}[{key!r}]")
    ]
