"""Looking at a tape: its records, its backward pass step by step, and where a NaN began."""

from gradtape.explain.debug_tape import DebugTape
from gradtape.explain.exports import to_dot, to_mermaid
from gradtape.explain.page import Page, visualize
from gradtape.explain.profiler import Profile, profile
from gradtape.explain.records import Listing, Record, Value
from gradtape.explain.steps import Contribution, Step, Steps

__all__ = [
    "Contribution",
    "DebugTape",
    "Listing",
    "Page",
    "Profile",
    "Record",
    "Step",
    "Steps",
    "Value",
    "profile",
    "to_dot",
    "to_mermaid",
    "visualize",
]
