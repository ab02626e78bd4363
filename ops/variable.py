"""`Variable`: a cell that holds one immutable tensor at a time."""

import threading
from collections.abc import Callable, Iterable
from itertools import compress
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np

from gradtape.ops import placement
from gradtape.ops.dispatch import primitive
from gradtape.ops.listeners import current
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor, is_trainable, next_id
from gradtape.ops.values import array, is_python_integers, operand, unchanged

_RLock = type(threading.RLock())
_assigned = primitive("Assign", unchanged, kind="elementwise", arity=1, differentiable=False)


class Variable(Tensor):
    """A value that training changes. Use it wherever a tensor goes: each use reads a snapshot.

    Tapes watch trainable variables by themselves. Floats are trainable unless you say otherwise.
    """

    __slots__ = ("_lock", "_snapshot", "name", "serial", "trainable")

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        self._tapes = ()
        self._snapshot: Tensor = _assigned(array(initial_value, dtype))
        if trainable and not is_trainable(self.dtype):
            raise TypeError(
                f"Variable(trainable=True) got {self.dtype} values, which have no gradient. Give "
                "it floats, or pass dtype=float."
            )
        self.trainable = is_trainable(self.dtype) if trainable is None else trainable
        self.name = name
        self.serial = next_id()  # orders variables by creation
        self._lock = threading.RLock()
        for listener in current().listeners:
            listener.on_assign(self, self._snapshot)

    # These do not need the value, which a hot loop may have put off.
    shape, dtype, ndim, size = (
        property(attrgetter(f"_snapshot.{name}"), doc=getattr(Tensor, name).__doc__)
        for name in ("shape", "dtype", "ndim", "size")
    )

    @property
    def _value(self) -> Any:
        return self._snapshot._value

    @property
    def id(self) -> int:  # type: ignore[override]
        """The id of the current value. It changes with each assignment."""
        return self._snapshot.id

    def _read(self) -> Tensor:
        snapshot, stack = self._snapshot, current()
        if stack.quick < 0:  # there is more than tapes
            for listener in stack.listeners:
                snapshot = listener.recall(self, snapshot)
        for listener in stack.listeners[::-1]:
            listener.on_read(self, snapshot)
        return snapshot

    def assign(self, value: Array) -> "Variable":
        """Take a new value of the same shape and dtype. No gradient flows through this."""
        snapshot = self._as_snapshot(self._matching(value, "assign"))
        with self._lock:
            return self._take(snapshot)

    def _take(self, snapshot: Tensor) -> "Variable":
        if self._may_take(snapshot):
            self._snapshot = snapshot  # swapped, not overwritten: tapes may hold the old value
        return self

    def _as_snapshot(self, value: Array) -> Tensor:
        return _assigned(placement.placer.beside(value, self) if placement.LEASES else value)  # type: ignore[no-any-return]

    def _may_take(self, snapshot: Tensor) -> bool:
        """Tell the listeners of an assignment, which one of them may swallow."""
        for listener in reversed(current().listeners):
            if listener.on_assign(self, snapshot):
                return False
        return True

    def assign_add(self, step: Array) -> "Variable":
        """Add a number, or a value of the same shape and dtype."""
        with self._lock:
            step = self._matching(step, "assign_add", or_scalar=True)
            return self._take(self._as_snapshot(self._read() + step))

    def assign_sub(self, step: Array) -> "Variable":
        """Subtract a number, or a value of the same shape and dtype."""
        with self._lock:
            step = self._matching(step, "assign_sub", or_scalar=True)
            return self._take(self._as_snapshot(self._read() - step))

    def _matching(self, value: Any, call: str, or_scalar: bool = False) -> Array:
        old = self._snapshot
        if type(value) is Tensor and value.shape == old.shape and value.dtype is old.dtype:
            return value
        if value is None:
            raise TypeError(
                f"Variable.{call} got None. If that is a gradient, tape.why_none(target, variable) "
                "says why."
            )
        given = operand(value)
        if given.shape != self.shape and not (or_scalar and given.shape == ()):
            raise ValueError(
                f"Variable.{call} got shape {given.shape} for a variable of shape {self.shape}. "
                "Reshape the value, or make a new variable."
            )
        if given.dtype == self.dtype:
            return given
        if is_python_integers(value, given) and self.dtype.kind != "b":
            return np.array(value, self.dtype)  # which refuses those that do not fit
        is_strict = isinstance(value, Tensor) and not value.weak
        if is_strict or not np.can_cast(given.dtype, self.dtype, "same_kind"):
            raise ValueError(
                f"Variable.{call} got {given.dtype} for a {self.dtype} variable. Convert it with "
                f".astype(np.{self.dtype})."
            )
        return given.astype(self.dtype)

    def _refuse_in_place(self, other: Any) -> NoReturn:
        raise TypeError(
            "An operator such as v -= step would replace the variable by a plain tensor. Write "
            "v.assign_sub(step), v.assign_add(step) or v.assign(value)."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = _refuse_in_place
    __ifloordiv__ = __imod__ = __iand__ = __ior__ = __ixor__ = _refuse_in_place
    __ilshift__ = __irshift__ = _refuse_in_place

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, (self.numpy(), self.trainable, self.name)


def assign_together(variables: Iterable[Variable], pairs: Iterable[tuple[Variable, Array]]) -> None:
    """Assign all the pairs or none, while no other thread assigns to the variables.

    If `pairs` is a generator, that also holds while it reads the old values.
    """

    def assign_all() -> None:
        snapshots = {each: each._as_snapshot(each._matching(x, "assign")) for each, x in pairs}
        taken = {each: x for each, x in snapshots.items() if each._may_take(x)}
        swap_in(taken, taken.values())

    holding(locks_of(variables), assign_all)


def swap_in(variables: Iterable[Variable], snapshots: Iterable[Tensor]) -> None:
    """Give variables new values, in one call that runs no Python code for Ctrl-C to stop."""
    list(map(Variable._snapshot.__set__, variables, snapshots))  # type: ignore[misc, attr-defined]


def locks_of(variables: Iterable[Variable]) -> list[Any]:
    """The locks of some variables, in the one order in which all threads take them."""
    return sorted(set(map(attrgetter("_lock"), variables)), key=id)


def holding(locks: list[Any], work: Callable[..., Any], *arguments: Any) -> Any:
    """Do some work while holding locks. Ctrl-C cannot come between taking one and noting it."""
    held: list[bool] = []
    release = map(_RLock.release, compress(locks, held))
    try:
        held.extend(map(_RLock.acquire, locks))
        return work(*arguments)
    finally:
        list(release)
