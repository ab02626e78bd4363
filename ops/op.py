"""What an op is: a name, a kernel over arrays, and a kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

# A tensor, an ndarray or a number. Ops and rules are written once, for all three.
Array: TypeAlias = Any
Attrs: TypeAlias = Mapping[str, Any]
Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["elementwise", "linear", "multilinear", "reduction", "other"]


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """A primitive operation. Arrays are its inputs; settings are its attrs.

    The kind tells the transforms what they may assume:

    - elementwise: inputs broadcast, and each result element reads only its own position.
    - linear: linear in all its float inputs together. Integer inputs are indices.
    - multilinear: linear in each input while the others are fixed.
    - reduction: one input, reduced over the attr `axis`, with the attr `keepdims`.
    """

    name: str
    kernel: Callable[..., Any]
    kind: Kind = "other"
    # The same values as `kernel`, by a route that only pays on large arrays. That of a
    # ufunc takes `out`.
    large_kernel: Callable[..., Any] | None = None
    # False where no gradient ever flows, as through a comparison. Tapes do not record these.
    differentiable: bool = True
    # batch(call, inputs, is_batched, **attrs) runs the op with a new leading axis on some inputs.
    batch: Callable[..., Any] | None = None
    # shape(*input_shapes, **attrs) gives the result's shape, or a list for several results.
    shape: Callable[..., Any] | None = None
    # True for a kernel with a hidden input, such as a random generator. Under `vmap` it runs for
    # each example even with no batched input, by the rule batch(call, batch_size, **attrs).
    stateful: bool = False
    # check(*inputs, **attrs) raises what the kernel would for some indices or labels, and reads
    # only the shapes of floats. With it a hot loop can put the op off, whatever its kind.
    check: Callable[..., None] | None = None
    # True if some values make the kernel raise. No hot loop puts it off, and no graph drops it.
    raises: bool = False
    # True for a kernel from outside the library.
    foreign: bool = False
    # Inputs on which the gradient checker tries a user's op.
    samples: Any = None


def same_shape(shape: Shape, *others: Shape, **attrs: Any) -> Shape:
    """The `shape` of an op whose result is shaped like its first input."""
    return shape


def accepts_all(*inputs: Array, **attrs: Any) -> None:
    """The `check` of an op that raises for no values, and whose results' shapes ignore them."""


OPS: dict[str, Op] = {}


def define(op: Op) -> Op:
    """Add an op to the table of known ops."""
    if op.name in OPS:
        raise ValueError(
            f"register_op: an op named {op.name!r} exists already. Gradient rules are found by "
            "name, so choose another."
        )
    OPS[op.name] = op
    return op
