"""SciPy's special functions as ops. This module is loaded on first use, and it imports SciPy."""

import math
from typing import Any

import numpy as np
from scipy import special

from gradtape.ops.dispatch import primitive
from gradtape.ops.op import Array
from gradtape.ops.overrides import IMPLEMENTATIONS, implements, ufunc_op
from gradtape.ops.softmax import as_float, sigmoid
from gradtape.ops.values import weak_operand

# Each op is named after its ufunc, as in "special.erf".
_UFUNCS = (
    "beta betainc betaincc betaln entr erf erfc erfcinv erfcx erfi erfinv exp1 exp10 expi gamma "
    "gammainc gammaincc gammaln gammasgn i0 i0e i1 i1e iv ive j0 j1 jv k0 k1 kl_div kv log_expit "
    "log_ndtr loggamma logit ndtr ndtri psi rel_entr rgamma xlog1py xlogy y0 y1 yn yv"
)
for _name in _UFUNCS.split():
    ufunc_op(f"special.{_name}", getattr(special, _name), large_kernel=None)
for _name in ("cbrt", "exp2", "expm1", "log1p"):
    implements(getattr(special, _name))(IMPLEMENTATIONS[getattr(np, _name)])
implements(special.expit)(sigmoid)


def _slope_op(name: str, kernel: Any) -> Any:
    """Define an elementwise op whose kernel works in double precision, whatever its inputs."""

    def run(*inputs: Array, **attrs: Any) -> Array:
        dtype = np.result_type(*inputs, 1.0)
        wide = [np.asarray(x, np.result_type(dtype, np.float64)) for x in inputs]
        with np.errstate(all="ignore"):
            return kernel(*wide, **attrs).astype(dtype)

    return primitive(name, run, kind="elementwise")


def _polygamma(order: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return special.polygamma(order, x)
    # SciPy has only the real case. Step far to the right, where the asymptotic series holds.
    order, x = np.broadcast_arrays(order.real, x)
    steps = np.ceil(np.nan_to_num(30 + order - x.real, posinf=0).clip(0))
    total = sum(
        np.where(k < steps, (x + k) ** (-order - 1), 0) for k in range(int(steps.max(initial=0)))
    )
    far = x + steps
    total += far**-order / order + far ** (-order - 1) / 2
    for k, bernoulli in list(enumerate(special.bernoulli(14)))[2::2]:
        total += (
            bernoulli / math.factorial(k) * special.poch(order + 1, k - 1) * far ** (-order - k)
        )
    return np.where(
        order == 0, special.psi(x), (-1) ** (order + 1) * special.gamma(order + 1) * total
    )


_polygamma_op = _slope_op("special.polygamma", _polygamma)


def polygamma(n: Array, x: Array) -> Array:
    """The `n`th derivative of `digamma`."""
    return _polygamma_op(weak_operand(n), as_float(x))


def multigammaln(a: Array, d: int) -> Array:
    """The logarithm of the multivariate gamma function of dimension `d`."""
    if d != int(d) or d < 1:
        raise ValueError(f"multigammaln got the dimension {d}. Give a whole number from 1 up.")
    terms = _multigamma_terms(as_float(a), dimension=int(d))
    return d * (d - 1) / 4 * math.log(math.pi) + terms


def _sum_of_gammaln(a: Array, dimension: int) -> Array:
    if np.any(a <= (dimension - 1) / 2):
        raise ValueError(
            f"multigammaln got a = {np.nanmin(a)} in dimension {dimension}. It is defined for "
            f"a > {(dimension - 1) / 2}."
        )
    return sum(special.gammaln(a - j / 2) for j in range(dimension))


_multigamma_terms = _slope_op("special.multigammaln", _sum_of_gammaln)


def _psi_gap(x: Array, step: Array, order: int) -> Array:
    direct = special.polygamma(order, x + step) - special.polygamma(order, x)
    # Over a short step that cancels, so integrate the next derivative instead.
    nodes, weights = np.polynomial.legendre.leggauss(4)
    slopes = [special.polygamma(order + 1, x + step * (1 + node) / 2) for node in nodes]
    return np.where(np.abs(step) < x / 100, step / 2 * np.tensordot(weights, slopes, 1), direct)


# polygamma(order, x + step) - polygamma(order, x)
psi_gap = _slope_op("PsiGap", _psi_gap)


def _erfcx_ratio(x: Array, order: int) -> Array:
    # The derivatives obey y[n + 1] = 2 x y[n] + 2 n y[n - 1]. That cancels for large x, unless
    # it is run backwards, as a continued fraction.
    forwards = 2 * x - 2 / math.sqrt(math.pi) / special.erfcx(x)
    for n in range(1, order):
        forwards = 2 * x + 2 * n / forwards
    far = x.real > 4
    twice, backwards = 2 * x[far], 0
    for n in range(order + 30, order - 1, -1):
        backwards = 2 * n / (backwards - twice)
    result = np.array(forwards)
    result[far] = backwards
    return result


# The derivative of erfcx of the given order, divided by the one before it.
erfcx_ratio = _slope_op("ErfcxRatio", _erfcx_ratio)
# The normal density divided by its integral, with no 0 / 0 in the lower tail.
log_ndtr_slope = _slope_op(
    "LogNdtrSlope", lambda x: math.sqrt(2 / math.pi) / special.erfcx(-x / math.sqrt(2))
)
