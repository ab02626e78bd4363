"""`jacobian` and `hessian` of a function."""

import functools
from collections.abc import Callable
from typing import Any

from gradtape.gradient_tape import GradientTape
from gradtape.ops import nest
from gradtape.ops.interrupts import unwinding
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import or_zeros
from gradtape.transforms.arguments import (
    Argnums,
    as_results,
    choose,
    like_arguments,
    split_aux,
)
from gradtape.transforms.second_order import hessian_blocks


def jacobian(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the Jacobian of `f`, of shape `result.shape + argument.shape`.

    For nests it is a nest like the result, of nests like the arguments in `argnums`. `f` runs
    once; the shapes then decide between forward and reverse mode. With `has_aux`, `f` returns
    `(value, aux)` and the result is `(jacobian, aux)`.
    """

    @unwinding
    @functools.wraps(f, updated=())
    def jacobian_of(*args: Any, **kwargs: Any) -> Any:
        replaced, primals = choose(args, argnums, "jacobian")
        with GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(primals)
            value, aux = split_aux(f(*replaced, **kwargs), has_aux, "jacobian")
            value = as_results(value)
            parts = _parts(value)
        result = _jacobian(tape, value, parts, primals)
        return like_arguments(
            (result, aux) if has_aux else result, (*args, *kwargs.values()), result
        )

    return jacobian_of


def _parts(value: Any) -> list[list[Tensor]]:
    """To a tape a complex target is its real part, so the imaginary one is asked for too."""
    return [[y, y.imag] if y.dtype.kind == "c" else [y] for y in nest.flatten(value)]


def _jacobian(tape: GradientTape, value: Any, parts: list[list[Tensor]], primals: Any) -> Any:
    sources = nest.flatten(primals)
    found = tape.jacobian(parts, sources, "zero")
    return nest.pack(value, [nest.pack(primals, map(_joined, sources, *each)) for each in found])


def _joined(source: Tensor, of_real: Tensor, of_imaginary: Tensor | None = None) -> Tensor:
    if of_imaginary is None or source.dtype.kind == "c":
        return of_real
    return of_real + 1j * of_imaginary


def hessian(
    f: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the second derivatives of `f`: the Jacobian of its Jacobian."""

    @unwinding
    @functools.wraps(f, updated=())
    def hessian_of(*args: Any, **kwargs: Any) -> Any:
        replaced, primals = choose(args, argnums, "hessian")
        sources = nest.flatten(primals)
        with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(primals)
            value, aux = split_aux(f(*replaced, **kwargs), has_aux, "hessian")
            value = as_results(value)
            is_scalar = isinstance(value, Tensor) and not value.ndim and value.dtype.kind == "f"
            if not is_scalar:  # the tape records the making of its own first Jacobian
                parts = _parts(first := _jacobian(tape, value, _parts(value), primals))
        if is_scalar:
            found = iter(tape._second_order(hessian_blocks, value, sources, []))
            rows = [[or_zeros(next(found), y.shape + x.shape, x) for x in sources] for y in sources]
            result = nest.pack(primals, [nest.pack(primals, row) for row in rows])
        else:
            result = _jacobian(tape, first, parts, primals)
        return like_arguments(
            (result, aux) if has_aux else result, (*args, *kwargs.values()), result
        )

    return hessian_of
