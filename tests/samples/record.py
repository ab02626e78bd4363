"""The sample record: one call of an op, which drives every generic test."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sample:
    name: str
    # function(np, *args) gives an array or a nest of them. `np` is NumPy, or JAX's copy of it.
    function: Callable
    # Arrays. Floats and complex numbers are differentiated; keep them off kinks and ties.
    args: tuple
    # The same mathematics in plain np.* calls, where `function` uses gradtape's own names.
    reference: Callable | None = None
    # Why JAX cannot give this gradient, if it cannot. Differences still check it.
    not_in_jax: str | None = None

    def __call__(self, *args):
        return self.function(np, *args)

    def expected(self, *args, np=np):
        return (self.reference or self.function)(np, *args)

    @property
    def floats(self):
        """The positions of the arguments that have gradients."""
        return tuple(i for i, x in enumerate(self.args) if x.dtype.kind in "fc")


SAMPLES = {}


def sample(name, function, *args, **traits):
    assert name not in SAMPLES, name
    # Each argument is drawn from the sample's name, so adding a sample changes no other.
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    args = tuple(np.asarray(arg(rng) if callable(arg) else arg) for arg in args)
    SAMPLES[name] = Sample(name, function, args, **traits)


def normal(*shape):
    return lambda rng: rng.normal(size=shape)


def uniform(low, high, *shape):
    return lambda rng: rng.uniform(low, high, shape)


def complex_normal(*shape):
    return lambda rng: rng.normal(size=shape) + 1j * rng.normal(size=shape)
