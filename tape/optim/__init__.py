"""Optimisers, learning-rate schedules and gradient clipping."""

from gradtape.optim.clipping import clip_by_global_norm, global_norm
from gradtape.optim.optimizers import SGD, Adam, AdamW, Optimizer, RMSprop
from gradtape.optim.schedules import (
    cosine_decay,
    exponential_decay,
    linear_decay,
    piecewise_constant,
    warmup,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_decay",
    "piecewise_constant",
    "warmup",
]
