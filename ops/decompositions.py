"""Cholesky, QR, eigenvalue and singular value decompositions."""

import functools
from typing import Any, NamedTuple

import numpy as np

from gradtape.ops.matmul import product
from gradtape.ops.matrices import (
    adjoint,
    from_lower_triangle,
    holds_everywhere,
    matrices,
    matrix_op,
)
from gradtape.ops.op import Array, Shape, accepts_all
from gradtape.ops.overrides import Unsupported, implements
from gradtape.ops.ties import defective, dependent, loose_vectors, no_derivative_where, tied
from gradtape.ops.values import operand


class EigResult(NamedTuple):
    """Eigenvalues, and a matrix with an eigenvector in each column."""

    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    """A matrix as `Q @ R`."""

    Q: Array
    R: Array


class SVDResult(NamedTuple):
    """A matrix as `(U * S) @ Vh`."""

    U: Array
    S: Array
    Vh: Array


_cholesky = matrix_op("Cholesky", np.linalg.cholesky, arity=1, raises=True)


@implements(np.linalg.cholesky)
def cholesky(a: Array, /, *, upper: bool = False) -> Array:
    """The factor `L` of `a = L @ L.H`, or `L.H` if `upper`. Only that triangle of `a` is read."""
    a = matrices(a, "cholesky")
    return adjoint(_cholesky(adjoint(a))) if upper else _cholesky(a)


def _qr_shapes(a: Shape, mode: str) -> list[Shape]:
    inner = a[-2] if mode == "complete" else a[-1]
    return [(*a[:-1], inner), (*a[:-2], inner, a[-1])]


# For no more columns than rows.
_qr = matrix_op("QR", np.linalg.qr, shape=_qr_shapes, check=accepts_all)


@implements(np.linalg.qr)
def qr(a: Array, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q` and an upper triangle `R` with `a = Q @ R`."""
    a = matrices(a, "qr", square=False)
    if mode not in ("reduced", "complete", "r"):
        raise Unsupported(f"mode={mode!r}; it has one for 'reduced', 'complete' and 'r'")
    rows, columns = a.shape[-2:]
    a = a if rows >= columns else operand(a)  # a wide one goes into two ops
    tall = a if rows >= columns else a[..., :rows]
    q, r = _qr(tall, mode="complete" if mode == "complete" else "reduced")
    in_q, in_r = dependent(r)
    q, r = no_derivative_where(q, in_q), no_derivative_where(r, in_r)
    if rows < columns:
        r = np.concatenate([r, product(adjoint(q), a[..., rows:])], -1)
    return r if mode == "r" else QRResult(q, r)


def _eigen_shapes(a: Shape, **_: Any) -> list[Shape]:
    return [a[:-1], a]


def _complex_eig(a: Array) -> tuple[Array, ...]:
    # NumPy's dtype depends on the values, which an op's must not.
    return tuple([x.astype(np.result_type(a, 1j), copy=False) for x in np.linalg.eig(a)])


_eigh = matrix_op("Eigh", np.linalg.eigh, shape=_eigen_shapes)
_eig = matrix_op("Eig", _complex_eig, shape=_eigen_shapes)


@implements(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> EigResult:
    """The rising eigenvalues and the eigenvectors of the Hermitian matrix in one triangle."""
    values, vectors = _eigh(matrices(a, "eigh"), UPLO=UPLO.upper())
    return EigResult(values, no_derivative_where(vectors, tied(values)))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """The rising eigenvalues of the Hermitian matrix in one triangle of `a`."""
    return _eigh(matrices(a, "eigvalsh"), UPLO=UPLO.upper())[0]


def real_if_possible(x: Array, source: Array) -> Array:
    """Roots or eigenvalues as NumPy gives them: real if their source is and they all are."""
    return x.real if source.dtype.kind != "c" and holds_everywhere(x.imag == 0) else x


@functools.cache
def _eigenvalues_stay_complex() -> bool:
    """Newer versions of NumPy keep eigenvalues complex even where they are all real."""
    return bool(np.linalg.eigvals([[1.0]]).dtype.kind == "c")


def _as_numpy_gives(values: Array, a: Array) -> Array:
    return values if _eigenvalues_stay_complex() else real_if_possible(values, a)


def _eigen_pairs(a: Array) -> tuple[Array, Array]:
    values, vectors = _eig(a)
    return no_derivative_where(values, defective(values, vectors)), vectors


@implements(np.linalg.eig)
def eig(a: Array) -> EigResult:
    """The eigenvalues and the right eigenvectors, of length 1."""
    a = matrices(a, "eig")
    values, vectors = _eigen_pairs(a)
    vectors, values = no_derivative_where(vectors, tied(values)), _as_numpy_gives(values, a)
    return EigResult(values, vectors if values.dtype.kind == "c" else vectors.real)


@implements(np.linalg.eigvals)
def eigvals(a: Array) -> Array:
    """The eigenvalues, in no set order."""
    a = matrices(a, "eigvals")
    return _as_numpy_gives(_eigen_pairs(a)[0], a)


def _svd_shapes(a: Shape, full_matrices: bool, hermitian: bool) -> list[Shape]:
    stack, (rows, columns), inner = a[:-2], a[-2:], min(a[-2:])
    left, right = (rows, columns) if full_matrices else (inner, inner)
    return [(*stack, rows, left), (*stack, inner), (*stack, right, columns)]


svd_op = matrix_op("SVD", np.linalg.svd, shape=_svd_shapes)


def left_leads(a: Array, hermitian: bool) -> bool:
    """Whether LAPACK fixes the phases of `U`, and those of `V` follow, or the other way round."""
    return bool(hermitian or a.shape[-2] < a.shape[-1])


@implements(np.linalg.svd)
def svd(
    a: Array, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """The singular value decomposition, or with `compute_uv=False` the falling values alone."""
    a = matrices(a, "svd", square=bool(hermitian))
    u, s, vh = svd_op(
        from_lower_triangle(a) if hermitian else a,
        full_matrices=bool(full_matrices and compute_uv),
        hermitian=bool(hermitian),
    )
    if not compute_uv:
        return s
    leads = left_leads(a, hermitian)
    left = loose_vectors(a, s, leads, u.shape[-1])
    right = loose_vectors(a, s, not leads, vh.shape[-2])
    return SVDResult(no_derivative_where(u, left), s, no_derivative_where(vh, right.mT))


@implements(np.linalg.svdvals)
def svdvals(x: Array, /) -> Array:
    """The singular values, largest first."""
    return svd(x, compute_uv=False)
