"""Reverse mode without a `with` block: `grad`, `value_and_grad` and `vjp`."""

import functools
from collections.abc import Callable
from typing import Any

from gradtape.gradient_tape import GradientTape
from gradtape.ops import nest
from gradtape.ops.interrupts import unwinding
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.ops.values import as_tensor, or_zeros
from gradtape.transforms.arguments import (
    Argnums,
    as_primals,
    as_results,
    choose,
    directions_of,
    like_arguments,
    primals_and_tangents,
    split_aux,
)
from gradtape.transforms.second_order import hessian_times


def value_and_grad(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives `(f(...), gradient)`, where `f` returns a real scalar.

    The gradient is by the arguments in `argnums`, which may be nests. With `has_aux`, `f` returns
    `(value, aux)` and the result is `((value, aux), gradient)`.
    """

    @functools.wraps(f, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> Any:
        value, aux, gradient = _differentiate(f, args, kwargs, argnums, has_aux)
        result = (value, aux) if has_aux else value, gradient
        return like_arguments(result, (*args, *kwargs.values()), gradient)

    return with_gradient


def grad(f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, which returns a real scalar.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.
    """

    @functools.wraps(f, updated=())
    def gradient_of(*args: Any, **kwargs: Any) -> Any:
        _, aux, gradient = _differentiate(f, args, kwargs, argnums, has_aux)
        return like_arguments(
            (gradient, aux) if has_aux else gradient, (*args, *kwargs.values()), gradient
        )

    return gradient_of


@unwinding
def _differentiate(
    f: Callable[..., Any], args: Any, kwargs: Any, argnums: Argnums, has_aux: bool
) -> tuple[Tensor, Any, Any]:
    args, primals = choose(args, argnums, "grad")
    tape = GradientTape(watch_accessed_variables=False)
    # This line enters every function's tape, so hot tapes need another way to tell them apart.
    tape._site = getattr(f, "__module__", None), getattr(f, "__qualname__", type(f))
    with tape:
        tape.watch(primals)
        value, aux = split_aux(f(*args, **kwargs), has_aux, "grad")
        value = _real_scalar(value)
    return value, aux, tape.gradient(value, primals, None, "zero")


def _real_scalar(value: Any) -> Tensor:
    value = float(value) if type(value) is int else value  # a branch may well `return 0`
    tensor = None if value is None or nest.structure(value) else as_tensor(value)
    if tensor is None or tensor.shape != () or tensor.dtype.kind != "f":
        found = type(value).__name__ if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
        raise TypeError(
            f"grad needs a function that returns a real scalar, but got {found}. Reduce it with "
            "np.sum, pass has_aux=True for extra results, or use gt.jacobian."
        )
    return tensor


@unwinding
def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from a weight for each result to a gradient for each primal.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(value, pullback, aux)`.
    """
    inputs = as_primals(primals, "vjp", "primals")
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        value, aux = split_aux(f(*inputs), has_aux, "vjp")
        value = as_results(value)

    def pullback(cotangents: Any) -> Any:
        given = nest.flatten_like(value, cotangents, "The cotangent")
        pairs = [
            pair
            for pair in zip(nest.flatten(value), given, strict=True)
            if is_trainable(pair[0].dtype)
        ]
        targets, seeds = [target for target, _ in pairs], [seed for _, seed in pairs]
        return like_arguments(tape.gradient(targets, inputs, seeds, "zero"), (primals, cotangents))

    plain_value, aux = like_arguments((value, aux), primals)
    return (plain_value, pullback, aux) if has_aux else (plain_value, pullback)


@unwinding
def hvp(f: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """The Hessian of a real scalar function times a direction, without forming the Hessian.

    `primals` and `tangents` are tuples, as for `jvp`. So is the result, for several primals.
    """
    inputs, given = primals_and_tangents(primals, tangents, "hvp")
    sources = nest.flatten(inputs)
    directions = directions_of(inputs, sources, given)
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        value = _real_scalar(f(*inputs))
    found = tape._second_order(hessian_times, value, sources, directions)
    product = nest.pack(
        inputs, [or_zeros(y, x.shape, x) for y, x in zip(found, sources, strict=True)]
    )
    return like_arguments(product if len(inputs) > 1 else product[0], (primals, tangents), product)
