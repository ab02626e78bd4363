"""Reductions that leave out NaN. What they leave out gets no gradient."""

import functools
from typing import Any

import numpy as np

from gradtape.ops.cumulative import cumprod, cumsum, prod
from gradtape.ops.dispatch import primitive
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.reductions import extreme, extreme_kernel, mean, sum
from gradtape.ops.values import operand


def _filled(a: Array, neutral: int) -> Array:
    a = operand(a)
    return select(a == a, a, neutral) if a.dtype.kind in "fc" else a


@implements(np.nansum)
def nansum(a: Array, *args: Any, **kwargs: Any) -> Array:
    """`sum`, with the same arguments, taking NaN as zero."""
    return sum(_filled(a, 0), *args, **kwargs)


@implements(np.nanprod)
def nanprod(a: Array, *args: Any, **kwargs: Any) -> Array:
    """`prod`, with the same arguments, taking NaN as one."""
    return prod(_filled(a, 1), *args, **kwargs)


@implements(np.nancumsum)
def nancumsum(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running sum, taking NaN as zero."""
    return cumsum(_filled(a, 0), axis, dtype, out)


@implements(np.nancumprod)
def nancumprod(a: Array, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The running product, taking NaN as one."""
    return cumprod(_filled(a, 1), axis, dtype, out)


@implements(np.nanmean)
def nanmean(
    a: Array,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Array = True,
) -> Array:
    """The mean of the values that are not NaN."""
    a = operand(a)
    return mean(a, axis, dtype, out, keepdims, where=a == a if where is True else (a == a) & where)


def _extreme_function(numpy_function: Any, name: str, ufunc: np.ufunc, doc: str) -> Any:
    reduce = primitive(name, functools.partial(extreme_kernel, ufunc), kind="reduction", arity=1)

    def nan_extreme(
        a: Array,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Array = None,
        where: Array = True,
    ) -> Array:
        refuse(out=out)
        return extreme(reduce, ufunc, a, axis, keepdims, initial, where)

    return implements(numpy_function)(named(nan_extreme, numpy_function, doc))


nanmax = _extreme_function(np.nanmax, "NanMax", np.fmax, "The largest value that is not NaN.")
nanmin = _extreme_function(np.nanmin, "NanMin", np.fmin, "The smallest value that is not NaN.")
