"""The shape and dtype of any op's results, found without running the op on its inputs."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from gradtape.graph.shapes import infer
from gradtape.ops.op import Attrs, Op, Shape
from gradtape.ops.tensor import is_trainable

DType = np.dtype[Any]
# A size, or a whole shape, is None where it depends on the values or nobody has stated it.
Form = tuple[tuple[int | None, ...] | None, DType]

_LIKE_INPUTS = {"AverageOverRanks", "BroadcastToRanks", "EnterDevice", "LeaveDevice"}
_LIKE_FIRST = {"InRange", "SegmentMax", "TileMax", "TakeRows", "AddRows", "GetItem", "SetItem"}
_TESTS = {"HoldsEverywhere", "HoldsNaN", "InConjugatePairs", "IsIn", "RandomBernoulli"}


def result_forms(op: Op, inputs: Sequence[Any], attrs: Attrs) -> Sequence[Form]:
    """One form for each result. Raises ValueError for shapes that the kernel would refuse."""
    if op.name == "CustomGradient":
        return [(x.shape, x.dtype) for x in inputs[attrs["count"] :]]
    if op.foreign:
        return _users_forms(op, inputs, dict(attrs))
    if op.kind in ("elementwise", "reduction"):
        return infer(op, inputs, attrs)
    if op.name in _LIKE_INPUTS:
        return [(x.shape, x.dtype) for x in inputs]
    given = [np.shape(x) for x in inputs]
    _check(op.name, given, attrs)
    shapes = (op.shape or _DEPEND_ON_VALUES[op.name])(*given, **attrs)
    shapes = shapes if isinstance(shapes, list) else [shapes]
    dtypes = _dtypes(op, inputs, attrs)
    return list(zip(shapes, dtypes if len(dtypes) > 1 else dtypes * len(shapes), strict=True))


def _unique_shapes(shape: Shape, axis: int | None, equal_nan: bool) -> list[Any]:
    return [(None,), shape if axis is None else (shape[axis],), (None,)]


_DEPEND_ON_VALUES: dict[str, Callable[..., Any]] = {
    "FindUnique": _unique_shapes,
    "NonZero": lambda shape: [(None,)] * len(shape),
    "Roots": lambda shape: (None,),
}


def _check(name: str, shapes: list[Shape], attrs: Attrs) -> None:
    """The conflicts that neither a function nor its shape rule looks for, but only its kernel."""
    if name == "Concatenate":
        fits = len({x[: attrs["axis"]] + x[attrs["axis"] + 1 :] for x in shapes}) == 1
    elif name == "BroadcastTo":
        shapes = [*shapes, attrs["shape"]]
        fits = np.broadcast_shapes(*shapes) == attrs["shape"]
    elif name in ("Cholesky", "Det", "Eig", "Eigh", "Inverse", "SlogDet", "Solve"):
        fits = all(len(x) > 1 and x[-2] == shapes[0][-1] for x in shapes)
    else:
        return
    if not fits:
        raise ValueError(f"{name} got the shapes {shapes}, which do not fit.")


def _dtypes(op: Op, inputs: Sequence[Any], attrs: Attrs) -> list[DType]:
    """The dtype of each result, or one for them all."""
    name = op.name
    if name in _TESTS:
        return [np.dtype(bool)]
    if name == "NewKey":
        return [np.dtype(np.uint64)]
    if name.endswith("Update"):  # a variable's value, then its slots
        return [x.dtype for x in (inputs[0], *inputs[3:])]
    if name == "RunningMoments":
        return [x.dtype for x in inputs[1:]]
    if not op.differentiable:  # positions, or random draws
        return [np.dtype(attrs.get("dtype", np.intp))]
    if name in _LIKE_FIRST:
        return [inputs[0].dtype]
    if name in ("CumSum", "CumProd"):  # small integers widen
        return [np.zeros(0, inputs[0].dtype).sum().dtype]
    if name == "Scatter":  # its other inputs are indices
        return [np.result_type(*[x for x in inputs if x.dtype.kind == inputs[0].dtype.kind])]
    if op.kind != "other" and "FFT" not in name and name != "Center":
        return [np.result_type(*inputs)]

    common = _common_float(inputs[:1] if name == "PseudoInverse" else inputs)
    real, complex_ = np.finfo(common).dtype, np.result_type(common, np.complex64)
    return {
        **dict.fromkeys(["Eig", "FFT", "InverseFFT", "RealFFT", "Roots"], [complex_]),  # noqa: RUF024
        "InverseRealFFT": [real],
        "Eigh": [real, common],
        "PseudoInverse": [common, real],
        "SlogDet": [common, real],
        "SVD": [common, real, common],
    }.get(name, [common])


def _common_float(inputs: Sequence[Any]) -> DType:
    floats = [x for x in inputs if is_trainable(np.result_type(x))]
    return np.result_type(*floats) if floats else np.dtype(float)


def _users_forms(op: Op, inputs: Sequence[Any], attrs: dict[str, Any]) -> Sequence[Form]:
    """Only its kernel knows a user's dtype. Unless `shape=` gives specs, it is the inputs' own."""
    shapes: list[Any] = [np.shape(x) for x in inputs]
    if lengths := attrs.pop("list_lengths", None):
        flat = iter(shapes)
        shapes = [list(islice(flat, n)) if n else next(flat) for n in lengths]
    if op.shape:
        found = op.shape(*shapes, **attrs)
    else:
        found = np.broadcast_shapes(*map(np.shape, inputs)) if op.kind == "elementwise" else None
    return [
        (x.shape, x.dtype) if hasattr(x, "dtype") else (x, _common_float(inputs))
        for x in (found if isinstance(found, list) else [found])
    ]
