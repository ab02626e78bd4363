"""Sample a posterior by Hamiltonian Monte Carlo, with many chains in one compiled step.

The model is a linear regression with unknown noise. `gt.grad` gives the force on one chain,
`gt.vmap` moves all chains at once, and `gt.function` compiles the move, random draws included.
"""

import argparse

import numpy as np

import gradtape as gt

CHAINS, LEAPS = 16, 10

rng = np.random.default_rng(0)
features = rng.normal(size=(50, 3))
targets = features @ [1.0, -2.0, 0.5] + rng.normal(0, 0.5, 50)


def log_density(position):
    """Return the log posterior of the weights and the log noise, under flat priors on both."""
    weights, log_noise = position[:-1], position[-1]
    errors = (features @ weights - targets) / np.exp(log_noise)
    return -errors @ errors / 2 - len(targets) * log_noise


def move(start, step):
    """Return one chain's next position, and the chance with which its proposal was accepted."""
    force = gt.grad(log_density)
    step = step * gt.random.uniform(0.5, 1.5)  # a fixed path might come back to where it began
    kick = gt.random.normal(size=start.shape)
    position, momentum = start, kick + step / 2 * force(start)
    for leap in range(LEAPS):
        position = position + step * momentum
        momentum = momentum + (step if leap < LEAPS - 1 else step / 2) * force(position)
    gain = log_density(position) - log_density(start) + (kick @ kick - momentum @ momentum) / 2
    chance = np.where(np.isnan(gain), 0, np.exp(np.minimum(gain, 0)))
    return np.where(gt.random.bernoulli(chance), position, start), chance


def main():
    """Tune the step, draw, and compare the weights with their exact posterior."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=1000, help="for each chain")
    options = parser.parse_args()
    gt.random.seed(0)
    move_all = gt.function(gt.vmap(move, in_axes=(0, None)))

    positions, step = np.zeros((CHAINS, 4)), 0.01
    for _ in range(200):
        positions, chances = move_all(positions, step)
        step *= float(np.exp(0.2 * (chances.mean() - 0.8)))
    draws = []
    for _ in range(options.draws):
        positions, _ = move_all(positions, step)
        draws.append(positions[:, :-1])
    print(move_all.explain())

    # The exact posterior is Student's t around the least-squares fit.
    means, (squares,), *_ = np.linalg.lstsq(features, targets)
    variances = np.diag(np.linalg.inv(features.T @ features)) * squares / (len(targets) - 5)
    for found, mean, variance in zip(np.concatenate(draws).T, means, variances, strict=True):
        print(f"{found.mean():7.4f} ± {found.std():.4f}, exactly {mean:7.4f} ± {variance**0.5:.4f}")


if __name__ == "__main__":
    main()
