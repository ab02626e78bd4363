"""Linear algebra at its hard points: singular, tied, discarded, huge, tiny and empty."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from support import NO_WARNINGS, assert_close

import gradtape as gt

pytestmark = NO_WARNINGS
linalg = np.linalg


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def gradient(f):
    return gt.grad(lambda x: np.sum(np.real(f(x))))


def along(f, direction):
    """The product of the Hessian of `sum(f)` with a direction."""
    return gradient(lambda x: gradient(f)(x) * direction)


def differences(f, x, step=1e-5):
    units = np.eye(x.size).reshape(-1, *x.shape) * step
    return np.reshape([np.sum(f(x + e) - f(x - e)) / (2 * step) for e in units], x.shape)


def with_spectrum(values, rows=None):
    """A symmetric matrix with these eigenvalues, or a tall one with these singular values."""
    q = linalg.qr(normal(len(values), len(values))).Q
    left = q if rows is None else linalg.qr(normal(rows, len(values), seed=1)).Q
    return left * values @ q.T


@pytest.mark.parametrize("order", [None, 1, 2, 3, 1.5, 0.5, 0, -1, np.inf, -np.inf])
def test_vector_norm_is_flat_at_the_origin(order):
    assert_close(gradient(lambda x: linalg.norm(x, order))(np.zeros(3)), np.zeros(3))


@pytest.mark.parametrize("order", ["fro", "nuc", 1, -1, 2, -2, np.inf])
def test_matrix_norm_is_flat_at_the_origin(order):
    assert_close(gradient(lambda x: linalg.norm(x, order))(np.zeros((2, 3))), np.zeros((2, 3)))


@pytest.mark.parametrize("order", [2, 3, -2])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("d", 1e200), ("d", 1e-200), ("f", 1e25), ("f", 1e-25), ("e", 300)]
)
def test_norm_neither_overflows_nor_underflows(order, dtype, scale):
    x = np.array([[3.0, -4.0], [1.0, 2.0]])
    scales = np.array([[scale], [1]])
    scaled, lengths = (x * scales).astype(dtype), linalg.norm(x, order, 1, True)
    rtol = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(gt.linalg.norm(scaled, order, 1, True), lengths * scales, rtol)
    np.testing.assert_allclose(gt.linalg.norm(scaled[0], order), lengths[0, 0] * scale, rtol)
    got = gradient(lambda x: linalg.norm(x, order, 1))(scaled)
    assert got.dtype == dtype
    np.testing.assert_allclose(got, np.sign(x) * np.abs(x / lengths) ** (order - 1), rtol)


def test_a_norm_beyond_its_dtype_gives_no_silent_zero():
    with np.errstate(over="ignore"):
        assert_close(gradient(linalg.norm)(np.full(4, 6e4, np.float16)), np.full(4, 0.5))
    assert np.isnan(gradient(linalg.norm)(np.full(4, 1e308))).all()


def test_distances_of_points_to_themselves_add_nothing_at_any_order():
    x, v = normal(3, 2), normal(3, 2, seed=1)
    i, j = np.nonzero(~np.eye(3, dtype=bool))
    every = lambda x: linalg.norm(x[:, None] - x, axis=-1)  # noqa: E731
    distinct = lambda x: linalg.norm(x[i] - x[j], axis=-1)  # noqa: E731
    assert_close(gradient(every)(x), gradient(distinct)(x))
    assert_close(along(every, v)(x), along(distinct, v)(x))


def cofactors(a):
    minors = [linalg.det(np.delete(np.delete(a, i, 0), j, 1)) for i, j in np.ndindex(a.shape)]
    return np.reshape(minors, a.shape) * (-1.0) ** np.indices(a.shape).sum(0)


@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8])
@pytest.mark.parametrize("lost", [1, 2, 3])
def test_singular_determinant_to_third_order(n, lost):
    rank = max(n - lost, 0)
    a = np.round(2 * normal(n, rank)) @ np.round(2 * normal(rank, n, seed=1))
    v = np.round(2 * normal(n, n, seed=2))
    # The cofactors along a line are a polynomial, whose coefficients are the derivatives.
    turns = np.exp(2j * np.pi * np.arange(n + 2) / (n + 2))
    series = np.fft.fft([cofactors(a + t * v) for t in turns], axis=0).real / len(turns)
    second = along(linalg.det, v)
    got = [gradient(linalg.det)(a), second(a), gradient(lambda x: second(x) * v)(a) / 2]
    np.testing.assert_allclose(got, series[:3], atol=1e-12 * np.abs(series).max())
    if rank < n - 1 and n < 7:
        assert not got[0].any()


def test_determinants_of_a_mixed_stack():
    a = normal(3, 7, 7) + 1j * normal(3, 7, 7, seed=1)
    a[1, 0] = 0
    assert_close(gradient(linalg.det)(a), np.conj([cofactors(each) for each in a]))


@pytest.mark.parametrize("n", [3, 4, 5])
def test_a_long_stack_of_determinants_is_as_accurate_as_a_short_one(n):
    a = normal(8200, n, n)
    a[-2] = np.outer(normal(n), normal(n, seed=1)) + 1e-4 * a[-2]  # its minors nearly cancel
    a[-1, 0] = 0
    for i, got in zip([0, -2, -1], gradient(linalg.det)(a)[[0, -2, -1]], strict=True):
        expected = cofactors(a[i])
        np.testing.assert_allclose(got, expected, 0, 1e-10 * np.abs(expected).max())


@pytest.mark.parametrize("n", [3, 4, 8])
def test_cofactors_outlive_a_determinant_that_underflows(n):
    a, scale = normal(n, n), 10.0 ** (-290 / (n - 1))
    assert_close(gradient(linalg.det)(a * scale), cofactors(a) * 1e-290)


@pytest.mark.parametrize("n", [3, 4])
def test_slogdet_of_a_stack_with_huge_tiny_and_singular_matrices(n):
    a, scales = normal(n, n), np.array([1e200, 1e-200, 1, 0])[:, None, None]
    kept = lambda x: linalg.slogdet(x)[1][:3]  # noqa: E731
    got = gradient(kept)(a * scales)
    assert_close(got[:3] * scales[:3], np.stack([linalg.inv(a).T] * 3), 1e-12)
    assert not got[3].any()
    assert not along(kept, 1.0)(a * np.sign(scales))[3].any()


@pytest.mark.parametrize("stack", [(), (2,)])
def test_singular_slogdet_gives_nan_not_zero(stack):
    def rebuilt(a):
        sign, log = linalg.slogdet(a)
        return sign * np.exp(log)

    assert np.isnan(gradient(rebuilt)(np.ones((*stack, 2, 2)))).all()


SPECTRAL = {
    "eigh": lambda x: linalg.eigh(x + x.T)[0],
    "eigvalsh": lambda x: linalg.eigvalsh(x, "U"),
    "eigvals": lambda x: linalg.eigvals(x),
    "svd": lambda x: linalg.svd(x)[1],
    "svdvals": lambda x: linalg.svdvals(np.concatenate([x, 2 * x])),
}
TIED = {"identity": np.eye(3), "diagonal": np.diag([1.0, 1, 3]), "dense": with_spectrum([2, 2, 5])}


@pytest.mark.parametrize("a", TIED.values(), ids=TIED)
@pytest.mark.parametrize("values", SPECTRAL.values(), ids=SPECTRAL)
def test_symmetric_function_of_tied_values(values, a):
    cubes = lambda x: np.real(values(x) ** 3)  # noqa: E731
    assert_close(gradient(cubes)(a), differences(cubes, a), 1e-8)


@pytest.mark.parametrize("a", TIED.values(), ids=TIED)
def test_second_derivative_of_the_nuclear_norm_at_ties(a):
    v, nuclear = normal(3, 3), lambda x: linalg.norm(x, "nuc")
    assert_close(along(nuclear, v)(a), differences(lambda x: gradient(nuclear)(x) * v, a), 1e-8)


def test_second_derivative_of_one_eigenvalue_beside_a_tie():
    v, top = normal(3, 3), lambda x: linalg.eigh(x)[0][-1] ** 2
    a = TIED["dense"]
    assert_close(along(top, v)(a), differences(lambda x: gradient(top)(x) * v, a), 1e-8)


def rebuilt_from_eigh(x, f=lambda w: w):
    w, v = linalg.eigh(x)
    return (v * f(w) @ v.T)[1, 0]


@pytest.mark.parametrize(
    "f",
    [
        rebuilt_from_eigh,
        lambda x: rebuilt_from_eigh(x, lambda w: w - gt.stop_gradient(w)),  # an upstream of zeros
        lambda x: linalg.eigh(x)[1],
        lambda x: linalg.eig(x)[1],
        lambda x: linalg.svd(x).U,
        lambda x: linalg.svd(x[:1]).Vh,
        lambda x: linalg.qr(x[:, :1], "complete").Q,
    ],
)
@pytest.mark.parametrize("a", TIED.values(), ids=TIED)
def test_vectors_that_are_not_determined_give_nan(f, a):
    assert np.isnan(gradient(f)(a)).any()


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda x: linalg.eigh(x)[1][:, -1], with_spectrum([2, 2, 5])),
        (lambda x: linalg.eigh(x)[1][:, -1], with_spectrum([0, 0, 5])),
        (lambda x: linalg.svd(x).U[:, 0], with_spectrum([3, 0, 0], rows=5)),
        (lambda x: linalg.svd(x).Vh[-1], with_spectrum([3, 2, 0], rows=5)),
        (lambda x: linalg.svd(x).Vh[-1], with_spectrum([3, 2, 0])),
        (lambda x: linalg.svd(x).Vh[-1], normal(3, 4)),
        (lambda x: linalg.qr(x, "complete").Q[:, :2], normal(5, 2)),
    ],
)
def test_a_determined_vector_is_unharmed_by_the_others(f, a):
    loss = lambda x: f(x) ** 4  # noqa: E731
    assert_close(gradient(loss)(a), differences(loss, a), 1e-7)


@pytest.mark.parametrize("mode", ["reduced", "complete"])
@pytest.mark.parametrize("shape", [(3, 2), (2, 2), (2, 3)])
def test_qr_without_full_rank_gives_nan_not_zero(shape, mode):
    a = np.zeros(shape)
    a[0, 0] = 1
    assert np.isnan(gradient(lambda a: np.matmul(*linalg.qr(a, mode))[-1, -1])(a)).any()


def test_defective_eigenvalues_give_nan_and_leave_the_others_alone():
    a = np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 3]])
    assert np.isnan(gradient(lambda a: linalg.eigvals(a) ** 2)(a)).any()
    assert_close(gradient(lambda a: linalg.eigvals(a)[2])(a), np.diag([0.0, 0, 1]))


def test_complex_eigenvectors_with_no_first_entry():
    a = np.diag([1, 2, 4]) + np.array([[0, 0, 0], [0, 0, 0], [0, 1 + 1j, 0]])
    loss = lambda x: np.abs(linalg.eigh(x)[1]) ** 2 * normal(3, 3)  # noqa: E731
    expected = differences(loss, a) + 1j * differences(lambda y: loss(a + 1j * y), np.zeros((3, 3)))
    assert_close(gradient(loss)(a), expected, 1e-7)


PER_MATRIX = {
    "det": linalg.det,
    "slogdet": lambda a: linalg.slogdet(a)[1],
    "inv": linalg.inv,
    "solve": lambda a: linalg.solve(a, np.arange(4.0)),
    "solve_triangular": lambda a: gt.linalg.solve_triangular(a, np.arange(4.0)),
    "cholesky": linalg.cholesky,
    "qr": lambda a: linalg.qr(a).Q,
    "eigh": lambda a: linalg.eigh(a)[1],
    "eigvalsh": linalg.eigvalsh,
    "eig": lambda a: linalg.eig(a)[1],
    "svd": lambda a: linalg.svd(a).U,
    "pinv": linalg.pinv,
    "cond": linalg.cond,
    "norm": lambda a: linalg.norm(a, axis=-1),
    "expm": gt.linalg.expm,
    "matrix_power": lambda a: linalg.matrix_power(a, 3),
    "fft2": np.fft.rfft2,
    "einsum": lambda a: np.einsum("...ij,...jk,...kk", a, a, a),
}


@pytest.mark.parametrize("f", PER_MATRIX.values(), ids=PER_MATRIX)
def test_a_discarded_matrix_adds_nothing(f):
    good, v = normal(4, 4) * 0.3 + np.diag([3, 4, 5, 6]), normal(2, 4, 4, seed=1)
    first, alone = lambda x: f(x)[0] ** 3, lambda x: f(x) ** 3
    tried = 0
    for bad in (np.eye(4), np.zeros((4, 4)), np.ones((4, 4)), np.full((4, 4), np.nan)):
        stack = np.stack([good, bad])
        with np.errstate(all="ignore"):
            try:
                f(stack)
            except linalg.LinAlgError:
                continue  # NumPy itself refuses this one
            tried += 1
            assert_close(gradient(first)(stack), np.stack([gradient(alone)(good), 0 * good]))
            assert_close(along(first, v)(stack), np.stack([along(alone, v[0])(good), 0 * good]))
    assert tried


@pytest.mark.parametrize("shape", [(0, 4, 4), (0, 0), (2, 0, 0)])
@pytest.mark.parametrize(
    "name", sorted(PER_MATRIX.keys() - {"solve", "solve_triangular", "cond", "fft2"})
)
def test_empty_matrices(name, shape):
    f, a = PER_MATRIX[name], np.zeros(shape)
    assert f(gt.constant(a)).shape == f(a).shape
    assert gradient(f)(a).shape == along(f, a)(a).shape == shape


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_rectangles(shape):
    a = np.zeros(shape)
    for f in (linalg.svd, linalg.qr, lambda a: linalg.lstsq(a, np.ones(len(a)))):
        assert_close(tuple(f(gt.constant(a))), tuple(f(a)))
        assert gradient(lambda x, f=f: f(x)[0])(a).shape == shape


@pytest.mark.parametrize("f", [linalg.cholesky, linalg.eigvalsh])
def test_the_upper_triangle_is_never_read(f):
    a = with_spectrum([1, 2, 4])
    got = gradient(f)(np.where(np.tri(3), a, np.nan))
    assert_close(got, differences(f, a), 1e-8)
    assert not np.triu(got, 1).any()


@pytest.mark.parametrize(("n", "columns"), [(3, 2), (20, 1), (4, 17)])
def test_a_long_stack_of_triangles(n, columns):
    a, b = normal(150, 2, n, n) / n + 2 * np.eye(n), normal(2, n, columns)
    for lower, part in ((True, np.tril), (False, np.triu)):
        assert_close(gt.linalg.solve_triangular(a, b, lower=lower), linalg.solve(part(a), b), 1e-12)


@pytest.mark.parametrize(("n", "columns"), [(1, 1), (5, 200), (70, 1), (70, 130)])
def test_triangular_solves_match_scipy(n, columns):
    a, b = (normal(n, n) + 1j * normal(n, n, seed=1)) / n + np.eye(n), normal(n, columns)
    for options in itertools.product("NTC", (False, True), (False, True)):
        expected = scipy.linalg.solve_triangular(a, b, *options)
        assert_close(gt.linalg.solve_triangular(a, b, *options), expected, 1e-13)
    assert_close(gt.linalg.cho_solve((a, True), b), scipy.linalg.cho_solve((a, True), b), 1e-12)


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_expm_and_its_gradient_match_scipy(size):
    stack = normal(4, 2, 2) * np.array([0, 1e-3, 1, 40])[:, None, None]
    stack, upstream = np.concatenate([stack, [[[1, 1e8], [0, -1]]]]), normal(2, 2, seed=1)
    got = gradient(lambda x: gt.linalg.expm(x) * upstream * size)(stack) / size
    for a, value, slope in zip(stack, gt.linalg.expm(stack), got, strict=True):
        assert_close(value, scipy.linalg.expm(a), 1e-12)
        assert_close(slope, scipy.linalg.expm_frechet(a.T, upstream)[1], 1e-7)


@pytest.mark.parametrize("dtype", [np.float16, np.longdouble])
@pytest.mark.parametrize("n", [2, 60])
def test_triangular_solves_take_the_dtypes_that_lapack_lacks(n, dtype):
    x = gt.linalg.solve_triangular(np.tri(n, dtype=dtype), np.arange(n, dtype=dtype), lower=True)
    assert x.dtype == dtype and x.tolist() == [0] + [1] * (n - 1)


def test_least_squares_without_full_rank():
    a, b = normal(5, 2) @ normal(2, 3), normal(5, seed=1)
    assert_close(gt.linalg.lstsq(a, b), linalg.lstsq(a, b))
    assert_close(gradient(lambda b: linalg.lstsq(a, b)[0])(b), linalg.pinv(a).sum(0))


def test_pinv_is_smooth_at_ties():
    v = normal(3, 3)
    for rcond in (None, 0.1):
        got = along(lambda x, rcond=rcond: linalg.pinv(x, rcond), v)(np.eye(3))
        assert_close(got, along(linalg.inv, v)(np.eye(3)))


def test_odd_arguments_match_numpy():
    whole, x = [[2, 1], [1, 1]], normal(2, 3)
    for name, *args in [
        *[(name, whole) for name in ("inv", "det", "slogdet", "eig", "eigh", "svd", "qr", "norm")],
        *[("matrix_power", whole, n) for n in (-1, 0, 1, 6)],
        *[("cond", a, p) for a in (whole, [[1, 0], [0, 0]]) for p in (None, -2, 1, "fro")],
        ("norm", x, 0, 0),
        ("norm", 3.0),
        ("pinv", normal(2, 3, 2), [0.9, 0.0]),
        ("solve", whole, [1, 2]),
        ("diagonal", x),
        ("trace", normal(2, 3, 3)),
        ("matrix_transpose", x),
        ("matrix_rank", x),
    ]:
        got, expected = getattr(gt.linalg, name)(*args), getattr(linalg, name)(*args)
        np.testing.assert_equal(getattr(got, "_fields", None), getattr(expected, "_fields", None))
        assert_close(got, expected)


def test_products_of_long_vectors_and_of_many_tiny_matrices():
    a, v = normal(5000, 2, 3), normal(5000, 3, 1, seed=1)
    assert_close(gt.matmul(a, v), a @ v)
    by_a, by_v = gt.grad(lambda a, v: np.sum(a @ v), (0, 1))(a, v)
    assert_close([by_a, by_v], [np.broadcast_to(v.mT, a.shape), a.sum(1)[..., None]])
    assert_close(gt.value_and_grad(np.vdot)(v, 2 * v), (2 * np.sum(v * v), 2 * v))


def test_vecdot_takes_an_axis():
    a, b = normal(3, 2), normal(3, 2, seed=1)
    assert_close(gradient(lambda a: np.vecdot(a, b, axis=0))(a), b)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gt.linalg.inv(np.ones((2, 3))), linalg.LinAlgError, "square"),
        (lambda: gt.linalg.solve(np.ones((2, 2)), [1, 2]), linalg.LinAlgError, "Singular"),
        (lambda: gt.linalg.solve(np.eye(2), np.ones((3, 2))), ValueError, "stack of vectors"),
        (lambda: gt.linalg.solve_triangular([[0]], [1]), linalg.LinAlgError, "singular"),
        (lambda: gt.linalg.cho_solve(np.eye(2), [1, 2]), TypeError, "pair"),
        (lambda: gt.linalg.cholesky(-np.eye(2)), linalg.LinAlgError, "positive definite"),
        (lambda: gt.linalg.norm([1, 2], "fro"), ValueError, "for vectors"),
        (lambda: gt.linalg.norm(np.eye(2), 3), ValueError, "for matrices"),
        (lambda: gt.dot(np.ones((2, 3)), np.ones(2)), ValueError, r"\(2, 3\) and \(2,\)"),
        (lambda: gt.vecdot(np.ones((2, 3)), np.ones((2, 1))), ValueError, "equally long"),
        (lambda: gradient(lambda a: linalg.qr(a, "raw")[0])(np.eye(2)), TypeError, "mode='raw'"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("lower", [False, True])
def test_cho_factor_reads_the_triangle_that_scipy_reads(lower):
    a, b = np.array([[4.0, 1.0], [-2.0, 3.0]]), [1.0, 2.0]
    ours, theirs = (
        linalg.cho_solve(linalg.cho_factor(a, lower), b) for linalg in (gt.linalg, scipy.linalg)
    )
    assert_close(ours, theirs, 1e-12)


@pytest.mark.parametrize("scale", [1e170, 1e-170])
def test_least_squares_at_a_scale_whose_square_is_out_of_range(scale):
    table = np.array([[2, -1, 0.5], [0.25, 3, 1.5], [-0.75, 1, 4]])
    normal = gt.grad(lambda t: np.sum(linalg.solve(t[:, :2].T @ t[:, :2], t[:, :2].T @ t[:, 2])))
    found = gt.grad(lambda t: np.sum(linalg.pinv(t[:, :2]) @ t[:, 2]))(table * scale)
    assert_close(found * scale, normal(table))
