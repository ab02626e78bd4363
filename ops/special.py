"""SciPy's special functions as ops. This module is loaded on first use, and it imports SciPy."""

import math
from typing import Any

import numpy as np
from scipy import special

from gradtape.ops.blocks import pooled
from gradtape.ops.elementwise import formula_op
from gradtape.ops.op import Array
from gradtape.ops.overrides import IMPLEMENTATIONS, implements, ufunc_op
from gradtape.ops.slopes import bessel_tail, one_by_one, polynomial
from gradtape.ops.softmax import as_float, sigmoid
from gradtape.ops.values import stop_gradient, weak_operand

# Each op is named after its ufunc, as in "special.erf".
_UFUNCS = (
    "beta betainc betaincc betaln entr erf erfc erfcinv erfcx erfi erfinv exp1 exp10 expi gamma "
    "gammainc gammaincc gammaln gammasgn i0 i0e i1 i1e iv ive j0 j1 jv k0 k1 kl_div kv log_expit "
    "log_ndtr loggamma logit ndtr ndtri psi rel_entr rgamma xlog1py xlogy y0 y1 yn yv"
)


def _define(name: str) -> None:
    ufunc = getattr(special, name)
    on_all_cores = pooled(ufunc)

    def large_kernel(*inputs: Array, out: Array = None) -> Array:
        # Other threads would not know of the caller's `special.errstate`.
        is_quiet = all(how == "ignore" for of, how in special.geterr().items() if of != "memory")
        return (on_all_cores if is_quiet else ufunc)(*inputs, out=out)

    ufunc_op(f"special.{name}", ufunc, large_kernel=large_kernel)


for _name in _UFUNCS.split():
    _define(_name)
for _name in ("cbrt", "exp2", "expm1", "log1p"):
    implements(getattr(special, _name))(IMPLEMENTATIONS[getattr(np, _name)])
implements(special.expit)(sigmoid)


def _slope_op(name: str, kernel: Any, of: Any = None, **traits: Any) -> Any:
    """Define an elementwise op whose kernel works in double precision, whatever its inputs.

    Given the function that it is a slope `of`, the op takes that function's result as one more
    input, which saves working it out again.
    """

    @np.errstate(all="ignore")
    def run(*inputs: Array, **attrs: Any) -> Array:
        dtype = np.result_type(*inputs, 1.0)
        double = np.promote_types(dtype, np.float64)
        wide = [np.asarray(x, double) for x in inputs]
        if of and inputs[-1].dtype != double:  # it has too few digits
            wide[-1] = of(*wide[:-1])
        return kernel(*wide, **attrs).astype(dtype, copy=False)

    call = formula_op(name, run, **traits)
    if not of:
        return call
    return lambda *inputs, **attrs: call(*inputs[:-1], stop_gradient(inputs[-1]), **attrs)


_FEW = 256  # elements; too few to pay for more calls of NumPy
_MANY = 16 * _FEW
_NEGATIVE_ROOT = -0.504083008264455


def _digamma(x: Array) -> Array:
    if x.size < _FEW or x.dtype.char not in "fd":
        return special.psi(x)
    # All around this root SciPy sums a series, which takes a hundred times longer. Two steps to
    # the right are nearly as accurate, except very close to it.
    wide = x.astype(np.float64, "C").reshape(-1)
    distance = np.abs(wide - _NEGATIVE_ROOT)
    slow = np.flatnonzero((distance > 0.02) & (distance < 0.3))
    near = wide[slow]
    wide[slow] = near + 2
    result = special.psi(wide, out=wide)
    result[slow] -= 1 / near + 1 / (near + 1)
    return result.astype(x.dtype, copy=False).reshape(x.shape)


digamma = formula_op("special.digamma", _digamma, arity=1)

_BERNOULLI = special.bernoulli(16)[2::2].tolist()


def _trigamma(x: Array) -> Array:
    """Reflect to the right of 1/2, and step further, to where the asymptotic series holds."""
    right = np.maximum(x, 1 - x)
    inverse = 1 / (right + 10)
    total = inverse + inverse**2 * (0.5 + inverse * polynomial(_BERNOULLI, inverse**2))
    for step in range(9, -1, -1):
        total += 1 / (right + step) ** 2
    left = x < 0.5
    total[left] = (np.pi / np.sin(np.pi * (x[left] - np.rint(x[left])))) ** 2 - total[left]
    return total


def _real_polygamma(order: Array, x: Array) -> Array:
    if np.ndim(order):
        return special.polygamma(order, x)  # which works out all the cases below
    order = float(order)  # far quicker to compute with than an array
    if order == 0:
        return special.psi(x)
    if order == 1 and x.size >= _FEW:  # many more calls than zeta, but much less time an element
        return _trigamma(x)
    return np.float64(-1) ** (order + 1) * special.gamma(order + 1) * special.zeta(order + 1, x)


def _polygamma(order: Array, x: Array) -> Array:
    if x.dtype.kind != "c":
        return _real_polygamma(order, x)
    # SciPy has only the real case. Step far to the right, where the asymptotic series holds.
    order = order.real[()]
    steps = np.ceil(30 + order - x.real)
    steps = np.where((steps > 0) & (steps < np.inf), steps, 0)
    most, far = int(steps.max(initial=0)), x + steps
    total, width = 0, max(1, _MANY // max(1, steps.size))
    for start in range(0, most, width):  # for a few elements, many steps at once
        k = np.arange(start, min(start + width, most)).reshape(-1, *[1] * steps.ndim)
        total += np.where(k < steps, (x + k) ** (-order - 1), 0).sum(0)
    series = [
        bernoulli / math.factorial(2 * k) * special.poch(order + 1, 2 * k - 1)
        for k, bernoulli in enumerate(_BERNOULLI[:7], 1)
    ]
    inverse = 1 / far
    tail = 1 / order + inverse * (0.5 + inverse * polynomial(series, inverse * inverse))
    total += inverse**order * tail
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
    if np.count_nonzero(a <= (dimension - 1) / 2):
        raise ValueError(
            f"multigammaln got a = {np.nanmin(a)} in dimension {dimension}. It is defined for "
            f"a > {(dimension - 1) / 2}."
        )
    return sum(special.gammaln(a - j / 2) for j in range(dimension))


_multigamma_terms = _slope_op("special.multigammaln", _sum_of_gammaln, raises=True)


_NODES, _WEIGHTS = special.roots_sh_legendre(4)  # Gauss's rule on [0, 1]


def _psi_gap(x: Array, step: Array, order: int) -> Array:
    x, step = np.broadcast_arrays(x, step)
    gap = np.array(_real_polygamma(order, x + step) - _real_polygamma(order, x))
    # Over a short step that cancels, so integrate the next derivative instead.
    short = np.abs(step) < x / 100
    slopes = _real_polygamma(order + 1, x[short] + np.outer(_NODES, step[short]))
    gap[short] = step[short] * (_WEIGHTS @ slopes)
    return gap


# polygamma(order, x + step) - polygamma(order, x)
psi_gap = _slope_op("special.psi_gap", _psi_gap)


def _erfcx_ratio(x: Array, value: Array, order: int) -> Array:
    # The derivatives obey y[n + 1] = 2 x y[n] + 2 n y[n - 1]. That cancels for large x, unless
    # it is run backwards, as a continued fraction.
    forwards = 2 * x - 2 / math.sqrt(math.pi) / value
    for n in range(1, order):
        forwards = 2 * x + 2 * n / forwards
    (far,) = (x.real > 4).reshape(-1).nonzero()
    if not far.size:
        return forwards

    def backwards(x: Array) -> Array:
        twice, depth = 2 * x, 14 + 4 * order
        # Far down, the ratio barely changes from one order to the next. That gives a close start.
        ratio = -4 * depth / twice / (1 + np.sqrt(1 + (8 * depth + 4) / twice / twice))
        for n in range(depth - 1, order - 1, -1):
            ratio = 2.0 * n / (ratio - twice)
        return ratio

    result = np.array(forwards)
    result.put(far, one_by_one(backwards, x.take(far)))
    return result


# The derivative of erfcx of the given order, divided by the one before it.
erfcx_ratio = _slope_op("special.erfcx_ratio", _erfcx_ratio, of=special.erfcx)


def _log_ndtr_slope(x: Array, logarithm: Array) -> Array:
    slope = np.asarray(np.exp(-0.5 * x * x - logarithm) / math.sqrt(2 * math.pi))
    # Far from zero those two terms cancel, except on the positive real axis.
    far = np.flatnonzero(~(abs(x) < 4 if x.dtype.kind == "c" else x > -4))
    slope.put(far, math.sqrt(2 / math.pi) / special.erfcx(x.take(far) / -math.sqrt(2)))
    return slope


# The normal density divided by its integral.
log_ndtr_slope = _slope_op("special.log_ndtr_slope", _log_ndtr_slope, of=special.log_ndtr)


def _over(values: Array, x: Array) -> Array:
    """A Bessel function of order 1 divided by x, which tends to 1/2."""
    return np.where(np.abs(x) < 1e-20, 0.5, values / x)


# The orders 0 and 1 have routines that are ten times faster than those for any order.
j1_slope = _slope_op("special.j1_slope", lambda x, j1: special.j0(x) - _over(j1, x), of=special.j1)
i1_slope = _slope_op("special.i1_slope", lambda x, i1: special.i0(x) - _over(i1, x), of=special.i1)


def _ive(v: Array, x: Array) -> Array:
    if v.ndim == 0 and v in (0, 1):
        return special.i1e(x) if v else special.i0e(x)
    return special.ive(v, x)


def _ive_from_neighbours(v: Array, x: Array, value: Array, order: int) -> Array:
    if order == 0:
        return value
    if order == 1 and v.ndim == 0 and v in (0, 1):
        mean = special.i0e(x) - _over(value, x) if v else special.i1e(x)
    else:
        below, above = (_ive_from_neighbours(n, x, _ive(n, x), order - 1) for n in (v - 1, v + 1))
        mean = (below + above) / 2
    return mean - np.sign(x) * _ive_from_neighbours(v, x, value, order - 1)


def _ive_derivative(v: Array, x: Array, value: Array, order: int) -> Array:
    result = np.array(_ive_from_neighbours(v, x, value, order))
    # Far out that cancels, so differentiate the asymptotic series instead.
    far = np.abs(x) > 100 * (1 + v * v)
    if not far.any():
        return result
    v, x = (each[far] for each in np.broadcast_arrays(v, x))
    series = [term * special.poch(k + 0.5, order) for k, term in enumerate(bessel_tail(v, 9))]
    size = np.abs(x)
    tail = np.sign(x) ** v * polynomial(series, 1 / size) / np.sqrt(2 * np.pi * size)
    result[far] = tail * (-1 / x) ** order
    return result


# The derivative by x, of the given order, of ive(v, x) = I(v, x) * exp(-|x|).
ive_derivative = _slope_op("special.ive_derivative", _ive_derivative, of=_ive)

bell = formula_op("special.bell", lambda x, rate: np.exp(x * x * -rate), arity=1)
