"""Fit a curve with SciPy and exact Jacobians, and compare with NIST's certified values.

The problem is "Thurber", rated hard in the Statistical Reference Datasets of NIST/ITL. The data, on
electron mobility in semiconductors, is by R. Thurber of NIST. `data/Thurber.dat` is NIST's file.
"""

from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import gradtape as gt


def residuals(b, x, y):
    """Return how far a ratio of two cubics misses each observation."""
    above = b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3
    below = 1 + b[4] * x + b[5] * x**2 + b[6] * x**3
    return above / below - y


def fit(start, x, y):
    """Return the best parameters and their standard deviations."""
    b = least_squares(residuals, start, gt.jacobian(residuals), method="lm", args=(x, y)).x

    # SciPy stops once the sum of squares hardly changes. Newton's method gets the last digits.
    def cost(b):
        return np.sum(residuals(b, x, y) ** 2)

    for _ in range(3):
        b = b - np.linalg.solve(gt.hessian(cost)(b), gt.grad(cost)(b))

    inverse = np.linalg.pinv(gt.jacobian(residuals)(b, x, y))
    variance = cost(b) / (len(x) - len(b))
    return b, np.sqrt(variance * np.sum(inverse**2, axis=1))


def main():
    """Fit from both of NIST's starting points."""
    lines = (Path(__file__).parent / "data" / "Thurber.dat").read_text().splitlines()
    *starts, values, deviations = np.loadtxt(lines[40:47], usecols=(2, 3, 4, 5), unpack=True)
    y, x = np.loadtxt(lines[60:], unpack=True)

    for number, start in enumerate(starts, 1):
        b, spread = fit(start, x, y)
        print(f"start {number}{'fitted':>13}{'certified':>18}{'deviation':>18}{'certified':>18}")
        for i, row in enumerate(zip(b, values, spread, deviations, strict=True), 1):
            print(f"b{i}" + "".join(f"{entry:18.10e}" for entry in row))
        error = np.max(np.abs(np.r_[b / values, spread / deviations] - 1))
        print(f"largest relative error: {error:.1e}\n")


if __name__ == "__main__":
    main()
