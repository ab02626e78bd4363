"""`jvp`: forward mode without a `with` block."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.discarded import any_nan, found_nan
from gradtape.ops import nest
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import current, using
from gradtape.ops.tensor import Tensor, is_trainable, unwrap, wrap
from gradtape.transforms.arguments import (
    as_results,
    like_arguments,
    primals_and_tangents,
    split_aux,
)
from gradtape.transforms.forward import ForwardAccumulator
from gradtape.transforms.replay import Observer, Replay
from gradtape.transforms.reverse import vjp


@unwinding
def jvp(f: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """`f(*primals)` and its derivative in the direction of `tangents`, in one forward pass.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(value, tangent, aux)`.
    """
    inputs, given = primals_and_tangents(primals, tangents, "jvp")
    observer = Observer()
    with ForwardAccumulator(inputs, given) as accumulator, using(current().plus(observer)):
        value, aux = split_aux(f(*inputs), has_aux, "jvp")
        value = as_results(value)
    tangent = accumulator.jvp(value, "zero")

    # A NaN may be a zero in the direction meeting an infinite slope. Only a tape can tell.
    floats = [x for x in nest.flatten(tangent) if is_trainable(x.dtype)]
    if accumulator._needs_curvature or _has_nan(floats):

        def again(*inputs: Any) -> Any:
            with using(current().plus(Replay(observer))):
                return split_aux(f(*inputs), has_aux, "jvp")[0]

        tangent = _by_tapes(again, inputs, list(accumulator._primals.values()), tangent)
    return like_arguments(
        (value, tangent, aux) if has_aux else (value, tangent), (primals, tangents)
    )


@np.errstate(all="ignore")
def _has_nan(tensors: list[Tensor]) -> bool:
    return found_nan(tensors) if current().listeners else any_nan(*map(unwrap, tensors))


def _by_tapes(f: Callable[..., Any], inputs: Any, directions: Any, tangent: Any) -> Any:
    """The same tangent, as the transpose of the pullback."""
    leaves = nest.flatten(tangent)
    floats = [i for i, leaf in enumerate(leaves) if is_trainable(leaf.dtype)]

    def float_results(*inputs: Any) -> list[Any]:
        results = nest.flatten(as_results(f(*inputs)))
        return [results[i] for i in floats]

    value, pullback = vjp(float_results, *inputs)
    try:
        _, transpose = vjp(pullback, [wrap(np.ones(y.shape, y.dtype)) for y in value])
        (found,) = transpose(nest.pack(inputs, directions))
    except LookupError:  # a rule that cannot be transposed
        return tangent
    for i, leaf in zip(floats, found, strict=True):
        leaves[i] = leaf
    return nest.pack(tangent, leaves)
