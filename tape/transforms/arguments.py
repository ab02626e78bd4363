"""What the transforms share: taking plain NumPy in, and handing plain NumPy back."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops import buffers, nest
from gradtape.ops.listeners import current
from gradtape.ops.placement import LEASES
from gradtape.ops.tensor import Tensor, is_trainable, wrap
from gradtape.ops.values import array, as_tensor, identity, matching

Argnums: TypeAlias = int | Sequence[int]

_FLOATS = frozenset({np.dtype(np.float32), np.dtype(np.float64)})


def is_number_list(x: Any) -> bool:
    """Whether this is a list of Python numbers, or of such lists. It counts as one array."""
    if type(x) is not list or not x:
        return False
    if type(x[0]) is list:
        return all(is_number_list(row) and len(row) == len(x[0]) for row in x)
    return all(map(isinstance, x, repeat((int, float, complex))))


def as_primals(values: Any, call: str, name: str) -> Any:
    """A nest of new tensors with these values, to differentiate by.

    New, so that a tensor which is also closed over, or passed twice, is not mistaken for them.
    """

    def primal(leaf: Any) -> Tensor:
        tensor = None if leaf is None or isinstance(leaf, str) else new_tensor(leaf)
        if tensor is not None and is_trainable(tensor._value.dtype):
            return tensor
        found = f"a {type(leaf).__name__}" if tensor is None else f"{tensor.dtype} values"
        place = [x is leaf for x in nest.flatten(values, is_number_list)].index(True)
        raise TypeError(
            f"{call} got {found} in {nest.paths(values, name, is_number_list)[place]}, which has "
            "no gradient. Use floats, such as 3.0 for 3, or choose other argnums."
        )

    return nest.map_leaves(primal, values, is_number_list)


def new_tensor(x: Any) -> Tensor:
    """`gt.array`, by the shortest way for a tensor or a plain array of floats."""
    if type(x) is np.ndarray and x.dtype in _FLOATS and not LEASES:
        return wrap(x.copy("K") if x.nbytes < buffers.LARGE else buffers.copy_of(x))
    return identity(x) if isinstance(x, Tensor) else array(x)


def choose(args: Sequence[Any], argnums: Argnums, call: str) -> tuple[list[Any], Any]:
    """The arguments with those in `argnums` made primals, and those primals as one nest."""
    numbers = (argnums,) if isinstance(argnums, int) else argnums
    replaced, primals = list(args), {}
    for number in numbers:
        if not -len(args) <= number < len(args) or (i := number % len(args)) in primals:
            raise TypeError(
                f"{call} has argnums={argnums}, but the call has {len(args)} positional arguments. "
                "Pass each argument to differentiate by position, and name it once."
            )
        replaced[i] = primals[i] = as_primals(args[i], call, f"args[{i}]")
    return replaced, replaced[argnums] if isinstance(argnums, int) else tuple(primals.values())


def split_aux(result: Any, has_aux: bool, call: str) -> tuple[Any, Any]:
    """A function's result as (value, auxiliary data)."""
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{call} has has_aux=True, but the function returned a {type(result).__name__}. "
            "Return a pair: (value, aux)."
        )
    return result[0], result[1]


def like_arguments(result: Any, arguments: Any, fresh: Any = None) -> Any:
    """The result as plain NumPy, if no tensor came in and nobody is listening.

    `fresh` is the part of it whose tensors nobody else holds, so that it may need no copy.
    """
    stack = current()
    if nest.has_tensor(arguments) or (stack.listeners and stack.active()):
        return result

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x._value.nbytes >= buffers.LARGE:
            is_spare = id(x) in spare and _owns_its_memory(x)
            return x._value if is_spare else buffers.copy_of(x._value)
        return np.array(x._value) if x._value.ndim else x._value[()]

    spare = () if fresh is None else set(map(id, nest.flatten(fresh)))
    return nest.map_leaves(plain, result)


def _owns_its_memory(x: Tensor) -> bool:
    """Whether no other array or tensor can see these values. Two gradients may share theirs."""
    if not buffers.is_exclusive(x, "_value", getattr):
        return False
    return x._value.base is None or bool(x._value.base.nbytes == x.nbytes)


def primals_and_tangents(primals: Any, tangents: Any, call: str) -> tuple[Any, Any]:
    """The arguments of a function as a tuple of primals, and the tangents as given for that."""
    if type(primals) not in (tuple, list) or is_number_list(primals):
        several = type(primals) is list and isinstance(tangents, list | tuple)
        primals, tangents = (primals, tangents) if several else ((primals,), (tangents,))
    return as_primals(tuple(primals), call, "primals"), tangents


def directions_of(primals: Any, leaves: list[Tensor], tangents: Any) -> list[Tensor]:
    """The tangent of each leaf of the primals, as a tensor of its shape and dtype."""
    given = nest.flatten_like(primals, tangents, "tangents")
    given = [new_tensor(x) if type(x) is np.ndarray else x for x in given]
    return list(map(matching, given, leaves, repeat("A tangent"), repeat("primal")))


def as_results(values: Any) -> Any:
    """What a function returned, with every leaf as a tensor."""
    return nest.map_leaves(_as_result, values, is_number_list)


def _as_result(leaf: Any) -> Tensor:
    if leaf is None:
        raise TypeError(
            "A transform got None among the results of its function. Return arrays, and pass "
            "anything else as auxiliary data with has_aux=True."
        )
    return as_tensor(leaf)
