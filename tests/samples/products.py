"""Samples of the products and the norms."""

import numpy as np

from samples.record import complex_normal, normal, sample


def calling(name, *settings, **keywords):
    """A sample's function that calls `np.<name>` on its arrays and then these settings."""

    def function(np, *args):
        for part in name.split("."):
            np = getattr(np, part)
        return np(*args, *settings, **keywords)

    return function


sample("dot", calling("dot"), normal(2, 3), normal(3))
sample("dot-scalar", calling("dot"), normal(), normal(3))
sample("dot-stacks", calling("dot"), complex_normal(2, 2, 3), normal(4, 3, 2))
sample("vdot", calling("vdot"), complex_normal(2, 3), complex_normal(3, 2))
sample("inner", calling("inner"), normal(2, 3), complex_normal(4, 2, 3))
sample("outer", calling("outer"), normal(2, 2), complex_normal(3))
sample("linalg.outer", calling("linalg.outer"), normal(2), normal(3))
sample("linalg.matmul", calling("linalg.matmul"), normal(2, 3), normal(3))
sample("tensordot", calling("tensordot"), normal(2, 3, 4), normal(3, 4))
sample("tensordot-axes", calling("tensordot", ([-1, 0], [0, 2])), normal(2, 3, 4), normal(4, 1, 2))
sample("linalg.tensordot", calling("linalg.tensordot", axes=0), normal(2), normal(3, 2))
sample("vecdot", calling("vecdot"), complex_normal(2, 1, 3), complex_normal(4, 3))
sample("vecdot-long", calling("vecdot"), complex_normal(2, 16), normal(2, 16))
sample("linalg.vecdot", calling("linalg.vecdot", axis=0), complex_normal(3, 2), normal(3))
if hasattr(np, "matvec"):
    sample("matvec", calling("matvec"), complex_normal(2, 4, 3), normal(2, 1, 3))
    sample("vecmat", calling("vecmat"), complex_normal(2, 3), complex_normal(3, 4))
sample("kron", calling("kron"), complex_normal(2, 3), normal(2, 1, 2))
sample("cross", calling("cross", axisa=0, axisc=0), complex_normal(3, 2), normal(4, 1, 3))
sample("linalg.cross", calling("linalg.cross"), normal(2, 3), normal(3))
sample(
    "linalg.multi_dot",
    lambda np, *chain: np.linalg.multi_dot(chain),
    *(normal(3), normal(3, 4), complex_normal(4, 2), normal(2, 5)),
)

sample("linalg.norm", calling("linalg.norm"), normal(2, 3, 2))
sample("linalg.norm-complex", calling("linalg.norm", axis=0), complex_normal(3, 2))
for order in (1, 3, 0.5, -1.5, np.inf, -np.inf):
    sample(f"linalg.norm-{order}", calling("linalg.norm", order, -1, True), complex_normal(2, 3))
for order in ("fro", 1, -np.inf):
    sample(f"linalg.norm-matrix-{order}", calling("linalg.norm", order, (2, 0)), normal(2, 2, 3))
sample("linalg.vector_norm", calling("linalg.vector_norm", axis=(0, 2), ord=3), normal(2, 2, 3))
sample("linalg.matrix_norm", calling("linalg.matrix_norm", keepdims=True), normal(2, 2, 3))
for order in ("nuc", 2):
    sample(f"linalg.norm-matrix-{order}", calling("linalg.norm", order, (2, 0)), normal(2, 2, 3))


def einsum_sample(subscripts, *args):
    sample(f"einsum-{subscripts}", lambda np, *args: np.einsum(subscripts, *args), *args)


einsum_sample("ij,jk", complex_normal(2, 3), normal(3, 4))
einsum_sample("iij,kjj->ki", normal(2, 2, 3), normal(4, 3, 3))
einsum_sample("...ij,...kj->k...i", normal(2, 1, 2, 3), normal(4, 2, 3))
einsum_sample("ij,ij->i", normal(2, 1), normal(2, 3))
einsum_sample("bi,bi->b", normal(2, 16), normal(2, 16))
einsum_sample("bi,ij,bj->b", normal(4, 2), normal(2, 3), normal(4, 3))
