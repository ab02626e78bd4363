"""A step of a built-in optimiser that needs no second copy of the weights or the slots."""

import functools
import operator
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from gradtape.graph.hot import REPEATS
from gradtape.graph.program import may_be_native
from gradtape.ops.op import Array
from gradtape.ops.overwriting import Job, overwrite
from gradtape.ops.updates import Formula, blocks
from gradtape.ops.variable import Variable
from gradtape.settings import settings

_LARGE_MODEL = 2**24  # elements; one step in NumPy takes about as long as compiling does
_REMEMBERED = 512  # forms

# A formula, a gradient, the rate in the working dtype, and a variable followed by its slots.
Update = tuple[Formula, Array, Array, Sequence[Variable]]


class InPlaceSteps:
    """Takes one optimiser's steps: in NumPy, and in machine code for the forms that recur."""

    def __init__(self) -> None:
        self._kernels: dict[Any, Any] = {}  # None for a form that machine code cannot take
        self._sightings: dict[Any, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InPlaceSteps, ()

    def take(self, updates: Sequence[Update], counter: Variable) -> None:
        """Carry out the updates and add 1 to the counter, or do none of it."""
        kernels = self._kernels_for(updates)

        def prepare(arrays: list[Array]) -> list[Job]:
            pieces: list[_Piece] = [(_increment, [arrays[-1][()]], iter(arrays[-1:]))]
            compiled, stop = [], 0
            for (formula, grad, rate, variables), kernel in zip(updates, kernels, strict=True):
                start, stop = stop, stop + len(variables)
                if kernel and grad.dtype is kernel.dtype:
                    compiled.append(
                        (kernel, (arrays[start], grad, rate, *arrays[start + 1 : stop]))
                    )
                else:
                    pieces += _pieces(formula, grad, rate, arrays[start:stop])
            jobs: list[Job] = [functools.partial(_write_pieces, pieces)]
            return [*jobs, compiled[0][0].job(compiled)] if compiled else jobs

        overwrite([*[each for update in updates for each in update[3]], counter], prepare)

    def _kernels_for(self, updates: Sequence[Update]) -> list[Any]:
        if not (settings.hot_tapes and settings.native):
            return [None] * len(updates)
        forms = [
            (formula, grad.shape, grad.strides, grad.dtype, variables[0]._snapshot._value.dtype)
            for formula, grad, _, variables in updates
        ]
        try:
            return list(map(self._kernels.__getitem__, forms))
        except KeyError:
            self._note(dict(zip(forms, updates, strict=True)), sum(x[1].size for x in updates))
            return list(map(self._kernels.get, forms))

    def _note(self, examples: dict[Any, Update], size: int) -> None:
        """Count a step for each form, and compile those that have had enough."""
        for table in (self._kernels, self._sightings):
            if len(table) > _REMEMBERED + len(examples):  # a setting keeps changing
                table.clear()
        for form in examples.keys() - self._kernels.keys():
            count = self._sightings[form] = self._sightings.get(form, 0) + 1
            if count >= (2 if size >= _LARGE_MODEL else REPEATS):
                self._kernels[form] = _compiled(*examples[form])


def _compiled(formula: Formula, grad: Array, rate: Array, variables: Sequence[Variable]) -> Any:
    if not (may_be_native() and grad.dtype == rate.dtype == variables[0].dtype):
        return None
    from gradtape.graph.native.in_place import compile_update

    return compile_update(formula, grad, rate, [each._value for each in variables])


# A function, its arguments, and where its results go. The one call that writes them uses the
# iterator up, so a piece that is done again after Ctrl-C changes nothing.
_Piece = tuple[Any, Sequence[Array], Iterator[Array]]


def _increment(count: Array) -> tuple[Array]:
    return (count + 1,)


def _pieces(formula: Formula, grad: Array, rate: Array, arrays: list[Array]) -> list[_Piece]:
    value, *slots = arrays
    is_mixed = not value.dtype == grad.dtype == rate.dtype
    compute = functools.partial(_converting, formula) if is_mixed else formula.compute
    parts = blocks([value, grad, rate, *slots], arrays)
    return [(compute, inputs, iter(outputs)) for inputs, outputs in parts]


def _converting(formula: Formula, value: Array, grad: Array, rate: Array, *slots: Array) -> Any:
    wide = [x.astype(rate.dtype, copy=False) for x in (value, grad)]
    new, *states = formula.compute(*wide, rate, *slots)
    return np.asarray(new, value.dtype), *states


def _write_pieces(pieces: list[_Piece]) -> None:
    for compute, inputs, outputs in pieces:
        if operator.length_hint(outputs):
            list(map(operator.setitem, outputs, repeat(...), compute(*inputs)))
