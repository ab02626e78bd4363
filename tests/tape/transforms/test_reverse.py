"""`grad`, `vjp`, `hvp` and `flatten`, alone and inside SciPy."""

import dataclasses

import numpy as np
import pytest
from scipy import integrate, optimize
from support import NO_WARNINGS, assert_close

import gradtape as gt

pytestmark = NO_WARNINGS
X = np.array([1.0, 2.0, 3.0])


@dataclasses.dataclass(frozen=True)
class Line:
    slope: object
    offset: object


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_argnums_aux_keywords_and_nests():
    def f(line, x, unused, *, power):
        return np.sum(line.slope * x**power + line.offset), {"x": x}

    (value, aux), found = gt.value_and_grad(f, (0, -1), True)(Line(2.0, X), X, 1.0, power=2)
    assert_close([value, aux, found], [34, {"x": X}, (Line(14, np.ones(3)), 0)])
    assert type(found[0]) is Line and type(found[0].offset) is np.ndarray


def test_an_argument_that_is_also_captured_or_repeated_is_its_own_source():
    x = gt.constant(3.0)
    assert gt.grad(lambda y: x * y)(x).item() == 3
    assert_close(gt.grad(lambda a, b: a * b**2, (0, 1))(x, x), (9, 18))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: gt.grad(np.sin)(X), "real scalar"),
        (lambda: gt.grad(lambda x: x * 1j)(1.0), "real scalar"),
        (lambda: gt.grad(lambda x: None)(1.0), "real scalar"),
        (lambda: gt.grad(np.sin)(1), r"int64 values in args\[0\]"),
        (lambda: gt.grad(np.sin, 1)(1.0), "argnums=1"),
        (lambda: gt.grad(np.add, (0, 0))(1.0, 1.0), "name it once"),
        (lambda: gt.grad(np.sin, has_aux=True)(1.0), "Return a pair"),
        (lambda: gt.vjp(lambda x: (x, None), 1.0), "None among the results"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("size", [3, 20_000])
@pytest.mark.parametrize(
    "transform",
    [
        lambda a, b: gt.grad(lambda a, b: np.sum(np.exp(a + b.reshape(-1))), (0, 1))(a, b[None]),
        lambda a, b: gt.vjp(np.add, a, b)[1](a),
        lambda a, b: gt.hvp(lambda a, b: np.sum((a + b) ** 3), (a, b), (a, b)),
        lambda a, b: gt.vmap(lambda a, b: (a, a, b[None], 1.0))(a, b),
        lambda a, b: gt.jvp(lambda a, b: (a, a), (a, b), (a, b))[1],
    ],
)
def test_plain_results_are_writable_and_share_no_memory(transform, size):
    arrays = [np.ones(size), np.ones(size)]
    for result in transform(*arrays):
        assert result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in arrays)
        arrays.append(result)


def test_a_pullback_serves_many_calls_and_outlives_changes_to_the_arrays():
    x = X.copy()
    (y, best), pullback, aux = gt.vjp(lambda x: ((np.exp(x), np.argmax(x)), 5), x, has_aux=True)
    x[:], y[:] = 0, 0
    assert (best, aux) == (2, 5)
    for weight in (1.0, 2.0):
        assert_close(pullback((weight * X, None)), (weight * X * np.exp(X),))
    with pytest.raises(ValueError, match="shape"):
        pullback((1.0, None))


def test_hvp():
    assert_close(gt.hvp(rosenbrock, (X,), (X[::-1],)), optimize.rosen_hess_prod(X, X[::-1]))
    assert_close(gt.hvp(lambda a, b: a * a * b, (2.0, 3.0), (1.0, 10.0)), (46, 4))
    assert_close(gt.hvp(np.sum, (X,), (X,)), np.zeros(3))


def test_flatten_and_its_inverse_keep_shapes_dtypes_and_gradients():
    values = {"line": Line(np.float32(2), np.ones((2, 2))), "empty": np.zeros((0, 3)), "z": 1j}
    vector, unflatten = gt.flatten(values)
    assert_close(vector, np.array([2, 1, 1, 1, 1, 1j]))
    back = unflatten(vector)
    vector[:] = 0
    assert_close(back, values)
    assert (back["line"].slope.dtype, back["line"].offset.dtype) == (np.float32, np.float64)
    with pytest.raises(ValueError, match="6 elements"):
        unflatten(X)

    vector, unflatten = gt.flatten([1.0, X])
    assert_close(gt.grad(lambda v: unflatten(v)[1] @ X)(vector), np.array([0, *X]))
    assert_close(gt.grad(lambda parts: gt.flatten(parts)[0] @ vector)((0.0, X)), (1, X))
    assert gt.flatten({})[0].shape == (0,)


@pytest.mark.parametrize(
    "method, extras",
    [
        ("L-BFGS-B", {}),
        ("BFGS", {}),
        ("trust-exact", {"hess": gt.hessian(rosenbrock)}),
        ("trust-ncg", {"hessp": lambda x, v: gt.hvp(rosenbrock, x, v)}),
    ],
)
def test_minimize(method, extras):
    found = optimize.minimize(
        gt.value_and_grad(rosenbrock), [-1, 2], method=method, jac=True, **extras
    )
    assert_close(found.x, np.ones(2), rtol=1e-3)


@pytest.mark.parametrize("method", ["trf", "lm"])
def test_least_squares(method):
    def residuals(p, t, *, y):
        return p[0] * np.exp(-p[1] * t) - y

    t = np.linspace(0, 3, 20)
    data = {"args": (t,), "kwargs": {"y": 2.5 * np.exp(-1.3 * t)}}
    found = optimize.least_squares(residuals, [1, 1], gt.jacobian(residuals), method=method, **data)
    assert_close(found.x, np.array([2.5, 1.3]), rtol=1e-7)


@pytest.mark.parametrize("method", ["Radau", "BDF"])
def test_solve_ivp(method):
    def stiff(t, y):  # solved by (exp(-2t), exp(-t))
        return [-1002 * y[0] + 1000 * y[1] ** 2, y[0] - y[1] * (1 + y[1])]

    jacobian = gt.jacobian(stiff, 1)
    found = integrate.solve_ivp(stiff, (0, 1), [1, 1], method, jac=jacobian, rtol=1e-7, atol=1e-9)
    assert found.njev > 0
    assert_close(found.y[:, -1], np.exp([-2, -1]), rtol=1e-5)


def test_a_large_gradient_in_lent_memory_is_handed_out_as_a_copy():
    lent = np.ones(20_000)

    @gt.custom_gradient
    def total(x):
        return np.sum(x), lambda _: gt.from_dlpack(lent, copy=False).reshape(x.shape)

    assert not np.shares_memory(gt.grad(total)(np.ones((100, 200))), lent)
