"""What to tell someone whose tracked tensor was about to become a plain array or number.

NumPy does not say why it wants an array, so the call that the user made is read off the stack.
That decides only the wording of the error.
"""

import math
import sys
from types import FrameType, FunctionType
from typing import Any

import numpy as np

_ASSIGNMENT = "a[i] = t"
_INDEXING = "a[t]"
_FORMATTING = "text % t"

# For each call that does not dispatch, what to write instead.
REWRITES = {
    "np.array": "gt.array([t, u])",
    "np.asarray": "gt.asarray(t), or just t",
    "np.asanyarray": "gt.asanyarray(t), or just t",
    "np.ascontiguousarray": "gt.ascontiguousarray(t), or just t",
    "np.asfortranarray": "gt.asfortranarray(t), or just t",
    "np.full": "gt.full(shape, t)",
    "np.full_like": "gt.full_like(a, t)",
    "np.copyto": "a = gt.full_like(a, t), as you would write a = a + t for a += t",
    "np.r_": "gt.r_[t, u]",
    "np.c_": "gt.c_[t, u]",
    "np.float32": "t.astype(np.float32)",
    "np.float64": "t.astype(np.float64)",
    "np.fromiter": "gt.array(list(items))",
    "np.vectorize": "gt.vmap(f)(t)",
    "a.dot": "a @ t, or np.dot(a, t)",
    "a.fill": "a = gt.full_like(a, t)",
    "a.searchsorted": "np.searchsorted(a, t)",
    "a.take": "np.take(a, t)",
    _ASSIGNMENT: "a = gt.array(a).at[i].set(t)",
    _INDEXING: "gt.array(a)[t]",
    _FORMATTING: 'f"{t:.3f}"',
    "float": "just t",
    "complex": "t + 0j",
    "scipy.special.logsumexp": "gt.special.logsumexp(t)",
    "scipy.special.softmax": "gt.special.softmax(t)",
    "scipy.special.log_softmax": "gt.special.log_softmax(t)",
    "scipy.special.polygamma": "gt.special.polygamma(n, t)",
    "scipy.special.multigammaln": "gt.special.multigammaln(t, d)",
    "scipy.linalg.cholesky": "np.linalg.cholesky(t, upper=not lower)",
    "scipy.linalg.cho_factor": "gt.linalg.cho_factor(t)",
    "scipy.linalg.cho_solve": "gt.linalg.cho_solve((c, lower), t)",
    "scipy.linalg.expm": "gt.linalg.expm(t)",
    "scipy.linalg.solve_triangular": "gt.linalg.solve_triangular(a, t)",
    "math.erf": "gt.special.erf(t)",
    "math.erfc": "gt.special.erfc(t)",
    "math.gamma": "gt.special.gamma(t)",
    "math.lgamma": "gt.special.gammaln(t)",
    "math.fsum": "np.sum(gt.array([t, u]))",
}


def escape_error(call: str, tracker: str) -> TypeError:
    """The error for a call that would cut a tracked tensor off from its gradient."""
    advice = f"Write {REWRITES.get(call, 'gt.array([t, u]) to put tensors together')}"
    if call != "gt.constant" and (found := _users_call(wants_float=call == "float()")):
        call, advice = found
    return TypeError(
        f"{call} got a tensor that {tracker} is tracking, and would silently lose its gradient. "
        f"{advice}. To leave the gradient behind on purpose, use t.numpy(), t.item() or "
        "gt.stop_gradient(t)."
    )


def _users_call(wants_float: bool) -> tuple[str, str] | None:
    """The call that led from the user's code to here, and advice about it."""
    frame: FrameType | None = sys._getframe()
    while frame and package_of(frame) in ("gradtape", "contextlib"):
        frame = frame.f_back
    names: list[str] = []  # the library functions on the way, outermost first
    while frame and package_of(frame) in ("numpy", "scipy", "gradtape"):
        if package_of(frame) != "gradtape":
            names.insert(0, _library_function(frame))
        frame = frame.f_back
    if frame is None:
        return None
    written = _written_name(frame)
    if names:  # a decorator may hide a library function's name, which the user's own line has
        names.insert(1, f"{names[0].rpartition('.')[0]}.{written}")
    # Compiled functions leave no frame. Those of math want a float, and NumPy's an array.
    from_math = [f"math.{written}"] if wants_float and hasattr(math, written) else []
    guesses = [written, *from_math, f"a.{written}", f"np.{written}", f"np.random.{written}"]
    for name in names or guesses:
        if advice := _advice(name):
            return name, advice
    if names and names[0].startswith(("scipy", "np.polynomial", "np.ma.")):
        advice = "Write it with np.* and gt.special functions, or define it with gt.register_op"
        return f"SciPy's {written}" if names[0].startswith("scipy") else names[0], advice
    return None


def _advice(name: str) -> str | None:
    if name in REWRITES:
        return f"Write {REWRITES[name]}"
    module, _, function = name.rpartition(".")
    if module == "np.random" and function in _twins(module).__all__:
        return f"Write gt.random.{function} instead"
    twin_module = {"math": np, "scipy.linalg": np.linalg, "scipy.fft": np.fft}.get(module)
    if twin_module and hasattr(twin_module, function):
        return f"Write {twin_module.__name__.replace('numpy', 'np')}.{function} instead"
    # NumPy looks for tensors among the arguments, but not inside lists.
    is_numpy = module == "np.linalg" or (module == "np" and function in vars(np))
    if is_numpy and function in dir(_twins(module)):
        return f"Write gt{name[2:]} instead, which also finds the tensors in a list"
    return None


def _twins(module: str) -> Any:
    gt = sys.modules["gradtape"]
    return gt if module == "np" else getattr(gt, module.removeprefix("np."))


def package_of(frame: FrameType) -> str:
    """The top-level package whose code runs in a frame."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _library_function(frame: FrameType) -> str:
    """The public name of the NumPy or SciPy function that runs in a frame."""
    owner = frame.f_locals.get("self")
    for name in ("r_", "c_"):
        if owner is getattr(np, name):
            return f"np.{name}"
    if isinstance(owner, np.vectorize):
        return "np.vectorize"
    module, name = frame.f_globals["__name__"], frame.f_code.co_name
    if name == "wrapper" and isinstance(wrapped := frame.f_locals.get("f"), FunctionType):
        module, name = wrapped.__module__, wrapped.__name__  # how SciPy batches its linear algebra
    package, part = [*module.split("."), ""][:2]
    if package == "numpy":
        # np.polynomial's polyval is not np.polyval: its coefficients run the other way.
        package, part = "np", part * (part in ("linalg", "ma", "polynomial"))
    return ".".join(filter(None, [package, part, name]))


def _written_name(frame: FrameType) -> str:
    """What a frame is calling: the last name before the parenthesis, or a kind of subscript."""
    import dis

    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    current = done[-1]
    if current.opname in ("STORE_SUBSCR", "STORE_SLICE"):
        return _ASSIGNMENT
    if current.opname in ("BINARY_SUBSCR", "BINARY_SLICE") or current.argrepr == "[]":
        return _INDEXING
    if current.argrepr == "%":
        return _FORMATTING
    # The function is the last thing loaded whose text starts where the call's does.
    for each in reversed(done[:-1] if "CALL" in current.opname else []):
        if each.opname.startswith("LOAD_") and _start(each.positions) == _start(current.positions):
            return str(each.argval)
    return ""


def _start(positions: object) -> tuple[object, object]:
    return getattr(positions, "lineno", None), getattr(positions, "col_offset", None)
