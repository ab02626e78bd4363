"""More right and wrong rules, in the form that `gradient_rules` describes.

Most come in pairs: a right rule at an awkward point, and a slightly wrong one at the same point,
so that neither leniency nor strictness alone can score well.
"""

import numpy as np
from gradient_rules import (
    SIGNED,
    UNIT,
    X32,
    M,
    X,
    Y,
    Z,
    layer_norm,
    layer_norm_rule,
    logsumexp,
    make_case,
    normal,
    sigmoid,
    softmax,
    softmax_rule,
    uniform,
)

CASES = []
F32 = np.float32


def right(name, forward, backward, *inputs):
    CASES.append(make_case("right_" + name, forward, backward, inputs, True))


def wrong(name, forward, backward, *inputs):
    CASES.append(make_case("wrong_" + name, forward, backward, inputs, False))


def pair(name, forward, backward, *inputs, off=1e-3):
    """Add a right rule, and the same rule scaled by 1 + off."""
    right(name, forward, backward, *inputs)

    def scaled(g, *xs):
        return tuple(d * (1 + off) for d in backward(g, *xs))

    wrong(name + "_scaled", forward, scaled, *inputs)


def slope_pair(name, forward, slope, x, off=1e-3):
    pair(name, forward, lambda g, x: (g * slope(x),), x, off=off)


# Scales ----------------------------------------------------------------------

slope_pair("log_at_1e-100", np.log, lambda x: 1 / x, 1e-100 * UNIT)
slope_pair("log_at_1e100", np.log, lambda x: 1 / x, 1e100 * UNIT)
slope_pair("exp_at_1e-30", np.exp, np.exp, 1e-30 * UNIT)
slope_pair("exp_at_700", np.exp, np.exp, 700 + UNIT)
slope_pair("exp_at_minus_600", np.exp, np.exp, -600 - UNIT)
slope_pair("sin_at_1e8", np.sin, np.cos, 1e8 * UNIT)
slope_pair("sin_1e7x", lambda x: np.sin(1e7 * x), lambda x: 1e7 * np.cos(1e7 * x), X)
slope_pair("sin_1e12x_at_0", lambda x: np.sin(1e12 * x), lambda x: 1e12 + x, np.zeros(2))
slope_pair(
    "whole_periods", lambda x: np.sin(2**12 * np.pi * x), lambda x: 2**12 * np.pi, np.ones(2)
)
slope_pair("slow_exp", lambda x: np.exp(x / 1e8), lambda x: np.exp(x / 1e8) / 1e8, X)
slope_pair("output_1e-200", lambda x: 1e-200 * np.sin(x), lambda x: 1e-200 * np.cos(x), X)
slope_pair("output_1e200", lambda x: 1e200 * np.sin(x), lambda x: 1e200 * np.cos(x), X)
slope_pair("reciprocal_at_1e-9", lambda x: 1 / x, lambda x: -1 / x**2, 1e-9 * SIGNED)
slope_pair("thirty_decades", np.sqrt, lambda x: 0.5 / np.sqrt(x), np.logspace(-15, 15, 61))
slope_pair("offset_1e10", lambda x: 1e10 + np.sin(x), np.cos, X, off=1e-2)
slope_pair("one_part_in_a_million", np.tanh, lambda x: 1 - np.tanh(x) ** 2, X, off=1e-6)
slope_pair("tanh_tail", np.tanh, lambda x: 1 - np.tanh(x) ** 2, 8 + UNIT, off=1e-2)
right("tanh_saturated", np.tanh, lambda g, x: (g / np.cosh(x) ** 2,), np.array([18.0, 19, 25, -40]))
right(
    "gaussian_tail_on_offset",
    lambda x: 1 + np.exp(-100 * x * x),
    lambda g, x: (-200 * g * x * np.exp(-100 * x * x),),
    np.linspace(0.5, 0.7, 9),
)


def narrow_odd_bump(x):
    return x * np.exp(-1e12 * x * x)


right("narrow_bump", narrow_odd_bump, lambda g, x: (g,), np.zeros(2))
wrong("narrow_bump_overlooked", narrow_odd_bump, lambda g, x: (0 * g,), np.zeros(2))


def rippled(x):
    return x + 1e-6 * np.sin(1e6 * x)


slope_pair("ripple", rippled, lambda x: 1 + np.cos(1e6 * x), X)
wrong("ripple_overlooked", rippled, lambda g, x: (g,), X)
wrong(
    "small_element_of_mixed_sum",
    lambda x: np.sum(x * x),
    lambda g, x: (2 * g * x * (np.abs(x) > 1e-3),),
    np.array([1e4, 1.0, 1e-4, -3.0]),
)

# Domain edges and kinks ------------------------------------------------------

slope_pair("arcsin_near_1", np.arcsin, lambda x: ((1 - x) * (1 + x)) ** -0.5, 1 - 1e-8 * UNIT)
slope_pair("log1p_near_minus_1", np.log1p, lambda x: 1 / (1 + x), 1e-7 * UNIT - 1)
slope_pair("tan_near_pole", np.tan, lambda x: np.cos(x) ** -2, np.pi / 2 - 1e-6 * SIGNED)
slope_pair("on_the_edge", lambda x: x + x**2.5, lambda x: 1 + 2.5 * x**1.5, np.zeros(2))
slope_pair("abs_1e-9_from_kink", lambda x: abs(x - 1), lambda x: np.sign(x - 1), 1 + 1e-9 * SIGNED)
slope_pair("abs_1e-40_from_kink", np.abs, np.sign, 1e-40 * SIGNED)
slope_pair("sawtooth_near_jump", lambda x: x % 1, np.ones_like, 3 + 1e-7 * SIGNED)
slope_pair("huber_at_joint", lambda x: np.where(x < 1, x * x, 2 * x - 1), lambda x: 2, np.ones(2))
right("power_1.5_at_0", lambda x: x**1.5, lambda g, x: (1.5 * g * x**0.5,), np.zeros(2))
right("cube_at_0", lambda x: x**3, lambda g, x: (3 * g * x * x,), np.zeros(2))
right("floor_near_step", np.floor, lambda g, x: (0 * g,), 2 + 1e-6 * SIGNED)
right("floor_at_1e6", np.floor, lambda g, x: (0 * g,), 1e6 * UNIT)
right("round_to_4_places", lambda x: np.round(x, 4), lambda g, x: (0 * g,), X)
wrong("straight_through_round", lambda x: np.round(x, 1), lambda g, x: (g,), X)
wrong(
    "relu_leaks_near_kink",
    lambda x: np.maximum(x, 0),
    lambda g, x: (g * (x > -1e-5),),
    -1e-6 * UNIT,
)
wrong("abs_smoothed", np.abs, lambda g, x: (g * x / np.sqrt(x * x + 1e-12),), 1e-5 * SIGNED)


def shrink(x):
    return np.sign(x) * np.maximum(np.abs(x) - 1e-8, 0)


right("narrow_dead_zone", shrink, lambda g, x: (0 * g,), 1e-9 * SIGNED)
wrong("narrow_dead_zone_overlooked", shrink, lambda g, x: (g,), 1e-9 * SIGNED)

GRID = np.linspace(-3, 3, 60001)
TABLE = np.sin(GRID)
slope_pair(
    "finely_tabulated",
    lambda x: np.interp(x, GRID, TABLE),
    lambda x: (np.diff(TABLE) / np.diff(GRID))[np.searchsorted(GRID, x) - 1],
    X,
)
pair("max_near_tie", np.max, lambda g, x: (g * (x == x.max()),), 1 + 1e-8 * SIGNED)


def log_or_raise(x):
    if np.any(x <= 0):
        raise ValueError("x must be positive")
    return np.log(x)


slope_pair("raises_outside_domain", log_or_raise, lambda x: 1 / x, 1e-5 * UNIT)

# Cancellation and float32 inside ---------------------------------------------

slope_pair("offset_removed", lambda x: (1e8 + np.sin(x)) - 1e8, np.cos, X)
slope_pair("naive_expm1", lambda x: np.exp(x) - 1, np.exp, 1e-14 * UNIT)
slope_pair("naive_log1p_less_x", lambda x: np.log(1 + x) - x, lambda x: -x / (1 + x), 1e-6 * UNIT)
slope_pair("one_less_cos", lambda x: 1 - np.cos(x), np.sin, 1e-5 * UNIT)
right("naive_expm1_less_x_at_0", lambda x: np.exp(x) - 1 - x, lambda g, x: (0 * g,), np.zeros(2))
pair(
    "naive_variance",
    lambda x: np.mean(x * x) - np.mean(x) ** 2,
    lambda g, x: (2 * g * (x - x.mean()) / x.size,),
    1e5 + X,
)
right(
    "naive_softplus_tail",
    lambda x: np.log(1 + np.exp(x)),
    lambda g, x: (g * sigmoid(x),),
    -40 * UNIT,
)
wrong("tiny_relu_unmasked", lambda x: 1e-20 * np.maximum(x, 0), lambda g, x: (1e-20 * g,), SIGNED)
slope_pair("chirp_at_1e4", lambda x: np.sin(x * x), lambda x: 2 * x * np.cos(x * x), 1e4 * UNIT)
right(
    "constant_softmax_sum", lambda x: softmax(x).sum(), lambda g, x: softmax_rule(g + 0 * x, x), X
)
pair("layer_norm_on_offset", layer_norm, layer_norm_rule, 1e6 + M)


def sin32(x):
    return np.sin(x.astype(F32))


slope_pair("float32_inside", sin32, np.cos, X)
slope_pair("float32_inside_float32_input", sin32, lambda x: np.cos(x.astype(F32)), X32)
slope_pair("float32_widened", lambda x: sin32(x).astype(float), np.cos, X)
slope_pair(
    "float32_then_float64", lambda x: np.pi * sin32(x).astype(float), lambda x: np.pi * np.cos(x), X
)
slope_pair("float32_beside_float64", lambda x: sin32(x) + x, lambda x: np.cos(x) + 1, X)
slope_pair(
    "float32_flat_tanh",
    lambda x: np.tanh(x.astype(F32)).astype(float),
    lambda x: np.cosh(x) ** -2,
    2 + UNIT,
    off=0.1,
)
slope_pair("float32_log_at_1e6", lambda x: np.log(x.astype(F32)), lambda x: 1 / x, 1e6 * UNIT, 1e-2)
wrong(
    "float32_inside_gradient_dropped",
    lambda x: np.pi * sin32(x).astype(float),
    lambda g, x: (0 * g,),
    X,
)
wrong("float32_term_dropped", lambda x: sin32(x) + x, lambda g, x: (g,), X)
slope_pair("float32_at_1e5", lambda x: 2 * x, lambda x: 2, F32(1e5 * UNIT), off=1e-4)
slope_pair("float32_tanh_tail", np.tanh, lambda x: 1 - np.tanh(x) ** 2, F32(6 + UNIT))
slope_pair("float16", np.sin, np.cos, X.astype(np.float16), off=0.05)
pair("float32_layer_norm", layer_norm, layer_norm_rule, F32(100 + M))
pair("float32_long_sum", lambda x: np.sum(x * x), lambda g, x: (2 * g * x,), F32(normal(20, 3000)))
pair("float32_softmax_inside", lambda x: softmax(F32(x)), softmax_rule, normal(21, 8, 10), off=1e-2)
wrong(
    "float32_rule_overflows",
    lambda x: np.logaddexp(0, x),
    lambda g, x: (g * np.exp(x) / (1 + np.exp(x)),),
    F32(100 * UNIT),
)

# Algebra, shapes and indexing ------------------------------------------------

A, B = normal(22, 3, 3), normal(23, 3, 3)
INDEX = np.array([0, 2, 2, 5, 0, 1])
HILBERT = 1 / (1 + np.add.outer(np.arange(6), np.arange(6)))


def scatter_add(g, x):
    gradient = np.zeros_like(x)
    np.add.at(gradient, INDEX, g)
    return (gradient,)


def scatter_assign(g, x):
    gradient = np.zeros_like(x)
    gradient[INDEX] += g
    return (gradient,)


def solve_rule(g, a, b):
    db = np.linalg.solve(a.T, g)
    return -np.outer(db, np.linalg.solve(a, b)), db


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


pair("gather", lambda x: x[INDEX], scatter_add, X)
pair("matmul", np.matmul, lambda g, a, b: (g @ b.T, a.T @ g), A, B)
pair("ill_conditioned_solve", np.linalg.solve, solve_rule, HILBERT, X)
pair("sort", np.sort, lambda g, x: (g[np.argsort(np.argsort(x))],), normal(24, 500))
pair(
    "cumsum_by_difference",
    np.cumsum,
    lambda g, x: (g.sum() - np.cumsum(g) + g,),
    np.exp(normal(25, 200) * 5),
)
pair("peaked_softmax", softmax, softmax_rule, 30 * M)
pair("logsumexp_at_1e3", logsumexp, lambda g, x: (g * softmax(x),), 1e3 + X)
pair(
    "scalar",
    lambda x, y: x**y,
    lambda g, x, y: (g * y * x ** (y - 1), g * x**y * np.log(x)),
    1.5,
    2.5,
)
right("unused_input", lambda x, y: np.sin(x), lambda g, x, y: (g * np.cos(x), 0 * y), X, Y)
wrong(
    "gradient_for_unused_input",
    lambda x, y: np.sin(x),
    lambda g, x, y: (g * np.cos(x), 1e-9 * g),
    X,
    Y,
)
wrong("gather_loses_repeats", lambda x: x[INDEX], scatter_assign, X)
wrong("matrix_not_transposed", lambda x: A @ x, lambda g, x: (A @ g,), X[:3])
wrong("transpose_forgotten", lambda a: a.T, lambda g, a: (g,), A)
wrong("reshape_for_transpose", lambda a: a.T, lambda g, a: (g.reshape(a.shape),), M)
wrong("flip_forgotten", lambda x: x[::-1], lambda g, x: (g,), X)
wrong("roll_wrong_way", lambda x: np.roll(x, 1), lambda g, x: (np.roll(g, 1),), normal(26, 5000))
wrong("broadcast_first_row", lambda b: M + b, lambda g, b: (g[0],), X[:4])
wrong("softmax_diagonal_only", softmax, lambda g, x: (g * softmax(x) * (1 - softmax(x)),), M)
wrong("abs_as_identity", np.abs, lambda g, x: (g,), SIGNED)
wrong(
    "gelu_by_sigmoid",
    gelu_tanh,
    lambda g, x: (g * sigmoid(1.702 * x) * (1 + 1.702 * x * sigmoid(-1.702 * x)),),
    X,
)
wrong("pi_to_six_figures", lambda x: np.pi * x, lambda g, x: (3.14159 * g,), X)
wrong("upstream_clipped_at_1", np.sin, lambda g, x: (np.clip(g, -1, 1) * np.cos(x),), X)
wrong("upstream_clipped_at_1000", np.sin, lambda g, x: (np.clip(g, -1e3, 1e3) * np.cos(x),), X)
wrong("upstream_averaged", np.sin, lambda g, x: (g.mean() * np.cos(x),), X)
wrong("upstream_cubed", np.sum, lambda g, x: (g**3 + 0 * x,), X)
wrong(
    "upstream_by_its_largest", np.sin, lambda g, x: (g * (abs(g) == abs(g).max()) * np.cos(x),), X
)
wrong("affine_in_upstream", np.sin, lambda g, x: (g * np.cos(x) + 1e-9,), X)

# Complex ---------------------------------------------------------------------

pair("complex_abs", np.abs, lambda g, z: (g * z / abs(z),), Z)
pair("complex_conjugate", np.conj, lambda g, z: (np.conj(g),), Z)
pair(
    "complex_from_real",
    lambda x: np.exp(1j * x),
    lambda g, x: ((g * np.conj(1j * np.exp(1j * x))).real,),
    X,
)
pair("complex_log_near_cut", np.log, lambda g, z: (g / np.conj(z),), -UNIT + 1e-7j * SIGNED)
pair("complex_fft", np.fft.fft, lambda g, z: (np.fft.ifft(g) * z.size,), normal(27, 128) + 0j)
pair("complex64_exp", np.exp, lambda g, z: (g * np.conj(np.exp(z)),), Z.astype(np.complex64))
wrong("complex_abs_conjugated", np.abs, lambda g, z: (g * np.conj(z) / abs(z),), Z)
wrong("complex_imaginary_upstream_dropped", lambda z: 2 * z, lambda g, z: (2 * g.real + 0j,), Z)

# Large inputs ----------------------------------------------------------------

MANY = normal(30, 5000)


def one_off(name, forward, slope, x, where, off=1e-3):
    """Add a right rule, and one that is off in a single element."""
    right(name, forward, lambda g, x: (g * slope(x),), x)
    fault = np.where(np.arange(x.size) == where, 1 + off, 1).astype(x.dtype)
    wrong(name + "_one_element", forward, lambda g, x: (g * slope(x) * fault,), x)


one_off("many_sines", np.sin, np.cos, MANY, 4321)
one_off("many_sines_flattest", np.sin, np.cos, MANY, np.argmin(abs(np.cos(MANY))))
one_off("many_sines_float32", np.sin, np.cos, F32(MANY), 77)
one_off("many_sines_summed", lambda x: np.sin(x).sum(), np.cos, MANY, 1234)
one_off("many_exponentials", np.exp, np.exp, 20 * MANY, np.argmin(MANY))
one_off("many_logs_summed", lambda x: np.log(x).sum(), lambda x: 1 / x, np.exp(5 * MANY), 99)
one_off("many_kinks_summed", lambda x: abs(x - 1).sum(), lambda x: np.sign(x - 1), MANY, 2500)
one_off("many_relus", lambda x: np.maximum(x, 0), lambda x: x > 0, MANY, np.argmax(MANY > 0))
wrong(
    "many_relus_one_leak",
    lambda x: np.maximum(x, 0),
    lambda g, x: (g * np.where(x == x.min(), 1e-6, x > 0),),
    MANY,
)

W1, W2 = normal(31, 20, 30), uniform(32, -1, 1, 30)
pair(
    "relu_network",
    lambda x: np.sum(np.maximum(x @ W1, 0) @ W2),
    lambda g, x: (g * ((x @ W1 > 0) * W2) @ W1.T,),
    normal(33, 50, 20),
)
