"""Data parallelism: in one process with `ParallelDevice`, and across processes with MPI."""

from gradtape.distribute.collectives import average, broadcast_variables, shard
from gradtape.distribute.parallel import ParallelDevice
from gradtape.distribute.saving import resume, save
from gradtape.distribute.tape import DistributedGradientTape
from gradtape.distribute.world import rank, size

__all__ = [
    "DistributedGradientTape",
    "ParallelDevice",
    "average",
    "broadcast_variables",
    "rank",
    "resume",
    "save",
    "shard",
    "size",
]
