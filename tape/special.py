"""Special functions, named as in `scipy.special`.

`logsumexp`, `softmax`, `log_softmax` and `expit` need only NumPy. The others need SciPy, whose
own ufuncs also accept tensors.
"""

import importlib
import sys
from typing import Any

from gradtape.ops import softmax as log_space
from gradtape.ops.op import Array
from gradtape.ops.overrides import PUBLIC
from gradtape.ops.softmax import logsumexp
from gradtape.ops.softmax import sigmoid as expit

__all__ = ["expit", "log_softmax", "logsumexp", "softmax"]


def softmax(x: Array, axis: Any = None) -> Array:
    """Weights that sum to 1 over the given axes; by default, as in SciPy, over all of them."""
    return log_space.softmax(x, axis)


def log_softmax(x: Array, axis: Any = None) -> Array:
    """The logarithm of `softmax`, accurate where the weights are tiny."""
    return log_space.log_softmax(x, axis)


def _from_scipy() -> dict[str, Any]:
    """The functions that need SciPy, by name."""
    scipy = importlib.import_module("scipy.special")
    importlib.import_module("gradtape.gradients.special")
    ops = importlib.import_module("gradtape.ops.special")
    twins = {
        name: PUBLIC[function]
        for name in scipy.__all__
        if callable(function := getattr(scipy, name)) and function in PUBLIC
    }
    return twins | {"multigammaln": ops.multigammaln, "polygamma": ops.polygamma}


def __getattr__(name: str) -> Any:
    try:
        functions = {} if name.startswith("_") else _from_scipy()
    except ImportError as error:
        raise ImportError(
            f"gt.special.{name} needs SciPy. Install it with: pip install 'gradtape[scipy]'"
        ) from error
    if name not in functions:
        raise AttributeError(f"module 'gradtape.special' has no attribute {name!r}")
    setattr(sys.modules[__name__], name, functions[name])
    return functions[name]


def __dir__() -> list[str]:
    try:
        return sorted({*__all__, *_from_scipy()})
    except ImportError:
        return __all__
