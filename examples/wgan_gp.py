"""Teach a generator a ring of eight clusters, as a Wasserstein GAN with a gradient penalty.

The penalty (Gulrajani et al., 2017) is a function of the critic's gradient, so training the critic
takes the gradient of a gradient: one tape inside another.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from tqdm import trange

import gradtape as gt
from gradtape import nn

BATCH, NOISE, WIDTH = 128, 4, 64
CRITIC_STEPS, PENALTY = 5, 0.1
ANGLES = np.arange(8) * np.pi / 4
CENTRES = gt.constant(2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1), np.float32)


def perceptron(in_size, out_size):
    """Return a network with three hidden layers."""
    sizes = (in_size, WIDTH, WIDTH)
    return nn.Sequential(*[nn.Dense(n, WIDTH, nn.relu) for n in sizes], nn.Dense(WIDTH, out_size))


def real_points(count):
    """Return points from the clusters."""
    return gt.random.normal(CENTRES[gt.random.integers(len(CENTRES), size=count)], 0.05)


def fake_points(generator, count):
    """Return points from the generator."""
    return generator(gt.random.normal(size=(count, NOISE)))


def critic_loss(critic, real, fake):
    """Score real points above fake ones, with a slope near 1 on the way between them."""
    between = real + gt.random.random((len(real), 1), np.float32) * (fake - real)
    with gt.GradientTape() as tape:
        tape.watch(between)
        scores = critic(between)
    slopes = np.linalg.norm(tape.gradient(scores, between), axis=1)
    return np.mean(critic(fake) - critic(real)) + PENALTY * np.mean((slopes - 1) ** 2)


def descend(optimizer, tape, loss, model):
    """Take one step down a recorded loss."""
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def train(steps):
    """Return a trained generator and critic."""
    generator, critic = perceptron(NOISE, 2), perceptron(2, 1)
    schedule = gt.optim.linear_decay
    for_generator = gt.optim.Adam(schedule(1e-3, steps), beta1=0.5, beta2=0.9)
    for_critic = gt.optim.Adam(schedule(2e-3, CRITIC_STEPS * steps), beta1=0.5, beta2=0.9)
    for _ in trange(steps, desc="training", unit="step"):
        for _ in range(CRITIC_STEPS):
            real, fake = real_points(BATCH), fake_points(generator, BATCH)
            with gt.GradientTape() as tape:
                loss = critic_loss(critic, real, fake)
            descend(for_critic, tape, loss, critic)
        with gt.GradientTape() as tape:
            loss = -np.mean(critic(fake_points(generator, BATCH)))
        descend(for_generator, tape, loss, generator)
    return generator, critic


def main():
    """Train, and plot both kinds of points over the critic's scores."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000, help="generator steps (default 1000)")
    parser.add_argument("--plot", default="wgan_gp.png", help="where to save (default wgan_gp.png)")
    args = parser.parse_args()
    gt.random.seed(0)
    generator, critic = train(args.steps)

    real, fake = real_points(1000).numpy(), fake_points(generator, 1000).numpy()
    near = np.linalg.norm(fake[:, None] - CENTRES.numpy(), axis=2) < 0.3
    print(
        f"{near.any(1).mean():.0%} of generated points lie near a centre; by centre:", near.sum(0)
    )

    grid = np.meshgrid(*[np.linspace(-3, 3, 100)] * 2)
    figure, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    scores = critic(np.stack(grid, -1)).numpy()[..., 0]
    figure.colorbar(
        axes.contourf(*grid, scores, 20, cmap="Greys", alpha=0.5), label="critic's score"
    )
    axes.scatter(*real.T, s=4, label="real")
    axes.scatter(*fake.T, s=4, label="generated")
    axes.set(title=f"WGAN-GP after {args.steps} steps", aspect="equal")
    axes.legend(loc="upper right", markerscale=3)
    figure.savefig(args.plot, dpi=120)
    print(f"saved {args.plot}")


if __name__ == "__main__":
    main()
