"""`recompute_grad`: trade time for memory by running a function again in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.discarded import found_nan
from gradtape.gradient_tape import GradientTape
from gradtape.ops import nest
from gradtape.ops.elementwise import select
from gradtape.ops.listeners import current, using
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.transforms.arguments import as_results
from gradtape.transforms.custom import Body, by_position, name_of, with_rule


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function like `f` of which a tape keeps only the arguments and the results.

    The backward pass runs `f` again, with the same `gt.random` draws and variable values. Its
    assignments are not repeated. If the second result differs from the first, that raises.
    """
    bind, name = by_position(f), name_of(f)

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = bind(*args, **kwargs)
        stack = current()
        body = Body(name, stack)
        args = body.arguments(args)
        with using(stack.undifferentiated().plus(body)):
            results = as_results(f(*args, **kwargs))
        for variable, snapshot in body.snapshots.items():  # the tapes did not see these reads
            for listener in stack.listeners:
                listener.on_read(variable, snapshot)
        tensors = [x for x in nest.flatten(args) if isinstance(x, Tensor) and is_trainable(x.dtype)]
        variables = body.trainable_variables()

        def rule(upstreams: list[Tensor]) -> list[Array]:
            with GradientTape(watch_accessed_variables=False) as tape:
                tape.watch([tensors, variables])
                with using(current().plus(body.replay())):
                    again = nest.flatten(as_results(f(*args, **kwargs)))
            _check_same(nest.flatten(results), again, name)
            floats = [i for i, result in enumerate(again) if is_trainable(result.dtype)]
            targets, seeds = [again[i] for i in floats], [upstreams[i] for i in floats]
            return tape.gradient(targets, [*tensors, *variables], seeds, "zero")  # type: ignore[no-any-return]

        inputs = [*tensors, *[body.snapshots[variable] for variable in variables]]
        return with_rule(body, inputs, results, rule, linear=True)

    return recomputed


def _check_same(first: list[Tensor], second: list[Tensor], name: str) -> None:
    differs = [x.shape for x in first] != [x.shape for x in second]
    with using(current().undifferentiated()), np.errstate(all="ignore"):
        if differs or found_nan(list(map(_nan_if_apart, first, second))):
            raise RuntimeError(
                f"recompute_grad ran {name} again and got another result, so its gradient would "
                "be wrong. Draw with gt.random rather than np.random, and keep changing state in "
                "variables or pass it as an argument."
            )


def _nan_if_apart(a: Array, b: Array) -> Array:
    # BLAS may round differently when its operands lie elsewhere in memory.
    if is_trainable(a.dtype):
        allowed = 64 * np.finfo(a.dtype).eps * np.max(select(np.isfinite(a), abs(a), 0), initial=0)
        apart = (abs(a - b) > allowed) | (np.isnan(a) != np.isnan(b))
    else:
        apart = a != b
    return select(apart.any(), np.nan, 0.0)
