"""Functions that answer yes or no, count, or describe an array. None has a derivative."""

from typing import Any

import numpy as np

from gradtape.ops import nest
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import equal, imag, isinf
from gradtape.ops.op import Array
from gradtape.ops.overrides import IMPLEMENTATIONS, PUBLIC, Unsupported, implements, named, refuse
from gradtape.ops.reductions import as_axes, masked, sum
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import cast, operand, stop_gradient, weak_operand, zeros

_any = primitive("Any", lambda x, **attrs: x.any(**attrs), kind="reduction", differentiable=False)
_all = primitive("All", lambda x, **attrs: x.all(**attrs), kind="reduction", differentiable=False)


@implements(np.any)
def any(
    a: Array, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Array = True
) -> Array:
    """Whether any value is true, over the given axes."""
    refuse(out=out)
    a = operand(a)
    return _any(masked(a, where, False), axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))


@implements(np.all)
def all(
    a: Array, axis: Any = None, out: None = None, keepdims: bool = False, *, where: Array = True
) -> Array:
    """Whether every value is true, over the given axes."""
    refuse(out=out)
    a = operand(a)
    return _all(masked(a, where, True), axis=as_axes(axis, a.ndim), keepdims=bool(keepdims))


@implements(np.count_nonzero)
def count_nonzero(a: Array, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many values are not zero, over the given axes."""
    a = operand(a)
    return sum(a if a.dtype == bool else a != 0, axis, keepdims=keepdims)


_isclose = primitive("IsClose", np.isclose, kind="elementwise", differentiable=False)


@implements(np.isclose)
def isclose(
    a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether each pair of values agrees within a tolerance."""
    return _isclose(*map(weak_operand, (a, b, rtol, atol)), equal_nan=bool(equal_nan))


@implements(np.allclose)
def allclose(
    a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether all pairs of values agree within a tolerance."""
    return all(isclose(a, b, rtol, atol, equal_nan))


def _numbers(*values: Any) -> list[Array]:
    try:
        return [operand(x) for x in values]
    except (TypeError, ValueError):
        raise Unsupported("a comparison with something other than an array of numbers") from None


@implements(np.array_equal)
def array_equal(a1: Array, a2: Array, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and values."""
    a1, a2 = _numbers(a1, a2)
    if a1.shape != a2.shape:
        return np.False_
    return all((a1 == a2) | (a1 != a1) & (a2 != a2) if equal_nan else a1 == a2)


@implements(np.array_equiv)
def array_equiv(a1: Array, a2: Array) -> Array:
    """Whether two arrays are equal once they are broadcast together."""
    a1, a2 = _numbers(a1, a2)
    try:
        np.broadcast_shapes(a1.shape, a2.shape)
    except ValueError:
        return np.False_
    return all(equal(a1, a2))


def _is_infinite_with_sign(x: Array, sign: int, out: None) -> Array:
    refuse(out=out)
    x = operand(x)
    if x.dtype.kind == "c":
        raise TypeError(f"isposinf or isneginf got {x.dtype} values, which have no sign.")
    return isinf(x) & (x > 0 if sign > 0 else x < 0)


@implements(np.isposinf)
def isposinf(x: Array, out: None = None) -> Array:
    """Whether each value is +inf."""
    return _is_infinite_with_sign(x, 1, out)


@implements(np.isneginf)
def isneginf(x: Array, out: None = None) -> Array:
    """Whether each value is -inf."""
    return _is_infinite_with_sign(x, -1, out)


@implements(np.isreal)
def isreal(x: Array) -> Array:
    """Whether each value has the imaginary part 0."""
    return imag(operand(x)) == 0


@implements(np.iscomplex)
def iscomplex(x: Array) -> Array:
    """Whether each value has an imaginary part other than 0."""
    return imag(operand(x)) != 0


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Array, tol: Array = None, hermitian: bool = False, *, rtol: Array = None
) -> Array:
    """How many singular values of each matrix exceed a tolerance."""
    A = stop_gradient(A)
    if A.ndim < 2:
        return cast(any(A), np.intp)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank got both tol and rtol. Give at most one.")
    values = np.linalg.svd(A, compute_uv=False, hermitian=hermitian)
    if tol is None:
        rtol = max(A.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else rtol
        tol = np.max(values, -1, initial=0) * rtol
    return count_nonzero(values > operand(tol)[..., None], -1)


def _run_on(function: Any, stand_in: Any) -> None:
    """Let NumPy run one of its functions, with a stand-in for each tensor among the arguments."""

    def replaced(x: Any) -> Any:
        return stand_in(x) if isinstance(x, Tensor) else x

    def implementation(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = nest.map_leaves(replaced, (args, kwargs))
        return function(*args, **kwargs)

    doc = f"`np.{function.__name__}`, which accepts tracked tensors."
    IMPLEMENTATIONS[function] = PUBLIC[function] = named(implementation, function, doc)


_function: Any

# These read only shapes and dtypes.
for _function in (
    np.can_cast,
    np.common_type,
    np.diag_indices_from,
    np.einsum_path,
    np.iscomplexobj,
    np.isrealobj,
    np.result_type,
    np.tril_indices_from,
    np.triu_indices_from,
):
    _run_on(_function, lambda x: zeros(x.shape, x.dtype))

# These turn values into text, as `print` does.
for _function in (np.array2string, np.array_repr, np.array_str):
    _run_on(_function, lambda x: x._exit("Conversion to text", "text"))

# These read the values, as `.numpy()` does, and give nothing that could carry a gradient.
for _function in (
    np.may_share_memory,
    np.min_scalar_type,
    np.save,
    np.savetxt,
    np.savez,
    np.savez_compressed,
    np.shares_memory,
):
    _run_on(_function, lambda x, name=_function.__name__: x._exit(f"np.{name}", "explicit"))
