"""Transforms inside transforms, around built-in ops, users' ops and custom rules."""

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from programs import programs, quick
from support import NO_WARNINGS, assert_close
from ways import FORWARD, REVERSE, SECOND, each

import gradtape as gt

jax.config.update("jax_enable_x64", True)
pytestmark = NO_WARNINGS

X = np.array([0.4, 1.1, 2.3])
A = np.array([[1.0, -2.0, 0.5], [0.3, 0.0, 2.0]])


def user_op(name, kernel, rule, kind="other", **traits):
    op = gt.register_op(f"Nesting{name}", kernel, kind=kind)
    gt.register_gradient(f"Nesting{name}", **traits)(rule)
    return op


def plain_cos(x):
    """A cosine that no tensor gets through."""
    return scipy.special.cosdg(np.degrees(np.asarray(x)))


def on_tensors(op, grad):
    return grad * np.cos(op.inputs[0])


def on_arrays(op, grad):
    return np.asarray(grad) * plain_cos(op.inputs[0])


@gt.custom_gradient
def custom_sin(x):
    return np.sin(x), lambda grad: grad * np.cos(x)


@gt.custom_gradient
def sin_from_an_intermediate(x):
    slope = np.cos(x)
    return np.sin(gt.stop_gradient(x)), lambda grad: grad * slope


@gt.custom_gradient
def numpy_body(x):
    return np.sin(x.numpy()), lambda grad: grad * np.cos(x)


@gt.custom_gradient
def numpy_cos(x):
    return plain_cos(x), lambda grad: -grad * numpy_bodies(x)


@gt.custom_gradient
def numpy_bodies(x):
    return np.sin(np.asarray(x)), lambda grad: grad * numpy_cos(x)


@gt.custom_gradient
def numpy_slope(x):
    slope = plain_cos(x.numpy())
    return np.sin(x), lambda grad: grad * slope


@gt.custom_gradient
def numpy_rule(x):
    return np.sin(x), lambda grad: grad.numpy() * plain_cos(x.numpy())


@gt.custom_gradient
def numpy_rules(x):
    slope = plain_cos(x.numpy())
    return np.sin(x.numpy()), lambda grad: grad * slope, lambda tangent: tangent * slope


# Each of these is the sine.
SMOOTH = {
    "built in": np.sin,
    "other": user_op("Sin", np.sin, on_tensors),
    "elementwise": user_op("ElementwiseSin", np.sin, on_tensors, "elementwise"),
    "with a jvp": user_op("JvpSin", np.sin, on_tensors, jvp=on_tensors),
    "custom": custom_sin,
    "custom with an intermediate": sin_from_an_intermediate,
}
# Their rules run on tensors, except under vmap, where the body runs for one example at a time.
NUMPY_BODIES = {"NumPy body": numpy_body, "NumPy bodies all the way down": numpy_bodies}
FIRST_ORDER = {
    "elementwise": user_op("OpaqueElementwiseSin", np.sin, on_arrays, "elementwise"),
    "with a jvp": user_op("OpaqueJvpSin", np.sin, on_arrays, jvp=on_arrays),
    "custom with a jvp": numpy_rules,
}
REVERSE_ONLY = {
    "other": user_op("OpaqueSin", np.sin, on_arrays),
    "custom with a NumPy slope": numpy_slope,
    "custom with a NumPy rule": numpy_rule,
}


def every(*tables):
    cases = [pytest.param(op, id=name) for table in tables for name, op in table.items()]
    return pytest.mark.parametrize("sin", cases)


def around(sin):
    return lambda x: A @ sin(x * x)


JACOBIAN = A * 2 * X * np.cos(X * X)
HESSIAN = np.diag(A.sum(0) * (2 * np.cos(X * X) - 4 * X * X * np.sin(X * X)))


@each(REVERSE)
@every(SMOOTH, NUMPY_BODIES, FIRST_ORDER, REVERSE_ONLY)
def test_reverse_mode(way, sin):
    assert_close(way(around(sin), X), JACOBIAN)


@each(FORWARD)
@every(SMOOTH, FIRST_ORDER)
def test_forward_mode(way, sin):
    assert_close(way(around(sin), X), JACOBIAN)


@each(SECOND)
@every(SMOOTH)
def test_second_order(way, sin):
    assert_close(way(around(sin), X), HESSIAN)


@pytest.mark.parametrize("name", [*FORWARD, *SECOND])
@every(NUMPY_BODIES)
def test_a_numpy_body_has_every_derivative_outside_vmap(name, sin):
    way, expected = (FORWARD[name], JACOBIAN) if name in FORWARD else (SECOND[name], HESSIAN)
    if name in ("jvp around vmap", "hessian around vmap", "vmap in between", "hessian inside vmap"):
        with pytest.raises(LookupError, match="only on plain arrays"):
            way(around(sin), X)
    else:
        assert_close(way(around(sin), X), expected)


@each(FORWARD)
@every(REVERSE_ONLY)
def test_forward_mode_refuses_a_rule_that_it_cannot_transpose(way, sin):
    with pytest.raises(LookupError, match="only on plain arrays"):
        way(around(sin), X)


@each(SECOND)
@every(FIRST_ORDER, REVERSE_ONLY)
def test_an_opaque_rule_is_never_differentiated_to_zero(way, sin):
    with pytest.raises(LookupError, match=r"(Sin|numpy_).* plain arrays"):
        way(around(sin), X)


def scatter_rows(op, grad):
    total = np.zeros(op.inputs[0].shape)
    np.add.at(total, np.asarray(op.inputs[1]), np.asarray(grad))
    return total, None


def outer_rule(op, grad):
    a, b = map(np.asarray, op.inputs)
    return np.asarray(grad) @ b, a @ np.asarray(grad)


def norm_rule(op, grad):
    return np.expand_dims(grad / op.outputs[0], op.attrs["axis"]) * op.inputs[0]


gather = user_op("Gather", lambda x, rows: x[rows], scatter_rows, "linear")
add = user_op("Add", np.add, lambda op, grad: (grad, grad), "linear")
outer = user_op("Outer", np.outer, outer_rule, "multilinear")
norm = user_op("Norm", np.linalg.norm, norm_rule, "reduction")
scale = user_op(
    "Scale", np.multiply, lambda op, g: (g * op.inputs[1], g * op.inputs[0]), "elementwise"
)
both = user_op(
    "Both",
    lambda x: (np.exp(x), np.argmax(x), x**2),
    lambda op, first, _, second: first * op.outputs[0] + second * 2 * op.inputs[0],
)
KINDS = {
    "linear with indices": (lambda x: gather(x, np.array([2, 2, 0])), np.eye(3)[[2, 2, 0]]),
    "linear with integer data": (lambda x: add(x, np.array([5, 6, 7])), np.eye(3)),
    "multilinear": (lambda x: outer(x, x)[1], X[1] * np.eye(3) + np.outer(X, [0, 1, 0])),
    "reduction": (lambda x: norm(x[None], axis=-1), X[None] / np.linalg.norm(X)),
    "broadcasting": (lambda x: scale(x, x[0]), X[0] * np.eye(3) + np.outer(X, [1, 0, 0])),
    "several results": (lambda x: both(x)[0] - both(x)[2], np.diag(np.exp(X) - 2 * X)),
    "an unused result": (lambda x: both(x)[2], np.diag(2 * X)),
}


@each(REVERSE, FORWARD)
@pytest.mark.parametrize("f, expected", KINDS.values(), ids=KINDS.keys())
def test_users_ops_of_every_kind(way, f, expected):
    assert_close(way(f, X), expected)


POLES = np.array([0.0, -1.0, 4.0])
W = np.array([1.0, 2.0, 3.0])


def quietly(f):
    def run(*args):
        with np.errstate(all="ignore"):  # only the forward pass may warn
            return f(*args)

    return run


DISCARDING = {
    "where": lambda x: np.where(x > 0, quietly(np.sqrt)(x), 0) * W,
    "index": lambda x: quietly(np.sqrt)(x)[np.array([2, 2, 2])] * np.array([0, 0, 3.0]),
    "recomputed": lambda x: np.where(x > 0, gt.recompute_grad(quietly(np.sqrt))(x), 0) * W,
    "mapped": lambda x: np.where(x > 0, gt.vmap(quietly(np.sqrt))(x), 0) * W,
}


@each(REVERSE, FORWARD)
@pytest.mark.parametrize("f", DISCARDING.values(), ids=DISCARDING.keys())
def test_discarded_elements_have_no_slope(way, f):
    assert_close(way(f, POLES), np.diag([0, 0, 0.75]))


@each(SECOND)
@pytest.mark.parametrize("f", DISCARDING.values(), ids=DISCARDING.keys())
def test_discarded_elements_have_no_curvature(way, f):
    assert_close(way(f, POLES), np.diag([0, 0, -0.75 / 8]))


@each(REVERSE, FORWARD)
def test_an_infinite_slope_stays_in_its_own_entry(way):
    assert_close(way(np.sqrt, np.array([0.0, 4.0])), np.diag([np.inf, 0.25]))


@each(REVERSE, FORWARD)
@pytest.mark.parametrize("sqrt", [np.sqrt, gt.recompute_grad(np.sqrt)], ids=["plain", "recomputed"])
def test_a_zero_from_arithmetic_discards_nothing(way, sqrt):
    assert np.isnan(way(lambda x: np.cos(sqrt(x)), np.array([0.0, 4.0]))[0, 0])


def test_discarded_rows_of_a_recomputed_block_leave_its_variables_alone():
    w = gt.Variable(2.0)
    with gt.GradientTape() as tape:
        y = np.where(POLES > 0, gt.recompute_grad(quietly(lambda x: w * np.log(x)))(POLES), 0)
    assert_close(tape.gradient(y, w), np.log(4))


DERIVATIVES = {
    "reverse": gt.grad,
    "forward": lambda f: lambda x: gt.jvp(f, (x,), (1.0,))[1],
    "jacobian": gt.jacobian,
    "mapped": lambda f: lambda x: gt.vmap(gt.grad(f))(np.stack([x, x]))[0],
}


@pytest.mark.parametrize("outer", DERIVATIVES.values(), ids=DERIVATIVES.keys())
@pytest.mark.parametrize("inner", DERIVATIVES.values(), ids=DERIVATIVES.keys())
def test_perturbations_are_not_confused(outer, inner):
    # Taking the outer x for the inner y would give 2, then 18, then 1.
    assert outer(lambda x: x * inner(lambda y: x + y)(1.0))(1.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(x))(3.0) == 6
    assert outer(lambda x: x * inner(lambda y: x)(x))(3.0) == 0


def flat_program(program, np):
    """A program as a function from one vector to a scalar."""

    def f(vector):
        args, start = [], 0
        for x in program.args:
            args.append(vector[start : start + x.size].reshape(x.shape))
            start += x.size
        return program.loss(np, *args)

    return f


def with_same_rule(f):
    @gt.custom_gradient
    def custom(x):
        return f(x), lambda grad: grad * gt.grad(f)(x)

    return custom


def layer(name, lib, np, v):
    """A transform from scalar functions to scalar functions, in gradtape or in JAX."""
    ours = lib is gt
    return {
        "grad": lambda f: lambda x: np.sin(lib.grad(f)(x) @ v),
        "jvp": lambda f: lambda x: np.sin(lib.jvp(f, (x,), (v * np.cos(x),))[1]),
        "vjp": lambda f: lambda x: lib.vjp(f, x)[1](np.cos(x @ v))[0] @ v,
        "tall": lambda f: lambda x: lib.jacobian(lambda s: f(x + s * v) * np.arange(3))(0.0)[2],
        "wide": lambda f: lambda x: v @ lib.jacobian(lambda x: f(x)[None])(x)[0],
        "vmap": lambda f: lambda x: np.prod(lib.vmap(f)(np.stack([x, x + 1e-6 * v]))),
        "recompute": gt.recompute_grad if ours else jax.checkpoint,
        "custom": with_same_rule if ours else lambda f: f,
    }[name]


UNOPTIMISED = {"xla_backend_optimization_level": 0}  # compiles faster
LAYERS = ["grad", "jvp", "vjp", "tall", "wide", "vmap", "recompute", "custom"]


@quick(14)
@given(programs(max_steps=5), st.lists(st.sampled_from(LAYERS), min_size=2, max_size=3))
def test_random_nestings_match_jax(program, names):
    x = np.concatenate([x.ravel() for x in program.args])
    v = np.cos(np.arange(x.size)) / 2
    ours, theirs = flat_program(program, np), flat_program(program, jax.numpy)
    for name in names:
        ours, theirs = layer(name, gt, np, v)(ours), layer(name, jax, jax.numpy, v)(theirs)
    expected = jax.jit(jax.value_and_grad(theirs), compiler_options=UNOPTIMISED)(x)
    assert_close([*gt.value_and_grad(ours)(x), 1.0], [*expected, 1.0], rtol=1e-8)
