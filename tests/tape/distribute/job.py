"""What each rank runs in test_mpi.py. Any failed assertion ends the job."""

import os
import signal
import sys

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import gradtape as gt
from gradtape import distribute
from gradtape.distribute import DistributedGradientTape, average, fusion, shard

RANK, SIZE = distribute.rank(), distribute.size()
fusion.HOST_BYTES = 4096  # so that most averages fill the buffer several times


def fails(kind, text, call):
    try:
        call()
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def everyones(value):
    if SIZE == 1:
        return [value]
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def trainer(seed, tape_for, dropout=0.0):
    gt.random.seed(seed)
    layers = [gt.nn.Dense(5, 40, dtype=float), np.tanh, gt.nn.Dropout(dropout)]
    model = gt.nn.Sequential([*layers, gt.nn.Dense(40, 3, dtype=float)])
    optimizer = gt.optim.Adam(0.01)

    def step(x, labels):
        with tape_for(x) as tape:
            loss = gt.nn.cross_entropy(model(x), labels)
        gradients = tape.gradient(loss, model.variables)
        optimizer.apply_gradients(zip(gradients, model.variables, strict=True))

    return model, optimizer, step


def batch(number):
    rng, length = np.random.default_rng(number), [8, 8, 7, 1][number % 4]
    return rng.normal(size=(length, 5)), rng.integers(3, size=length)


def shared_tape(x):
    return DistributedGradientTape(examples=len(x))


def training_follows_one_process():
    """With even, uneven and empty shards, where rank 0 compiles and the next one does not."""
    alone, _, step_alone = trainer(0, lambda x: gt.GradientTape())
    model, optimizer, step = trainer(RANK, shared_tape)
    distribute.broadcast_variables([model, optimizer])
    compiled = gt.function(step)
    for number in range(12):
        step_alone(*batch(number))
        (step if RANK == 1 else compiled)(*shard(batch(number)))
    assert RANK == 1 or compiled.replays >= 6, compiled.explain()
    for name, value in model.state().items():
        assert_allclose(value, alone.state()[name], rtol=1e-9, atol=1e-12)
        assert_array_equal(value, everyones(value)[0])
    shard(np.arange(SIZE))  # an even one, after which averages need no counts


def failed_guards_repeat_no_collective():
    """One rank's guard fails before or after a collective, while the others replay or trace."""
    from gradtape.distribute.world import World

    w, rare, unused = gt.Variable([1.0, 2.0]), gt.Variable(3.0), gt.Variable(4.0)

    def step(x, before, after):
        with DistributedGradientTape() as tape:
            # At x = 0 the first sweep gives NaN, and a second one must clear it.
            loss = np.sum(np.where(x > 0, np.sqrt(x * w), 0))
            loss = loss + rare**2 if before else loss
        by_w, by_rare, by_unused = tape.gradient(loss, [w, rare, unused])
        assert by_unused is None
        return by_w, by_rare, average(loss if after else -loss)

    def inputs(rank, number):
        mine = number % 2 and rank == number // 2 % SIZE
        case = [mine and number // 4 % 3 == each for each in range(3)]
        return np.array([0.0 if case[0] else 1.0, 1.0 + rank + number]), *np.array(case[1:], bool)

    meetings, meet = [], World.meet
    World.meet = lambda *args: meetings.append(args[1]) or meet(*args)
    gt.config.native, compiled = RANK % 2 == 0, gt.function(step)
    for number in range(24):
        x, before, after = map(
            np.array, zip(*[inputs(r, number) for r in range(SIZE)], strict=True)
        )
        with np.errstate(all="ignore"):
            by_w, by_rare, loss = compiled(*inputs(RANK, number))
        assert_allclose(by_w, np.mean(np.sqrt(x / [1, 2]) / 2, axis=0))
        assert (by_rare is None) if not before.any() else by_rare == 6 * before.mean()
        losses = np.sqrt(x * [1, 2]).sum(axis=1) + 9 * before
        assert_allclose(loss, np.where(after, losses, -losses).mean(), atol=1e-12)
        assert len(meetings) == 2 * (number + 1) * (SIZE > 1)
    World.meet = meet
    assert compiled.replays >= 16, compiled.explain()
    assert compiled.traces >= 4, compiled.explain()


def all_kinds_of_values():
    mean = (SIZE - 1) / 2
    grid = np.arange(3000.0).reshape(50, 60)
    got = average(
        {
            "number": RANK,
            "list": [1.0, RANK],
            "strided": (grid + RANK).T[::2],
            "empty": np.ones((0, 2)),
            "half": np.float16(60000),
            "complex": np.complex64(RANK * 1j),
            "far": gt.constant(1.0).to("cpu:1"),
        }
    )
    assert (got["number"], got["list"].tolist(), got["complex"]) == (mean, [1, mean], mean * 1j)
    assert (got["half"], got["half"].dtype, got["empty"].shape) == (60000, np.float16, (0, 2))
    assert (got["far"], got["far"].device) == (1, "cpu:1")
    assert_allclose(got["strided"], (grid + mean).T[::2])

    flags, count = gt.Variable([RANK == 0, True]), gt.Variable(RANK)
    compiled = gt.function(lambda: distribute.broadcast_variables((flags, count), root=SIZE - 1))
    for _ in range(3):
        count.assign_add(RANK)
        compiled()
    assert (flags.tolist(), count.item(), compiled.replays) == (
        [SIZE == 1, True],
        4 * (SIZE - 1),
        2,
    )

    weighted, ranks = gt.function(average), np.arange(SIZE)
    for count in range(1, 9):  # a count that keeps changing becomes an input of the graph
        got = weighted(np.array(float(RANK)), count + RANK)
        assert_allclose(got, np.average(ranks, weights=count + ranks))

    w = gt.Variable(1.0)
    with gt.GradientTape(persistent=True) as local:
        y = w * 2 if RANK == 0 else gt.constant(1.0)
    assert DistributedGradientTape(local).gradient(y, w, None, "raise") == 2 / SIZE


def mistakes_raise_on_every_rank():
    if SIZE == 1:
        return
    shard(np.arange(SIZE + 1))
    fails(ValueError, "examples=len(x)", lambda: average(1.0))
    shard(np.arange(SIZE))
    fails(ValueError, "one must be positive", lambda: average(1.0, examples=0))
    fails(ValueError, "on every rank or on none", lambda: average(1.0, RANK or None))
    fails(RuntimeError, "rank 1 at an average of float64[1]", lambda: average(np.ones(RANK)))
    fails(OSError, "", lambda: distribute.save(f"{__file__}/no-folder", w=gt.Variable(1.0)))
    assert average(RANK) == (SIZE - 1) / 2


def threads_are_shared_out():
    from threadpoolctl import threadpool_info

    if SIZE > 1 and "MPIR_CVAR_NUM_CLIQUES" not in os.environ:
        share = max(1, os.cpu_count() // SIZE)
        assert {each["num_threads"] <= share for each in threadpool_info()} == {True}
        assert int(os.environ["OMP_NUM_THREADS"]) <= share


def checks():
    if "MPIR_CVAR_NUM_CLIQUES" in os.environ:
        assert sys.modules["gradtape.distribute.world"].world().host.size < SIZE
    training_follows_one_process()
    failed_guards_repeat_no_collective()
    all_kinds_of_values()
    mistakes_raise_on_every_rank()
    threads_are_shared_out()
    assert ("mpi4py" in sys.modules) == (SIZE > 1)
    print(f"rank {RANK} of {SIZE} passed")


def train(path, killed_at=None):
    gt.config.hot_tapes = False  # they round differently, and would set in at different steps
    model, optimizer, step = trainer(RANK, shared_tape, dropout=0.3)
    distribute.broadcast_variables(model)
    # Only rank 0's path may matter.
    path = f"{path}-{RANK}.npz"
    rng = np.random.default_rng(RANK)
    if distribute.resume(path, model=model, optimizer=optimizer, rng=rng):
        print(f"rank {RANK} resumed at {optimizer.step.item()}")
    for number in range(optimizer.step.item(), 8):
        if RANK == 1 and number == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        step(*shard(batch(number)))
        assert rng.random() == np.random.default_rng(RANK).random(8)[number]
        if number % 2:
            distribute.save(path, model=model, optimizer=optimizer, rng=rng)


def killed():
    train("whole")
    train("broken", killed_at=5)


def resumed():
    train("broken")


def raises():
    if RANK == 1:
        raise KeyError("the message of rank 1")
    average(1.0)


def exits():
    if RANK == 1:
        sys.exit()
    average(1.0)


globals()[sys.argv[1]]()
