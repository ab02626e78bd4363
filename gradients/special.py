"""The table of derivatives for SciPy's special functions.

None marks a parameter, such as a Bessel function's order, by which there is no derivative here.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from gradtape.gradients.slopes import finite
from gradtape.gradients.table import derivative, flat
from gradtape.ops.elementwise import select
from gradtape.ops.op import Array
from gradtape.ops.softmax import sigmoid
from gradtape.ops.special import (
    bell,
    digamma,
    erfcx_ratio,
    i1_slope,
    ive_derivative,
    j1_slope,
    log_ndtr_slope,
    polygamma,
    psi_gap,
)
from gradtape.ops.values import cast

ERF_PEAK = 2 / math.sqrt(math.pi)
ROOT_TWO, ROOT_TWO_PI = math.sqrt(2), math.sqrt(2 * math.pi)

# The error function and the normal distribution.

derivative("special.erf", lambda grad, x: grad * ERF_PEAK * bell(x, rate=1))
derivative("special.erfc", lambda grad, x: grad * -ERF_PEAK * bell(x, rate=1))
derivative("special.bell", lambda grad, x, out, *, rate: grad * (-2 * rate) * (finite(x) * out))
derivative("special.erfi", lambda grad, x: grad * ERF_PEAK * np.exp(x * x))
derivative("special.erfinv", lambda grad, out: grad / ERF_PEAK * np.exp(out * out))
derivative("special.erfcinv", lambda grad, out: grad / -ERF_PEAK * np.exp(out * out))
derivative("special.erfcx", lambda grad, x, out: grad * out * erfcx_ratio(x, out, order=1))
derivative("special.ndtr", lambda grad, x: grad / ROOT_TWO_PI * bell(x, rate=0.5))
derivative("special.ndtri", lambda grad, out: grad * ROOT_TWO_PI * np.exp(0.5 * out * out))
derivative("special.log_ndtr", lambda grad, x, out: grad * log_ndtr_slope(x, out))
derivative(
    "special.erfcx_ratio",
    lambda grad, x, y, out, *, order: grad * out * (erfcx_ratio(x, y, order=order + 1) - out),
    None,
)


def _log_ndtr_slope_formula(grad: Array, x: Array, out: Array) -> Array:
    scaled = finite(x) / -ROOT_TWO
    return grad / ROOT_TWO * (out * erfcx_ratio(scaled, special.erfcx(scaled), order=1))


derivative("special.log_ndtr_slope", _log_ndtr_slope_formula, None)

# Logarithms and entropies.


def _ratio(x: Array, y: Array) -> Array:
    """`x / y`, and 0 for 0 / 0: with x = 0, `x * log(y)` is 0 for every y."""
    return x / select((x == 0) & (y == 0), 1, y)


def _log_ratio(x: Array, y: Array) -> Array:
    """`log(x / y)`, also where the ratio is too large or too small for a float."""
    apart = np.log(x) - np.log(y)
    return select(np.abs(apart) < 1, np.log(x / y), apart)


derivative("special.exp10", lambda grad, out: grad * math.log(10) * out)
derivative("special.expi", lambda grad, x: grad * np.exp(x) / x)
derivative("special.exp1", lambda grad, x: -grad * np.exp(-x) / x)
derivative("special.logit", lambda grad, x: grad / x / (1 - x))
derivative("special.log_expit", lambda grad, x: grad * sigmoid(-x))
derivative("special.entr", lambda grad, x: -grad * (np.log(x) + 1))
derivative(
    "special.xlogy", lambda grad, y: grad * np.log(y), lambda grad, x, y: grad * _ratio(x, y)
)
derivative(
    "special.xlog1py",
    lambda grad, y: grad * np.log1p(y),
    lambda grad, x, y: grad * _ratio(x, 1 + y),
)
derivative(
    "special.rel_entr",
    lambda grad, x, y: grad * (_log_ratio(x, y) + 1),
    lambda grad, x, y: -grad * _ratio(x, y),
    discards=True,
)
derivative(
    "special.kl_div",
    lambda grad, x, y: grad * _log_ratio(x, y),
    lambda grad, x, y: grad * (1 - _ratio(x, y)),
    discards=True,
)

# The gamma function and its kin.


def _rgamma_formula(grad: Array, x: Array, out: Array) -> Array:
    # 1 / gamma is smooth at gamma's poles, where -out * psi is 0 * inf. So left of 1/2 it is
    # differentiated as gamma(1 - x) * sin(pi * x) / pi.
    is_left = x.real < 0.5
    left, right = select(is_left, x, 0), select(is_left, 1, x)
    whole = np.rint(left.real)
    angle, sign = math.pi * (left - whole), 1 - 2 * (whole % 2)
    wave = np.cos(angle) - digamma(1 - left) * np.sin(angle) / math.pi
    return grad * select(is_left, sign * special.gamma(1 - left) * wave, -out * digamma(right))


def _double(x: Array) -> Array:
    """The value in float64, for sums of logarithms that cancel."""
    return cast(x, np.float64)


def _gamma_density(a: Array, x: Array) -> Array:
    a, x = _double(a), _double(x)
    # At 0 the power stays outside the exponential, where it can be differentiated again.
    inner, edge = select((x == 0) | np.isinf(x), 1, x), select(x == 0, x, 1)
    return edge ** (a - 1) * np.exp((a - 1) * np.log(inner) - x - special.gammaln(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    a, b, x = _double(a), _double(b), _double(x)
    edges = select(x == 0, x, 1) ** (a - 1) * select(x == 1, 1 - x, 1) ** (b - 1)
    logs = (a - 1) * np.log(select(x == 0, 1, x)) + (b - 1) * np.log1p(select(x == 1, 0, -x))
    return edges * np.exp(logs - special.betaln(a, b))


derivative("special.gamma", lambda grad, x, out: grad * out * digamma(x))
derivative("special.gammaln", lambda grad, x: grad * digamma(x))
derivative("special.loggamma", lambda grad, x: grad * digamma(x))
derivative("special.gammasgn", flat, discards=True)
derivative("special.rgamma", _rgamma_formula)
for _name in ("special.psi", "special.digamma"):
    derivative(_name, lambda grad, x: grad * polygamma(1, x))
derivative("special.polygamma", None, lambda grad, x, y: grad * polygamma(x + 1, y))
derivative(
    "special.multigammaln",
    lambda grad, x, *, dimension: grad * sum(digamma(x - j / 2) for j in range(dimension)),
)
derivative(
    "special.betaln",
    lambda grad, x, y: -grad * psi_gap(x, y, order=0),
    lambda grad, x, y: -grad * psi_gap(y, x, order=0),
)
derivative(
    "special.beta",
    lambda grad, x, y, out: -grad * out * psi_gap(x, y, order=0),
    lambda grad, x, y, out: -grad * out * psi_gap(y, x, order=0),
)
derivative(
    "special.psi_gap",
    lambda grad, x, y, *, order: grad * psi_gap(x, y, order=order + 1),
    lambda grad, x, y, *, order: grad * polygamma(order + 1, x + y),
)
derivative("special.gammainc", None, lambda grad, x, y: grad * _gamma_density(x, y))
derivative("special.gammaincc", None, lambda grad, x, y: -grad * _gamma_density(x, y))
derivative("special.betainc", None, None, lambda grad, x, y, z: grad * _beta_density(x, y, z))
derivative("special.betaincc", None, None, lambda grad, x, y, z: -grad * _beta_density(x, y, z))

# Bessel functions. Each one's slope is made of the orders on either side of its own.


def _neighbours(bessel: Callable[..., Array], order: Array, x: Array, sign: int) -> Array:
    return 0.5 * bessel(order - 1.0, x) + 0.5 * sign * bessel(order + 1.0, x)


def _ive_formula(grad: Array, x: Array, y: Array, out: Array) -> Array:
    if grad.dtype.kind == "c":
        raise LookupError("ive has no rule for complex x. Write iv(v, x) * np.exp(-abs(x.real)).")
    return grad * ive_derivative(x, y, out, order=1)


derivative("special.jv", None, lambda grad, x, y: grad * _neighbours(special.jv, x, y, -1))
derivative("special.yv", None, lambda grad, x, y: grad * _neighbours(special.yv, x, y, -1))
derivative(
    "special.yn", None, lambda grad, x, y: grad * _neighbours(special.yn, np.trunc(x), y, -1)
)
derivative("special.iv", None, lambda grad, x, y: grad * _neighbours(special.iv, x, y, 1))
derivative("special.kv", None, lambda grad, x, y: -grad * _neighbours(special.kv, x, y, 1))
derivative("special.ive", None, _ive_formula)
derivative("special.j0", lambda grad, x: -grad * special.j1(x))
derivative("special.y0", lambda grad, x: -grad * special.y1(x))
derivative("special.i0", lambda grad, x: grad * special.i1(x))
derivative("special.k0", lambda grad, x: -grad * special.k1(x))
derivative("special.j1", lambda grad, x, out: grad * j1_slope(x, out))
derivative("special.y1", lambda grad, x, out: grad * (special.y0(x) - out / x))
derivative("special.i1", lambda grad, x, out: grad * i1_slope(x, out))
derivative("special.k1", lambda grad, x, out: -grad * (special.k0(x) + out / x))
derivative("special.i0e", lambda grad, x, out: grad * ive_derivative(0, x, out, order=1))
derivative("special.i1e", lambda grad, x, out: grad * ive_derivative(1, x, out, order=1))
derivative(
    "special.j1_slope",
    lambda grad, x: grad * (0.25 * special.jv(3, x) - 0.75 * special.j1(x)),
    None,
)
derivative(
    "special.i1_slope",
    lambda grad, x: grad * (0.25 * special.iv(3, x) + 0.75 * special.i1(x)),
    None,
)
derivative(
    "special.ive_derivative",
    None,
    lambda grad, x, y, z, *, order: grad * ive_derivative(x, y, z, order=order + 1),
    None,
)
