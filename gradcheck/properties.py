"""`check_op`: the gradient check on inputs that Hypothesis draws, and shrinks if it fails."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradtape.gradcheck.check import check_gradient
from gradtape.gradcheck.problem import Array
from gradtape.gradcheck.report import GradientCheckError, Report
from gradtape.ops.overrides import PUBLIC

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

Domain = tuple[float, float]


def check_op(
    op: Callable[..., Any],
    *domains: Domain,
    shapes: str | None = None,
    dtypes: Any = (np.float64, np.float32),
    order: int = 1,
    modes: Sequence[str] = ("reverse",),
    examples: int = 50,
    seed: int = 0,
) -> None:
    """Check an op's gradient on many inputs: `check_op(np.log, (0.1, 10))`.

    Give a `(low, high)` for each input, one for them all, or none for (-3, 3). The inputs' shapes
    broadcast together, unless `shapes` says otherwise with a signature such as
    `"(m,n),(n,k)->(m,k)"`. Zeros, ties and empty arrays are drawn often.

    Raises GradientCheckError for the smallest input that fails. Inputs at which differences cannot
    tell are passed over, and so are empty ones that the op refuses.
    """
    __tracebackhide__ = True
    try:
        import hypothesis
    except ImportError as error:
        raise ImportError("check_op needs Hypothesis: pip install 'gradtape[check]'.") from error
    count = shapes.partition("->")[0].count("(") if shapes else len(domains)
    if len(domains) < 2:
        domains = (domains or ((-3.0, 3.0),)) * (count if shapes else _arity(op))
    elif len(domains) != count:
        raise ValueError(f"check_op got {len(domains)} domains for {shapes}. Give one or {count}.")
    dtypes = list(dtypes) if isinstance(dtypes, list | tuple) else [dtypes]
    for domain in domains:
        if np.shape(domain) != (2,) or not -math.inf < domain[0] < domain[1] < math.inf:
            raise ValueError(f"check_op got the domain {domain!r}. Give a finite (low, high).")
    passed: list[bool] = []
    undecided = Report(getattr(op, "__name__", "the op"), doubts=["no input had any elements"])

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(_inputs(domains, shapes, dtypes))
    def gradient_is_right(inputs: list[Array]) -> None:
        nonlocal undecided
        empty = not all(x.size for x in inputs)
        try:
            report = check_gradient(
                op, *inputs, order=order, modes=modes, seed=seed, raise_on_failure=False
            )
        except ValueError:
            if empty:  # as `max` does
                return
            raise
        if report.verdict == "fail":
            report.notes.append(f"the smallest inputs that fail are {inputs!r}")
            raise GradientCheckError(report)
        if report.verdict == "inconclusive":
            undecided = report
        passed.append(report.verdict == "pass" and not empty)

    gradient_is_right()
    if not any(passed):
        raise GradientCheckError(undecided)


def _arity(op: Callable[..., Any]) -> int:
    original = next((function for function, twin in PUBLIC.items() if twin is op), op)
    if isinstance(kernel := inspect.unwrap(original), np.ufunc):
        return kernel.nin
    required = [
        each
        for each in inspect.signature(op).parameters.values()
        if each.kind <= each.POSITIONAL_OR_KEYWORD and each.default is each.empty
    ]
    return len(required) or 1


def _inputs(
    domains: Sequence[Domain], signature: str | None, dtypes: Sequence[Any]
) -> SearchStrategy[list[Array]]:
    from hypothesis import strategies as st
    from hypothesis.extra.numpy import mutually_broadcastable_shapes

    family: dict[str, Any] = {"signature": signature} if signature else {"num_shapes": len(domains)}

    @st.composite
    def inputs(draw: DrawFn) -> list[Array]:
        dtype = np.dtype(draw(st.sampled_from(dtypes)))
        shortest = draw(st.sampled_from([1, 1, 1, 0]))
        shapes = mutually_broadcastable_shapes(**family, max_dims=2, min_side=shortest, max_side=3)
        drawn = [0.0]  # numbers to repeat, for zeros and ties

        def number(low: float, high: float) -> float:
            again = [x for x in drawn if low <= x <= high]
            if again and draw(st.integers(0, 3)) == 3:
                return draw(st.sampled_from(again))
            # A few digits read well in a report, and keep clear of underflow.
            finest = min(abs(size) for size in (low, high, high - low) if size)
            digits = 3 - math.floor(math.log10(finest))
            drawn.append(min(max(round(draw(st.floats(low, high)), digits) + 0.0, low), high))
            return drawn[-1]

        arrays = []
        for shape, domain in zip(draw(shapes).input_shapes, domains, strict=True):
            parts = [
                np.reshape([number(*domain) for _ in range(math.prod(shape))], shape)
                for _ in range(2 if dtype.kind == "c" else 1)
            ]
            arrays.append(np.array(parts[0] + 1j * parts[1] if parts[1:] else parts[0], dtype))
        return arrays

    return inputs()
