"""Turns a row of a table of derivatives into a rule."""

from collections.abc import Callable
from typing import Any

from gradtape.gradients.registry import OUTPUTS, registry
from gradtape.ops.elementwise import conj
from gradtape.ops.op import Array
from gradtape.ops.operation import ForwardOperation
from gradtape.ops.values import zeros

_POSITIONS = {"x": 0, "y": 1, "z": 2, "out": OUTPUTS}


def derivative(op_name: str, *formulas: Callable[..., Any] | None, discards: bool = False) -> None:
    """Register an elementwise op's rule from one formula for each input: `grad` times its slope.

    A formula's other parameters name what it reads: the inputs `x`, `y`, `z` and the result
    `out`. Tapes save only those. Keyword-only parameters take the op's attrs. None stands for an
    input that has no derivative. Formulas are those of real calculus; where the slope is
    complex, its conjugate is taken here.
    """
    reads = [_reads(formula) for formula in formulas]
    rows = list(zip(formulas, reads, strict=True))
    takes_attrs = any(formula and formula.__code__.co_kwonlyargcount for formula in formulas)

    def backward(op: ForwardOperation, grad: Array) -> list[Array]:
        values = op.inputs + op.outputs
        is_complex = grad.dtype.kind == "c"
        gradients: list[Array] = []
        for needed in op.needs:
            formula, positions = rows[len(gradients)]
            if not needed:
                gradients.append(None)
            elif formula is None:
                raise LookupError(
                    f"{op_name} has no derivative for its input {len(gradients)}. Pass a constant "
                    "there, or wrap it in gt.stop_gradient."
                )
            elif not (positions or takes_attrs):
                gradients.append(formula(grad))
            elif is_complex and _takes_conjugate(formula, read := [values[i] for i in positions]):
                (x,) = read
                gradients.append(formula(grad, x.conjugate() if type(x) is complex else conj(x)))
            elif takes_attrs or (is_complex and any(_is_complex(values[i]) for i in positions)):
                attrs = op.attrs if takes_attrs else {}
                gradient = formula(conj(grad), *[values[i] for i in positions], **attrs)
                gradients.append(conj(gradient))
            elif len(positions) == 1:  # spelt out, a call takes half as long
                gradients.append(formula(grad, values[positions[0]]))
            else:
                gradients.append(formula(grad, *map(values.__getitem__, positions)))
        return gradients

    backward.__name__ = backward.__qualname__ = f"{op_name}_gradient"
    backward.formulas = formulas  # type: ignore[attr-defined]
    registry.register(
        op_name, backward, saves=dict(enumerate(reads)), discards=discards, foreign=False
    )


def _takes_conjugate(formula: Callable[..., Any], read: list[Array]) -> bool:
    """Whether conjugating what a formula reads will do, which is one pass instead of two.

    A formula that names no function is plain arithmetic, with no branch cut.
    """
    is_one = len(read) == 1 and _is_complex(read[0]) and not getattr(read[0], "weak", False)
    return is_one and not (formula.__code__.co_names or formula.__code__.co_kwonlyargcount)


def _is_complex(value: Array) -> bool:
    return bool(value.dtype.kind == "c" if hasattr(value, "dtype") else type(value) is complex)


def _reads(formula: Callable[..., Any] | None) -> list[int]:
    if formula is None:
        return []
    code = formula.__code__
    return [_POSITIONS[name] for name in code.co_varnames[1 : code.co_argcount]]


def flat(grad: Array) -> Array:
    """The formula of a step function, whose slope is zero wherever it has one."""
    return zeros(grad.shape, grad.dtype)
