"""Choosing each op's device, and bringing its inputs there.

Copies between devices are ops, so tapes record them. The device itself acts last, outside all
other listeners. To those, a program on a device looks like one that runs inside `vmap`.
"""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from gradtape.devices.device import HOST, Device, device_of, named
from gradtape.gradients.registry import builtin_rule
from gradtape.ops import placement
from gradtape.ops.batching import along_axis
from gradtape.ops.dispatch import apply, hand_to
from gradtape.ops.listeners import Listener, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op, define
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.shapes import broadcast, moveaxis
from gradtape.ops.tensor import Tensor, wrap
from gradtape.ops.values import as_tensor, unchanged
from gradtape.tape import Tape

Policy: TypeAlias = Literal["explicit", "warn", "silent"]


class Scope(NamedTuple):
    """Where ops run (None: where their inputs are), and what to do about inputs elsewhere."""

    device: Device | None = None
    policy: Policy = "silent"


_MARKERS = ("CustomGradient", "Recompute")  # ops that only attach a rule to a function's results
_NO_SCOPE = Scope()
SCOPE = ContextVar("device", default=_NO_SCOPE)


@contextmanager
def scoped(scope: Scope = _NO_SCOPE) -> Iterator[None]:
    """Run a block in a scope; by default, outside all of them."""
    token, held = SCOPE.set(scope), placement.lease()
    try:
        yield
    finally:
        SCOPE.reset(token)
        del held  # a traceback may keep this frame


@contextmanager
def device(name: str | Device | None = None, policy: Policy | None = None) -> Iterator[None]:
    """Run the ops in a `with` block on a device, and make its constants and variables there.

    The policy says what happens to a tensor that lies elsewhere: "silent" copies it, "warn" copies
    it with a warning, and "explicit" raises. What is left out stays as in the enclosing block.
    """
    if policy is not None and policy not in get_args(Policy):
        raise ValueError(f"gt.device got policy={policy!r}. Use 'explicit', 'warn' or 'silent'.")
    outer = SCOPE.get()
    place = outer.device if name is None else named(name, "gt.device")
    with scoped(Scope(place, policy or outer.policy)):
        yield


# One op turns an axis of a host tensor into components, and the other turns them back.
ENTER = define(Op("EnterDevice", unchanged, kind="linear", batch=along_axis))
LEAVE = define(Op("LeaveDevice", unchanged, kind="linear", batch=along_axis))


def enter(whole: Array, place: Device, axis: int = 0) -> Tensor:
    """The tensor on a device whose components are the entries along an axis."""
    return _cross(ENTER, whole, place, axis)


def leave(x: Array, place: Device, axis: int = 0) -> Tensor:
    """A tensor's components along a new axis, on the host."""
    return _cross(LEAVE, x, place, axis)


def _cross(op: Op, x: Array, place: Device, axis: int) -> Tensor:
    with scoped():
        # A tape may outlive every tensor on the device, so its records hold a lease too.
        attrs = {"device": place, "axis": axis, "lease": placement.lease()}
        return apply(op, (as_tensor(x),), attrs)  # type: ignore[no-any-return]


@builtin_rule("EnterDevice", saves=(), discards=False)
def enter_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    return [leave(grad, op.attrs["device"], op.attrs["axis"])]


@builtin_rule("LeaveDevice", saves=(), discards=False)
def leave_gradient(op: ForwardOperation, grad: Array) -> list[Array]:
    return [enter(grad, op.attrs["device"], op.attrs["axis"])]


def moved(x: Array, place: Device) -> Array:
    """A value on another device: on each component, if that has several. Gradients flow back."""
    source = device_of(x)
    if source is place:
        return x
    if source.size > 1:
        raise TypeError(source.leak_message)
    with scoped():
        x = as_tensor(x) if source is HOST else leave(x, source)[0]
        return x if place is HOST else enter(broadcast(x, shape=(place.size, *x.shape)), place)


class Placer(Listener):
    """Sees each op twice: first to bring its inputs together, and last to run it."""

    active = True

    def dispatch(
        self, stack: Stack, op: Op, inputs: Sequence[Array], attrs: Attrs
    ) -> tuple[Tensor, ...]:
        """Like `hand_to`, for the time when tensors may lie on devices."""
        scope = _NO_SCOPE if op.name == "Assign" else SCOPE.get()
        # A tensor cannot leave a parallel device by itself, so the widest device wins.
        places = [each for each in map(device_of, inputs) if each is not HOST]
        place = scope.device or max(places, key=lambda each: each.size, default=HOST)
        if op is ENTER or op is LEAVE:
            place = HOST if op is ENTER else attrs["device"]
        elif place is HOST and not places:
            return hand_to(stack, op, inputs, attrs)

        if op.name in _MARKERS:
            attrs = {**attrs, "rule": _across_devices(attrs["rule"], inputs, attrs["count"])}
        else:
            if scope.policy != "silent":
                _complain(op, inputs, place, scope.policy)
            movable = Tensor if Tensor in map(type, inputs) else np.ndarray
            inputs = [moved(x, place) if type(x) is movable else x for x in inputs]
        with scoped(Scope(scope.device)):  # the ops of other listeners are none of the user's
            return hand_to(self.outside(stack), op, inputs, attrs)

    def outside(self, stack: Stack) -> Stack:
        """A stack with this listener as its outermost."""
        return stack if self in stack.listeners else Stack((self, *stack.listeners), stack.own)

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        # With no inputs, an op draws random numbers: each component of the scope gets its own.
        places = [each for each in map(device_of, inputs) if each is not HOST]
        place = places[0] if places else None if inputs else SCOPE.get().device
        with scoped(), using(outer):
            if op is ENTER:
                return (attrs["device"].example(moveaxis(inputs[0], attrs["axis"], 0)),)
            if op is LEAVE:
                return (wrap(np.moveaxis(attrs["device"].whole(*inputs)._value, 0, attrs["axis"])),)
            if op.name in _MARKERS:
                return tuple([wrap(x._value) for x in inputs[attrs["count"] :]])
            if place is None or place is HOST:
                return hand_to(outer, op, inputs, attrs)
            return place.handle(op, inputs, attrs, outer)

    def involves(self, values: Iterable[Array]) -> bool:
        """Whether an op on these values would need a device other than the host."""
        scope = SCOPE.get().device or HOST
        return scope is not HOST or any(device_of(x) is not HOST for x in values)

    def beside(self, x: Array, other: Tensor) -> Array:
        """A value on the device of another. None stays None."""
        return x if x is None else moved(x, device_of(other))

    def in_scope(self, x: Tensor) -> Array:
        """A new constant, on the device of the scope."""
        return moved(x, SCOPE.get().device or HOST)

    def sweep(
        self, backward: Callable[..., Any], ends: list[Tensor], tape: Tape, *rest: Any
    ) -> Any:
        """Run `backward(tape, *rest)`. Each rule runs where its op did, whatever the scope."""
        crosses = any(
            op.op_name in (ENTER.name, LEAVE.name) for op in list(tape.producers.values())
        )
        crosses = crosses or any(device_of(x) is not HOST for x in ends)
        # With a listener present, rules get tensors, which know their devices.
        with scoped(), using(self.outside(current()) if crosses else current()):
            return backward(tape, *rest)


def _complain(op: Op, inputs: Sequence[Array], place: Device, policy: Policy) -> None:
    for x in inputs:
        if type(x) is Tensor and (source := device_of(x)) is not place:
            problem = f"{op.name} runs on {place}, but got a tensor on {source}"
            advice = f'Copy it first, with .to("{place}").'
            if policy == "explicit":
                raise ValueError(f"{problem} under the policy 'explicit'. {advice}")
            _warn(f"{problem}, which is copied. {advice}")


def _warn(message: str) -> None:
    """Warn at the user's line, however many of ours lie between."""
    from gradtape.explain.names import users_frame

    level, users = 1, users_frame()
    while sys._getframe(level - 1) is not users:
        level += 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _across_devices(rule: Callable[..., Any], inputs: Sequence[Tensor], count: int) -> Any:
    """The rule of a custom gradient, whose function copied its arguments where no tape saw it."""
    places = list(map(device_of, inputs))  # of the arguments, and then of the results

    def brought_back(gradient: Array, place: Device) -> Array:
        source = device_of(gradient)
        if source is not place and source.size > 1:
            gradient = leave(gradient, source).sum(0)
        return gradient if gradient is None else moved(gradient, place)

    def placed_rule(upstreams: list[Tensor]) -> Any:
        if current().plain:  # it runs as a kernel, on one component
            return rule(upstreams)
        gradients = rule(list(map(moved, upstreams, itertools.cycle(places[count:]))))
        return list(map(brought_back, gradients, places[:count]))

    return placed_rule


placement.placer = placer = Placer()
