"""Solve the heat equation with a physics-informed network, and plot its error.

The equation is u_t = k·u_xx for x and t from 0 to 1, with u = sin(πx) at the start and u = 0 at
both ends. The network never sees the solution, exp(-kπ²t)·sin(πx): it only learns to satisfy the
equation, which takes the gradient of its own second derivatives.
"""

import argparse
import itertools

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import least_squares

import gradtape as gt

DIFFUSIVITY, WIDTHS, POINTS = 0.1, (2, 8, 8, 1), 200


def temperature(layers, x, t):
    """Return u at one point. Its form meets the initial and boundary conditions exactly."""
    h = np.stack([x, t])
    for weights, bias in layers[:-1]:
        h = np.tanh(h @ weights + bias)
    weights, bias = layers[-1]
    return np.sin(np.pi * x) + t * x * (1 - x) * (h @ weights + bias)[0]


def defect(layers, x, t):
    """Return by how much the network misses the equation at one point."""
    u_t = gt.grad(temperature, argnums=2)
    u_xx = gt.grad(gt.grad(temperature, argnums=1), argnums=1)
    return u_t(layers, x, t) - DIFFUSIVITY * u_xx(layers, x, t)


def train(steps, rng):
    """Return layers fitted by Gauss-Newton steps, which need one gradient for each point."""
    shapes = itertools.pairwise(WIDTHS)
    layers = [(rng.normal(0, m**-0.5, (m, n)), rng.normal(0, 0.1, n)) for m, n in shapes]
    start, unflatten = gt.flatten(layers)

    def defect_of(vector, x, t):
        return defect(unflatten(vector), x, t)

    defects = gt.vmap(defect_of, in_axes=(None, 0, 0))
    jacobian = gt.vmap(gt.grad(defect_of), in_axes=(None, 0, 0))
    points = tuple(rng.uniform(0, 1, (2, POINTS)))
    return unflatten(least_squares(defects, start, jacobian, args=points, max_nfev=steps).x)


def main():
    """Train, and compare with the solution on a grid."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--plot", default="pinn.png", help="where to save the picture")
    options = parser.parse_args()
    layers = train(options.steps, np.random.default_rng(0))

    x, t = np.meshgrid(np.linspace(0, 1, 101), np.linspace(0, 1, 101))
    found = gt.vmap(gt.vmap(lambda x, t: temperature(layers, x, t)))(x, t)
    error = np.abs(found - np.exp(-DIFFUSIVITY * np.pi**2 * t) * np.sin(np.pi * x))
    print(f"largest error: {error.max():.1e}")

    figure, panels = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    for panel, values, title in zip(panels, (found, error), ("network", "error"), strict=True):
        figure.colorbar(panel.pcolormesh(x, t, values), ax=panel)
        panel.set(title=title, xlabel="x", ylabel="t")
    figure.savefig(options.plot)
    print(f"saved {options.plot}")


if __name__ == "__main__":
    main()
