"""`recompute_grad`: trade time for memory by running a function again in the backward pass."""

import functools
from collections.abc import Callable
from typing import Any

from gradtape.gradient_tape import GradientTape
from gradtape.gradients.degenerate import is_differentiated
from gradtape.gradients.registry import builtin_rule
from gradtape.ops import nest
from gradtape.ops.elementwise import conj, select
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import current, using
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, is_trainable, unwrap
from gradtape.transforms.arguments import as_results
from gradtape.transforms.body import Body, by_position, check_same, marker_op, name_of
from gradtape.transforms.forward import ForwardAccumulator
from gradtape.transforms.replay import Replay
from gradtape.transforms.tangents import run_attached

_recompute = marker_op("Recompute")


@builtin_rule("Recompute", saves="none")
def recompute_gradient(op: ForwardOperation, *upstreams: Array) -> list[Array]:
    # Where the sweep has looked for discarded elements, it says which of the results count.
    gradients = run_attached(op, "rule", [*upstreams, *op.attrs.get("counts", ())])
    return [*(map(unwrap, gradients) if current().plain else gradients), *[None] * len(op.outputs)]


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function like `f` of which a tape keeps only the arguments and the results.

    The backward pass runs `f` again, with the same `gt.random` draws and variable values. Its
    assignments are not repeated. If the second result differs from the first, that raises.
    """
    bind, name = by_position(f), name_of(f)

    @unwinding
    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        stack = current()
        body = Body(name, stack)
        args, kwargs = bind(*args, **kwargs)
        with using(stack.undifferentiated().plus(body)):
            results = as_results(f(*args, **kwargs))
        for variable, snapshot in body.snapshots.items():  # the tapes did not see these reads
            for listener in stack.listeners:
                if listener.differentiates:
                    listener.on_read(variable, snapshot)
        tensors = [x for x in nest.flatten(args) if isinstance(x, Tensor) and is_trainable(x.dtype)]
        variables = body.trainable_variables()
        sources = [*tensors, *variables]

        def again() -> list[Tensor]:
            with using(current().plus(Replay(body))):
                repeated = as_results(f(*args, **kwargs))
            check_same(results, repeated, name)
            return nest.flatten(repeated)

        def rule(values: list[Tensor]) -> list[Array]:
            with GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources)
                outputs = again()
                upstreams, counts = values[: len(outputs)], values[len(outputs) :]
                if counts:
                    outputs = list(map(_counted, outputs, counts))
                pairs = zip(outputs, upstreams, strict=True)
                ends = [_target_and_seed(*pair) for pair in pairs if is_trainable(pair[0].dtype)]
            targets, seeds = [target for target, _ in ends], [seed for _, seed in ends]
            return tape.gradient(targets, sources, seeds, "zero")  # type: ignore[no-any-return]

        def tangent_rule(tangents: list[Tensor]) -> list[Array]:
            with ForwardAccumulator(sources, tangents[: len(sources)]) as accumulator:
                outputs = again()
            return accumulator.jvp(outputs)  # type: ignore[no-any-return]

        inputs = [*tensors, *[body.snapshots[variable] for variable in variables]]
        return body.with_rules(_recompute, inputs, results, rule=rule, tangent_rule=tangent_rule)

    return recomputed


def _target_and_seed(output: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
    """A zero in a constant seed would discard, though an upstream's may come from arithmetic."""
    return (output, upstream) if is_differentiated(upstream) else (output * conj(upstream), None)


def _counted(output: Tensor, counts: Tensor) -> Array:
    return select(counts, output, 0) if is_trainable(output.dtype) else output
