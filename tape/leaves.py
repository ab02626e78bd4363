"""The tensors in the nests that people pass to a tape, or an error that says which is wrong."""

from typing import Any

from gradtape.ops import nest
from gradtape.ops.tensor import Tensor
from gradtape.plan import seeds_for


def seed_leaves(target: Any, targets: list[Tensor], output_gradients: Any) -> list[Tensor]:
    """A seed for each leaf of the target: ones, or its part of `output_gradients`."""
    if output_gradients is None:
        return seeds_for(targets, None)
    return seeds_for(targets, nest.flatten_like(target, output_gradients, "output_gradients"))


def tensor_leaves(values: Any, call: str, name: str, trainable: bool = False) -> list[Tensor]:
    """The leaves of a nest, which must all be tensors or variables, and perhaps `trainable`."""
    leaves = nest.flatten(values)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"{call} got {'None' if leaf is None else 'a ' + type(leaf).__name__} at "
                f"{_path(leaf, values, name)}, where it needs a tensor or variable. Wrap the "
                "input in gt.constant or gt.Variable, and compute with that."
            )
        if trainable and leaf.dtype.kind not in "fc":
            raise TypeError(
                f"{call} got {leaf.dtype} values at {_path(leaf, values, name)}, which have no "
                "gradient. Use floats, such as 3.0 for 3, or convert with .astype(float)."
            )
    return leaves


def _path(leaf: Any, values: Any, name: str) -> str:
    paths = zip(nest.flatten(values), nest.paths(values, name), strict=True)
    return next(path for each, path in paths if each is leaf)
