"""Who is listening to ops: tapes, forward accumulators, `vmap` and graph traces."""

import math
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from gradtape.ops.op import Array, Attrs, Op

if TYPE_CHECKING:
    from gradtape.ops.operation import ForwardOperation
    from gradtape.ops.tensor import Tensor
    from gradtape.ops.variable import Variable

# How a value leaves the world of tensors: by `np.asarray` or `float`, which may be a slip;
# by `.numpy()` or `.item()`, on purpose; as an `if` condition; as text; or in the body of a
# `custom_gradient`, whose rule stands in for the lost gradient.
Exit: TypeAlias = Literal["implicit", "explicit", "branch", "text", "covered"]


class Listener:
    """Something that sees every op run in its context, between `open` and `close`."""

    active = False
    differentiates = False
    keeps_rules_opaque = False  # users' gradient rules are to run on arrays, each as one op
    passive = False  # only takes notes, through a `record` method, so the fast paths may serve it
    bystander = False  # only measures, so a call must give what it would give unwatched
    hides_from: float = math.inf  # the listeners outside may know later tensors by other ids
    deferral: Any = None  # in a hot loop, it may hold ops that this listener is yet to hear of
    thread = 0  # the one that opened it
    _stacks: "tuple[Stack, Stack] | None" = None  # while open: before and after it was opened

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: "Stack"
    ) -> "tuple[Tensor, ...]":
        """Run an op, by handing it or other ops to the listeners in `outer`."""
        raise NotImplementedError

    def tracks(self, tensor: "Tensor") -> bool:
        """Whether this listener would lose something if the tensor became a plain array."""
        return False

    def passed_on(self, tensor: "Tensor") -> "Tensor":
        """A tensor as the listeners outside this one know it."""
        return tensor

    def missed(self, op: "ForwardOperation") -> bool:
        """Whether an op on some tape read a tensor that this listener tracks, unseen by it."""
        return False

    def distrust(self, gradient: "Tensor") -> None:
        """Refuse to differentiate this gradient, which depends on an op that was `missed`."""

    def recall(self, variable: "Variable", snapshot: "Tensor") -> "Tensor":
        """The value that a variable has for everyone, before any listener hears of the read."""
        return snapshot

    def on_read(self, variable: "Variable", snapshot: "Tensor") -> None:
        """A variable's value is about to be used."""

    def on_assign(self, variable: "Variable", snapshot: "Tensor") -> bool | None:
        """A variable is about to take a new value. Return True to swallow the assignment."""
        return None

    def on_exit(self, tensor: "Tensor", call: str, how: Exit) -> Exit | None:
        """Python is reading a tensor's value. Raise to forbid it, or return a milder `how`."""
        return None

    def as_number(self, tensor: "Tensor") -> Any:
        """Python wants `tensor.item()`. Return something to stand in for that number."""
        return None

    def overhear(
        self, name: str, inputs: Sequence[Array], outputs: "Sequence[Tensor]", alone: bool
    ) -> None:
        """An op ran in another thread or task; `alone` if that has no listeners of its own."""

    def open(self) -> None:
        """Become the innermost listener of this context."""
        before = current()
        kept = before.without_closed() if before.quick < 0 else before
        self.thread = threading.get_ident()
        self._stacks = before, Stack((*kept.listeners, self), (*kept.own, self), before.in_rule)
        try:
            self.active = True
            OPEN.append(self)
            STACK.set(self._stacks[1])
        except BaseException:  # Ctrl-C, and no `with` block has begun that would close it
            self.close()
            raise

    def close(self) -> None:
        """Stop listening. Listeners may close in any order."""
        self.active = False
        if self._stacks is None:
            return
        before, opened = self._stacks
        # A task may have inherited these stacks, and their count of listeners is out of date now.
        opened.quick, self._stacks = -1, None
        try:
            OPEN.remove(self)
        finally:
            if (stack := current()) is opened:
                STACK.set(before)
            elif self in stack.own:
                stack.quick = -1
                STACK.set(stack.without_closed())


class Stack:
    """The listeners of one context, outermost first. Immutable, so that tasks can inherit it."""

    __slots__ = ("_outer", "deferral", "in_rule", "listeners", "own", "plain", "quick")

    def __init__(
        self, listeners: tuple[Any, ...], own: tuple[Listener, ...], in_rule: bool = False
    ) -> None:
        self.listeners = listeners
        self.own = own  # all that this context opened, including those hidden from `listeners`
        self.in_rule = in_rule
        self.plain = in_rule and not listeners  # whether ops on plain arrays give plain arrays
        self._outer: Stack | None = None
        self.deferral: Any = None  # in a hot loop, it may put ops off; see `graph/deferral.py`
        # The fast paths apply when `quick == len(OPEN)`: only tapes here, and nobody elsewhere.
        self.quick = len(own)
        for listener in listeners:
            if not listener.passive:
                self.quick = -1

    @property
    def outer(self) -> "Stack":
        """This stack without its innermost listener."""
        if self._outer is None:
            self._outer = Stack(self.listeners[:-1], self.own)
        return self._outer

    def active(self) -> list[Listener]:
        """The listeners that are not paused or closed."""
        return [listener for listener in self.listeners if listener.active]

    def plus(self, listener: Listener) -> "Stack":
        """This stack with one more listener, which other threads need not know about."""
        return Stack((*self.listeners, listener), self.own)

    def without_closed(self) -> "Stack":
        """This stack without the listeners that were closed since it was made."""
        own = tuple([each for each in self.own if each in OPEN])
        listeners = [each for each in self.listeners if each in own or each not in self.own]
        return Stack(tuple(listeners), own, self.in_rule)

    def undifferentiated(self) -> "Stack":
        """This stack without its tapes and accumulators."""
        return Stack(tuple([each for each in self.listeners if not each.differentiates]), self.own)

    def for_arrays(self) -> "Stack":
        """A stack under which nobody listens, and arrays in give arrays out."""
        return _ON_ARRAYS if self is NOBODY else Stack((), self.own, True)

    def tell_strangers(
        self, name: str, inputs: Sequence[Array], outputs: "Sequence[Tensor]"
    ) -> None:
        """Tell the listeners of other threads and tasks of an op, or of an exit (no outputs)."""
        everyone = tuple(OPEN)
        alone = not any(each in everyone for each in self.own)
        if not outputs and STACK.get(None) is NOBODY:
            alone = False  # it has had tapes of its own, and may look at its results between them
        for listener in everyone:
            if listener not in self.own:
                listener.overhear(name, inputs, outputs, alone)


OPEN: list[Listener] = []  # in every context together
NOBODY, _ON_ARRAYS = Stack((), ()), Stack((), (), in_rule=True)
STACK: ContextVar[Stack] = ContextVar("listeners", default=NOBODY)
current = STACK.get


class using:
    """Run a block under another stack of listeners."""

    __slots__ = ("previous", "stack")

    def __init__(self, stack: Stack) -> None:
        self.stack, self.previous = stack, current()

    def __enter__(self) -> None:
        STACK.set(self.stack)

    def __exit__(self, *exception: object) -> None:
        STACK.set(self.previous)
