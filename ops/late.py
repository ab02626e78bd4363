"""The built-in ops that are defined on first use, to keep `import gradtape` quick."""

import contextlib
import importlib
import re

# The module that defines them and their rules, and a pattern for their names.
_LATE = {
    "ops.random": "NewKey|Random(Bernoulli|Integers|Normal|Permutation|Uniform)",
    "gradients.special": r"special\..+",
    "transforms.custom": "CustomGradient",
    "transforms.recompute": "Recompute",
    "devices.placer": "EnterDevice|LeaveDevice",
    "distribute": "AverageOverRanks|BroadcastToRanks",
}


def load_ops(name: str | None = None) -> None:
    """Define the built-in op of this name, if there is one. With no name, define them all."""
    for module, names in _LATE.items():
        if name is None or re.fullmatch(names, name):
            with contextlib.suppress(ModuleNotFoundError):  # SciPy is optional
                importlib.import_module(f"gradtape.{module}")
