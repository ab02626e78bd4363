"""`custom_gradient`: a function that brings its own gradient rule."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.gradients.registry import registry
from gradtape.ops import nest
from gradtape.ops.dispatch import primitive
from gradtape.ops.listeners import Exit, Listener, Stack, current, using
from gradtape.ops.op import Array, Attrs, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import Tensor, is_trainable, next_id
from gradtape.ops.values import array, as_tensor, stop_gradient
from gradtape.ops.variable import Variable
from gradtape.transforms.arguments import as_results
from gradtape.transforms.replay import Observer
from gradtape.transforms.vmap import Batcher

Rule = Callable[[list[Tensor]], Sequence[Array]]  # from flat upstreams to flat gradients, or alike


def _batch(call: Any, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any) -> Any:
    """The rules were written for one example, so they run inside the same `vmap` again."""
    batcher: Batcher = call.batcher
    wholes = [x if b else batcher.whole(x) for x, b in zip(inputs, is_batched, strict=True)]

    def batched(rule: Rule) -> Rule:
        def run(values: list[Tensor]) -> list[Array]:
            examples = list(map(batcher.example, values))
            with using(current().plus(batcher)):
                results = rule(examples)
            return [x if x is None else batcher.whole(x) for x in results]

        return run

    rules = {name: batched(attrs[name]) for name in ("rule", "tangent_rule") if attrs[name]}
    return call(*wholes, **{**attrs, **rules})


# Its inputs are the function's arguments and then its results, which it passes on unchanged.
_custom = primitive(
    "CustomGradient",
    lambda *inputs, count, **_: inputs[count:],
    batch=_batch,
    shape=lambda *shapes, count, **_: list(shapes[count:]),
    foreign=True,
)


def _custom_gradient(op: ForwardOperation, *upstreams: Array) -> list[Array]:
    if op.attrs["opaque"] and not current().plain:
        raise TypeError("The rule uses values made in plain NumPy, so it runs as an opaque op.")
    return [*op.attrs["rule"](list(map(as_tensor, upstreams))), *[None] * len(op.outputs)]


registry.register("CustomGradient", _custom_gradient)


class Body(Observer):
    """Watches a function whose gradient is replaced, for what that gradient would miss."""

    def __init__(self, name: str, stack: Stack) -> None:
        super().__init__()
        self.name, self.stack = name, stack
        self.first_id = next_id()  # older tensors come from outside
        self.allowed: set[int] = set()
        self.left_tensors = False  # whether it computed anything in plain NumPy

    def arguments(self, args: Any) -> Any:
        """The arguments, with each array or variable as a new tensor."""
        return nest.map_leaves(
            lambda x: array(x) if isinstance(x, Tensor | np.ndarray | np.generic) else x, args
        )

    def check(self, x: Array) -> None:
        """Refuse a tracked tensor that is no argument, since the rule has no slot for it."""
        if type(x) is not Tensor or x.id > self.first_id or x.id in self.allowed:
            return
        if _is_differentiated(x, self.stack.listeners):
            raise ValueError(
                f"{self.name} uses a tracked tensor that is not one of its positional arguments, "
                "so that tensor would get no gradient. Pass it by position, or wrap it in "
                "gt.stop_gradient."
            )

    def trainable_variables(self) -> list[Variable]:
        """The variables that were read and that a tape may watch."""
        return [
            variable
            for variable, snapshot in self.snapshots.items()
            if variable.trainable or _is_differentiated(snapshot, self.stack.listeners)
        ]

    def handle(
        self, op: Op, inputs: Sequence[Array], attrs: Attrs, outer: Stack
    ) -> tuple[Tensor, ...]:
        for x in inputs if op.differentiable else ():
            self.check(x)
        return super().handle(op, inputs, attrs, outer)

    def on_read(self, variable: Variable, snapshot: Tensor) -> None:
        self.allowed.add(snapshot.id)
        super().on_read(variable, snapshot)

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> Exit:
        if how == "implicit":
            self.check(tensor)
        self.left_tensors |= how in ("implicit", "explicit") and is_trainable(tensor.dtype)
        return "explicit" if how == "implicit" else how  # the rule stands in for the lost gradient


def _is_differentiated(tensor: Tensor, listeners: Sequence[Listener]) -> bool:
    for listener in reversed(listeners):
        if isinstance(listener, Batcher) and listener.tracks(tensor):
            tensor = listener.whole(tensor)
        elif listener.active and listener.differentiates and listener.tracks(tensor):
            return True
    return False


def with_rule(
    body: Body,
    inputs: Sequence[Tensor],
    results: Any,
    rule: Rule,
    tangent_rule: Rule | None = None,
    linear: bool = False,
) -> Any:
    """The results again, now with a gradient by the inputs that comes from the rule."""
    leaves = nest.flatten(results)
    for leaf in leaves:
        body.check(leaf)
    outputs = _custom(
        *inputs,
        *map(stop_gradient, leaves),
        count=len(inputs),
        rule=rule,
        tangent_rule=tangent_rule,
        linear=linear,
        opaque=body.left_tensors and not linear,
        function_name=body.name,
    )
    return nest.pack(results, outputs if len(leaves) > 1 else [outputs])


def by_position(f: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """A function that moves keyword arguments to their positions in `f`, where they have one."""
    signature = functools.cache(lambda: inspect.signature(f))

    def bind(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not kwargs:
            return args, kwargs
        bound = signature().bind(*args, **kwargs)
        return bound.args, bound.kwargs

    return bind


def name_of(f: Any) -> str:
    """What to call a function in an error."""
    return str(getattr(f, "__name__", type(f).__name__))


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(result, grad_fn)`, to give it that gradient.

    `grad_fn` gets one upstream for each leaf of the result, and returns a gradient or None for
    each leaf of the positional arguments. If `f` reads trainable variables, `grad_fn` takes
    `variables=` too, and returns `(argument_gradients, variable_gradients)`. For forward mode `f`
    may return a third function, from the tangents of its float arguments to those of the result.
    """
    bind, name = by_position(f), name_of(f)

    @functools.wraps(f, updated=())
    def with_custom_gradient(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = bind(*args, **kwargs)
        body = Body(name, current())
        args = body.arguments(args)
        slots = nest.flatten(args)
        with using(current().plus(body)):
            returned = f(*args, **kwargs)
        if (
            not isinstance(returned, tuple)
            or len(returned) not in (2, 3)
            or not callable(returned[1])
        ):
            raise TypeError(f"{name} is a custom_gradient, so it must return (result, grad_fn).")
        results, grad_fn = as_results(returned[0]), returned[1]
        variables = body.trainable_variables()
        if variables and not _takes_variables(grad_fn):
            raise TypeError(
                f"{name} reads {len(variables)} trainable variables, which would get no gradient. "
                "Give its grad_fn the keyword variables=, or pass them as arguments."
            )
        inputs = [x for x in slots if isinstance(x, Tensor)] + [
            body.snapshots[v] for v in variables
        ]

        def rule(upstreams: list[Tensor]) -> list[Array]:
            # A variable that grad_fn reads has the value that it had in the forward pass.
            with using(current().plus(body.replay())):
                if not variables:
                    return _by_slot(grad_fn(*upstreams), slots, name)
                by_argument, by_variable = grad_fn(*upstreams, variables=list(variables))
            if len(by_variable) != len(variables):
                raise ValueError(
                    f"The grad_fn of {name} returned {len(by_variable)} gradients for "
                    f"{len(variables)} variables. Return one for each, in the order given."
                )
            return [*_by_slot(by_argument, slots, name), *by_variable]

        def tangent_rule(tangents: list[Tensor]) -> list[Array]:
            floats = [t for t, x in zip(tangents, inputs, strict=False) if is_trainable(x.dtype)]
            return nest.flatten(returned[2](*floats))

        # The gradient checker repeats this call, to judge the rule apart from its surroundings.
        rule.call = with_custom_gradient, args, kwargs  # type: ignore[attr-defined]
        return with_rule(body, inputs, results, rule, tangent_rule if returned[2:] else None)

    return with_custom_gradient


def _takes_variables(grad_fn: Callable[..., Any]) -> bool:
    parameters = inspect.signature(grad_fn).parameters.values()
    return any(each.name == "variables" or each.kind is each.VAR_KEYWORD for each in parameters)


def _by_slot(returned: Any, slots: list[Any], name: str) -> list[Array]:
    """The gradients of the tensors among the arguments. Entries for the rest may be left out."""
    gradients = nest.flatten(returned)
    is_tensor = [isinstance(slot, Tensor) for slot in slots]
    if len(gradients) == sum(is_tensor):
        return gradients
    if len(gradients) != len(slots):
        raise ValueError(
            f"The grad_fn of {name} returned {len(gradients)} gradients for {len(slots)} "
            "arguments. Return one for each, with None for any that has no gradient."
        )
    for slot, gradient in zip(slots, gradients, strict=True):
        if gradient is not None and not isinstance(slot, Tensor | int | float | complex):
            raise ValueError(
                f"The grad_fn of {name} returned a gradient for a {type(slot).__name__} argument. "
                "Return None in its place."
            )
    return [gradient for gradient, wanted in zip(gradients, is_tensor, strict=True) if wanted]


def grad_pass_through(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the value of `f` and the gradient of the identity.

    Its results must match its array arguments in number and shape. Nothing inside gets a gradient.
    """
    bind, name = by_position(f), name_of(f)

    @functools.wraps(f, updated=())
    def passing_through(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = bind(*args, **kwargs)
        quiet = current().undifferentiated()
        body = Body(name, quiet)
        args = body.arguments(args)
        inputs = [x for x in nest.flatten(args) if isinstance(x, Tensor)]
        with using(quiet):
            results = as_results(f(*args, **kwargs))
        shapes = [[x.shape for x in side] for side in (inputs, nest.flatten(results))]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"grad_pass_through({name}) got arguments of the shapes {shapes[0]} and results of "
                f"the shapes {shapes[1]}. They must be equal; otherwise use custom_gradient."
            )
        return with_rule(body, inputs, results, list, lambda tangents: tangents[: len(inputs)])

    return passing_through
