"""Optimisers: they turn gradients into new values for variables."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gradtape.graph.hot import hot_tapes
from gradtape.ops.op import Array, Shape
from gradtape.ops.tensor import is_trainable
from gradtape.ops.updates import adam_update, momentum_update, rmsprop_update
from gradtape.ops.values import as_tensor, cast, operand, zeros
from gradtape.ops.variable import Variable, assign_together
from gradtape.optim.schedules import LearningRate, rate_at

_SMALL_MODEL = 2**18  # elements
_HUGE_MODEL = 2**24  # elements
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
        return self.new_slots(variable.shape, _working_dtype(variable))

    def slots_of(self, variable: Variable) -> dict[str, Variable]:
        """A variable's slots by name, which are made on first use."""
        if variable not in self.slots and (first := self.first_slots(variable)):
            made = {name: Variable(x, trainable=False, name=name) for name, x in first.items()}
            self.slots.setdefault(variable, made)  # another thread may have been quicker
        return self.slots.get(variable, {})

    def apply_gradients(self, grads_and_variables: Iterable[tuple[Array, Variable]]) -> None:
        """Take one step, given `zip(gradients, variables)`. A gradient of None is skipped."""
        gradients = _checked(grads_and_variables)
        self._updater(tuple(gradients))(self.current_learning_rate(), *gradients.values())

    def _updater(self, variables: tuple[Variable, ...]) -> Callable[..., None]:
        """`_apply` for these variables. In a hot loop it is compiled, if they are small.

        Small variables spend their time on calls. For large ones, hot ops are as quick.
        """
        apply = functools.partial(self._apply, variables)
        if not hot_tapes.in_hot_loop:
            return apply
        key = tuple([variable.serial for variable in variables])
        if key not in self._compiled and len(self._compiled) < _GROUPS:
            from gradtape.graph.function import function

            is_small = sum(variable.size for variable in variables) <= _SMALL_MODEL
            self._compiled[key] = function(apply) if is_small else apply
        return self._compiled.get(key, apply)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}

    def _apply(self, variables: tuple[Variable, ...], rate: Array, *gradients: Array) -> None:
        slots = [slot for variable in variables for slot in self.slots_of(variable).values()]
        new_values = self._new_values(variables, rate, gradients)
        if sum(variable.size for variable in variables) <= _HUGE_MODEL:
            return assign_together([*variables, *slots, self.step], new_values)
        for variable in variables:  # one at a time, as all the new values would double the memory
            own = [variable, *self.slots_of(variable).values()]
            assign_together(own, itertools.islice(new_values, len(own)))
        assign_together([self.step], new_values)

    def _new_values(
        self, variables: tuple[Variable, ...], rate: Array, gradients: Sequence[Array]
    ) -> Iterator[tuple[Variable, Array]]:
        rates = {
            dtype: cast(rate, dtype) for dtype in dict.fromkeys(map(_working_dtype, variables))
        }
        for variable, grad in zip(variables, gradients, strict=True):
            dtype, slots = _working_dtype(variable), self.slots_of(variable).values()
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


def _working_dtype(variable: Variable) -> np.dtype[Any]:
    return np.promote_types(variable.dtype, np.float32)  # squared gradients vanish in float16


def _as_dtype(x: Array, dtype: np.dtype[Any]) -> Array:
    return x if x.dtype == dtype else cast(x, dtype)


def _checked(pairs: Iterable[tuple[Array, Variable]]) -> dict[Variable, Array]:
    """The gradient of each variable that has one. Every pair is checked before any is used."""
    gradients: dict[Variable, Array] = {}
    for position, pair in enumerate(pairs):
        if not (
            isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], Variable)
        ):
            parts = pair if isinstance(pair, tuple | list) else [pair]
            raise TypeError(
                f"apply_gradients got ({', '.join(type(x).__name__ for x in parts)}) as pair "
                f"{position}. Pass zip(gradients, variables), in that order."
            )
        grad, variable = pair
        if grad is None:
            continue
        grad = operand(grad)
        if problem := _problem(grad, variable, gradients):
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
    if grad.shape != variable.shape:
        return (
            f"a gradient of shape {grad.shape} for a variable of shape {variable.shape}. List "
            "both in the same order."
        )
    if not is_trainable(variable.dtype) or not np.can_cast(grad.dtype, variable.dtype, "same_kind"):
        return (
            f"a {grad.dtype} gradient for a {variable.dtype} variable. The variable must hold "
            "floats, and be complex if its gradient is."
        )
    return None


class SGD(Optimizer):
    """Gradient descent. With momentum, `velocity = momentum * velocity + grad` is followed."""

    def __init__(
        self, learning_rate: LearningRate = 0.01, momentum: float = 0.0, nesterov: bool = False
    ) -> None:
        super().__init__(learning_rate)
        self.momentum = self._setting("momentum", momentum, below=1)
        self.nesterov = bool(nesterov)

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        return {"velocity": zeros(shape, dtype)} if self.momentum else {}

    def update(
        self, variable: Variable, value: Array, grad: Array, rate: Array, *slots: Array
    ) -> Sequence[Array]:
        if slots:
            settings = {"momentum": float(self.momentum), "nesterov": self.nesterov}
            return momentum_update(value, grad, rate, *slots, **settings)
        return [value - rate * grad]


class RMSprop(Optimizer):
    """Divides each gradient by the root of a moving average of its square."""

    def __init__(
        self, learning_rate: LearningRate = 0.001, rho: float = 0.9, eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate)
        self.rho = self._setting("rho", rho, below=1)
        self.eps = self._setting("eps", eps)

    def new_slots(self, shape: Shape, dtype: Any) -> dict[str, Array]:
        return {"square": zeros(shape, dtype)}

    def update(
        self, variable: Variable, value: Array, grad: Array, rate: Array, *slots: Array
    ) -> Sequence[Array]:
        return rmsprop_update(value, grad, rate, *slots, rho=float(self.rho), eps=float(self.eps))


class Adam(Optimizer):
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

    def update(
        self, variable: Variable, value: Array, grad: Array, rate: Array, *slots: Array
    ) -> Sequence[Array]:
        settings = {"beta1": float(self.beta1), "beta2": float(self.beta2), "eps": float(self.eps)}
        return adam_update(value, grad, rate, *slots, **settings, decay=self._decay(variable))

    def _decay(self, variable: Variable) -> float:
        return 0.0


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

    def _decay(self, variable: Variable) -> float:
        return 0.0 if variable in self.no_decay else float(self.weight_decay)
