"""`flatten`: a nest as one vector, for optimisers and solvers that know only vectors."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradtape.ops import nest
from gradtape.ops.op import Array
from gradtape.ops.tensor import Tensor
from gradtape.ops.values import operand
from gradtape.transforms.arguments import is_number_list


def flatten(values: Any) -> tuple[Array, Callable[[Array], Any]]:
    """All elements of a nest as one vector, and the function that turns a vector back.

    Both directions are differentiable. Each leaf comes back in its own shape and dtype.
    """
    leaves = list(map(operand, nest.flatten(values, is_number_list)))
    forms = [(leaf.shape, leaf.dtype) for leaf in leaves]
    ends = [0, *itertools.accumulate(leaf.size for leaf in leaves)]
    skeleton = nest.map_leaves(lambda _: None, values, is_number_list)

    def unflatten(vector: Array) -> Any:
        vector = operand(vector)
        if vector.shape != (ends[-1],):
            raise ValueError(
                f"unflatten got shape {vector.shape}, but the nest has {ends[-1]} elements. Pass "
                "a vector of that length."
            )
        parts = []
        for (shape, dtype), (start, stop) in zip(forms, itertools.pairwise(ends), strict=True):
            part = vector[start:stop].reshape(shape)
            part = part if dtype.kind == "c" else part.real
            parts.append(
                part if isinstance(part, Tensor) and part.dtype == dtype else part.astype(dtype)
            )
        return nest.pack(skeleton, parts)

    return np.concatenate([leaf.reshape(-1) for leaf in leaves] or [np.zeros(0)]), unflatten
