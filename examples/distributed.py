"""Train a classifier on any number of processes, and carry on after a crash.

    python examples/distributed.py
    mpiexec -n 4 python examples/distributed.py

Both print the same losses. docs/devices.md has the command that keeps MPI off the network.
The checkpoint is spirals.npz; delete it to start afresh.
"""

import numpy as np

import gradtape as gt
from gradtape import distribute

EPOCHS, BATCH, ARMS = 20, 128, 3
CHECKPOINT = "spirals.npz"


def spirals(count, rng):
    """Return points on interleaved spirals, and the arm that each lies on."""
    arms, radii = rng.integers(ARMS, size=count), rng.uniform(0.1, 1, count)
    angles = 2 * np.pi * arms / ARMS + 5 * radii + rng.normal(0, 0.2, count)
    return radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1), arms


def main():
    """Train, saving after each epoch, and report the accuracy on fresh points."""
    rng = np.random.default_rng(0)  # the same on every rank, so that all see the same batches
    points, arms = spirals(1001, rng)
    held_out = spirals(500, rng)

    gt.random.seed(distribute.rank())
    hidden = [gt.nn.Dense(2, 64), gt.nn.relu, gt.nn.Dense(64, 64), gt.nn.relu]
    model = gt.nn.Sequential([*hidden, gt.nn.Dense(64, ARMS)])
    optimizer, finished = gt.optim.Adam(0.01), gt.Variable(0)
    distribute.broadcast_variables(model)
    run = {"model": model, "optimizer": optimizer, "rng": rng, "finished": finished}
    distribute.resume(CHECKPOINT, **run)

    @gt.function
    def step(x, labels):
        with distribute.DistributedGradientTape(examples=len(x)) as tape:
            loss = gt.nn.cross_entropy(model(x), labels)
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return distribute.average(loss, examples=len(x))

    for epoch in range(finished.item(), EPOCHS):
        order = rng.permutation(len(points))
        for start in range(0, len(points), BATCH):
            rows = distribute.shard(order[start : start + BATCH])
            loss = step(points[rows], arms[rows])
        finished.assign_add(1)
        distribute.save(CHECKPOINT, **run)
        if distribute.rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss:.4f}")

    x, labels = distribute.shard(held_out)
    accuracy = distribute.average(np.mean(model(x).argmax(axis=1) == labels), examples=len(x))
    if distribute.rank() == 0:
        print(f"held-out accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
