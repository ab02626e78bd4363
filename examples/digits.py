"""Train a small network to read handwritten digits, with a gradient tape and plain NumPy.

The 1,797 images of 8×8 pixels come with scikit-learn. They are the test set of "Optical
Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import gradtape as gt

EPOCHS, BATCH, HIDDEN = 60, 64, 128
LEARNING_RATE, MOMENTUM = 0.1, 0.9


def predict(parameters, images):
    """Return a score for each of the ten digits."""
    w1, b1, w2, b2 = parameters
    return gt.nn.relu(images @ w1 + b1) @ w2 + b2


def train(images, labels, rng):
    """Return parameters fitted by gradient descent with momentum."""
    parameters = [
        gt.Variable(rng.normal(0, 0.1, (images.shape[1], HIDDEN))),
        gt.Variable(np.zeros(HIDDEN)),
        gt.Variable(rng.normal(0, 0.1, (HIDDEN, 10))),
        gt.Variable(np.zeros(10)),
    ]
    velocities = [0.0] * len(parameters)

    progress = trange(EPOCHS, desc="training", unit="epoch")
    for epoch in progress:
        rate = LEARNING_RATE * (1 - epoch / EPOCHS)
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH):
            # A little noise keeps the network from learning the images by heart.
            noisy = images[batch] + rng.normal(0, 0.15, images[batch].shape)

            with gt.GradientTape() as tape:
                loss = gt.nn.cross_entropy(predict(parameters, noisy), labels[batch])
            gradients = tape.gradient(loss, parameters)

            velocities = [MOMENTUM * v + g for v, g in zip(velocities, gradients, strict=True)]
            for parameter, velocity in zip(parameters, velocities, strict=True):
                parameter.assign_sub(rate * velocity)
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return parameters


def main():
    """Train on three quarters of the images, and read the rest."""
    pixels, digits = load_digits(return_X_y=True)
    images, held_out, labels, answers = train_test_split(
        pixels / 16, digits, test_size=0.25, stratify=digits, random_state=0
    )
    parameters = train(images, labels, np.random.default_rng(0))
    correct = np.argmax(predict(parameters, held_out).numpy(), axis=1) == answers
    print(f"held-out accuracy: {correct.mean():.1%} ({correct.sum()} of {correct.size} images)")


if __name__ == "__main__":
    main()
