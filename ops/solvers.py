"""Linear systems and inverses."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.ops import buffers
from gradtape.ops.batching import Call, broadcasting
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import conj
from gradtape.ops.matrices import (
    adjoint,
    float_input,
    in_triangle,
    matrices,
    matrix_op,
    on_diagonal,
)
from gradtape.ops.op import Array, Shape
from gradtape.ops.overrides import implements
from gradtape.ops.products import arranged
from gradtape.ops.shapes import reshaped
from gradtape.ops.values import as_tensor, operand

_BLOCK = 48  # rows; a larger triangle is split, so that matrix products do most of the work
_FEW_SIDES = 128  # right-hand sides; with more, whole rows at a time are quicker than LAPACK
_SHORT = 16  # rows or columns


def _around_singular(solver: Callable[..., Any], a: Array, b: Array, singular: Array) -> Array:
    """Solve the regular systems of a stack. The others give NaN, or 0 where `b` is 0.

    Gradient rules solve this way, so that a singular matrix spoils only its own gradient, and
    not even that if the program discarded its result.
    """
    singular = singular[..., None, None]
    x = solver(np.where(singular, on_diagonal(a), a), b)
    return np.where(singular & b.any(-2, keepdims=True), np.nan, x)


def _solve(a: Array, b: Array, strict: bool) -> Array:
    try:
        return np.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        if strict:
            raise
    return _around_singular(np.linalg.solve, a, b, np.linalg.slogdet(a).sign == 0)


def _suits_lapack(a: Array, b: Array) -> bool:
    is_small = a.size <= _BLOCK**2 and b.size <= a.shape[-1] * _FEW_SIDES
    return bool(is_small and a.dtype.char in "fdFD" and b.dtype.char in "fdFD")


def _by_lapack(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    """LAPACK exchanges no rows of an upper triangle, so this is plain substitution."""
    if lower:
        a, b = a[..., ::-1, ::-1], b[..., ::-1, :]
    upper = np.where(in_triangle(a, False, unit), a, on_diagonal(a) if unit else 0)
    x = np.linalg.solve(upper, b)
    return x[..., ::-1, :].copy() if lower else x  # later kernels prefer forward strides


def _by_rows(a: Array, x: Array, lower: bool, unit: bool) -> None:
    n, work = a.shape[-1], x
    times: Any = np.matmul
    if a.ndim > 2 and x.shape[-1] <= _SHORT:
        # NumPy is quick only along a long axis, so make the stack the innermost one in memory.
        work = np.asfortranarray(x)
        times = functools.partial(np.einsum, "...ij,...jk->...ik", order="F")
    for i in range(n) if lower else reversed(range(n)):
        here, known = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, n)
        row = work[..., here, :]
        if known.start < known.stop:
            row -= times(a[..., here, known], work[..., known, :])
        if not unit:
            row /= a[..., here, here]
    x[...] = work


def _substitute(a: Array, x: Array, lower: bool, unit: bool) -> None:
    """Overwrite the right-hand sides `x` with the solutions, reading one triangle of `a`."""
    n = a.shape[-1]
    if _suits_lapack(a, x):
        x[...] = _by_lapack(a, x, lower, unit)
    elif n <= _SHORT:
        _by_rows(a, x, lower, unit)
    else:
        top, bottom = slice(n // 2), slice(n // 2, n)
        first, second = (top, bottom) if lower else (bottom, top)
        known, rest = x[..., first, :], x[..., second, :]
        _substitute(a[..., first, first], known, lower, unit)
        rest -= a[..., second, first] @ known
        _substitute(a[..., second, second], rest, lower, unit)


def _solve_triangular(a: Array, b: Array, lower: bool, strict: bool, unit: bool = False) -> Array:
    """With `unit`, the diagonal of `a` is taken to be ones."""

    def solver(a: Array, b: Array) -> Array:
        if _suits_lapack(a, b):
            return _by_lapack(a, b, lower, unit)
        x = buffers.empty(_solution_shape(a.shape, b.shape), np.result_type(a, b))
        x[...] = b
        if x.size:
            _substitute(a, x, lower, unit)
        return x

    pivots = a.diagonal(0, -2, -1)
    if unit or np.count_nonzero(pivots) == pivots.size:
        return solver(a, b)
    if strict:
        raise np.linalg.LinAlgError(
            "solve_triangular or cho_solve got a singular matrix. Its diagonal must have no zero."
        )
    return _around_singular(solver, a, b, ~pivots.all(-1))


def _solution_shape(a: Shape, b: Shape, **_: Any) -> Shape:
    return np.broadcast_shapes(a[:-2], b[:-2]) + b[-2:]


def _as_one_system(call: Call, a: Array, b: Array, **attrs: Any) -> Array:
    """Solve with one matrix for a stack of right-hand sides, factoring the matrix only once."""
    sides = np.moveaxis(b, -2, 0)
    x = call(a, sides.reshape(len(a), math.prod(sides.shape[1:])), **attrs)
    return np.moveaxis(x.reshape(sides.shape), 0, -2)


def _batch_solve(
    call: Call, inputs: Sequence[Array], is_batched: Sequence[bool], **attrs: Any
) -> Array:
    if not is_batched[0] and inputs[0].ndim == 2:
        return _as_one_system(call, *inputs, **attrs)
    return broadcasting(2, 2)(call, inputs, is_batched, **attrs)


solved = primitive("Solve", _solve, batch=_batch_solve, shape=_solution_shape, raises=True)
substituted = primitive(
    "SolveTriangular", _solve_triangular, batch=_batch_solve, shape=_solution_shape, raises=True
)
_inverse = matrix_op("Inverse", np.linalg.inv, arity=1, raises=True)


def with_adjoint(call: Call, a: Array, b: Array, **attrs: Any) -> Array:
    """Solve with the adjoint of `a`, by conjugating whichever side is smaller."""
    if a.dtype.kind == "c" and a.size > 2 * b.size:
        return conj(call(a.mT, conj(b), **attrs))
    return call(adjoint(a), b, **attrs)


_adjoint_substituted = functools.partial(with_adjoint, substituted)


def _system(name: str, call: Call, a: Array, b: Array, **attrs: Any) -> Array:
    b = float_input(b)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"{name} got the shapes {a.shape} and {b.shape}. The second needs one row for each "
            "row of the first; give a stack of vectors as b[..., None]."
        )
    if b.ndim == 1:
        x = call(a, reshaped(b, shape=(*b.shape, 1)), strict=True, **attrs)
        return reshaped(x, shape=a.shape[:-1])
    if a.ndim == 2 and b.ndim > 2:
        return _as_one_system(call, a, b, strict=True, **attrs)
    return call(a, b, strict=True, **attrs)


@implements(np.linalg.solve)
def solve(a: Array, b: Array) -> Array:
    """The `x` for which `a @ x` is `b`, which is one vector or a stack of matrices."""
    return _system("solve", solved, matrices(a, "solve"), b)


def solve_triangular(
    a: Array,
    b: Array,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """`solve` for a triangular `a`, as in SciPy. Nothing is overwritten, and NaN passes through."""
    a = matrices(a, "solve_triangular")
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"solve_triangular got trans={trans!r}. Use 0, 1, 2, 'N', 'T' or 'C'.")
    settings = {"lower": bool(lower) == (trans in (0, "N")), "unit": bool(unit_diagonal)}
    if trans in (2, "C"):
        return _system("solve_triangular", _adjoint_substituted, a, b, **settings)
    return _system("solve_triangular", substituted, a if trans in (0, "N") else a.mT, b, **settings)


def cho_factor(
    a: Array, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The pair that `cho_solve` takes. As in SciPy, the upper triangle is read by default."""
    return np.linalg.cholesky(as_tensor(matrices(a, "cho_factor")), upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[Array, bool], b: Array, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """`solve`, given a Cholesky factor of the matrix and whether it is the lower one."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError(
            f"cho_solve got a {type(c_and_lower).__name__} where it needs a pair. Write "
            "cho_solve(cho_factor(a), b)."
        )
    calls: list[Call] = [substituted, _adjoint_substituted]
    first, second = calls if c_and_lower[1] else reversed(calls)

    def there_and_back(factor: Array, b: Array, strict: bool) -> Array:
        halfway = first(factor, b, lower=True, strict=strict)
        return second(factor, halfway, lower=False, strict=strict)

    return _system("cho_solve", there_and_back, matrices(operand(c_and_lower[0]), "cho_solve"), b)


@implements(np.linalg.inv)
def inv(a: Array) -> Array:
    """The inverse of each matrix."""
    return _inverse(matrices(a, "inv"))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Array, b: Array, axes: Sequence[int] | None = None) -> Array:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`, once `axes` of `a` are moved last."""
    a, b = operand(a), operand(b)
    if axes is not None:
        a = np.moveaxis(a, axes, range(-len(axes), 0))
    if a.size != b.size**2 or math.prod(a.shape[b.ndim :]) != b.size:
        raise np.linalg.LinAlgError(
            f"tensorsolve got the shapes {a.shape} and {b.shape}. There must be as many unknowns "
            "as equations."
        )
    return solve(a.reshape(b.size, b.size), b.reshape(b.size)).reshape(a.shape[b.ndim :])


@implements(np.linalg.tensorinv)
def tensorinv(a: Array, ind: int = 2) -> Array:
    """The inverse of `a`, seen as a matrix whose rows are its first `ind` axes."""
    a = operand(a)
    if ind <= 0:
        raise ValueError(f"tensorinv got ind={ind}. Give a positive number of axes.")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return inv(arranged(a, (), (math.prod(rows), math.prod(columns)))).reshape(columns + rows)
