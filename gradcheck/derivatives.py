"""The engine's derivatives of a subject, in the form that the judge takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gradtape.gradcheck.problem import Array, ArrayMap, Layout, signed
from gradtape.gradcheck.promises import COPY_ADVICE, BrokenPromise, require_like
from gradtape.gradcheck.report import Failure
from gradtape.gradcheck.subject import Subject
from gradtape.gradients.registry import OPAQUE_RULE, GradientRegistry, Rule, registry
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.ops.values import or_zeros
from gradtape.tape import Tape
from gradtape.transforms.jvp import jvp


class _Inspector(GradientRegistry):
    """The usual rules, with a note of what the last of the user's rules was given and returned."""

    def __init__(self) -> None:
        self.table = registry.table
        self.last: tuple[ForwardOperation, Any] | None = None

    def lookup(self, op_name: str) -> Rule:
        self.last, rule = None, registry.lookup(op_name)
        backward = rule.backward
        if backward is None or not rule.foreign:
            return rule

        def noting(op: ForwardOperation, *upstreams: Any) -> Any:
            result = backward(op, *upstreams)
            self.last = op, result
            return result

        return replace(rule, backward=noting)

    def explain(self) -> None:
        """Raise BrokenPromise if that rule returned a wrong shape or dtype."""
        if self.last is not None:
            op, result = self.last
            gradients = result if isinstance(result, tuple | list) else [result]
            for i, (gradient, like) in enumerate(zip(gradients, op.inputs, strict=False)):
                if op.needs[i] and hasattr(gradient, "shape") and len(gradients) == len(op.inputs):
                    require_like(gradient, like.shape, like.dtype, f"input {i}")


@contextmanager
def _as_failure(inspector: _Inspector | None = None) -> Iterator[None]:
    """Turn an error in a rule into a finding: a rule that raises is a wrong rule."""
    try:
        yield
    except Exception as error:
        if inspector is not None:
            inspector.explain()
        raise BrokenPromise(failure_from(error)) from error


def failure_from(error: Exception) -> Failure:
    """Describe an error that a rule or a kernel raised."""
    if "read-only" in str(error):
        return Failure(f"an argument is overwritten ({error})", "mutated argument", COPY_ADVICE)
    if OPAQUE_RULE in str(error):
        return Failure("the rule cannot be differentiated", "opaque rule", str(error))
    return Failure(f"the gradient raised {type(error).__name__}: {error}", "error")


def recorded(subject: Subject, tensors: Sequence[Tensor], tape: Tape) -> list[Tensor]:
    """Run the subject under a tape that watches its inputs."""
    for tensor in tensors:
        tape.watch(tensor)
    try:
        tape.open()
        return subject.run(tensors)
    finally:
        tape.close()


def _or_zeros(gradients: Sequence[Tensor | None], like: Sequence[Tensor]) -> list[Tensor]:
    return [or_zeros(gradient, x.shape, x) for gradient, x in zip(gradients, like, strict=True)]


def pullback(subject: Subject, arrays: Sequence[Array]) -> ArrayMap:
    """Record the subject at `arrays`, and return the map from upstreams to gradients."""
    inspector = _Inspector()
    tape, tensors = Tape(registry=inspector), [wrap(array) for array in arrays]
    outputs = recorded(subject, tensors, tape)

    def pull(upstreams: Sequence[Array]) -> list[Array]:
        with _as_failure(inspector):
            gradients = tape.compute_gradient(outputs, tensors, [wrap(u) for u in upstreams])
        return [np.asarray(unwrap(gradient)) for gradient in _or_zeros(gradients, tensors)]

    return pull


def pushforward(subject: Subject, arrays: Sequence[Array]) -> ArrayMap:
    """Return the map from the inputs' tangents at `arrays` to those of the outputs."""

    def push(tangents: Sequence[Array]) -> list[Array]:
        with _as_failure():
            _, pushed = jvp(subject.run, [list(map(wrap, arrays))], [list(map(wrap, tangents))])
        return [np.asarray(unwrap(tangent)) for tangent in pushed]

    return push


def differentiated(subject: Subject, rng: np.random.Generator) -> Subject:
    """Return the subject's gradient, as a function of its inputs and of its upstreams."""
    count, results = len(subject.arrays), subject.forward(subject.arrays)
    names = subject.output_names or ["output"] * len(results)
    layout = Layout(results, names)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        tape, inputs = Tape(), tensors[:count]
        outputs = recorded(subject, inputs, tape)
        return _or_zeros(tape.compute_gradient(outputs, inputs, tensors[count:]), inputs)

    return Subject(
        subject.name,
        run,
        subject.arrays + layout.unpack(signed(rng, layout.size, 0.5, 2.0)),
        subject.names + [f"upstream({name})" for name in names],
        [f"gradient({name})" for name in subject.names],
    )


MODES: dict[str, Callable[[Subject, Sequence[Array]], ArrayMap]] = {
    "reverse": pullback,
    "forward": pushforward,
}
