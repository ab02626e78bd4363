"""Train a convolutional network on the handwritten digits of `digits.py`, with layers and Adam."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import gradtape as gt
from gradtape import nn

EPOCHS, BATCH = 12, 64


def main():
    """Train on three quarters of the images, and read the rest."""
    pixels, digits = load_digits(return_X_y=True)
    images, held_out, labels, answers = train_test_split(
        pixels.reshape(-1, 8, 8, 1) / 16, digits, test_size=0.25, stratify=digits, random_state=0
    )

    gt.random.seed(0)
    model = nn.Sequential(
        nn.Conv2D(1, 16, 3, padding="same", use_bias=False),
        nn.BatchNorm(16),
        nn.relu,
        nn.Conv2D(16, 32, 3, padding="same", activation=nn.relu),
        lambda x: nn.max_pool2d(x, 2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Dense(4 * 4 * 32, 10),
    )
    variables, batches = model.trainable_variables, len(images) // BATCH
    optimizer = gt.optim.Adam(gt.optim.cosine_decay(0.01, EPOCHS * batches))

    for _ in (progress := trange(EPOCHS, desc="training", unit="epoch")):
        for batch in np.array_split(gt.random.permutation(len(images)).numpy(), batches):
            with gt.GradientTape() as tape:
                loss = nn.cross_entropy(model(images[batch]), labels[batch])
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)

    correct = model.eval()(held_out).numpy().argmax(1) == answers
    print(f"held-out accuracy: {correct.mean():.1%} ({correct.sum()} of {correct.size} images)")


if __name__ == "__main__":
    main()
