"""`custom_gradient` and `grad_pass_through`. Most rules here differ from the body's derivative."""

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close
from ways import FORWARD, REVERSE, each

import gradtape as gt

pytestmark = NO_WARNINGS
X = np.array([1.0, 2.0, 3.0])


@gt.custom_gradient
def sevenfold(x):
    return 6 * x, lambda grad: 7 * grad


@gt.custom_gradient
def clipped(x):
    return x, lambda grad: np.clip(grad, -1, 1)


def with_grad_fn(grad_fn):
    @gt.custom_gradient
    def double(x, *rest):
        return 2 * x, grad_fn

    return double


def gradient(f, *args):
    return gt.grad(lambda *args: np.sum(f(*args)))(*args)


@each(REVERSE, FORWARD)
def test_every_mode_uses_the_rule_and_not_the_body(way):
    assert_close(way(sevenfold, X), 7 * np.eye(3))
    assert_close(way(gt.grad_pass_through(np.round), X + 0.3), np.eye(3))


def test_the_value_is_the_bodys_and_needs_no_tape():
    assert_close(sevenfold(X), 6 * X)
    assert_close(sevenfold([1.0, 2.0, 3.0]), 6 * X)
    assert sevenfold.__name__ == "sevenfold"


def test_upstreams_come_flattened_in_key_order_with_zeros_for_unused_results():
    seen = []

    @gt.custom_gradient
    def f(x):
        def grad_fn(*upstreams):
            seen.extend(upstreams)
            return upstreams[1]

        return {"b": (x, x[0]), "a": np.outer(x, x)}, grad_fn

    assert_close(gradient(lambda x: 5 * f(x)["b"][0], X), np.full(3, 5))
    assert all(isinstance(upstream, gt.Tensor) for upstream in seen)
    assert_close(seen, [np.zeros((3, 3)), np.full(3, 5), 0])


def test_nested_arguments_and_none_as_a_gradient():
    @gt.custom_gradient
    def f(pair, named):
        return pair[0] + pair[1] + named["z"], lambda g: (None, {"z": 3 * g})

    sources = [gt.Variable(1.0) for _ in range(3)]
    with gt.GradientTape() as tape:
        y = f(sources[:2], {"z": sources[2]})
    first, second, third = tape.gradient(y, sources)
    assert (first, second, third.item()) == (None, None, 3)


@pytest.mark.parametrize("other", [2, 2.5, None, "text", (0, 1), np.sum])
@pytest.mark.parametrize("grad_fn", [lambda g: (7 * g, None), lambda g: 7 * g])
def test_any_other_positional_argument_is_allowed(other, grad_fn):
    assert_close(gradient(lambda x: with_grad_fn(grad_fn)(x, other), X), np.full(3, 7))


def test_keywords_and_defaults_are_bound_to_their_positions():
    @gt.custom_gradient
    def f(x, power=2, scale=1.0):
        return scale * x**power, lambda g: (7 * g, None, 9 * g)

    assert gt.grad(lambda x: f(x=x))(3.0) == 7
    assert gt.grad(lambda x, w: f(x, scale=w), (0, 1))(3.0, 1.0) == (7, 9)


def test_a_method_needs_no_slot_for_self():
    class Layer:
        @gt.custom_gradient
        def __call__(self, x):
            return x, lambda g: 7 * g

    assert gt.grad(Layer())(1.0) == 7


@pytest.mark.parametrize(
    "grad_fn, others, error, message",
    [
        (lambda g: (g, g), (), ValueError, "double returned 2 gradients for 1"),
        (lambda g: g, (X,), ValueError, "double returned 1 gradients for 2"),
        (lambda g: (g, g), ("text",), ValueError, "double returned a gradient for a str"),
        (lambda g: np.ones((2, 2)), (), ValueError, r"double returned shape \(2, 2\)"),
        (lambda g: g.astype(np.float32), (), TypeError, "double returned float32"),
        (lambda g: g.astype(int), (), TypeError, "double returned int64"),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, gt.vmap, gt.jacobian])
def test_what_the_rule_returns_is_checked(grad_fn, others, error, message, transform):
    def f(x):
        return with_grad_fn(grad_fn)(x, *others)

    if transform is gt.vmap:
        with pytest.raises(error, match=message):
            gt.vmap(lambda x: gradient(f, x))(np.stack([X, X]))
    else:
        with pytest.raises(error, match=message):
            gradient(transform(f), X)


def test_the_function_must_return_a_rule():
    with pytest.raises(TypeError, match=r"not \(result, grad_fn\)"):
        gt.custom_gradient(lambda x: x)(X)


CAPTURES = {
    "closure": lambda w: gt.custom_gradient(lambda x: (x * w, lambda g: g))(X),
    "keyword only": lambda w: gt.custom_gradient(lambda x, *, k: (x * k, lambda g: g))(X, k=w),
    "returned": lambda w: gt.custom_gradient(lambda x: (w, lambda g: g))(X),
    "recomputed": lambda w: gt.recompute_grad(lambda x: x * w)(X),
}


@each(REVERSE, FORWARD)
@pytest.mark.parametrize("f", CAPTURES.values(), ids=CAPTURES.keys())
def test_a_captured_tracked_tensor_is_refused(way, f):
    with pytest.raises(ValueError, match="not one of its positional arguments"):
        way(f, X)


def test_a_captured_tensor_is_refused_on_its_way_to_numpy_too():
    with pytest.raises(ValueError, match="not one of its positional arguments"):
        gradient(lambda w: gt.custom_gradient(lambda x: (np.asarray(w), lambda g: g))(X), X)


def test_constants_and_stopped_tensors_may_be_captured():
    c = gt.constant(X)

    def f(w):
        return gt.custom_gradient(lambda x: (x * c * gt.stop_gradient(w), lambda g: g * c))(w)

    assert_close(gradient(f, X), X)


def test_variables_come_in_first_read_order():
    a, b, frozen = gt.Variable(2.0), gt.Variable(3.0), gt.Variable(1.0, trainable=False)

    @gt.custom_gradient
    def f(x):
        def grad_fn(g, variables):
            assert [id(v) for v in variables] == [id(b), id(a)]
            return g * a, [10 * g, 20 * g]

        return frozen * b * x * a * b, grad_fn

    x = gt.Variable(1.0)
    with gt.GradientTape() as tape:
        y = f(x)
    a.assign(100.0)
    assert_close(tape.gradient(y, [x, b, a]), [2, 10, 20])


def test_variable_gradients_under_vmap():
    w = gt.Variable(2.0)
    f = gt.custom_gradient(lambda x: (w * x, lambda g, variables: (g * w, [7 * g * x])))

    def by_w(f, x):
        with gt.GradientTape() as tape:
            y = f(x)
        return tape.gradient(y, w)

    assert_close(by_w(gt.vmap(f), X), 7 * X.sum())
    assert_close(gt.vmap(lambda x: by_w(f, x))(X), 7 * X)


def test_a_rule_must_account_for_its_variables():
    w = gt.Variable(2.0)
    with pytest.raises(TypeError, match="variables="):
        gt.custom_gradient(lambda x: (w * x, lambda g: g))(X)
    for grad_fn in (lambda g, variables: (g, []), lambda g, variables: g):
        with pytest.raises(ValueError, match="0 gradients for 1 variables"):
            gradient(gt.custom_gradient(lambda x, grad_fn=grad_fn: (w * x, grad_fn)), X)


def test_arguments_are_snapshots():
    square = gt.custom_gradient(lambda x, a: (a * x * x, lambda g: (2 * a * x * g, None)))
    v, a = gt.Variable(2.0), np.ones(())
    with gt.GradientTape() as tape:
        y = square(v, a)
    v.assign(10.0)
    a[...] = 5
    assert tape.gradient(y, v).item() == 4


def test_a_rule_may_assign_and_draws_afresh():
    seen, scale = gt.Variable(0.0, trainable=False), gt.Variable(1.0, trainable=False)

    @gt.custom_gradient
    def noisy(x):
        def grad_fn(g):
            seen.assign(g)
            return g * gt.random.normal()

        return scale * x * gt.random.normal(), grad_fn

    value, slope = gt.value_and_grad(lambda x: 4 * noisy(x))(1.0)
    assert seen.item() == 4
    assert value != slope


def test_each_call_in_a_loop_has_its_own_closure():
    square = gt.custom_gradient(lambda x: (x * x, lambda g: 2 * x * g))
    for _ in range(20):  # often enough for a tape to notice the repeat
        x = np.random.default_rng().uniform(0.5, 1.5)
        assert_close(gt.grad(lambda x: square(square(square(x))))(x), 8 * x**7)


def test_the_outermost_rule_wins():
    assert gt.grad(gt.custom_gradient(lambda x: (sevenfold(x), lambda g: 9 * g)))(1.0) == 9


def test_second_order_differentiates_the_rule():
    f = gt.custom_gradient(lambda x: (x, lambda g: g * x**3))
    assert gt.grad(gt.grad(f))(2.0) == 12
    assert gt.grad(gt.grad(gt.grad(f)))(3.0) == 18


def test_a_result_may_be_written_to_when_the_rule_returns_a_constant():
    constant = gt.constant(np.ones(20_000))
    gradient(with_grad_fn(lambda g: constant), np.ones(20_000))[:] = 0
    assert constant.numpy().all()


register = gt.register_op("ClippedIdentity", lambda x: x, kind="elementwise")
gt.register_gradient("ClippedIdentity")(lambda op, grad: np.clip(grad, -1, 1))
NOT_LINEAR = [
    clipped,
    register,
    with_grad_fn(lambda g: np.where(g > 0, g, 0)),
    with_grad_fn(lambda g: g / np.linalg.norm(g)),
    with_grad_fn(lambda g: g * (g @ g)),
]


@pytest.mark.parametrize("f", NOT_LINEAR)
def test_forward_mode_refuses_a_rule_that_is_not_linear(f):
    with pytest.raises(LookupError, match="give the rule a jvp"):
        gt.jvp(f, (X,), (X,))


@pytest.mark.parametrize("f", NOT_LINEAR[:2])
def test_a_tall_jacobian_uses_reverse_mode_where_a_rule_needs_it(f):
    assert_close(gt.jacobian(lambda s: 5 * f(s) * np.ones(4))(1.0), np.ones(4))


def test_a_missing_tangent_matters_only_when_asked_for():
    x = gt.constant(X)
    with gt.ForwardAccumulator(x, X) as accumulator:
        lost, fine = np.sin(clipped(x)) + x, 2 * x
    assert_close(accumulator.jvp(fine), 2 * X)
    with pytest.raises(LookupError, match="clipped"):
        accumulator.jvp(lost)


@each(FORWARD)
def test_an_explicit_jvp_is_used_and_checked(way):
    def with_jvp(jvp_fn):
        return gt.custom_gradient(lambda x: (x, lambda g: np.clip(g, -1, 1), jvp_fn))

    assert_close(way(with_jvp(lambda t: 9 * t), X), 9 * np.eye(3))
    with pytest.raises(ValueError, match=r"forward mode for <lambda> returned shape"):
        way(with_jvp(np.sum), X)


def test_a_looped_body_that_does_not_repeat_itself_raises():
    rng = np.random.default_rng(0)
    f = gt.custom_gradient(lambda x: (x.numpy() * (noise := rng.normal()), lambda g: g * noise))
    with pytest.raises(RuntimeError, match="another result"):
        gt.vmap(gt.grad(f))(X)


def test_pass_through_gives_inner_variables_nothing_and_works_around_assign():
    x, w, state = gt.Variable(3.0), gt.Variable(2.0), gt.Variable(0.0)
    with gt.GradientTape() as tape:
        y = gt.grad_pass_through(lambda x: x * w)(x) * gt.grad_pass_through(state.assign)(x * x)
    by_x, by_w = tape.gradient(y, [x, w])
    assert (y.item(), state.item(), by_x.item(), by_w) == (54, 9, 9 + 6 * 6, None)


def test_pass_through_needs_equal_shapes():
    with pytest.raises(ValueError, match=r"\[\(3,\)\].*\[\(\)\]"):
        gt.grad_pass_through(np.sum)(X)
    assert gt.grad_pass_through(np.round)(2.4).item() == 2
