"""`register_op`: ops whose kernels come from outside the library."""

import functools
import inspect
from collections.abc import Callable
from itertools import repeat
from typing import Any, get_args

import numpy as np

from gradtape.ops import buffers, nest
from gradtape.ops.dispatch import apply, holds_tensor
from gradtape.ops.late import load_ops
from gradtape.ops.op import Kind, Op, define
from gradtape.ops.tensor import Tensor, as_numeric, read_only

Kernel = Callable[..., Any]


def register_op(
    name: str,
    kernel: Kernel | None = None,
    *,
    kind: Kind = "other",
    shape: Callable[..., Any] | None = None,
    samples: Any = None,
) -> Any:
    """Turn a function of plain arrays into an op that tapes record. Also works as a decorator.

    Positional arguments are the op's inputs, and a list of tensors counts as several. Keyword
    arguments are its attrs. The kernel gets read-only arrays, and returns one or a tuple.
    `kind` lets the transforms take short cuts, `shape(*input_shapes, **attrs)` serves
    `infer_shapes`, and `samples` lists the inputs that `python -m gradtape check` tries.
    """
    if not isinstance(name, str):
        raise TypeError(
            f'register_op got a {type(name).__name__} as name. Write register_op("Name").'
        )
    if kind not in get_args(Kind):
        raise ValueError(f"register_op got kind={kind!r}. Choose from {get_args(Kind)}.")
    if kernel is None:
        return functools.partial(register_op, name, kind=kind, shape=shape, samples=samples)

    load_ops(name)  # so that the name is refused now, and not when the built-in op is first used
    op = define(Op(name, guarded(kernel, name), kind, shape=shape, foreign=True, samples=samples))
    required = _required_parameters(kernel)

    @functools.wraps(kernel)
    def call(*args: Any, **attrs: Any) -> Any:
        if not attrs and all(map(isinstance, args, repeat(Tensor))):
            return apply(op, args, attrs)
        # An input may be named, as in softplus(x=t), and is an input all the same.
        for parameter in required[len(args) :]:
            if not (holds_tensor(attrs.get(parameter)) or type(attrs.get(parameter)) is np.ndarray):
                break
            args += (attrs.pop(parameter),)
        for keyword, value in attrs.items():
            if any(map(holds_tensor, nest.flatten(value))):
                raise TypeError(
                    f"{name} got a tensor for the keyword {keyword}, but keywords are settings, "
                    "which get no gradient. Pass it by position."
                )
        # The caller may change an array or a list before the backward pass reads it.
        attrs = nest.map_leaves(_frozen, attrs) if attrs else attrs
        counts = tuple([len(x) if _is_list_input(x) else None for x in args])
        if any(counts):
            args = tuple([part for x in args for part in (x if _is_list_input(x) else [x])])
            attrs["list_lengths"] = counts
        return apply(op, args, attrs)

    call.op = op  # type: ignore[attr-defined]
    return call


def _required_parameters(kernel: Kernel) -> list[str]:
    if not inspect.isfunction(kernel):
        return []
    return list(kernel.__code__.co_varnames[: kernel.__code__.co_argcount])


def _frozen(setting: Any) -> Any:
    return read_only(setting.copy()) if isinstance(setting, np.ndarray) else setting


def _is_list_input(x: Any) -> bool:
    return isinstance(x, list | tuple) and any(
        holds_tensor(part) or isinstance(part, np.ndarray) for part in x
    )


def protected(x: Any) -> Any:
    """A value as a user's code gets it: an array that refuses writes, or a Python number."""
    return read_only(np.asarray(x) if isinstance(x, np.generic) else x)


def own_copy(result: Any, subject: str) -> np.ndarray[Any, Any]:
    """A copy of what a user's code returned, since that code may keep and reuse its array."""
    array = as_numeric(result, subject)
    return array.copy() if array.nbytes < buffers.LARGE else buffers.copy_of(array)


def guarded(kernel: Kernel, name: str) -> Kernel:
    """A kernel that cannot write to its inputs, and whose results nobody else holds."""
    subject = f"The result of {name}"

    @functools.wraps(kernel)
    def run(*inputs: Any, list_lengths: Any = None, **attrs: Any) -> Any:
        args = list(map(protected, inputs))
        if list_lengths:
            flat = iter(args)
            args = [[next(flat) for _ in range(n)] if n else next(flat) for n in list_lengths]
        result = kernel(*args, **attrs)
        if not isinstance(result, tuple):
            return own_copy(result, subject)
        copies = tuple([own_copy(part, subject) for part in result])
        return copies if len(copies) > 1 else copies[0]

    return run
