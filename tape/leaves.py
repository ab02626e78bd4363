"""The tensors in the nests that people pass to a tape, or an error that says which is wrong."""

from typing import Any

from gradtape.ops import nest
from gradtape.ops.tensor import Tensor, is_trainable
from gradtape.plan import seeds_for


def seed_leaves(target: Any, targets: list[Tensor], output_gradients: Any) -> list[Tensor]:
    """A seed for each leaf of the target: ones, or its part of `output_gradients`."""
    if output_gradients is None:
        return seeds_for(targets, None)
    return seeds_for(targets, nest.flatten_like(target, output_gradients, "output_gradients"))


def tensor_leaves(values: Any, call: str, name: str) -> list[Tensor]:
    """The leaves of a nest, which must all be tensors or variables."""
    leaves = nest.flatten(values)
    for i, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{call} got {'None' if leaf is None else 'a ' + type(leaf).__name__} at "
                f"{nest.paths(values, name)[i]}, where it needs a tensor or variable. Wrap the "
                "input in gt.constant or gt.Variable, and compute with that."
            )
    return leaves


def trainable_leaves(values: Any, call: str, name: str) -> list[Tensor]:
    """The leaves of a nest, which must all be tensors or variables that can have a gradient."""
    leaves = tensor_leaves(values, call, name)
    for i, leaf in enumerate(leaves):
        if not is_trainable(leaf.dtype):
            raise TypeError(
                f"{call} got {leaf.dtype} values at {nest.paths(values, name)[i]}, which have no "
                "gradient. Use floats, such as 3.0 for 3, or convert with .astype(float)."
            )
    return leaves
