"""Right and wrong gradient rules for judging a gradient checker.

Each case is a dict:

    name      unique label
    forward   f(*inputs) -> ndarray
    backward  f(upstream, *inputs) -> tuple with one ndarray per input
    inputs    tuple of seeded floating or complex ndarrays
    correct   whether backward is the vector-Jacobian product at these inputs

Every wrong rule in CASES gives a wrong first-order answer at its inputs for a
generic upstream gradient. No input lies exactly on a kink. Hand each rule
copies of the arrays: some rules write to their arguments.

Complex cases have "complex" in their name. They use the convention
gradient = dL/dRe + i dL/dIm, so a holomorphic f has the rule g * conj(f'(z)).

CONTRACT_CASES have the same form but return the right numbers while breaking
some other promise (no mutation, matching dtype, matching shape).
"""

import numpy as np

CASES = []
CONTRACT_CASES = []

# Checkers often draw their probe directions from seed 0; keep the inputs unrelated.
FIRST_SEED = 1000


def normal(seed, *shape):
    return np.random.RandomState(FIRST_SEED + seed).standard_normal(shape)


def uniform(seed, low, high, *shape):
    return np.random.RandomState(FIRST_SEED + seed).uniform(low, high, shape)


def make_case(name, forward, backward, inputs, correct):
    return {
        "name": name,
        "forward": lambda *xs: _as_array(forward(*xs)),
        "backward": lambda g, *xs: tuple(_as_array(d) for d in backward(g, *xs)),
        "inputs": tuple(np.array(x) for x in inputs),
        "correct": correct,
    }


def _as_array(value):
    """Turn the NumPy scalars that reductions return into 0-d arrays."""
    return np.array(value) if np.isscalar(value) else value


def wrong(name, forward, backward, *inputs):
    CASES.append(make_case("wrong_" + name, forward, backward, inputs, False))


def right(name, forward, backward, *inputs):
    CASES.append(make_case("right_" + name, forward, backward, inputs, True))


def breach(name, forward, backward, *inputs):
    CONTRACT_CASES.append(make_case("contract_" + name, forward, backward, inputs, False))


# Shared inputs and ops -------------------------------------------------------

X = normal(0, 6)
Y = normal(1, 6)
SIGNED = np.array([-1.7, 0.4, -0.3, 1.2, -0.9, 2.1])
UNIT = uniform(2, 1.0, 2.0, 6)
M = normal(3, 3, 4)
BIAS = normal(4, 4)
Z = normal(7, 4) + 1j * normal(8, 4)
X32 = X.astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def softmax_rule(g, x):
    p = softmax(x)
    return (p * (g - np.sum(g * p, axis=-1, keepdims=True)),)


def logsumexp(x):
    top = np.max(x)
    return top + np.log(np.sum(np.exp(x - top)))


def layer_norm(x):
    centred = x - np.mean(x, axis=-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5)


def layer_norm_rule(g, x, variance_term=True):
    y = layer_norm(x)
    d = g - g.mean(-1, keepdims=True)
    if variance_term:
        d = d - y * (g * y).mean(-1, keepdims=True)
    return (d / np.sqrt(x.var(-1, keepdims=True) + 1e-5),)


def product_rule_reusing_upstream(g, x, y):
    g *= y
    return g.copy(), g * x


def masked_sqrt(x):
    return np.where(x > 0, np.sqrt(np.where(x > 0, x, 1.0)), 0.0)


def masked_sqrt_rule_leaking_nan(g, x):
    with np.errstate(invalid="ignore"):
        return (g * (x > 0) * 0.5 / np.sqrt(x),)


# Wrong: algebra, shapes and indexing -----------------------------------------

wrong("sign", lambda x: np.cos(x), lambda g, x: (g * np.sin(x),), X)
wrong("swapped_inputs", lambda x, y: x * y, lambda g, x, y: (g * x, g * y), X, Y)
wrong("unbroadcast_by_mean", lambda x, b: x + b, lambda g, x, b: (g, g.mean(0)), M, BIAS)
wrong("cumsum_not_reversed", lambda x: np.cumsum(x), lambda g, x: (np.cumsum(g),), X)
wrong("layer_norm_no_variance_term", layer_norm, lambda g, x: layer_norm_rule(g, x, False), M)
wrong("complex_missing_conjugate", lambda z: z * z, lambda g, z: (g * 2 * z,), Z)
wrong("nan_from_masked_branch", masked_sqrt, masked_sqrt_rule_leaking_nan, SIGNED)

# Wrong: use of the upstream gradient -----------------------------------------

wrong("ignores_upstream_of_scalar_loss", lambda x: np.sum(x * x), lambda g, x: (2 * x,), X)
wrong(
    "masks_by_sign_of_upstream",
    lambda x: np.maximum(x, 0),
    lambda g, x: (g * (g > 0) * (x > 0),),
    normal(10, 24),
)

# Wrong: mutation and dtype that corrupt the answer ---------------------------

wrong("mutates_upstream_then_reuses_it", lambda x, y: x * y, product_rule_reusing_upstream, X, Y)
wrong("integer_dtype", lambda x: x * x, lambda g, x: ((2 * g * x).astype(np.int64),), X)

# Wrong: small, rare or badly scaled errors -----------------------------------

wrong("tenth_of_a_percent", lambda x: np.sin(x), lambda g, x: (1.001 * g * np.cos(x),), X)
wrong(
    "variance_n_minus_one",
    lambda x: np.var(x),
    lambda g, x: (2 * g * (x - x.mean()) / (x.size - 1),),
    normal(12, 1200),
)
wrong("tiny_gradient_1e-8", lambda x: 1e-8 * x * x, lambda g, x: (1e-8 * g * x,), X)
wrong(
    "small_input_beside_large_one",
    lambda x, y: np.concatenate([np.sin(x), 1e-7 * np.sin(y)]),
    lambda g, x, y: (g[:6] * np.cos(x), -1e-7 * g[6:] * np.cos(y)),
    X,
    Y,
)

# Wrong at awkward points: a checker cannot pass these by being lenient -------

wrong("log_at_1e-7_epsilon", lambda x: np.log(x), lambda g, x: (g / (x + 1e-8),), 1e-7 * UNIT)
wrong("offset_1e8_sign", lambda x: 1e8 + np.sin(x), lambda g, x: (-g * np.cos(x),), X)
wrong("float32_one_percent", lambda x: np.sin(x), lambda g, x: (1.01 * g * np.cos(x),), X32)

# Right: ordinary controls ----------------------------------------------------

right("sin", lambda x: np.sin(x), lambda g, x: (g * np.cos(x),), X)
right("broadcast_add", lambda x, b: x + b, lambda g, x, b: (g, g.sum(0)), M, BIAS)
right("softmax", softmax, softmax_rule, M)
right("complex_square", lambda z: z * z, lambda g, z: (g * np.conj(2 * z),), Z)

# Right: awkward points -------------------------------------------------------

right("float32_tanh", lambda x: np.tanh(x), lambda g, x: (g / np.cosh(x) ** 2,), X32)
right("float32_logsumexp", logsumexp, lambda g, x: (g * softmax(x),), X32)
right("sqrt_at_1e-6", lambda x: np.sqrt(x), lambda g, x: (0.5 * g / np.sqrt(x),), 1e-6 * UNIT)
right("square_at_1e6", lambda x: x * x, lambda g, x: (2 * g * x,), 1e6 * UNIT)
right("log_at_1e6", lambda x: np.log(x), lambda g, x: (g / x,), 1e6 * UNIT)
right(
    "abs_1e-4_from_kink",
    lambda x: np.abs(x - 1),
    lambda g, x: (g * np.sign(x - 1),),
    1 + np.array([1e-4, -1e-4, 2e-4, -0.5]),
)
right("log_at_1e-7", lambda x: np.log(x), lambda g, x: (g / x,), 1e-7 * UNIT)
right("sin_1000x", lambda x: np.sin(1000 * x), lambda g, x: (1000 * g * np.cos(1000 * x),), X)
right("offset_1e8", lambda x: 1e8 + np.sin(x), lambda g, x: (g * np.cos(x),), X)
right("sigmoid_tail", sigmoid, lambda g, x: (g * sigmoid(x) * sigmoid(-x),), -17 - UNIT)
right(
    "mixed_scale_sum",
    lambda x: np.sum(x * x),
    lambda g, x: (2 * g * x,),
    np.array([1e4, 1.0, 1e-2, -3.0]),
)

# Right numbers, broken contract ----------------------------------------------


def sin_rule_in_upstream(g, x):
    g *= np.cos(x)
    return (g,)


def sin_rule_in_input(g, x):
    return (g * np.cos(x, out=x),)


breach("mutates_upstream", lambda x: np.sin(x), sin_rule_in_upstream, X)
breach("mutates_input", lambda x: np.sin(x), sin_rule_in_input, X)
breach(
    "float32_gradient_for_float64_input",
    lambda x: np.sin(x),
    lambda g, x: ((g * np.cos(x)).astype(np.float32),),
    X,
)
breach(
    "flattened_gradient",
    lambda x: np.sin(x),
    lambda g, x: ((g * np.cos(x)).ravel(),),
    M,
)
