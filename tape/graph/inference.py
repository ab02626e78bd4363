"""`infer_shapes`: the shapes and dtypes that a function gives, without computing anything.

Functions do integer arithmetic on shapes, so an unknown size cannot pass through them as a symbol.
Instead the function is traced several times, on tensors that hold nothing, with various sizes in
place of each unknown one. What all the trials that succeed agree on is known.
"""

import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations
from typing import Any

import numpy as np

from gradtape.graph.forms import result_forms
from gradtape.graph.graph import Value
from gradtape.graph.shapes import ShapeTrace
from gradtape.ops import nest
from gradtape.ops.dispatch import hand_to
from gradtape.ops.listeners import Exit, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op, Shape
from gradtape.ops.tensor import Tensor, unwrap, wrap
from gradtape.ops.values import zeros
from gradtape.ops.variable import Variable

_SIZES, _RANKS = (24, 1, 2, 3), (2, 1, 0, 3, 4, 5)  # to start from; 24 has many divisors
_MORE_SIZES = (*range(4, 65), 96, 128, 224, 256)
_REPAIRS = 60  # trials to get past one conflict
_BUDGET = 20_000  # ops, for all such trials together: a loop over a large guess takes long


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A shape and a dtype. None stands for an unknown size, or as the shape for an unknown rank."""

    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[int | None] | None, dtype: Any = float) -> None:
        try:
            sizes = shape if shape is None else tuple(map(_size, shape))
        except TypeError:
            raise TypeError(
                f"TensorSpec got the shape {shape!r}. Give None, or a tuple of integers and None."
            ) from None
        if np.dtype(dtype).kind not in "biufc":
            raise TypeError(f"TensorSpec got the dtype {np.dtype(dtype)}. Tensors hold numbers.")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", np.dtype(dtype))

    def __repr__(self) -> str:
        return f"TensorSpec({self.shape}, {str(self.dtype)!r})"


def _size(n: Any) -> int | None:
    if n is not None and operator.index(n) < 0:
        raise ValueError(f"TensorSpec got the size {n}. Write None for a size that is unknown.")
    return n if n is None else operator.index(n)


def _is_spec(x: Any) -> bool:
    return isinstance(x, TensorSpec)


class NeedsValues(TypeError):
    """The function looks at a value, so no choice of sizes will help."""


class _TooLong(Exception):
    """A trial has used up its budget."""


class _Trial(ShapeTrace):
    """One run of the function. It asks `choose` for every unknown: a size, a rank or a count."""

    def __init__(self, size: int, rank: int, chosen: dict[Any, int], limit: float) -> None:
        super().__init__()
        self.limit = limit  # on the number of ops
        self.size, self.rank = size, rank
        self.chosen = dict(chosen)
        self.bounds: set[int] = set()  # of slices: a size above one may act unlike a size below
        self.result: Any = None
        self.error: Exception | None = None
        self._unranked: set[int] = set()
        self._asked = 0

    def run(self, f: Callable[..., Any], args: Any, kwargs: Any) -> "_Trial":
        args, kwargs = nest.map_leaves(self._argument, (args, kwargs), _is_spec)
        try:
            with using(Stack((self,), current().own)):
                self.result = f(*args, **kwargs)
        except NeedsValues:
            raise
        except Exception as error:
            self.error = error
        return self

    @property
    def progress(self) -> float:
        if type(self.error) is _TooLong:
            return 0
        return len(self.graph.nodes) if self.error else np.inf

    def choose(self, kind: str, *where: Any) -> int:
        usual = {"size": self.size, "rank": self.rank, "test": 1}[kind]
        return int(self.chosen.setdefault((kind, *where), usual))

    def _blank(self, shape: Any, dtype: Any, question: int) -> Tensor:
        """A tensor that takes no memory, with a choice made for whatever is unknown."""
        if shape is None:
            shape = (None,) * self.choose("rank", question)
        sizes = [
            self.choose("size", question, axis) if n is None else n
            for axis, n in enumerate(shape, -len(shape))
        ]
        return wrap(zeros(tuple(sizes), dtype))

    def _next_question(self) -> int:
        self._asked += 1
        return self._asked

    def _argument(self, x: Any) -> Any:
        if not _is_spec(x):
            return x
        tensor = self._blank(x.shape, x.dtype, self._next_question())
        self.add_input(tensor.id, tensor._value)
        if x.shape is None:
            self._unranked.add(tensor.id)
        return tensor

    def value_of(self, x: Array) -> Value:
        return Value.like(x) if type(x) is np.ndarray else super().value_of(x)  # with no copy

    def evaluate(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        if len(self.graph.nodes) > self.limit:
            raise _TooLong
        if not (op.stateful or op.foreign or any(map(self.varies, inputs))):
            return hand_to(outer, op, inputs, attrs)  # constants, which a later op may need
        if op.name == "MatMul" and any(
            getattr(x, "id", None) in self._unranked and x.ndim != 2 for x in inputs
        ):
            raise ValueError("A factor of unknown rank is taken to be a matrix.")
        for entry in attrs.get("index", ()) if not op.foreign else ():
            ends = (entry.start, entry.stop) if type(entry) is slice else ()
            self.bounds.update(abs(n) for n in ends if n)
        forms = result_forms(op, list(map(unwrap, inputs)), attrs)
        is_open = any(shape is None or None in shape for shape, _ in forms)
        question = self._next_question() if is_open else 0
        return tuple([self._blank(shape, dtype, question) for shape, dtype in forms])

    def on_assign(self, variable: Variable, snapshot: Tensor) -> bool:
        if variable._snapshot is snapshot and self.varies(snapshot):
            raise NeedsValues(
                "infer_shapes got a function that makes a variable from values that are unknown "
                "here. Make the variable first."
            )
        return True  # swallowed: it would not change the variable's form

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> None:
        if not self.varies(tensor) or how == "text":
            return
        node = self.value_of(tensor).node
        maker = node.op.name if node else None
        if maker == "HoldsEverywhere":  # NumPy's shape or dtype depends on the answer
            tensor._value = np.bool_(self.choose("test", self._next_question()))
        elif how == "implicit" and tensor.size == 1 and tensor.dtype.kind in "iu":
            count = self.choose("size", self._next_question())
            tensor._value = np.full(tensor.shape, count, tensor.dtype)
        elif maker != "HoldsNaN":  # a gradient with no NaN has the same form as one with
            raise NeedsValues(
                f"{call} needs a value, but infer_shapes knows only shapes and dtypes. Use "
                "np.where for a branch, or pass an array in place of the spec."
            )


def infer_shapes(f: Callable[..., Any], /, *specs: Any, **keywords: Any) -> Any:
    """What `f` returns for arguments like these, with a `TensorSpec` in place of each array.

    Arguments may be nests, and whatever is not a spec is a constant. No op runs on the specs, no
    user's kernel runs, and variables and `gt.random` stay as they are. `f` may run several times.
    """
    if not callable(f):
        raise TypeError(f"infer_shapes got a {type(f).__name__}. Give it a function, then specs.")

    def attempt(size: int, rank: int, chosen: dict[Any, int], limit: float = np.inf) -> _Trial:
        return _Trial(size, rank, chosen, limit).run(f, specs, keywords)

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


Attempt = Callable[..., _Trial]


def _search(attempt: Attempt) -> list[_Trial]:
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
    others = [attempt(found[0].size, found[0].rank, chosen) for chosen in _variations(found[0])]
    return found + [trial for trial in others if not trial.error]


def _repaired(failures: list[_Trial], attempt: Attempt) -> Iterator[_Trial]:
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


def _repairs(trial: _Trial) -> Iterator[dict[Any, int]]:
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


def _variations(trial: _Trial) -> Iterator[dict[Any, int]]:
    """Other choices near those of a trial, to show what in its result depends on them."""
    for group in _groups(trial):
        n = trial.chosen[group[0]]
        beyond = n * (max(trial.bounds, default=0) // n + 3)
        for size in (1, n + 1, 2 * n, beyond):
            yield trial.chosen | dict.fromkeys(group, size)
        for key, other in zip(group, group[1:] + group[:1], strict=True) if n > 1 else ():
            yield trial.chosen | {key: n + 1, other: n - 1}  # only their sum may be fixed
    for key in trial.chosen:
        if key[0] == "test":
            yield trial.chosen | {key: 0}


def _groups(trial: _Trial) -> list[tuple[Any, ...]]:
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
