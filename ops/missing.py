"""Reductions that leave out NaN. What they leave out gets no gradient."""

from typing import Any

import numpy as np

from gradtape.ops.cumulative import cumprod, cumsum, prod
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.overrides import implements, named, refuse
from gradtape.ops.reductions import max, mean, min, sum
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


def _extreme_function(numpy_function: Any, plain: Any, worst: float, doc: str) -> Any:
    def extreme(
        a: Array,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Array = None,
        where: Array = True,
    ) -> Array:
        refuse(out=out)
        a = operand(a)
        if a.dtype.kind not in "fc":
            return plain(a, axis, None, keepdims, initial, where)
        present = a == a
        result = plain(select(present, a, worst), axis, None, keepdims, initial, where)
        if initial is not None:
            return result
        return select(np.any(present, axis, keepdims=keepdims), result, np.nan)

    return implements(numpy_function)(named(extreme, numpy_function, doc))


nanmax = _extreme_function(np.nanmax, max, -np.inf, "The largest value that is not NaN.")
nanmin = _extreme_function(np.nanmin, min, np.inf, "The smallest value that is not NaN.")
