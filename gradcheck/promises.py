"""What a rule must do whatever the function is. None of it needs differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradtape.gradcheck.line import Floats
from gradtape.gradcheck.problem import Array, ArrayMap, Claim, Function, precision_of, signed
from gradtape.gradcheck.report import Failure

COPY_ADVICE = "Compute a new array, as in `g = g * y`, and leave the arguments as they came."
MISSING_SUM = "missing sum over a broadcast axis"
SUM_ADVICE = "Sum the gradient over each axis along which the input was broadcast."


class BrokenPromise(Exception):
    """A rule did something that ends the check at once."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.problem)
        self.failure = failure


def guarded(linear_map: ArrayMap, like: Sequence[Array], names: Sequence[str]) -> ArrayMap:
    """Wrap a rule so that it must return one array like each of `like`, and change nothing."""

    def checked(seeds: Sequence[Array]) -> Sequence[Array]:
        copies = [seed.copy() for seed in seeds]
        results = [np.asarray(result) for result in linear_map(copies)]
        require_unchanged(seeds, copies, "the rule overwrites its upstream gradient")
        if len(results) != len(like):
            problem = f"the rule returns {len(results)} gradients for {len(like)} inputs"
            raise BrokenPromise(Failure(problem, "wrong count", "Return one for each input."))
        for result, model, name in zip(results, like, names, strict=True):
            require_like(result, model.shape, model.dtype, name)
        return [r if m.dtype.kind == "c" else r.real for r, m in zip(results, like, strict=True)]

    return checked


def require_unchanged(before: Sequence[Array], after: Sequence[Array], problem: str) -> None:
    """Raise BrokenPromise if any array differs from its earlier copy."""
    if any(old.tobytes() != new.tobytes() for old, new in zip(before, after, strict=True)):
        raise BrokenPromise(Failure(problem, "mutated argument", COPY_ADVICE))


def require_like(gradient: Array, shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    """Raise BrokenPromise unless a gradient has its input's shape and at least its precision."""
    if gradient.shape != shape:
        problem = f"the gradient of {name} has shape {gradient.shape}, but {name} has shape {shape}"
        cause, advice = "wrong shape", "Give the gradient its input's shape."
        if gradient.shape == shape[::-1]:
            cause, advice = "transposed", "Transpose the gradient."
        elif broadcasts_to(shape, gradient.shape):
            cause, advice = MISSING_SUM, SUM_ADVICE
        raise BrokenPromise(Failure(problem, cause, advice, input=name))
    if gradient.dtype.kind not in "fc" or precision_of(gradient.dtype) > precision_of(dtype):
        problem = f"the gradient of {name} has dtype {gradient.dtype}, but {name} is {dtype}"
        advice = "Compute the gradient in its input's dtype: a cast afterwards restores no digits."
        raise BrokenPromise(Failure(problem, "narrower dtype", advice, input=name))


def broadcasts_to(shape: tuple[int, ...], larger: tuple[int, ...]) -> bool:
    """Tell whether NumPy would stretch `shape` to `larger`."""
    pairs = zip(shape[::-1], larger[::-1], strict=False)
    return len(shape) <= len(larger) and all(size in (1, other) for size, other in pairs)


def require_linear(function: Function, claim: Claim, rng: np.random.Generator) -> None:
    """Raise BrokenPromise unless the rule is repeatable, and scales with its upstream gradient.

    The factors are powers of two, which scale a linear rule's rounding errors too. A rule that
    passes here and is not additive still fails against the differences.
    """
    word = "upstream gradient" if claim.mode == "reverse" else "tangent"
    usable = function.finite if claim.mode == "reverse" else np.isfinite(function.point)
    seed = claim.representable(signed(rng, claim.source.size, 0.5, 3.0) * usable)
    answer = claim.apply(seed)

    def expect(factor: float, got: Floats, problem: str, cause: str, advice: str) -> None:
        expected, slack = factor * answer, max(1e-6, claim.allowance)
        slot = _worst_difference(claim, expected, got, slack)
        if slot is not None and factor > 0 and claim.solver:
            # Its absolute tolerance does not shrink with the upstream.
            slack += claim.solver.slack / min(factor, 1.0)
            slot = _worst_difference(claim, expected, got, slack)
        if slot is not None:
            which, element = claim.target.locate(slot)
            problem += (
                f": for {claim.target.describe(slot)} it gives {got[slot]:.10g}, "
                f"not {expected[slot]:.10g}"
            )
            raise BrokenPromise(Failure(problem, cause, advice, claim.target.names[which], element))

    advice = "Keep no state between calls and draw no random numbers; save what the rule needs."
    for _ in range(2):
        problem = "the rule gives two answers to the same question"
        expect(1.0, claim.apply(seed), problem, "two answers", advice)

    large, small = (2.0**20, 2.0**-12) if claim.precision < 1e-4 else (4.0, 0.5)
    for factor in (-1.0, large, small, 0.0):
        got = claim.apply(factor * seed)
        cause, advice = "not linear", f"Do not clip, mask, square or add to the {word}."
        if ((got == answer) & (answer != 0)).any() and factor < 0:
            same = got == answer
            if np.array_equal(claim.apply(2 * seed)[same], answer[same]):
                cause, advice = "upstream ignored", f"Multiply the derivative by the {word}."
        got = np.where(np.isfinite(got), got, factor * answer)  # overflow is no fault of the rule
        problem = f"the rule is not linear in its {word}. With that multiplied by {factor:.10g}"
        expect(factor, got, problem, cause, advice)


def _worst_difference(claim: Claim, expected: Floats, got: Floats, slack: float) -> int | None:
    """Return the slot where two answers differ most, if by more than `slack` of their size."""
    gaps = np.where(np.isfinite(expected), np.abs(got - expected), 0.0)
    for which, dtype in enumerate(claim.target.dtypes):
        slots = claim.target.slots(which)
        if gaps[slots].any():
            size = np.abs(np.nan_to_num(expected[slots], posinf=0, neginf=0)).max()
            underflow = max(float(np.finfo(dtype).tiny), 1e-37)  # the rule may work in float32
            if not gaps[slots].max() <= slack * size + underflow:
                return int(slots[gaps[slots].argmax()])
    return None
