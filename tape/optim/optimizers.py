"""Optimisers: they turn gradients into new values for variables."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gradtape.graph.hot import hot_tapes
from gradtape.graph.last_update import tracing_alone
from gradtape.ops.dispatch import apply
from gradtape.ops.op import Array, Shape
from gradtape.ops.overwriting import may_overwrite
from gradtape.ops.tensor import Tensor, is_trainable, unwrap
from gradtape.ops.updates import ADAM, DESCENT, MOMENTUM, RMSPROP, Formula, formula
from gradtape.ops.values import as_tensor, cast, operand, zeros
from gradtape.ops.variable import Variable, assign_together
from gradtape.optim.clipping import clipping_factor, scaled_by
from gradtape.optim.in_place import InPlaceSteps, working_dtype
from gradtape.optim.schedules import LearningRate, rate_at

_SMALL_MODEL = 2**18  # elements
_PAIRS = (tuple, list)
_GROUPS = 4  # sets of variables for which one optimiser keeps a compiled update


class Optimizer:
    """The part that all optimisers share. A subclass writes `update`, and perhaps `new_slots`.

    `learning_rate` is a number, a variable, or a function of `step`, the count of updates so far.
    It may be changed at any time. `slots` holds what is remembered about each variable.
    """

    def __init__(self, learning_rate: LearningRate) -> None:
        self.learning_rate = learning_rate
        self.step = Variable(np.int64(0), name="step")
        self.slots: dict[Variable, dict[str, Variable]] = {}
        self._compiled: dict[tuple[int, ...], Callable[..., None]] = {}
        if not callable(learning_rate) and not self.current_learning_rate() >= 0:
            raise ValueError(
                f"{type(self).__name__} got learning_rate={learning_rate}. It must be 0 or more."
            )

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        """The first value of each slot, for a variable that is updated in this dtype."""
        return {}

    def update(
        self, variable: Variable, value: Array, grad: Array, rate: Array, *slots: Array
    ) -> Sequence[Array]:
        """The variable's next value, followed by the next value of each of its slots."""
        raise NotImplementedError

    def current_learning_rate(self) -> Array:
        """The rate that the next update will use, as a scalar tensor."""
        given = rate_at(self.learning_rate, self.step)
        if not isinstance(given, int | float) and getattr(given, "shape", None) != ():
            raise TypeError(
                f"{type(self).__name__} got a {type(given).__name__} as its learning rate. Give "
                "one number or a schedule; variables go to apply_gradients."
            )
        return as_tensor(given)

    def first_slots(self, variable: Variable) -> dict[str, Array]:
        """What a variable's slots hold before its first update."""
        return self.new_slots(variable.shape, working_dtype(variable))

    def slots_of(self, variable: Variable) -> dict[str, Variable]:
        """A variable's slots by name, which are made on first use."""
        slots = self.slots.get(variable)
        if slots is None and (first := self.first_slots(variable)):
            made = {name: Variable(x, trainable=False, name=name) for name, x in first.items()}
            for slot in made.values():  # they change only with the step, so one lock will do
                slot._lock = self.step._lock
            slots = self.slots.setdefault(variable, made)  # another thread may have been quicker
        return slots or {}

    def apply_gradients(
        self, grads_and_variables: Iterable[tuple[Array, Variable]], *, max_norm: Array = None
    ) -> None:
        """Take one step, given `zip(gradients, variables)`. A gradient of None is skipped.

        `max_norm` clips the gradients as `clip_by_global_norm` does, with no copy of them.
        """
        gradients, factor = _checked(grads_and_variables), None
        if max_norm is not None:
            if np.ndim(max_norm):
                raise ValueError("apply_gradients got several numbers as max_norm. Give one.")
            factor, _ = clipping_factor(list(gradients.values()), max_norm, "apply_gradients")
        self._step(gradients, self.current_learning_rate(), factor)

    def _step(self, gradients: dict[Variable, Array], rate: Array, factor: Array) -> None:
        given = list(gradients.values())
        self._updater(tuple(gradients))(
            rate, *given if factor is None else scaled_by(factor, given)
        )

    def _updater(self, variables: tuple[Variable, ...]) -> Callable[..., None]:
        """`_apply` for these variables. In a hot loop it is compiled, if they are small.

        Small variables spend their time on calls. For large ones, hot ops are as quick.
        """
        plain = functools.partial(self._apply, variables)
        if not hot_tapes.in_hot_loop:
            return plain
        key = tuple([variable.serial for variable in variables])
        if key not in self._compiled and len(self._compiled) < _GROUPS:
            from gradtape.graph.function import function

            is_small = sum(variable.size for variable in variables) <= _SMALL_MODEL
            self._compiled[key] = function(plain) if is_small else plain
        return self._compiled.get(key, plain)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}

    def _apply(self, variables: tuple[Variable, ...], rate: Array, *gradients: Array) -> None:
        slots = [slot for variable in variables for slot in self.slots_of(variable).values()]
        new_values = self._new_values(variables, rate, gradients)
        assign_together([*variables, *slots, self.step], new_values)

    def _new_values(
        self, variables: tuple[Variable, ...], rate: Array, gradients: Sequence[Array]
    ) -> Iterator[tuple[Variable, Array]]:
        rates = {dtype: cast(rate, dtype) for dtype in dict.fromkeys(map(working_dtype, variables))}
        for variable, grad in zip(variables, gradients, strict=True):
            dtype, slots = working_dtype(variable), self.slots_of(variable).values()
            value, grad = _as_dtype(variable, dtype), _as_dtype(grad, dtype)
            value, *states = self.update(variable, value, grad, rates[dtype], *slots)
            yield variable, _as_dtype(value, variable.dtype)
            yield from zip(slots, states, strict=True)
        yield self.step, self.step + 1

    def _setting(self, name: str, value: float, below: float = math.inf) -> float:
        if not 0 <= value < below:
            raise ValueError(
                f"{type(self).__name__} got {name}={value}. It must lie in [0, {below})."
            )
        return float(value)


class _BuiltIn(Optimizer):
    """An optimiser whose update is one op. That cannot fail half way, so it may run in place."""

    def __init__(self, learning_rate: LearningRate) -> None:
        super().__init__(learning_rate)
        self._in_place = InPlaceSteps()

    def _formulas(self, variables: Sequence[Variable]) -> list[Formula]:
        """The op and the settings for each variable."""
        raise NotImplementedError

    def update(
        self, variable: Variable, value: Array, grad: Array, rate: Array, *slots: Array
    ) -> Sequence[Array]:
        (chosen,) = self._formulas([variable])
        if chosen.op is DESCENT:
            return chosen.compute(value, grad, rate)  # type: ignore[no-any-return]
        return apply(chosen.op, (value, grad, rate, *slots), chosen.settings)  # type: ignore[no-any-return]

    def _step(self, gradients: dict[Variable, Array], rate: Array, factor: Array) -> None:
        assign = functools.partial(super()._step, gradients, rate, factor)
        if type(self).update is not _BuiltIn.update:
            return assign()
        variables, is_eager = list(gradients), may_overwrite()
        trace: Any = None if is_eager else tracing_alone()
        if not (is_eager or (trace and sum([x.size for x in variables]) > _SMALL_MODEL)):
            return assign()
        formulas = self._formulas(variables)
        slots: list[Collection[Variable]] = [
            () if chosen.op is DESCENT else (self.slots.get(each) or self.slots_of(each)).values()
            for each, chosen in zip(variables, formulas, strict=True)
        ]
        operands = [rate, 1.0 if factor is None else factor, *gradients.values()]
        take = functools.partial(self._in_place.take, formulas, variables, slots, self.step)
        if trace:
            finish = functools.partial(self._finish_replay, variables, take)
            trace.update([*variables, *chain(*slots), self.step], operands, assign, finish)
        elif not take(list(map(unwrap, operands))):
            assign()
        return None

    def _finish_replay(
        self, variables: list[Variable], take: Any, operands: list[Array], also: Callable[[], None]
    ) -> None:
        if may_overwrite() and take(operands, also):
            return
        from gradtape.graph.first_run import Transaction

        rate, factor, *gradients = map(as_tensor, operands)
        with Transaction():
            also()
            super()._step(dict(zip(variables, gradients, strict=True)), rate, factor)


def _as_dtype(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype == dtype else cast(x, dtype)


def _checked(pairs: Iterable[tuple[Array, Variable]]) -> dict[Variable, Array]:
    """The gradient of each variable that has one. Every pair is checked before any is used."""
    gradients: dict[Variable, Array] = {}
    for position, pair in enumerate(pairs):
        if not (isinstance(pair, _PAIRS) and len(pair) == 2 and isinstance(pair[1], Variable)):
            parts = pair if isinstance(pair, _PAIRS) else [pair]
            raise TypeError(
                f"apply_gradients got ({', '.join(type(x).__name__ for x in parts)}) as pair "
                f"{position}. Pass zip(gradients, variables), in that order."
            )
        grad, variable = pair
        if grad is None:
            continue
        grad = grad if type(grad) is Tensor else operand(grad)
        if problem := _problem(unwrap(grad), variable, gradients):
            name = f" ({variable.name})" if variable.name else ""
            raise ValueError(f"apply_gradients got, as pair {position}{name}, {problem}")
        gradients[variable] = grad
    if not gradients:
        raise ValueError(
            "apply_gradients got no gradients: there are no pairs, or all are None. "
            "tape.why_none(loss, variable) says why a gradient is None, and a zip can be used once."
        )
    return gradients


def _problem(grad: Array, variable: Variable, seen: dict[Variable, Array]) -> str | None:
    if variable in seen:
        return "a variable for the second time. List each variable once."
    value = variable._snapshot._value
    if grad.shape != value.shape:
        return (
            f"a gradient of shape {grad.shape} for a variable of shape {variable.shape}. List "
            "both in the same order."
        )
    fits = grad.dtype is value.dtype or np.can_cast(grad.dtype, value.dtype, "same_kind")
    if not (fits and is_trainable(value.dtype)):
        return (
            f"a {grad.dtype} gradient for a {variable.dtype} variable. The variable must hold "
            "floats, and be complex if its gradient is."
        )
    return None


class SGD(_BuiltIn):
    """Gradient descent. With momentum, `velocity = momentum * velocity + grad` is followed."""

    def __init__(
        self, learning_rate: LearningRate = 0.01, momentum: float = 0.0, nesterov: bool = False
    ) -> None:
        super().__init__(learning_rate)
        self.momentum = self._setting("momentum", momentum, below=1)
        self.nesterov = bool(nesterov)

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        return {"velocity": zeros(shape, dtype)} if self.momentum else {}

    def _formulas(self, variables: Sequence[Variable]) -> list[Formula]:
        heavy = formula(MOMENTUM, momentum=float(self.momentum), nesterov=self.nesterov)
        plain = formula(DESCENT)
        return [heavy if self.momentum or each in self.slots else plain for each in variables]


class RMSprop(_BuiltIn):
    """Divides each gradient by the root of a moving average of its square."""

    def __init__(
        self, learning_rate: LearningRate = 0.001, rho: float = 0.9, eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate)
        self.rho = self._setting("rho", rho, below=1)
        self.eps = self._setting("eps", eps)

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        return {"square": zeros(shape, dtype)}

    def _formulas(self, variables: Sequence[Variable]) -> list[Formula]:
        return [formula(RMSPROP, rho=float(self.rho), eps=float(self.eps))] * len(variables)


class Adam(_BuiltIn):
    """Follows the moving average of each gradient, divided by the root of that of its square."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(learning_rate)
        self.beta1 = self._setting("beta1", beta1, below=1)
        self.beta2 = self._setting("beta2", beta2, below=1)
        self.eps = self._setting("eps", eps)

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        # Each variable counts its own updates, so one that joins late takes steps of normal size.
        return {"mean": zeros(shape, dtype), "square": zeros(shape, dtype), "count": np.int64(0)}

    def _formulas(self, variables: Sequence[Variable]) -> list[Formula]:
        return [self._with_decay(0.0)] * len(variables)

    def _with_decay(self, decay: float) -> Formula:
        beta1, beta2, eps = float(self.beta1), float(self.beta2), float(self.eps)
        return formula(ADAM, beta1=beta1, beta2=beta2, eps=eps, decay=decay)


class AdamW(Adam):
    """Adam that also shrinks each variable, except those in `no_decay`, by rate × weight_decay."""

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        no_decay: Iterable[Variable] = (),
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, eps)
        self.weight_decay = self._setting("weight_decay", weight_decay)
        self.no_decay = set(no_decay)
        if not all(isinstance(each, Variable) for each in self.no_decay):
            raise TypeError("AdamW got something else than variables in no_decay. List variables.")

    def _formulas(self, variables: Sequence[Variable]) -> list[Formula]:
        spared, decayed = self._with_decay(0.0), self._with_decay(float(self.weight_decay))
        return [spared if each in self.no_decay else decayed for each in variables]
