"""Wrap a SciPy routine as an op, get its rule wrong, and mend it from the checker's report.

`scipy.linalg.solve_banded` solves a tridiagonal system in O(n) time. It is compiled code, which no
tape can see into, so it needs a gradient rule of its own.
"""

import numpy as np
import scipy.linalg

import gradtape as gt

# One implicit step of a dye that diffuses and drifts to the right. The drift makes the matrix
# asymmetric, which is what exposes the mistake below.
BELOW, DIAGONAL, ABOVE = -0.9, 2.2, -0.3


@gt.register_op("SolveTridiagonal", kind="linear")
def solve_tridiagonal(b, *, below, diagonal, above):
    """Return the x for which A x = b, where A has three constant diagonals."""
    bands = np.repeat([[above], [diagonal], [below]], len(b), axis=1)
    return scipy.linalg.solve_banded((1, 1), bands, b)


def first_attempt(op, grad):
    """x is A⁻¹ b, so the gradient must be A⁻¹ grad. Or must it?"""
    return solve_tridiagonal(grad, **op.attrs)


def mended(op, grad):
    """A gradient goes through the transpose, in which the outer diagonals change places."""
    return solve_tridiagonal(
        grad, below=op.attrs["above"], diagonal=op.attrs["diagonal"], above=op.attrs["below"]
    )


def misfit(source):
    """How far the dye from these sources ends up from an even spread."""
    dye = solve_tridiagonal(np.exp(source), below=BELOW, diagonal=DIAGONAL, above=ABOVE)
    return np.sum((dye - 1) ** 2)


def main():
    source = np.linspace(-1, 1, 8)

    print("With the first attempt at a rule:\n")
    with gt.registry.override("SolveTridiagonal", first_attempt):
        print(gt.check_gradient(misfit, source, raise_on_failure=False))

    print("\nWith the transpose that the report asks for:\n")
    gt.register_gradient("SolveTridiagonal", saves="none")(mended)
    # The rule calls the op itself, which tapes can follow, so second derivatives work too.
    print(gt.check_gradient(misfit, source, order=2))


if __name__ == "__main__":
    main()
