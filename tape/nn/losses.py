"""Losses. Each gives the mean by default; `reduction` may also be "sum" or "none"."""

from typing import Literal, TypeAlias

import numpy as np

from gradtape.ops.checks import in_range
from gradtape.ops.elementwise import subtract, where
from gradtape.ops.networks import binary_losses, huber_losses
from gradtape.ops.op import Array
from gradtape.ops.softmax import label_losses, log_softmax, real_floats
from gradtape.ops.values import cast, operand

Reduction: TypeAlias = Literal["mean", "sum", "none"]

_SLACK = 1e-3  # a computed probability may round to just outside [0, 1]


def _reduced(losses: Array, reduction: Reduction, call: str) -> Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'{call} got reduction={reduction!r}. Give "mean", "sum" or "none".')
    return losses if reduction == "none" else getattr(losses, reduction)()


def _targets(targets: Array, predictions: Array, call: str) -> Array:
    """Targets in the predictions' dtype. Broadcasting (n, 1) against (n,) is always a slip."""
    targets = operand(targets)
    if targets.ndim and targets.shape != predictions.shape:
        raise ValueError(
            f"{call} got targets of shape {targets.shape} for predictions of shape "
            f"{predictions.shape}. Give them the same shape, or give one number."
        )
    if targets.dtype == predictions.dtype:
        return targets
    return cast(real_floats(targets, call), predictions.dtype)


def _probabilities(labels: Array, logits: Array, call: str) -> Array:
    complaint = f"{call} got the label {{}}. Give the logits first, then probabilities from 0 to 1."
    labels = _targets(labels, logits, call)
    return in_range(labels, low=-_SLACK, high=1 + _SLACK, complaint=complaint)


def _weighted(probabilities: Array, logs: Array) -> Array:
    """Their product, where an outcome that is ruled out and never occurs costs nothing."""
    return probabilities * where((probabilities == 0) & np.isinf(logs), 0, logs)


def cross_entropy(
    logits: Array, labels: Array, reduction: Reduction = "mean", label_smoothing: float = 0.0
) -> Array:
    """The negative log-likelihood of labels under `softmax(logits)`, with classes on the last axis.

    Labels are class numbers, or probabilities of the same shape as the logits. `label_smoothing`
    is the share of each label that is spread evenly over all classes.
    """
    call = "cross_entropy"
    logits, labels = real_floats(logits, call), operand(labels)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{call} got label_smoothing={label_smoothing}. Give a share, 0 to 1.")
    if labels.shape == logits.shape and logits.shape[-1:] == (1,):
        raise ValueError(
            f"{call} got logits and labels of shape {logits.shape}. With one class the loss is "
            "always 0: use binary_cross_entropy."
        )
    if labels.shape == logits.shape and logits.ndim:
        losses = -_weighted(_probabilities(labels, logits, call), log_softmax(logits)).sum(-1)
    else:
        losses = label_losses(logits, labels)
    if share := float(label_smoothing):
        losses = (1 - share) * losses - share * log_softmax(logits).mean(-1)
    return _reduced(losses, reduction, call)


def binary_cross_entropy(logits: Array, labels: Array, reduction: Reduction = "mean") -> Array:
    """The negative log-likelihood of labels from 0 to 1 under `sigmoid(logits)`."""
    call = "binary_cross_entropy"
    logits = real_floats(logits, call)
    return _reduced(binary_losses(logits, _probabilities(labels, logits, call)), reduction, call)


def _errors(predictions: Array, targets: Array, call: str) -> Array:
    predictions = real_floats(predictions, call)
    return subtract(predictions, _targets(targets, predictions, call))


def mean_squared_error(predictions: Array, targets: Array, reduction: Reduction = "mean") -> Array:
    """The squared difference."""
    call = "mean_squared_error"
    return _reduced(_errors(predictions, targets, call) ** 2, reduction, call)


def huber(
    predictions: Array, targets: Array, delta: float = 1.0, reduction: Reduction = "mean"
) -> Array:
    """Half the squared difference up to `delta`, and beyond it a straight line of that slope."""
    if not delta > 0:
        raise ValueError(f"huber got delta={delta}. It must be positive.")
    losses = huber_losses(_errors(predictions, targets, "huber"), delta=float(delta))
    return _reduced(losses, reduction, "huber")
