"""A step of a built-in optimiser that needs no second copy of the weights or the slots."""

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from gradtape.graph.hot import REPEATS
from gradtape.graph.program import may_be_native
from gradtape.ops.op import Array
from gradtape.ops.overwriting import Job, overwrite
from gradtape.ops.updates import ADAM, Formula, blocks
from gradtape.ops.variable import Variable, holding, locks_of
from gradtape.settings import settings

_LARGE_MODEL = 2**24  # elements; one step in NumPy takes about as long as compiling does
_FORMS, _BATCHES = 512, 8  # how many of each are remembered

_layout_of, _dtype_of = operator.attrgetter("shape", "strides"), operator.attrgetter("dtype")


class InPlaceSteps:
    """Takes one optimiser's steps: in NumPy, and in machine code for the forms that recur."""

    def __init__(self) -> None:
        self._kernels: dict[Any, Any] = {}  # by form; None if machine code cannot take it
        self._sightings: dict[Any, int] = {}
        self._batches: dict[Any, tuple[Any, _Batch]] = {}  # the last for each set of variables

    def __reduce__(self) -> tuple[Any, ...]:
        return InPlaceSteps, ()

    def take(
        self,
        formulas: list[Formula],
        variables: list[Variable],
        slots: list[Collection[Variable]],
        counter: Variable,
        operands: Sequence[Array],
        also: Job | None = None,
    ) -> bool:
        """Update each variable with its slots and add 1 to the counter, or do none of it.

        `operands` are the learning rate, a factor for the gradients, and the gradients. `also` is
        the rest of a compiled step. Gives False for a step that might fail half way.
        """
        numbers, gradients = operands[:2], list(map(np.asarray, operands[2:]))
        may_compile = settings.native and (settings.hot_tapes or also is not None)
        # Machine code knows a dtype by its address. A batch keeps alive all that has an id here.
        parts = chain((counter,), *slots, map(_dtype_of, gradients))
        signature = may_compile, formulas, *map(_layout_of, gradients), *map(id, parts)
        known, batch = self._batches.get(key := tuple(map(id, variables)), (None, None))
        if batch is None or signature != known:
            updates = list(map(_Update, formulas, variables, slots, gradients))
            everything = [counter, *variables, *chain(*slots)]
            if len(set(everything)) < len(everything) or not all(x.fits for x in updates):
                return False
            is_final = not may_compile or self._compile_recurring(updates, at_once=bool(also))
            batch = _Batch(updates, counter, self._kernels if may_compile else {})
            _remember(self._batches, key, (signature if is_final else None, batch), _BATCHES)
        prepare = functools.partial(batch.jobs, gradients, numbers, also)
        holding(batch.locks, overwrite, batch.variables, prepare, 1 + len(variables))
        return True

    def _compile_recurring(self, updates: list["_Update"], at_once: bool) -> bool:
        """Count a step for each form, compile those that have had enough, and tell if all have."""
        enough = 2 if sum([each.grad.size for each in updates]) >= _LARGE_MODEL else REPEATS
        examples = {each.form: each for each in updates}
        for form in examples.keys() - self._kernels.keys():
            count = self._sightings.get(form, 0) + 1
            _remember(self._sightings, form, count, _FORMS)
            if at_once or count >= enough:
                _remember(self._kernels, form, examples[form].compiled(), _FORMS)
        return examples.keys() <= self._kernels.keys()


def _remember(table: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    if len(table) >= limit:  # as when a setting changes at every step
        table.clear()
    table[key] = value


def working_dtype(variable: Variable) -> np.dtype[Any]:
    """The dtype in which a variable is updated. In float16, squared gradients would vanish."""
    return np.dtype(np.promote_types(variable.dtype, np.float32).char)


class _Update(NamedTuple):
    """One variable's part of a step."""

    formula: Formula
    variable: Variable
    slots: Collection[Variable]
    grad: Array

    @property
    def fits(self) -> bool:
        """Whether the slots are like those that the optimiser makes. A user may replace them."""
        usual = [(self.variable.shape, working_dtype(self.variable))] * len(self.slots)
        if self.formula.op is ADAM:
            usual[2:] = [((), np.dtype(np.int64))]  # the count
        return [(slot.shape, slot.dtype) for slot in self.slots] == usual

    @property
    def form(self) -> tuple[Any, ...]:
        """All that its machine code depends on."""
        return self.formula, _layout_of(self.grad), self.grad.dtype, self.variable.dtype

    def compiled(self) -> Any:
        """Its machine code, if it can have any."""
        if not (may_be_native() and self.grad.dtype == self.variable.dtype):
            return None
        from gradtape.graph.native.in_place import compile_update

        return compile_update(self.formula, self.grad, [self.variable, *self.slots])


class _Batch:
    """What stays the same from one step to the next.

    A step's operands lie in one list: the arrays of `variables`, the gradients, and the two
    numbers in each working dtype.
    """

    def __init__(self, updates: list[_Update], counter: Variable, kernels: dict[Any, Any]) -> None:
        weights = [each.variable for each in updates]
        self.variables = [counter, *weights, *chain(*[each.slots for each in updates])]
        self.locks = locks_of(self.variables)
        self._kept_alive = [each.grad.dtype for each in updates]
        self._dtypes = list(dict.fromkeys(map(working_dtype, weights)))
        self._plain: list[tuple[Formula, Any]] = []
        self._kernels, self._picks = [], []
        position = {variable: i for i, variable in enumerate(self.variables)}
        for i, update in enumerate(updates, len(position)):
            dtype, kernel = working_dtype(update.variable), kernels.get(update.form)
            rate = len(position) + len(updates) + 2 * self._dtypes.index(dtype)
            slots = [position[slot] for slot in update.slots]
            first = position[update.variable], i, rate
            if kernel and update.grad.dtype is dtype:
                self._kernels.append(kernel)
                self._picks.append(operator.itemgetter(*first, rate + 1, *slots))
            else:
                self._plain.append((update.formula, operator.itemgetter(*first, *slots)))

    def jobs(
        self, gradients: list[Array], numbers: Any, also: Job | None, arrays: list[Array]
    ) -> list[Job]:
        """The jobs of one step."""
        operands = [*arrays, *gradients, *[each.type(x) for each in self._dtypes for x in numbers]]
        jobs: list[Job] = []
        if self._plain:
            factor = float(numbers[1])
            pieces = [_pieces(formula, factor, *pick(operands)) for formula, pick in self._plain]
            jobs.append(functools.partial(_write_pieces, list(chain(*pieces))))
        if self._kernels:
            inputs = [pick(operands) for pick in self._picks]
            jobs.append(self._kernels[0].job(self._kernels, inputs))
        jobs.append(functools.partial(arrays[0].fill, arrays[0].item() + 1))
        return [*jobs, also] if also else jobs


# A function, its arguments, and where its results go. The one call that writes them uses the
# iterator up, so a piece that is done again after Ctrl-C changes nothing.
_Piece = tuple[Any, Sequence[Array], Iterator[Array]]


def _pieces(
    formula: Formula, factor: float, value: Array, grad: Array, rate: Array, *slots: Array
) -> list[_Piece]:
    is_ready = value.dtype == grad.dtype == rate.dtype and factor == 1
    compute = formula.compute if is_ready else functools.partial(_converting, formula, factor)
    parts = blocks([value, grad, rate, *slots], [value, *slots])
    return [(compute, inputs, iter(outputs)) for inputs, outputs in parts]


def _converting(
    formula: Formula, factor: float, value: Array, grad: Array, rate: Array, *slots: Array
) -> Any:
    if factor != 1:  # first, since only the clipped gradient may fit the working dtype
        grad = np.multiply(grad, factor, dtype=np.promote_types(grad.dtype, rate.dtype))
    wide, grad = [x.astype(rate.dtype, copy=False) for x in (value, grad)]
    new, *states = formula.compute(wide, grad, rate, *slots)
    return np.asarray(new, value.dtype), *states


def _write_pieces(pieces: list[_Piece]) -> None:
    for compute, inputs, outputs in pieces:
        if operator.length_hint(outputs):
            list(map(operator.setitem, outputs, repeat(...), compute(*inputs)))
