"""Data-parallel training of the large MLP: gradtape on MPI, beside PyTorch's DDP on gloo.

    python -m benchmarks.distributed

Each rank has one thread and a batch of its own, so perfect scaling keeps the time of a step. The
last column repeats the run with ranks that never communicate: it is what the machine itself allows.
All traffic stays on the loopback interface.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.engines.base import LEARNING_RATE
from benchmarks.measure import WARM_UP_CALLS, disagreement, fingerprint, time_calls
from benchmarks.workloads import CASES

ENGINES = ("gradtape", "gradtape compiled", "PyTorch DDP")
ENVIRONMENT = {
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    **{"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"},
    "GLOO_SOCKET_IFNAME": "lo",
}


def problem_of(adapter, rank):
    """Return the same network for every rank, with data of the rank's own."""
    case = next(case for case in CASES if case.label == "mlp-adam, large")
    data = case.workload(adapter, np.random.default_rng(rank), **case.dimensions).data
    return case.build(adapter)._replace(data=data)


def gradtape_step(rank, compiled, together):
    """Return a step of Adam, and a call that gives the parameters."""
    import gradtape as gt
    from benchmarks.engines.gradtape import Adapter

    problem = problem_of(Adapter(compiled), rank)
    variables, data = [*map(gt.Variable, problem.parameters)], [*map(gt.constant, problem.data)]
    optimizer = gt.optim.Adam(LEARNING_RATE)
    kind = gt.distribute.DistributedGradientTape if together else gt.GradientTape

    def step(*data):
        with kind() as tape:
            loss = problem.loss(variables, *data)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    run = gt.function(step) if compiled else step
    return lambda: run(*data), lambda: [variable.numpy() for variable in variables]


def torch_step(rank, together):
    """Return the same for PyTorch, with fused Adam and gradients that lie in DDP's buckets."""
    import torch

    from benchmarks.engines.torch import Adapter

    problem = problem_of(Adapter(compiled=False), rank)

    class Loss(torch.nn.ParameterList):
        def __call__(self, *data):
            return problem.loss(list(self), *data)

    model, data = Loss(map(torch.tensor, problem.parameters)), [*map(torch.tensor, problem.data)]
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    if together:
        model = torch.nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=1, gradient_as_bucket_view=True, static_graph=True
        )

    def step():
        optimizer.zero_grad()
        model(*data).backward()
        optimizer.step()

    return step, lambda: [each.detach().numpy() for each in model.parameters()]


def work(engine, steps, rounds, folder):
    """Be one rank. The three kinds of run take turns, so that all meet the same noise."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if engine == "PyTorch DDP":
        import torch

        store = Path(folder, "store").as_uri()
        torch.distributed.init_process_group("gloo", store, world_size=world.size, rank=world.rank)
        pairs = [torch_step(world.rank, together) for together in (False, True)]
    else:
        pairs = [gradtape_step(world.rank, "compiled" in engine, each) for each in (False, True)]
    (alone, _), (together, parameters) = pairs

    first = [np.array(x) for x in parameters()]
    for step in (alone, together):
        time_calls(step, WARM_UP_CALLS)
    result = {"change": fingerprint(map(np.subtract, parameters(), first))}
    for _ in range(rounds):
        for name, step in (("one", alone), ("together", together), ("apart", alone)):
            if name != "one" or world.rank == 0:
                result.setdefault(name, []).extend(time_calls(step, steps))
            finished = world.Ibarrier()
            while not finished.Test():
                time.sleep(0.002)  # an idle rank must leave the machine alone
    if world.rank == 0:
        Path(folder, "result.json").write_text(json.dumps(result))
    if engine == "PyTorch DDP":
        torch.distributed.destroy_process_group()


def measure(engine, arguments):
    """Launch the ranks, and return what the first one measured."""
    launcher = [Path(sys.executable).with_name("mpiexec.gforker"), "-n", str(arguments.ranks)]
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps([engine, arguments.steps, arguments.rounds, folder])
        command = [*launcher, sys.executable, "-m", "benchmarks.distributed", "--work", job]
        subprocess.run(command, env=os.environ | ENVIRONMENT, stdin=subprocess.DEVNULL, check=True)
        return json.loads(Path(folder, "result.json").read_text())


def main():
    """Print a table of step times, and of the throughput relative to one rank."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        return work(*json.loads(arguments.work))

    ranks, expected = arguments.ranks, None
    print(f"| engine | 1 rank, ms | {ranks} ranks, ms | speed-up | with no communication |")
    print("|---|--:|--:|--:|--:|")
    for engine in arguments.engines:
        result = measure(engine, arguments)
        expected = expected or result["change"]
        if (error := disagreement(result["change"], expected)) > 0.01:
            sys.exit(f"{engine} trained to other parameters: they are off by {error:.1%}")
        one, together, apart = (statistics.median(result[x]) for x in ("one", "together", "apart"))
        gains = f"{ranks * one / together:.2f}x | {ranks * one / apart:.2f}x"
        print(f"| {engine} | {1e3 * one:.2f} | {1e3 * together:.2f} | {gains} |", flush=True)


if __name__ == "__main__":
    main()
