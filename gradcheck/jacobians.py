"""Numerical derivatives for their own sake, with no verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradtape.gradcheck.derivatives import pullback
from gradtape.gradcheck.differences import careful_slopes, quick_slope
from gradtape.gradcheck.line import Floats
from gradtape.gradcheck.problem import Array, Claim, Function, Layout, widened
from gradtape.gradcheck.promises import BrokenPromise
from gradtape.gradcheck.subject import Call, Subject, isolated


def numerical_gradient(f: Callable[..., Any], args: Sequence[Any], input_index: int = 0) -> Array:
    """Return the gradient of the sum of `f(*args)` by `args[input_index]`, from differences alone.

    It has that argument's shape, and is float64 (or complex128) whatever the argument's dtype. Of
    several outputs the first is summed, and of a complex one the real part. On a kink the result
    is the mean of the one-sided slopes, and where there is no finite slope it is NaN.
    """
    with isolated(f, args), np.errstate(all="ignore"):
        call = _call("numerical_gradient", f, args)
        if not -len(args) <= input_index < len(args):
            raise IndexError(
                f"numerical_gradient got input_index={input_index} for {len(args)} arguments."
            )
        if call.positions.count(input_index % len(args)) != 1:
            raise TypeError(
                f"numerical_gradient needs one array of floats at args[{input_index}], and got "
                f"{args[input_index]!r:.60}. Integers have no gradient: write 3.0 for 3."
            )
        which = call.positions.index(input_index % len(args))
        function = _in_float64(call.subject())
        summed = function.outputs.slots(0)[:: 2 if function.outputs.is_complex(0) else 1]
        sums = [_column(function, slot)[summed].sum() for slot in function.inputs.slots(which)]
    like = widened(np.empty(function.inputs.shapes[which], function.inputs.dtypes[which]))
    return Layout([like], [""]).unpack(np.array(sums, float))[0]


def compute_gradient(
    f: Callable[..., Any], args: Sequence[Any]
) -> tuple[list[Floats], list[Floats]]:
    """Return `(analytic, numeric)`: for each argument, a Jacobian of shape `(y.size, x.size)`.

    This is TensorFlow's layout: a complex element takes two adjacent rows or columns, the real
    part first. The arrays of a nest lie side by side, and an integer argument has no columns.
    """
    with isolated(f, args), np.errstate(all="ignore"):
        call = _call("compute_gradient", f, args)
        subject = call.subject()
        function, wide = Function(subject.forward, subject.arrays, call.names), _in_float64(subject)
        claim = Claim.about(function, "reverse", pullback(subject, subject.arrays))
        height, width = function.outputs.size, function.inputs.size
        try:
            rows = [claim.apply(1.0 * (np.arange(height) == row)) for row in range(height)]
        except BrokenPromise as broken:
            raise broken.__cause__ or broken.__context__ or broken from None
        owners = np.repeat([-1 if p is None else p for p in call.positions], function.inputs.sizes)
        analytic, numeric = np.reshape(rows, (height, width)), np.zeros((height, width))
        for slot in np.flatnonzero(owners >= 0).tolist():
            numeric[:, slot] = _column(wide, slot)
    chosen = [owners == position for position in range(len(args))]
    return [analytic[:, mask] for mask in chosen], [numeric[:, mask] for mask in chosen]


def _call(caller: str, f: Callable[..., Any], args: Sequence[Any]) -> Call:
    if not isinstance(args, list | tuple):
        raise ValueError(
            f"{caller} got a {type(args).__name__} as args. Pass a list with one entry for each "
            "argument of the function, such as [x]."
        )
    return Call(caller, f, args)


def _in_float64(subject: Subject) -> Function:
    try:
        return Function(subject.forward, [widened(x) for x in subject.arrays], subject.names)
    except (TypeError, ValueError):  # it works in its own dtype only
        return Function(subject.forward, subject.arrays, subject.names)


def _column(function: Function, slot: int) -> Floats:
    """Return the derivative of every output with respect to one slot."""
    slots = np.array([slot])
    line = function.line(slots, function.scale(slots))
    slope = quick_slope(line)
    if not slope.sharp:
        slope = careful_slopes(line)[0]
    return np.where(np.isfinite(slope.error) & function.finite, slope.value / line.unit, np.nan)
