"""Writes the stubs that show editors and type checkers the twins of NumPy's functions: `make docs`.

At run time those names come from a table, which no such tool can read.
"""

import sys
from pathlib import Path

import numpy as np

import gradtape as gt
from gradtape.ops.overrides import PUBLIC

PACKAGE = Path(__file__).parent.parent / "tape"


def twins():
    """For each stub, its names with their functions."""
    at_top = [name for name, value in vars(np).items() if callable(value) and value in PUBLIC]
    own = {*gt.__all__, *gt._LATER}  # gt.save, for one, is not np.save
    return {
        "twins.pyi": {name: getattr(gt, name) for name in at_top if name not in own},
        "fft.pyi": {name: getattr(gt.fft, name) for name in gt.fft.__all__},
        "linalg.pyi": {name: getattr(gt.linalg, name) for name in gt.linalg.__all__},
    }


def stub(functions):
    """Each name as an alias of its definition, or as a plain callable if a factory made it."""
    modules, lines = set(), []
    for name, function in sorted(functions.items()):
        module, own_name = function.__module__, function.__name__
        if getattr(sys.modules[module], own_name, None) is function:
            modules.add(module)
            lines.append(f"{name} = {module}.{own_name}")
        else:
            lines.append(f"{name}: typing.Callable[..., typing.Any]")
    if any("typing." in line for line in lines):
        modules.add("typing")
    header = ["# `make docs` generates this file.", "# ruff: noqa: I001"]
    return "\n".join([*header, *[f"import {x}" for x in sorted(modules)], "", *lines, ""])


if __name__ == "__main__":
    for file_name, functions in twins().items():
        (PACKAGE / file_name).write_text(stub(functions), encoding="utf-8")
