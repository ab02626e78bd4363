"""`custom_gradient`: a function that brings its own gradient rule."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from gradtape.gradients.registry import OPAQUE_RULE, registry
from gradtape.ops import nest
from gradtape.ops.dispatch import apply
from gradtape.ops.interrupts import unwinding
from gradtape.ops.listeners import Exit, Stack, current, using
from gradtape.ops.op import Array, Op
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.tensor import PYTHON_NUMBERS, Tensor, is_trainable, unwrap, wrap
from gradtape.ops.values import as_tensor
from gradtape.transforms.arguments import as_results
from gradtape.transforms.body import Body, by_position, check_same, marker_op, name_of
from gradtape.transforms.replay import Recall
from gradtape.transforms.tangents import run_attached
from gradtape.transforms.vmap import Batched

_custom = marker_op("CustomGradient")
_GRAD_FN, _JVP_FN = 1, 2  # positions in what the user's function returns


def _custom_gradient(op: ForwardOperation, *upstreams: Array) -> list[Array]:
    return [*run_attached(op, "rule", upstreams), *[None] * len(op.outputs)]


registry.register("CustomGradient", _custom_gradient)


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function that returns `(result, grad_fn)`, to give it that gradient.

    `grad_fn` gets one upstream for each leaf of the result, and returns a gradient or None for
    each leaf of the positional arguments. If `f` reads trainable variables, `grad_fn` takes
    `variables=` too, and returns `(argument_gradients, variable_gradients)`. For forward mode `f`
    may return a third function, from the tangents of its float arguments, and then of those
    variables, to the tangents of the result.
    """
    bind = by_position(f)

    @unwinding
    @functools.wraps(f, updated=())
    def with_custom_gradient(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f)
        return call.run(*bind(*args, **kwargs))

    return with_custom_gradient


class _Call(Body):
    """One call of a function with a custom gradient, and the rules that it returned."""

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(name_of(f), current())
        self.f = f
        self.left_tensors = False  # whether it computed anything in plain NumPy
        self.loops = False  # whether it runs for one example of a `vmap` at a time

    def on_exit(self, tensor: Tensor, call: str, how: Exit) -> Exit:
        if super().on_exit(tensor, call, how) not in ("implicit", "explicit"):
            return how
        self.left_tensors |= is_trainable(tensor.dtype)
        return "covered"

    def run(self, args: Any, kwargs: Any) -> Any:
        self.args, self.kwargs = args, kwargs
        self.slots, inputs, self.in_vmap = nest.flatten(args), [], False
        for x in self.slots:
            if isinstance(x, Tensor):
                inputs.append(x)
                self.in_vmap |= isinstance(x._value, Batched)
        try:
            self.results = self._run_body(args)
        except (TypeError, ValueError):
            if not self.in_vmap:
                raise
            # It may need plain values. If the fault is its own, it shows again in the loop.
            self.results, self.loops = self._for_each_example(self._run_body, args), True
            if self.snapshots or self.keys:
                raise
        self.variables = self.trainable_variables() if self.snapshots else []
        if self.variables and not _takes_variables(self.grad_fn):
            raise TypeError(
                f"{self.name} reads {len(self.variables)} trainable variables, which would get no "
                "gradient. Give its grad_fn the keyword variables=, or pass them as arguments."
            )
        self.inputs = [*inputs, *map(self.snapshots.__getitem__, self.variables)]
        return self.with_rules(
            _custom,
            self.inputs,
            self.results,
            rule=self,
            tangent_rule=self._tangents if self.returned[_JVP_FN:] else None,
            in_vmap=self.in_vmap,
            opaque=not self.in_vmap and self._rules_are_opaque(),
        )

    def _run_body(self, args: Any) -> Any:
        with using(current().plus(self)):
            self.returned = returned = self.f(*args, **self.kwargs)
        rules = returned[1:] if isinstance(returned, tuple) else ()
        if len(rules) not in (1, 2) or not all(map(callable, rules)):
            raise TypeError(
                f"{self.name} is a custom_gradient, but returned a {type(returned).__name__} that "
                "is not (result, grad_fn). Return the result and a function for its gradient."
            )
        return as_results(returned[0])

    def _rules_are_opaque(self) -> bool:
        """Whether the rules may hold values made in plain NumPy, which pass for constants."""
        return self.left_tensors and not all(_sees_only(f, self.slots) for f in self.returned[1:])

    @property
    def call(self) -> tuple[Callable[..., Any], Any, Any]:
        """The function and its arguments, so that the gradient checker can repeat the call."""
        return custom_gradient(self.f), self.args, self.kwargs

    @property
    def grad_fn(self) -> Any:
        """The user's rule."""
        return self.returned[_GRAD_FN]

    def __call__(self, upstreams: list[Tensor]) -> list[Array]:
        if not self.variables:
            return self._by_slot(self._rule(_GRAD_FN, upstreams))
        returned = self._rule(_GRAD_FN, upstreams, variables=list(self.variables))
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        by_variable = nest.flatten(returned[1]) if is_pair else []
        if len(by_variable) != len(self.variables):
            raise ValueError(
                f"The grad_fn of {self.name} returned {len(by_variable)} gradients for "
                f"{len(self.variables)} variables. Return (argument_gradients, variable_gradients)."
            )
        return [*self._by_slot(returned[0]), *by_variable]

    def _tangents(self, tangents: list[Tensor]) -> list[Array]:
        floats = [t for t, x in zip(tangents, self.inputs, strict=False) if is_trainable(x.dtype)]
        return nest.flatten(self._rule(_JVP_FN, floats))

    def _rule(self, which: int, values: list[Tensor], **keywords: Any) -> Any:
        if not (self.loops or (self.in_vmap and self._rules_are_opaque())):
            try:
                if not self.snapshots:
                    return self.returned[which](*values, **keywords)
                with using(current().plus(Recall(self))):
                    return self.returned[which](*values, **keywords)
            except (TypeError, ValueError):
                if not self.in_vmap:
                    raise

        def again(example: Any) -> Any:
            # The rule's closure holds all examples at once, so each needs a new one.
            args, results, values = example
            with using(current().plus(Recall(self))):
                returned = self.f(*args, **self.kwargs)
                check_same(results, as_results(returned[0]), self.name)
                return returned[which](*values, **keywords)

        return self._for_each_example(again, (self.args, self.results, values))

    def _for_each_example(self, function: Callable[[Any], Any], values: Any) -> Any:
        """`function(values)` as one op with no derivative, which `vmap` runs in a loop."""
        found: list[Any] = []

        def kernel(*arrays: Array) -> tuple[Array, ...]:
            each = map(wrap, arrays)
            example = nest.map_leaves(lambda x: next(each) if type(x) is Tensor else x, values)
            with using(Stack((), current().own)):
                found[:] = [function(example)]
                return tuple(unwrap(as_tensor(x)) for x in nest.flatten(found) if x is not None)

        tensors = [x for x in nest.flatten(values) if type(x) is Tensor]
        op = Op(self.name + OPAQUE_RULE, kernel, foreign=True, stateful=True)
        outputs = iter(nest.flatten(apply(op, tensors, {})))
        return nest.map_leaves(lambda x: x if x is None else next(outputs), found[0])

    def _by_slot(self, returned: Any) -> list[Array]:
        """The gradients of the tensors among the arguments. The other slots may be left out."""
        if isinstance(returned, (tuple, list)) and len(returned) == len(self.args):
            returned = [  # one None serves for a whole nest
                [None] * len(nest.flatten(arg)) if gradient is None else gradient
                for gradient, arg in zip(returned, self.args, strict=True)
            ]
        gradients, slots = nest.flatten(returned), self.slots
        wanted = [i for i, slot in enumerate(slots) if isinstance(slot, Tensor)]
        if len(gradients) == len(wanted):
            return gradients
        if not max(wanted, default=-1) < len(gradients) <= len(slots):
            raise ValueError(
                f"The grad_fn of {self.name} returned {len(gradients)} gradients for {len(slots)} "
                "arguments. Return one for each, with None for any that has no gradient."
            )
        for slot, gradient in zip(slots, gradients, strict=False):
            if gradient is not None and not isinstance(slot, Tensor | int | float | complex):
                raise ValueError(
                    f"The grad_fn of {self.name} returned a gradient for a {type(slot).__name__} "
                    "argument. Return None in its place."
                )
        return [gradients[i] for i in wanted]


def _takes_variables(grad_fn: Callable[..., Any]) -> bool:
    parameters = inspect.signature(grad_fn).parameters.values()
    return any(each.name == "variables" or each.kind is each.VAR_KEYWORD for each in parameters)


def _sees_only(rule: Any, slots: list[Any]) -> bool:
    """Whether a rule can reach no values but these arguments, through closure or globals."""
    if not inspect.isfunction(rule) or rule.__defaults__ or rule.__kwdefaults__:
        return False
    arguments = {id(x) for x in slots if type(x) in (Tensor, *PYTHON_NUMBERS)}
    try:
        reached = [cell.cell_contents for cell in rule.__closure__ or ()]
    except ValueError:  # a cell that is still empty
        return False
    reached += [rule.__globals__[n] for n in rule.__code__.co_names if n in rule.__globals__]
    nested = any(map(inspect.iscode, rule.__code__.co_consts))  # with names of its own
    return not nested and all(id(x) in arguments or _is_library(x) for x in reached)


def _is_library(x: Any) -> bool:
    """Whether this is a module, a function that closes over nothing, or a decorated one."""
    x = inspect.unwrap(x) if callable(x) else x
    return inspect.ismodule(x) or (inspect.isfunction(x) and not x.__closure__)


def grad_pass_through(f: Callable[..., Any]) -> Callable[..., Any]:
    """A function with the value of `f` and the gradient of the identity.

    Its results must match its array arguments in number and shape. Nothing inside gets a gradient.
    """
    bind, name = by_position(f), name_of(f)

    @unwinding
    @functools.wraps(f, updated=())
    def passing_through(*args: Any, **kwargs: Any) -> Any:
        quiet = current().undifferentiated()
        body = Body(name, quiet)
        args, kwargs = bind(*args, **kwargs)
        inputs = [x for x in nest.flatten(args) if isinstance(x, Tensor)]
        with using(quiet):
            results = as_results(f(*args, **kwargs))
        if not inputs:
            return results
        shapes = [[x.shape for x in side] for side in (inputs, nest.flatten(results))]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"grad_pass_through({name}) got arguments of the shapes {shapes[0]} and results of "
                f"the shapes {shapes[1]}. They must be equal; otherwise use custom_gradient."
            )
        count = len(inputs)
        return body.with_rules(
            _custom, inputs, results, rule=list, tangent_rule=lambda tangents: tangents[:count]
        )

    return passing_through
