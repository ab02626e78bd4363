# `make docs` generates this file.
# ruff: noqa: I001
import gradtape.ops.decompositions
import gradtape.ops.determinants
import gradtape.ops.einsum
import gradtape.ops.least_squares
import gradtape.ops.matmul
import gradtape.ops.matrices
import gradtape.ops.matrix_functions
import gradtape.ops.norms
import gradtape.ops.predicates
import gradtape.ops.products
import gradtape.ops.solvers
import numpy.linalg

LinAlgError = numpy.linalg.LinAlgError
cho_factor = gradtape.ops.solvers.cho_factor
cho_solve = gradtape.ops.solvers.cho_solve
cholesky = gradtape.ops.decompositions.cholesky
cond = gradtape.ops.matrix_functions.cond
cross = gradtape.ops.products.cross_in_space
det = gradtape.ops.determinants.det
diagonal = gradtape.ops.matrices.diagonal
eig = gradtape.ops.decompositions.eig
eigh = gradtape.ops.decompositions.eigh
eigvals = gradtape.ops.decompositions.eigvals
eigvalsh = gradtape.ops.decompositions.eigvalsh
expm = gradtape.ops.matrix_functions.expm
inv = gradtape.ops.solvers.inv
lstsq = gradtape.ops.least_squares.lstsq
matmul = gradtape.ops.matmul.matmul
matrix_norm = gradtape.ops.norms.matrix_norm
matrix_power = gradtape.ops.matrix_functions.matrix_power
matrix_rank = gradtape.ops.predicates.matrix_rank
matrix_transpose = gradtape.ops.matrices.matrix_transpose
multi_dot = gradtape.ops.products.multi_dot
norm = gradtape.ops.norms.norm
outer = gradtape.ops.products.vector_outer
pinv = gradtape.ops.least_squares.pinv
qr = gradtape.ops.decompositions.qr
slogdet = gradtape.ops.determinants.slogdet
solve = gradtape.ops.solvers.solve
solve_triangular = gradtape.ops.solvers.solve_triangular
svd = gradtape.ops.decompositions.svd
svdvals = gradtape.ops.decompositions.svdvals
tensordot = gradtape.ops.products.tensordot
tensorinv = gradtape.ops.solvers.tensorinv
tensorsolve = gradtape.ops.solvers.tensorsolve
trace = gradtape.ops.matrices.trace
vecdot = gradtape.ops.einsum.vecdot
vector_norm = gradtape.ops.norms.vector_norm
