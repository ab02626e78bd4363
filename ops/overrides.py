"""NumPy's two override protocols, which bring `np.sin(t)` and `np.sum(t)` to our ops."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from gradtape.ops import nest, values
from gradtape.ops.blocks import pooled, ufunc_dtypes
from gradtape.ops.deferred import PLAIN_TENSORS
from gradtape.ops.dispatch import primitive
from gradtape.ops.listeners import current
from gradtape.ops.tensor import NotNumbers, Tensor, wrap

Function = TypeVar("Function", bound=Callable[..., Any])

# Keyed by the NumPy or SciPy object itself, since their names collide. A ufunc's methods are
# keyed by a pair, such as (np.add, "reduce").
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
PUBLIC: dict[Any, Callable[..., Any]] = {}  # the `gt` twin of each
# Modules to load when an unknown ufunc arrives, if the library that it may be from is in use.
RULES_FOR_LIBRARY: dict[str, str] = {}


class Unsupported(TypeError):
    """An implementation has no rule for these arguments. NumPy runs, if nothing is tracked."""


def refuse(**keywords: Any) -> None:
    """Raise `Unsupported` if any of these arguments, which have no rule, is not None."""
    for name, value in keywords.items():
        if value is not None:
            raise Unsupported(f"the argument {name}=")


def implements(*numpy_functions: Any) -> Callable[[Function], Function]:
    """Decorate the function that stands in for these NumPy functions or ufuncs on tensors.

    It has NumPy's signature, less the keywords that have no rule. The decorated function is the
    public twin: it gives tensors even when it is handed only arrays.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if type(result) in PLAIN_TENSORS or current().plain:
                return result
            return result if nest.is_flat(result) else nest.map_leaves(_tensor_if_array, result)

        for numpy_function in numpy_functions:
            IMPLEMENTATIONS[numpy_function] = function
            PUBLIC[numpy_function] = public
        return cast(Function, public)

    return register


def named(function: Function, like: Any, doc: str) -> Function:
    """Give one of a family of functions the name of its NumPy twin, and its own docstring."""
    function.__name__ = function.__qualname__ = like.__name__
    function.__doc__ = doc
    return function


def _tensor_if_array(x: Any) -> Any:
    return wrap(x.copy()) if isinstance(x, np.ndarray | np.number | np.bool_) else x


def ufunc_op(
    name: str, ufunc: np.ufunc, kernel: Callable[..., Any] | None = None, **traits: Any
) -> Callable[..., Any]:
    """Define the elementwise op for a ufunc, and return the function that calls it.

    `kernel` is an equivalent with less overhead: on NumPy scalars, `a * b` is ten times faster
    than `np.multiply(a, b)`.
    """
    traits = {"kind": "elementwise", "arity": ufunc.nin, "large_kernel": pooled(ufunc), **traits}
    call = primitive(name, kernel or ufunc, **traits)
    IMPLEMENTATIONS[ufunc] = call

    def public(*inputs: Any, **kwargs: Any) -> Any:
        if kwargs or len(inputs) != ufunc.nin:
            return _tensor_if_array(ufunc(*inputs, **kwargs))
        return IMPLEMENTATIONS[ufunc](*inputs)

    doc = f"`{ufunc.__name__}` of each element, as an op that tapes record."
    PUBLIC[ufunc] = named(public, ufunc, doc)
    return call


def array_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    """`Tensor.__array_ufunc__`."""
    if method != "__call__":
        return array_function(self, getattr(ufunc, method), (), inputs, kwargs, (ufunc, method))
    implementation = IMPLEMENTATIONS.get(ufunc) or _load_implementation(ufunc)
    if not implementation:
        return _run_untracked(ufunc, inputs, kwargs, None)
    if not kwargs:
        return implementation(*inputs)
    try:
        return _with_keywords(ufunc, implementation, inputs, **kwargs)
    except Unsupported as reason:
        missing = str(reason)
    return _run_untracked(ufunc, inputs, kwargs, missing)


def _load_implementation(ufunc: np.ufunc) -> Callable[..., Any] | None:
    for library, rules in RULES_FOR_LIBRARY.items():
        if library in sys.modules:
            importlib.import_module(rules)
    return IMPLEMENTATIONS.get(ufunc)


def _with_keywords(
    ufunc: np.ufunc,
    implementation: Callable[..., Any],
    inputs: Sequence[Any],
    dtype: Any = None,
    casting: Any = "same_kind",
    where: Any = True,
    order: str = "K",  # tensors do not show their layout in memory
    subok: bool = True,
    **others: Any,
) -> Any:
    """Call a ufunc's implementation as NumPy's keywords ask."""
    if others.keys() - (_keywords(implementation) or set()):
        raise Unsupported(f"the argument {next(iter(others))}=")
    if dtype is not None or casting != "same_kind":
        inputs = [values.weak_operand(x) for x in inputs]
        # `dtype` names the result. NumPy knows which inputs give that, and what may be cast.
        signature = (None,) * ufunc.nin + (dtype,) * ufunc.nout
        loop = ufunc.resolve_dtypes(
            ufunc_dtypes(inputs, ufunc.nout), signature=signature, casting=casting
        )
        inputs = list(map(values.cast, inputs, loop))
    if where is True:
        return implementation(*inputs, **others)
    with np.errstate(all="ignore"):  # the elements left out must not warn
        results = implementation(*inputs, **others)
    # NumPy leaves whatever was in memory there, so zeros are as good.
    return nest.map_leaves(lambda x: np.where(where, x, x.dtype.type(0)), results)


def array_function(
    self: Tensor, function: Any, types: Any, args: Any, kwargs: dict[str, Any], key: Any = None
) -> Any:
    """`Tensor.__array_function__`. `key` is that of the implementation, if not the function."""
    implementation = IMPLEMENTATIONS.get(key or function)
    if implementation is None:
        return _run_untracked(function, args, kwargs, None)
    try:
        accepted = _keywords(implementation) if kwargs else None
        if accepted is not None and not accepted.issuperset(kwargs):
            for name in kwargs.keys() - accepted:
                if not isinstance(kwargs[name], str) or kwargs[name] != _DEFAULTS.get(name):
                    refuse(**{name: kwargs[name]})
            return implementation(*args, **{k: v for k, v in kwargs.items() if k in accepted})
        return implementation(*args, **kwargs)
    except Unsupported as reason:
        missing = str(reason)
    except NotNumbers:  # as in np.where(t > 0, "up", "down")
        missing = "None, text or other objects among its arrays"
    return _run_untracked(function, args, kwargs, missing)


_DEFAULTS = {"casting": "same_kind", "device": "cpu"}  # spelling these out changes nothing


@functools.cache
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """The keywords that a function takes, or None if it takes any."""
    import inspect

    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return None if takes_any else frozenset(parameters)


def _run_untracked(function: Any, args: Any, kwargs: dict[str, Any], missing: str | None) -> Any:
    """Let NumPy do what we have no rule for, provided that no gradient is lost."""
    name = _name_of(function)
    writes = "out" in kwargs or function.__name__ in _WRITERS

    def as_array(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        try:
            return x._exit(name, "implicit")
        except TypeError:
            if function is np.copyto:
                raise  # np.full may have called it, and this error knows
            if writes:
                raise TypeError(
                    f"{name} would write a tracked tensor into an array, where its gradient is "
                    "lost. Make a new value instead: a = a + t for a += t, "
                    "a = gt.array(a).at[i].set(t), or np.where(mask, f(t), a) for out=a with "
                    "where=mask."
                ) from None
            raise TypeError(
                f"{name} got a tracked tensor, and gradtape has no rule for {missing or 'it'}. "
                "Write it with supported functions, define it with gt.register_op, or pass "
                "gt.stop_gradient(t) if no gradient should flow."
            ) from None

    written = [kwargs.get("out"), args[0] if args and function.__name__ in _WRITERS else None]
    if any(isinstance(x, Tensor) for x in nest.flatten(written)):
        raise TypeError(
            f"{name} would write into a tensor, which is immutable. Use the result, "
            "t.at[i].set(v), variable.assign(value), or np.where(mask, f(t), a) for out=a with "
            "where=mask."
        )
    arrays, keywords = nest.map_leaves(as_array, (args, kwargs))
    # Calling NumPy's own body keeps tensors in other containers from bringing us here again.
    return getattr(function, "_implementation", function)(*arrays, **keywords)


def _name_of(function: Any) -> str:
    """A function's name as people write it: np.add.at, np.linalg.det, or SciPy's dawsn."""
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{_name_of(owner)}.{function.__name__}"
    if isinstance(function, np.ufunc):
        return "np." * (vars(np).get(function.__name__) is function) + function.__name__
    return f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)


_WRITERS = {"at", "copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}
