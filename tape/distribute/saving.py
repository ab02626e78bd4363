"""Checkpoints of a job. Only rank 0 touches the file, so hosts need share no disk."""

import json
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gradtape import checkpoints, random
from gradtape.distribute.world import World, world
from gradtape.graph.trace import Trace
from gradtape.nn.module import find
from gradtape.ops.listeners import current
from gradtape.ops.variable import Variable

_STREAMS = "ranks"  # the part with each rank's states of `gt.random` and generators, if they differ


def save(path: str | os.PathLike[str], /, **things: Any) -> None:
    """Like `gt.save`. All ranks call it; rank 0 writes, and the others wait until it has."""
    if not (job := _meeting("save", things)):
        return checkpoints.save(path, **things)
    states = np.array(job.everyone.allgather(random.get_state()))
    own: dict[str, Any] = {}
    if "random" not in things and (states != states[0]).any():
        own["random"] = Variable(states)
    for name, generator in find(np.random.Generator, things).items():
        everyones = job.everyone.allgather(generator)
        if len({pickle.dumps(each.bit_generator.state) for each in everyones}) > 1:
            own[name] = everyones
    if own:
        things[_STREAMS] = own
    _on_first_rank(job, lambda: checkpoints.save(path, **things))


def resume(path: str | os.PathLike[str], /, **things: Any) -> bool:
    """Like `gt.load` on every rank, from rank 0's file. If there is no file, it returns False.

    Each rank gets back its own states of `gt.random` and of NumPy generators.
    """
    if not (job := _meeting("resume", things)):
        return Path(path).exists() and _load(Path(path), things, 0)
    contents = _on_first_rank(job, lambda: Path(path).read_bytes() if Path(path).exists() else None)
    if contents is None:
        return False
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, Path(path).name)
        copy.write_bytes(contents)
        return _load(copy, things, job.rank)


def _load(path: Path, things: dict[str, Any], rank: int) -> bool:
    generators = find(np.random.Generator, things)
    before = {name: generator.bit_generator.state for name, generator in generators.items()}
    checkpoints.load(path, **things, **{_STREAMS: None})
    with np.load(path) as archive:
        states = archive.get(f"{_STREAMS}.random")
        for name, generator in generators.items():
            if f"{_STREAMS}.{name}.0" in archive:  # a rank that is new keeps the state that it has
                text = archive.get(f"{_STREAMS}.{name}.{rank}")
                generator.bit_generator.state = json.loads(str(text)) if text else before[name]
    if states is not None and "random" not in things:
        if rank < len(states):
            random.set_state(states[rank])
        else:  # the job has grown, and new ranks must not repeat the draws of old ones
            random.seed([*states[0].tolist(), rank])
    return True


def _meeting(call: str, things: dict[str, Any]) -> World | None:
    if _STREAMS in things:
        raise TypeError(f"gt.distribute.{call} uses the keyword {_STREAMS} itself. Choose another.")
    if any(isinstance(each, Trace) for each in current().listeners):
        raise RuntimeError(f"gt.distribute.{call} was called inside gt.function. Call it outside.")
    if job := world():
        job.meet(f"gt.distribute.{call}")
    return job


def _on_first_rank(job: World, work: Callable[[], Any]) -> Any:
    """What a function returns on rank 0. If it fails there, every rank raises."""
    result = failure = None
    if job.rank == 0:
        try:
            result = work()
        except Exception as error:
            failure = error
    result, message = job.everyone.bcast((result, failure and repr(failure)))
    if message:
        kind = OSError if job.everyone.bcast(isinstance(failure, OSError)) else RuntimeError
        raise failure or kind(f"Rank 0 failed with {message}.")
    return result
