"""What the transforms share: taking plain NumPy in, and handing plain NumPy back."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradtape.ops import buffers, nest
from gradtape.ops.listeners import current
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.ops.values import array, as_tensor, matching

Argnums: TypeAlias = int | Sequence[int]


def is_number_list(x: Any) -> bool:
    """Whether this is a list of Python numbers, or of such lists. It counts as one array."""
    if type(x) is not list or not x:
        return False
    if type(x[0]) is list:
        return all(is_number_list(row) and len(row) == len(x[0]) for row in x)
    return all(isinstance(item, int | float | complex) for item in x)


def as_primals(values: Any, call: str, name: str = "the argument") -> Any:
    """A nest of new tensors with these values, to differentiate by.

    New, so that a tensor which is also closed over, or passed twice, is not mistaken for them.
    """
    leaves = []
    for i, leaf in enumerate(nest.flatten(values, is_number_list)):
        tensor = None if leaf is None or isinstance(leaf, str) else array(leaf)
        if tensor is None or not is_trainable(tensor.dtype):
            found = f"a {type(leaf).__name__}" if tensor is None else f"{tensor.dtype} values"
            raise TypeError(
                f"{call} got {found} in {nest.paths(values, name, is_number_list)[i]}, which has "
                "no gradient. Use floats, such as 3.0 for 3, or choose other argnums."
            )
        leaves.append(tensor)
    return nest.pack(values, leaves, is_number_list)


def choose(
    f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], argnums: Argnums, call: str
) -> tuple[Callable[[Any], Any], Any]:
    """`f` as a function of one nest, the arguments in `argnums`; and that nest, as primals."""
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
    if len(set(positions)) != len(numbers):
        raise TypeError(
            f"{call} has argnums={argnums}, but the call has {len(args)} positional arguments. "
            "Pass each argument to differentiate by position, and name it once."
        )

    def of_chosen(chosen: Any) -> Any:
        replaced = list(args)
        for position, value in zip(
            positions, [chosen] if isinstance(argnums, int) else chosen, strict=True
        ):
            replaced[position] = value
        return f(*replaced, **kwargs)

    primals = tuple([as_primals(args[i], call, f"args[{i}]") for i in positions])
    return of_chosen, primals[0] if isinstance(argnums, int) else primals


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
    if current().active() or any(isinstance(x, Tensor) for x in nest.flatten(arguments)):
        return result
    spare = {id(x) for x in nest.flatten(fresh)}

    def plain(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if id(x) in spare and x.nbytes >= buffers.LARGE and _owns_its_memory(x):
            return x._value
        return np.array(x._value)[()] if x.ndim == 0 else np.array(x._value)

    return nest.map_leaves(plain, result)


def _owns_its_memory(x: Tensor) -> bool:
    """Whether no other array or tensor can see these values. Two gradients may share theirs."""
    # Each count is one for the owner, and one for the call that asks.
    if sys.getrefcount(x._value) != 2 or not x._value.flags.writeable:
        return False
    if x._value.base is None:
        return True
    is_whole = type(x._value.base) is np.ndarray and x._value.base.nbytes == x.nbytes
    return is_whole and sys.getrefcount(x._value.base) == 2


def primals_and_tangents(primals: Any, tangents: Any, call: str) -> tuple[Any, Any]:
    """The arguments of a function and a direction for each, as two tuples of matching nests."""
    if type(primals) not in (tuple, list) or is_number_list(primals):
        several = type(primals) is list and isinstance(tangents, list | tuple)
        primals, tangents = (primals, tangents) if several else ((primals,), (tangents,))
    inputs = tuple([as_primals(x, call, f"primals[{i}]") for i, x in enumerate(primals)])
    given = nest.flatten_like(inputs, tangents, "tangents")
    leaves = zip(given, nest.flatten(inputs), strict=True)
    return inputs, nest.pack(inputs, [matching(t, x, "A tangent", "primal") for t, x in leaves])


def as_results(values: Any) -> Any:
    """What a function returned, with every leaf as a tensor."""
    if any(leaf is None for leaf in nest.flatten(values)):
        raise TypeError(
            "A transform got None among the results of its function. Return arrays, and pass "
            "anything else as auxiliary data with has_aux=True."
        )
    return nest.map_leaves(as_tensor, values, is_number_list)
