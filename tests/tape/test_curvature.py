"""Functions that are smooth where the norm or the spectrum inside them is not."""

import numpy as np
import pytest
from support import NO_WARNINGS, assert_close, random_like

import gradtape as gt

pytestmark = NO_WARNINGS
linalg = np.linalg


def by_two_tapes(f, x, v):
    return gt.hvp(f, (x,), (v,))


def by_forward_over_reverse(f, x, v):
    return gt.jvp(gt.grad(f), (x,), (v,))[1]


def by_hessian(f, x, v):
    return np.tensordot(gt.hessian(f)(x), v, v.ndim)


def by_vmap(f, x, v):
    return gt.vmap(lambda x: gt.hvp(f, (x,), (v,)))(np.stack([x, x + v]))[0]


def hermitian(x):
    return x + np.conj(x.mT)


def gram(x):
    return np.conj(x.mT) @ x


def squares(x, axis=None):
    return np.sum(np.real(np.conj(x) * x), axis)


ROTATION = linalg.qr(random_like([np.empty((4, 4))])[0]).Q
TIED = ROTATION * [2, 2, 2, -1] @ ROTATION.T
LOW_RANK = ROTATION[:, :3] * [0, 2, 0]
# A function, the same function without the kink inside, and the point.
CASES = {
    "square": (lambda x: linalg.norm(x) ** 2, squares, np.zeros(3)),
    "product": (
        lambda x: 3 * linalg.norm(x) * linalg.norm(x),
        lambda x: 3 * squares(x),
        np.zeros(3),
    ),
    "gaussian": (
        lambda x: np.sum(np.exp(-((linalg.norm(x, axis=1) / 2) ** 2))) ** 2,
        lambda x: np.sum(np.exp(-squares(x, 1) / 4)) ** 2,
        np.array([[0.0, 0], [1, 2], [0, 0]]),
    ),
    "eigh": (
        lambda x: squares(linalg.eigh(hermitian(x))[0]),
        lambda x: squares(hermitian(x)),
        TIED,
    ),
    "upper": (
        lambda x: np.log(np.sum(np.exp(linalg.eigvalsh(hermitian(x), "U")))),
        lambda x: np.log(np.trace(gt.linalg.expm(hermitian(x))).real),
        TIED,
    ),
    "stack": (
        lambda x: np.prod(linalg.eigvalsh(hermitian(x))),
        lambda x: np.prod(linalg.det(hermitian(x)).real),
        np.stack([np.eye(2), np.diag([1, 2])]),
    ),
    **{
        f"svd-{name}": (
            lambda x: np.sum(np.log1p(linalg.svdvals(x) ** 2)),
            lambda x: linalg.slogdet(gram(x) + np.eye(x.shape[1]))[1],
            a,
        )
        for name, a in [
            ("tied", TIED),
            ("tall", LOW_RANK),
            ("wide", LOW_RANK.T),
            ("singular", np.diag([1.0, 0])),
            ("zero", np.zeros((2, 2))),
        ]
    },
}


@pytest.mark.parametrize("product", [by_two_tapes, by_forward_over_reverse, by_hessian, by_vmap])
@pytest.mark.parametrize(("f", "smooth", "x"), CASES.values(), ids=CASES)
def test_second_derivative(f, smooth, x, product):
    (v,) = random_like([x], seed=1)
    assert_close(product(f, x, v), by_two_tapes(smooth, x, v))


@pytest.mark.parametrize("dtype", [np.complex128, np.float32])
@pytest.mark.parametrize(("f", "smooth", "x"), CASES.values(), ids=CASES)
def test_other_dtypes(f, smooth, x, dtype):
    x = x.astype(dtype)
    (v,) = random_like([x], seed=1)
    assert_close(by_two_tapes(f, x, v), by_two_tapes(smooth, x, v), 1000 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "f", [lambda x: linalg.norm(x) ** 1.5, lambda x: np.sum(linalg.svdvals(x) ** 1.5)]
)
def test_an_infinite_curvature_leaves_the_first_derivative_alone(f):
    x = np.zeros((2, 2))
    assert_close(gt.vjp(gt.grad(f), x)[0], x)


def test_third_derivative_at_a_tie_is_nan_not_wrong():
    (v,) = random_like([TIED], seed=1)
    second = lambda x: np.sum(by_two_tapes(CASES["upper"][0], x, v) * v)  # noqa: E731
    assert np.isnan(gt.grad(second)(TIED)).any()


def by_forward_inside(f, x, v):
    return gt.grad(lambda x: gt.jvp(f, (x,), (v,))[1])(x)


def by_forward_twice(f, x, v):
    def along(u):
        return gt.jvp(lambda x: gt.jvp(f, (x,), (v,))[1], (x,), (u,))[1]

    return gt.vmap(along)(np.eye(x.size).reshape(-1, *x.shape)).reshape(x.shape)


def by_columns(f, x, v):
    tall = gt.jacobian(lambda x: f(x) * np.ones(x.size + 1))
    return gt.grad(lambda x: np.sum(tall(x)[0] * v))(x)


def by_batch_jacobian(f, x, v):
    def slope(x):
        with gt.GradientTape() as tape:
            tape.watch(batch := x[None])
            y = f(batch[0])[None]
        return np.sum(tape.batch_jacobian(y, batch) * v)

    return gt.grad(slope)(x)


def by_differentiated_seed(f, x, v):
    def slope(x, seed):
        return np.sum(gt.vjp(f, x)[1](seed)[0] * v)

    return gt.grad(slope, (0, 1))(x, 1.0)[0]


@pytest.mark.parametrize(
    "product",
    [by_forward_inside, by_forward_twice, by_columns, by_batch_jacobian, by_differentiated_seed],
)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: linalg.norm(x) ** 2,
        lambda x: linalg.norm(linalg.norm(abs(x), axis=0)) ** 2,
        lambda x: np.sum(linalg.svdvals(x) ** 2),
    ],
)
def test_a_sum_of_squares_in_disguise_whatever_the_inner_derivative(f, product):
    v = np.array([[1.0, 2], [3, 4]])
    assert_close(product(f, np.zeros((2, 2)), v), 2 * v)


@pytest.mark.parametrize("x", [np.zeros(2), np.zeros(2, complex)])
@pytest.mark.parametrize("length", [linalg.norm, abs])
def test_a_curvature_that_cannot_be_known_gives_nan(length, x):
    def by_accumulator(x):
        with gt.ForwardAccumulator(x, np.ones(2)) as accumulator:
            y = np.sum(length(x) ** 2)
        return accumulator.jvp(y)

    split = gt.grad(lambda x: np.sum(gt.recompute_grad(length)(x) ** 2))
    for slope in (by_accumulator, lambda x: np.sum(split(x)).real):
        value, second = gt.value_and_grad(slope)(x)
        assert value == 0
        assert np.isnan(second).all()


def test_at_the_origin_third_derivatives_are_right_and_fourth_are_nan():
    by_x_twice = gt.grad(gt.grad(lambda x, y: abs(x) ** 2 * y**2))
    assert gt.grad(by_x_twice, 1)(0.0, 3.0) == 12
    third = gt.grad(gt.grad(gt.grad(lambda x: np.cos(abs(x)))))
    assert third(0.0) == 0
    assert np.isnan(gt.grad(third)(0.0))
