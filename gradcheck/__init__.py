"""Checking gradients against finite differences."""

from gradtape.gradcheck.check import check_gradient
from gradtape.gradcheck.jacobians import compute_gradient, numerical_gradient
from gradtape.gradcheck.properties import check_op
from gradtape.gradcheck.report import Failure, GradientCheckError, Report

__all__ = [
    "Failure",
    "GradientCheckError",
    "Report",
    "check_gradient",
    "check_op",
    "compute_gradient",
    "numerical_gradient",
]
