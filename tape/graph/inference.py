"""`infer_shapes`: the shapes and dtypes that a function gives, without computing anything.

Functions do integer arithmetic on shapes, so an unknown size cannot pass through them as a symbol.
Instead the function is traced several times, on tensors that hold nothing, with various sizes in
place of each unknown one. What all the trials that succeed agree on is known.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, permutations
from typing import Any

import numpy as np

from gradtape.graph.spec import TensorSpec
from gradtape.graph.trial import Trial
from gradtape.ops import nest
from gradtape.ops.op import Shape
from gradtape.ops.tensor import Tensor

_SIZES, _RANKS = (24, 1, 2, 3), (2, 1, 0, 3, 4, 5)  # to start from; 24 has many divisors
_MORE_SIZES = (*range(4, 65), 96, 128, 224, 256)
_REPAIRS = 60  # trials to get past one conflict
_BUDGET = 20_000  # ops, for all such trials together: a loop over a large guess takes long
_LARGE = 1000
_MORE_OPS, _MOST_ELEMENTS = 50, 2**24  # at which a trial of that size gives up


def infer_shapes(f: Callable[..., Any], /, *specs: Any, **keywords: Any) -> Any:
    """What `f` returns for arguments like these, with a `TensorSpec` in place of each array.

    Arguments may be nests, and whatever is not a spec is a constant. No op runs on the specs, no
    user's kernel runs, and variables and `gt.random` stay as they are. `f` may run several times.
    """
    if not callable(f):
        raise TypeError(f"infer_shapes got a {type(f).__name__}. Give it a function, then specs.")

    def attempt(
        size: int, rank: int, chosen: dict[Any, int], ops: float = np.inf, elements: float = np.inf
    ) -> Trial:
        return Trial(size, rank, chosen, ops, elements).run(f, specs, keywords)

    with warnings.catch_warnings(action="ignore"):  # they would be about the trials' sizes
        trials = _search(attempt)
    if trials[0].error:
        if trials[0].chosen:
            trials[0].error.add_note("infer_shapes tried various sizes for the unknown ones.")
        raise trials[0].error
    results = [trial.result for trial in trials]
    if len({nest.structure(result) for result in results}) > 1:
        raise ValueError(
            "infer_shapes got a function whose number of results depends on an unknown size or "
            "rank. State it in the spec."
        )
    return nest.pack(results[0], map(_agreed, zip(*map(nest.flatten, results), strict=True)))


Attempt = Callable[..., Trial]


def _search(attempt: Attempt) -> list[Trial]:
    """Trials that succeed with different choices; failing that, the one that got furthest."""
    first = attempt(_SIZES[0], _RANKS[0], {})
    kinds = {kind for kind, *_ in first.chosen}
    starts = [
        (size, rank)
        for rank in (_RANKS if "rank" in kinds else _RANKS[:1])
        for size in (_SIZES if kinds - {"test"} else _SIZES[:1])
    ]
    trials = [first, *[attempt(size, rank, {}) for size, rank in starts[1:]]]
    # With an unknown rank most starts fail for good, so only the most promising are repaired.
    failures = sorted([x for x in trials if x.error], key=lambda trial: -trial.progress)
    trials += _repaired(failures[: 2 * len(_SIZES)], attempt)
    if kinds and all(trial.error for trial in trials):
        trials += [attempt(size, _RANKS[0], {}) for size in _MORE_SIZES]
    found = [trial for trial in trials if not trial.error]
    if not found:
        return [max(trials, key=lambda trial: trial.progress)]
    best, vary = found[0], partial(attempt, found[0].size, found[0].rank)
    others = list(map(vary, _variations(best)))
    # Some results, such as every hundredth row, only begin to grow at a large size.
    for group in _groups(best):
        large = _multiple_above(best.chosen[group[0]], _LARGE)
        chosen = best.chosen | dict.fromkeys(group, large)
        others.append(vary(chosen, len(best.graph.nodes) + _MORE_OPS, _MOST_ELEMENTS))
    return found + [trial for trial in others if not trial.error]


def _repaired(failures: list[Trial], attempt: Attempt) -> Iterator[Trial]:
    """In each trial, change unknown sizes to get past one conflict after another."""
    budget = _BUDGET
    for best in failures:
        choices = list(islice(_repairs(best), _REPAIRS))
        while choices and budget > 0:
            trial = attempt(best.size, best.rank, choices.pop(0), budget)
            budget -= len(trial.graph.nodes)
            if trial.progress > best.progress:
                best = trial
                choices = list(islice(_repairs(best), _REPAIRS)) if best.error else []
        yield best


def _repairs(trial: Trial) -> Iterator[dict[Any, int]]:
    """Choices that may resolve a conflict, going by the sizes that its error speaks of."""
    named = list(dict.fromkeys(map(int, re.findall(r"\b\d+\b", str(trial.error)))))
    named = [n for n in named if 0 < n < 2**31][:6]
    pairs = list(permutations(named, 2))
    guesses: list[Callable[[int], list[int]]] = [
        lambda n: named,
        lambda n: [n * a // b for a, b in pairs if n * a % b == 0],
        lambda n: [n + a - b for a, b in pairs] + [a + 1 for a in named],
        lambda n: [a * b for a, b in pairs if a <= b] + [a * a for a in named],
    ]
    groups, tried = _groups(trial), set()
    for guess in guesses:
        for group in groups:
            for size in guess(trial.chosen[group[0]]):
                if size > 0 and size != trial.chosen[group[0]] and (group, size) not in tried:
                    tried.add((group, size))
                    yield trial.chosen | dict.fromkeys(group, size)


def _variations(trial: Trial) -> Iterator[dict[Any, int]]:
    """Other choices near those of a trial, to show what in its result depends on them."""
    for group in _groups(trial):
        n = trial.chosen[group[0]]
        beyond = _multiple_above(n, max(trial.bounds, default=0))
        for size in (1, n + 1, 2 * n, beyond):
            yield trial.chosen | dict.fromkeys(group, size)
        for key, other in zip(group, group[1:] + group[:1], strict=True) if n > 1 else ():
            yield trial.chosen | {key: n + 1, other: n - 1}  # only their sum may be fixed
    for key in trial.chosen:
        if key[0] == "test":
            yield trial.chosen | {key: 0}


def _multiple_above(n: int, bound: int) -> int:
    """A size well above a bound. As a multiple of `n`, it divides by whatever that does."""
    return n * (bound // n + 3)


def _groups(trial: Trial) -> list[tuple[Any, ...]]:
    """Unknown sizes to change together: each alone, and all those that are equal."""
    sizes = {key: n for key, n in trial.chosen.items() if key[0] == "size"}
    equal = [tuple([key for key in sizes if sizes[key] == n]) for n in sizes.values()]
    return list(dict.fromkeys([*[(key,) for key in sizes], *equal]))


def _agreed(leaves: Sequence[Any]) -> Any:
    """One leaf of the result, from that of each trial."""
    if not all(isinstance(x, Tensor | np.ndarray | np.generic) for x in leaves):
        return leaves[0] if all(x is leaves[0] or x == leaves[0] for x in leaves) else None
    shapes: set[Shape] = {x.shape for x in leaves}
    dtype = np.result_type(*{x.dtype for x in leaves})
    if len(set(map(len, shapes))) > 1:
        return TensorSpec(None, dtype)
    return TensorSpec(
        [n[0] if len(set(n)) == 1 else None for n in zip(*shapes, strict=True)], dtype
    )
